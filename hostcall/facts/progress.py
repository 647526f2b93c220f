"""How far a job's GPU has come: the launch that each stream is at, and where its warps are."""

from hostcall.facts.launches import Candidate, LaunchState
from hostcall.facts.rows import Row, WarpId
from hostcall.facts.stacks import Frame
from hostcall.wording.kernel_names import short_name


class Stream(Row, kw_only=True, tag=True):
    """A busy stream and its first unfinished launch. For an idle GPU, the last launch of all."""

    stream: int
    state: LaunchState
    age: float  # seconds since it last moved, until now or the job's end
    kernel: str | None
    launch_number: int | None
    stack: list[Frame]  # the host's
    candidates: list[Candidate] = []  # if it is one of several launches
    queued: int = 0  # launches behind it
    next_kernel: str | None = None  # the first of those
    is_collective: bool = False  # it is a kernel of NCCL's, or a replay that has one
    host_stack: list[Frame] = []  # where the main thread is, or last was, while it stands

    def __str__(self) -> str:
        """Its launch."""
        if len(self.candidates) == 1:
            return str(self.candidates[0])
        kernel = f", {short_name(self.kernel)}" if self.kernel else ""
        if self.launch_number is not None:
            return f"launch {self.launch_number:,}{kernel}"
        return f"one of {len(self.candidates):,} launches{kernel}"


class Warps(Row, kw_only=True):
    """The warps that are at one line of a kernel."""

    kernel: str | None
    file: str | None
    line: int | None
    count: int
    age: float  # seconds since the earliest of them got there, until now or the job's end
    samples: list[WarpId]

    def order(self) -> tuple[int, float]:
        """The smallest and oldest group is the likeliest to be stuck."""
        return self.count, -self.age


class MarkedWarps(Warps, kw_only=True, tag=True):
    """Those whose latest call of hc::mark is the same."""

    label: str
    value: int
    trouble: str | None = None  # why some of them may have ended


class WaitingWarps(Warps, kw_only=True, tag=True):
    """Those that wait for a host function."""

    label = "hc::call"


class StoppedWarps(Warps, kw_only=True):
    """Those that `hostcall where --stop` found there. With none anywhere, one row has no warps."""

    label = "hc::stopped"

    device_stack: list[Frame]
    launch: Stream | None  # if only one can be theirs
    trouble: str | None  # why they have no line
