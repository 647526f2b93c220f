"""Failures, streams and warps as the flat rows that `--json`, `Client` and `Job` give to programs.

hostcall's own code reads the facts that they are made from.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from hostcall import diagnosis
from hostcall.facts.accesses import Address, Argument
from hostcall.facts.driver_errors import DriverError
from hostcall.facts.failures import Failure, KernelFailure
from hostcall.facts.launches import Candidate, LaunchState
from hostcall.facts.memory import Block, Holding, Memory
from hostcall.facts.progress import MarkedWarps, StoppedWarps, Stream, WaitingWarps
from hostcall.facts.rows import Row, ThreadId, WarpId
from hostcall.facts.run import Run
from hostcall.facts.stacks import Frame, users_frame
from hostcall.views import screen
from hostcall.wire.queries import memory_kinds


class Parameter(msgspec.Struct):
    """One of an error's `arguments` that points into a block."""

    offset: int  # in the arguments' bytes
    address: int
    block: Block
    argument: int | None = None


class ErrorGroup(Row, kw_only=True):
    """A row of `hostcall errors`. `str` gives it as a line for people."""

    kind: str
    kernel: str | None
    file: str | None
    line: int | None
    message: str
    count: int
    threads: list[ThreadId]
    messages: list[str]
    time: float | None
    launch: int | None
    launch_number: int | None = None
    stack: list[Frame] = []
    candidates: list[Candidate] = []
    certain: bool = False
    cause: str | None = None
    exception: str | None = None
    device_stack: list[Frame] = []
    trouble: str | None = None
    parameters: list[Parameter] = []
    memory: Memory | None = None
    asked_bytes: int | None = None
    free_bytes: int | None = None
    held: list[Holding] = []
    verdict: str = ""
    address: Address | None = None
    arguments: list[Argument] = []

    def __str__(self) -> str:
        return self.verdict


class Marker(Row, kw_only=True):
    """A row of `hostcall where`."""

    marker: str
    value: int | None
    kernel: str | None
    file: str | None
    line: int | None
    warps: int
    age: float
    samples: list[WarpId]
    launch_number: int | None = None
    stack: list[Frame] = []
    queued: int | None = None
    next_kernel: str | None = None
    stream: int | None = None
    state: LaunchState | None = None
    candidates: list[Candidate] = []
    device_stack: list[Frame] = []
    trouble: str | None = None
    host_stack: list[Frame] = []

    def order(self) -> tuple[int, float]:
        return self.warps, -self.age


def chosen_failures(run: Run, memory: str | None) -> Sequence[Failure]:
    """Any choice but the heap alone has the host's failed allocations and frees too."""
    return run.failures_but_allocations if memory_kinds.shown(memory) == ("heap",) else run.failures


def of_failures(run: Run, memory: str | None) -> list[ErrorGroup]:
    return [_of_failure(run, each) for each in chosen_failures(run, memory)]


def of_progress(
    streams: Iterable[Stream], warps: Iterable[MarkedWarps | WaitingWarps | StoppedWarps]
) -> list[Marker]:
    return [*map(_of_stream, streams), *(_of_warps(each) for each in warps if each.count)]


def _of_failure(run: Run, failure: Failure) -> ErrorGroup:
    fields = _shared(failure, ErrorGroup)
    fields["verdict"] = screen.headline(diagnosis.explain(run, failure))
    if not isinstance(failure, KernelFailure):
        fields |= _users_line(failure.stack) | {"kernel": failure.get("kernel")}
        if isinstance(failure, DriverError):
            fields.update(cause=failure.cause, certain=failure.kernel is not None)
        return ErrorGroup(**fields, threads=[], messages=[], launch=None)
    launch = failure.launch
    fields.update(_shared(launch, ErrorGroup), launch=failure.grid_id)
    row = ErrorGroup(**fields)
    row.launch_number, row.certain = launch.number, failure.kernel is not None
    if dump := failure.dump:
        row.exception, row.device_stack = dump.exception, dump.stack
        row.trouble = dump.trouble or launch.trouble
    in_order = sorted(failure.arguments, key=lambda each: each.position)
    row.parameters = [
        Parameter(e.position, e.address, e.block, e.index) for e in in_order if e.block
    ]
    return row


def _of_stream(stream: Stream) -> Marker:
    fields = _shared(stream, Marker) | _users_line(stream.stack)
    return Marker(**fields, marker="hc::launch", value=None, warps=0, samples=[])


def _of_warps(warps: MarkedWarps | WaitingWarps | StoppedWarps) -> Marker:
    fields = _shared(warps, Marker)
    fields.setdefault("value", None)
    row = Marker(**fields, marker=warps.label, warps=warps.count)
    if isinstance(warps, StoppedWarps) and warps.launch:
        row.launch_number, row.stack = warps.launch.launch_number, warps.launch.stack
    return row


def _shared(fact: msgspec.Struct, row: type[Row]) -> dict[str, Any]:
    """The fact's fields that the row has under the same name."""
    fields = msgspec.structs.asdict(fact)
    return {name: fields[name] for name in row.__struct_fields__ if name in fields}


def _users_line(stack: list[Frame]) -> dict[str, Any]:
    frame = users_frame(stack)
    return {"file": frame and frame.file, "line": frame and frame.line}
