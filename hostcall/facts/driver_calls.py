"""Calls of the driver that have failed, and what their process did next.

interposer/native/failed_calls writes the events. They are stored as notes, so a field may be added
with a default, and none may change. A name is bytes, since it need be no valid text.
"""

from typing import Annotated, Literal

import msgspec

from hostcall.facts.rows import Count
from hostcall.facts.stacks import Frame

_Word = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
Sizes = tuple[_Word, _Word, _Word]
RawStack = list[tuple[bytes, bytes, _Word, bool]]  # of RawFrame, in wire/layouts/texts.py


class Limits(msgspec.Struct, kw_only=True):
    """What the driver says of a GPU, and of a kernel on it. Zero is for what it has not said."""

    grid: Sizes = (0, 0, 0)
    block: Sizes = (0, 0, 0)
    threads: _Word = 0  # in a block, as are the next two
    registers: _Word = 0
    shared_bytes: _Word = 0  # for a kernel that has opted in
    kernel_threads: _Word = 0
    kernel_registers: _Word = 0  # of each thread
    kernel_static_bytes: _Word = 0  # of shared memory, as is the next
    kernel_dynamic_bytes: _Word | None = None
    kernel_cluster: Sizes = (0, 0, 0)  # if it was compiled for one size
    allows_large_clusters: bool = False
    resident_blocks: Count = 0  # of a cooperative launch, that the GPU can run at once


class AskedLaunch(msgspec.Struct):
    """What a launch has asked for."""

    signature: bytes  # of its kernel
    grid: Sizes
    block: Sizes
    shared_bytes: _Word
    cluster: Sizes | None = None
    is_cooperative: bool = False


class Span(msgspec.Struct):
    """Memory that a copy or a memset has asked for."""

    role: Literal["source", "destination"]
    address: int
    size: int  # read as signed
    must_be_on_gpu: bool


class Misfit(msgspec.Struct):
    """What is wrong with a span. The last three fields are of its block, if it has one."""

    flaw: Literal["negative", "past_end", "freed", "host", "null"]
    role: Literal["source", "destination"]
    size: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    offset: Count = 0
    block_bytes: Count = 0
    allocated_at: list[Frame] = []


class Event(msgspec.Struct, kw_only=True):
    """What all of them have."""

    pid: _Word
    time: Count  # Unix nanoseconds


class CallFailed(Event, kw_only=True, tag="failed_call"):
    """The first failure of a *site*, which is one function, status and stack of a process."""

    site: _Word
    function: bytes  # empty if a framework has refused, and has not asked the driver
    status: _Word
    error: bytes = b""  # the driver's name for that status, and its words
    meaning: bytes = b""
    stack: RawStack = []
    caller: bytes = b""  # the program or library that made the call, where that matters
    architecture: _Word = 0  # of the GPU, such as 90
    launch: AskedLaunch | None = None
    spans: list[Span] = []  # which are not stored
    misfit: Misfit | None = None  # the companion adds these three
    limits: Limits | None = None
    built_for: list[str] = []  # such as sm_75, if an image has no code for the GPU
    started_at: RawStack | None = None  # in the child of a fork, where its parent started CUDA


class FailedAgain(Event, kw_only=True, tag="failed_again"):
    """A site has failed `count` times by now."""

    site: _Word
    count: Count


class WentOn(Event, kw_only=True, tag="went_on"):
    """Since a failure, the driver has taken new work or the same call. A site's first failure is
    followed by one of these for each of the next few launches, and only those have a stack."""

    launch: AskedLaunch | None = None
    stack: RawStack | None = None


class Raised(Event, kw_only=True, tag="raised"):
    """A Python exception that nothing has caught. Its text is not kept, but only what it is of."""

    # `worker` is for one that has died, or has handed on an error of CUDA.
    topic: Literal["fork", "cuda", "worker", "other"]
    stack: RawStack
    started_at: RawStack | None = None  # where CUDA was started, if the process has forked since


class Exited(Event, kw_only=True, tag="exited"):
    """The end of a process whose calls have failed while it had no job."""

    status: _Word


CallEvent = CallFailed | FailedAgain | WentOn | Raised | Exited


def stacks_of(event: CallEvent) -> list[RawStack]:
    return [stack for name in ("stack", "started_at") if (stack := getattr(event, name, None))]
