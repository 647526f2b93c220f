"""What Linux tells of a process."""

import contextlib
import os
import re
import time
from typing import Literal, NamedTuple

_EXITING, _FORKED_WITHOUT_EXEC = 0x4, 0x40  # PF_EXITING and PF_FORKNOEXEC, among its flags
_MAPPING = re.compile(rb"(?m)^(\w+)-(\w+) (\S+) (\w+)[^/\n]*(.*)$")
_OF_THREAD = rb"(?m)^(?:Name|State|\w+_ctxt_switches):\t(.*)$"
_INHERITED = rb"(?m)^(?:Umask|[UG]id|Groups|Cap\w+|NoNewPrivs|Seccomp\w*|\w+_allowed):.*$"


def status_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat from the state on, which proc(5) numbers from 3. Raises OSError."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def words(pid: int | Literal["self"], file: Literal["cmdline", "environ"]) -> list[str]:
    """Its arguments, or the environment that it started with. Raises OSError."""
    with open(f"/proc/{pid}/{file}", "rb") as opened:
        return os.fsdecode(opened.read()).split("\0")[:-1]


class Mapping(NamedTuple):
    """A range of a process's addresses."""

    span: range
    is_readable: bool
    path: bytes  # empty unless it maps a file
    offset: int = 0  # in that
    is_code: bool = False


def mappings(pid: int) -> list[Mapping]:
    """None if they cannot be read."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        return [*map(_mapping, _MAPPING.findall(maps.read()))]
    return []


def mapping_at(pid: int, address: int) -> Mapping | None:
    """It reads no further than it must, since a program with torch has thousands."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        for line in maps:
            if int(line.partition(b" ")[0].partition(b"-")[2], 16) > address:
                found = _mapping(_MAPPING.findall(line)[0])
                return found if address in found.span else None
    return None


def _mapping(fields: tuple[bytes, ...]) -> Mapping:
    start, end, may, at, path = fields
    return Mapping(range(int(start, 16), int(end, 16)), b"r" in may, path, int(at, 16), b"x" in may)


class Thread(NamedTuple):
    """It is the same as before only if the thread has not run since."""

    name: bytes
    is_running: bool  # or ready to
    switches: tuple[bytes, ...]


def threads(pid: int) -> list[int]:
    """Their ids. Raises OSError, as the next two do."""
    return sorted(map(int, os.listdir(f"/proc/{pid}/task")))


def thread(pid: int, id: int) -> Thread:
    with open(f"/proc/{pid}/task/{id}/status", "rb") as file:
        name, state, *switches = re.findall(_OF_THREAD, file.read())
    return Thread(name, state.startswith(b"R"), tuple(switches))


def processor_seconds(pid: int) -> float:
    """With those of the children that it has waited for."""
    return sum(map(int, status_fields(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def descendants(pid: int) -> list[int]:
    """Children first."""
    found = [pid]
    for parent in found:
        with contextlib.suppress(OSError):  # it has ended
            for id in threads(parent):
                with contextlib.suppress(OSError), open(f"/proc/{parent}/task/{id}/children") as it:
                    found += (each for each in map(int, it.read().split()) if each not in found)
    return found[1:]


def surroundings(pid: int) -> list[object]:
    """What a child inherits from it, besides its environment, directory and descriptors: its
    rights, limits, priority, cgroups and namespaces. Raises OSError."""

    def read(name: str) -> bytes:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()

    links = ["root", *(f"ns/{name}" for name in os.listdir(f"/proc/{pid}/ns"))]
    places = [os.stat(f"/proc/{pid}/{link}") for link in links]
    found: list[object] = [(each.st_dev, each.st_ino) for each in places]
    found += os.getpriority(os.PRIO_PROCESS, pid), os.sched_getscheduler(pid)
    found += re.findall(_INHERITED, read("status"))
    found += map(read, ("limits", "cgroup", "oom_score_adj"))
    with contextlib.suppress(OSError):  # there is no security module
        found.append(read("attr/current"))
    return found


def name_self(name: str) -> None:
    """For `ps` and `top`, which show 15 bytes of it."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)


def path_for_others(descriptor: int) -> str:
    """By which another process can open a file of this one's. The number that /proc has for a
    process need not be that of getpid."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


def is_alive(pid: int) -> bool:
    return _state(pid) not in b"ZX"


def lives_on(pid: int) -> bool:
    """False from the moment that it begins to exit, which a GPU's driver can make take long."""
    with contextlib.suppress(OSError, IndexError):
        return not int(status_fields(pid)[6]) & _EXITING
    return False


def is_stopped(pid: int) -> bool:
    return _state(pid) == b"T"


def parent_of(pid: int) -> int:
    return int(status_fields(pid)[1])


def is_forked(pid: int) -> bool:
    """Whether it still runs its parent's code."""
    with contextlib.suppress(OSError):
        return bool(int(status_fields(pid)[6]) & _FORKED_WITHOUT_EXEC)
    return False


def start_time(pid: int) -> float:
    """In Unix seconds, rounded up to the kernel's next tick. Raises OSError."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + (int(status_fields(pid)[19]) + 1) / os.sysconf("SC_CLK_TCK")


def _state(pid: int) -> bytes:
    with contextlib.suppress(OSError, IndexError):
        return status_fields(pid)[0]
    return b"X"
