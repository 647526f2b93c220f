"""What `hostcall run` tells the processes under it, and what they report back in a file."""

import contextlib
import functools
import os
from typing import Any

import msgspec

from hostcall.facts.driver_calls import CallEvent
from hostcall.system import processes
from hostcall.wire.jobs.guarding import Guard, Guarded
from hostcall.wording.text import encodable, remark

VARIABLE = "HOSTCALL_RUN"
# The path, in /proc, of a file that `run` has in memory. So a killed `run` leaves none behind.
REPORT_VARIABLE = "HOSTCALL_REPORT"
REPORT_NAME = "hostcall-report"
# These two are for the interposer, which reads no JSON.
EXACT_VARIABLE = "HOSTCALL_EXACT"  # how the paths of the folders with the dumps' pipes begin
FUNCTIONS_VARIABLE = "HOSTCALL_FUNCTIONS"


class Settings(msgspec.Struct):
    """What `hostcall run` asks of its processes, through the environment."""

    run: str
    name: str
    tokens: list[str]  # of each `hostcall run` that the process is under, innermost last
    asserts: bool = False
    labels: dict[str, str] = {}
    options: dict[str, Any] = {}  # of attach
    exact: bool = False
    memory: str | None = None
    functions: list[str] = []
    check: bool = False
    home: str = ""  # the store of the daemon that `run` asks
    replay: bool = True  # whether a failed launch may be run again
    save_launch: str | None = None  # the whole path of the file for it
    hang: float | None = None  # the seconds of --hang
    nan: bool = False
    guard: Guard | None = None

    @property
    def checks(self) -> list[str]:
        """The flags that it has, of those that find failures which raise no error."""
        return ["--guard"] * bool(self.guard) + ["--nan"] * self.nan


class Attached(msgspec.Struct, tag=True):
    """A process has begun a job."""

    job: str


class Served(msgspec.Struct, tag=True):
    """A module is instrumented, or has no sites and needs nothing."""

    framework: str
    kernels: int
    sites: int


class Missed(msgspec.Struct, tag=True):
    """Something that may print, assert or allocate is not instrumented."""

    why: str

    def __post_init__(self) -> None:
        self.why = encodable(self.why)  # it may name a file


class OutOfReach(msgspec.Struct, tag=True):
    """A process has loaded a framework whose precompiled kernels are not instrumented."""

    library: str


class Precompiled(msgspec.Struct, tag=True):
    """A precompiled kernel is instrumented."""


class Skipped(Missed, tag=True):
    """The interposer has left something as it was. That changes no exit status."""


class AssertsRemoved(msgspec.Struct, tag=True):
    """A process has loaded a file that `hostcall nvcc` built, whose asserts NDEBUG took out."""

    why: str  # the file


class Failed(msgspec.Struct, tag=True):
    """A job's context has ended in a failure, which the daemon has, and which `run` is to tell."""

    job: str


class Looking(msgspec.Struct, tag=True):
    """Second processes have begun to find out more about a job's failure, or have finished."""

    job: str
    is_done: bool


class SavedLaunch(msgspec.Struct, tag=True):
    """A failed launch has been written for --save-launch, unless there was trouble."""

    trouble: str | None


class Explained(msgspec.Struct, tag=True):
    """The user has been told of that failure."""

    job: str


class CudaHeap(msgspec.Struct, tag=True):
    """A job has used hostcall's heap, and CUDA's own would have had so many bytes."""

    job: str
    bytes: int


Event = (
    Attached
    | Served
    | Missed
    | OutOfReach
    | Precompiled
    | Skipped
    | AssertsRemoved
    | Failed
    | Looking
    | SavedLaunch
    | Explained
    | CudaHeap
    | Guarded
    | CallEvent  # of a process that has no job
)

_decode = msgspec.json.Decoder(Event).decode
missed: set[str] = set()  # what this process has said itself


@functools.cache
def settings() -> Settings | None:
    given = os.environ.get(VARIABLE)
    return msgspec.json.decode(given, type=Settings) if given else None


def report(event: Event, path: str | None = None) -> bool:
    """Tells `hostcall run`, and returns whether it could. With none in reach, as on another
    machine, a Missed is printed here."""
    if path := path or os.environ.get(REPORT_VARIABLE):
        with contextlib.suppress(OSError):
            # Once `run` has ended, the path can lead to a file of another process.
            if not os.path.islink(path) or REPORT_NAME in os.readlink(path):
                with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
                    file.write(msgspec.json.encode(event) + b"\n")
                return True
        if isinstance(event, Attached):
            remark(f"job {event.job} cannot reach `hostcall run`, so its --check cannot pass")
    if isinstance(event, Missed) and event.why not in missed:
        missed.add(event.why)
        remark(f"not instrumented: {event.why}")
    return False


def supervisor_of(path: str) -> int:
    """The pid of the `hostcall run` that has its reports there. Raises OSError if none is seen."""
    if REPORT_NAME not in os.readlink(path):
        raise ProcessLookupError
    return int(path.split("/")[2])


def is_captured_by_pytest(pid: int) -> bool:
    """Whether a pytest under `run` has taken the standard error of that process, which is this one
    or the program of this companion."""
    with contextlib.suppress(OSError):
        if {"PYTEST_VERSION", "PYTEST_CURRENT_TEST"} & os.environ.keys():
            of_run = os.path.dirname(os.environ.get(REPORT_VARIABLE, ""))
            return not os.path.samefile(f"/proc/{pid}/fd/2", f"{of_run}/2")
    return False


def remove_dump_pipes(start: str) -> None:
    """Those of processes that have ended. interposer/native/faults/dumps.cpp names their
    folders."""
    import glob  # these two would slow the start of every Python under `run`
    import shutil

    for folder in glob.glob(f"{glob.escape(start)}.[0-9]*.*"):
        if not processes.is_alive(int(folder.split(".")[-2])):
            shutil.rmtree(folder, ignore_errors=True)


def read_events(data: bytes) -> list[Event]:
    events: list[Event] = []
    for line in data.splitlines():
        try:
            events.append(_decode(line))
        except msgspec.DecodeError:  # cut by `ulimit -f`
            events.append(Missed("a process made a report that cannot be read"))
    return events
