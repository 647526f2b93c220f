"""`restricted.py UNIT HOME FLAG...` runs a unit's command as systemd would restrict it, in a mount
namespace of its own where HOME is /var/lib/hostcall. It needs root."""

import collections
import ctypes
import errno
import mmap
import os
import pwd
import shlex
import socket
import subprocess
import sys
from pathlib import Path

CLONE_NEWNS = 0x20000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18
ALLOW, FAIL = 0x7FFF0000, 0x50000  # seccomp's actions; an errno is added to the second
EQUAL, MASKED_EQUAL = 4, 7

libc = ctypes.CDLL(None, use_errno=True)
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p


class Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


def read_unit(path):
    """Each setting's lines."""
    unit = collections.defaultdict(list)
    for line in Path(path).read_text().splitlines():
        if "=" in line and not line.startswith("#"):
            name, _, value = line.partition("=")
            unit[name].append(value)
    return unit


def system_calls(lines):
    listing = subprocess.check_output(["systemd-analyze", "syscall-filter"], text=True)
    groups = {}
    for paragraph in listing.split("\n\n"):
        words = [w for w in map(str.strip, paragraph.splitlines()) if not w.startswith("#")]
        if words:
            groups[words[0]] = words[1:]

    def expand(names):
        return {c for n in names for c in (expand(groups[n]) if n.startswith("@") else [n])}

    allowed = expand(["@default"])
    for line in lines:
        named = expand(line.removeprefix("~").split())
        allowed = allowed - named if line.startswith("~") else allowed | named
    return allowed


def load_filter(default, rules):
    context = ctypes.c_void_p(seccomp.seccomp_init(default))
    for action, name, *comparisons in rules:
        if (number := seccomp.seccomp_syscall_resolve_name(name.encode())) >= 0:
            array = (Comparison * len(comparisons))(*comparisons)
            assert not seccomp.seccomp_rule_add_array(context, action, number, len(array), array)
    assert not seccomp.seccomp_load(context)  # which sets NoNewPrivileges too


def filter_calls(unit, allowed):
    families = {getattr(socket, name) for name in unit["RestrictAddressFamilies"][0].split()}
    refusal = FAIL | errno.EAFNOSUPPORT
    rules = [(refusal, "socket", (0, EQUAL, f, 0)) for f in range(64) if f not in families]
    if unit["MemoryDenyWriteExecute"] == ["yes"]:
        for name, bits in (
            ("mmap", mmap.PROT_WRITE | mmap.PROT_EXEC),
            ("mprotect", mmap.PROT_EXEC),
        ):
            rules.append((FAIL | errno.EPERM, name, (2, MASKED_EQUAL, bits, bits)))
    load_filter(ALLOW, rules)
    refusal = FAIL | getattr(errno, unit["SystemCallErrorNumber"][0])
    load_filter(refusal, [(ALLOW, name) for name in allowed])


def mount(source, target, flags, kind="", options=""):
    arguments = (source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags))
    assert not libc.mount(*arguments, options.encode()), (target, ctypes.get_errno())


def hide_files(unit, home):
    assert (unit["ProtectSystem"], unit["ProtectHome"]) == (["strict"], ["tmpfs"])
    assert unit["PrivateTmp"] == ["yes"]
    assert not libc.unshare(CLONE_NEWNS)
    mount("", "/", MS_REC | MS_PRIVATE)
    # With the import path, since a developer's sources and dependencies may lie anywhere.
    shown = {*shlex.split(unit["BindReadOnlyPaths"][0]), *filter(os.path.isdir, sys.path)}
    sources = {path: path for path in sorted(shown)}
    sources |= {"/var/lib/hostcall": home}
    opened = {target: os.open(source, os.O_PATH) for target, source in sources.items()}
    for directory in ("/home", "/root", "/tmp", "/var/tmp", "/run", "/var/lib"):
        mount("tmpfs", directory, 0, "tmpfs", "mode=755")
    for target, descriptor in opened.items():
        os.makedirs(target, exist_ok=True)
        mount(f"/proc/self/fd/{descriptor}", target, MS_BIND)
    os.mkdir("/run/hostcall")  # the socket unit's, whose sockets the daemon inherits
    for target in {"/", "/run", *opened} - {"/var/lib/hostcall"}:
        mount("", target, MS_REMOUNT | MS_BIND | MS_RDONLY)
    mount("proc", "/proc", 0, "proc", f"hidepid={unit['ProtectProc'][0]}")


def main(path, home, *flags):
    unit = read_unit(path)
    allowed = system_calls(unit["SystemCallFilter"])
    user = pwd.getpwnam("nobody")
    for owned in (home, *Path(home).iterdir()):
        os.chown(owned, user.pw_uid, user.pw_gid)
    os.umask(0o022)
    hide_files(unit, home)
    os.setgroups([])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    filter_calls(unit, allowed)
    command = [*shlex.split(unit["ExecStart"][0]), *flags]
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
