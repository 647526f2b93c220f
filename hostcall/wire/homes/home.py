"""A home: one daemon's sockets and its store."""

import contextlib
import os
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from hostcall.errors import HostcallError

ATTACH_SOCKET = "attach.sock"
CONTROL_SOCKET = "control.sock"
SHARED_SIGN = "shared"  # a file in a home that `serve --shared` has opened to every user


@dataclass(frozen=True)
class Home:
    """The directories of one daemon. They are the same one, except in the system's home."""

    sockets: Path
    store: Path
    system: bool = False  # it serves every user, and is never started on demand

    def __str__(self) -> str:
        return str(self.store)


SYSTEM = Home(Path("/run/hostcall"), Path("/var/lib/hostcall"), system=True)


def find(directory: str | os.PathLike[str] | None = None) -> Home:
    if chosen := directory or os.environ.get("HOSTCALL_HOME"):
        try:
            path = expand_user(chosen).absolute()
        except FileNotFoundError:
            raise HostcallError(
                f"cannot find the home {chosen}: the current directory has been deleted"
            ) from None
    elif SYSTEM.sockets.exists() or SYSTEM.store.exists():
        return SYSTEM
    else:
        path = own_homes() / socket.gethostname()
    return Home(path, path, system=os.path.exists(path / SHARED_SIGN))


def own_homes() -> Path:
    """The machines of a cluster share a user's directories, and each has a home in here."""
    return platformdirs.user_state_path("hostcall")


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Replaces a leading `~` or `~USER` with that user's directory."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        start = Path(path).parts[0]
        raise HostcallError(f"cannot expand {path}: {start} is no user's directory") from None


def is_replaced(path: Path, original: os.stat_result) -> bool:
    """Whether what was at `path` has been deleted or moved, with or without a successor."""
    try:
        return not os.path.samestat(original, os.stat(path))
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


class SocketDirectory:
    """Short addresses for a home's sockets. Its own path may not fit in 107 bytes."""

    def __init__(self, home: Home) -> None:
        self._descriptor = os.open(home.sockets, os.O_PATH | os.O_DIRECTORY)

    def address(self, name: str) -> str:
        return f"/proc/self/fd/{self._descriptor}/{name}"

    def close(self) -> None:
        os.close(self._descriptor)


def connect(home: Home, patience: float) -> socket.socket | None:
    """A connection to the attach socket, if a daemon listens there."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(patience)
    try:
        with contextlib.closing(SocketDirectory(home)) as directory:
            connection.connect(directory.address(ATTACH_SOCKET))
        return connection
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError | BlockingIOError):
            return None
        raise HostcallError(f"cannot use the home {home.sockets}: {error.strerror}") from None


def credentials(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end of a Unix socket, as the kernel has them."""
    return struct.unpack("iI4x", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
