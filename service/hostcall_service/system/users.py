"""Who is asking. The kernel vouches for the uid on both sockets."""

import grp
import os
import pwd

ADMIN_GROUP = "hostcall"


def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def uid_of(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except KeyError:
        raise ValueError(f"there is no user {user!r}: give a name or a uid") from None


def is_admin(uid: int) -> bool:
    """Root, the group `hostcall`, and whoever runs the daemon, who can read its files anyway."""
    if uid in (0, os.getuid()):
        return True
    try:
        user = pwd.getpwuid(uid)
        return grp.getgrnam(ADMIN_GROUP).gr_gid in os.getgrouplist(user.pw_name, user.pw_gid)
    except KeyError:
        return False
