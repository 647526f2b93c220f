"""What a rule makes of a run's facts."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from hostcall.facts.accesses import Address, Argument
from hostcall.facts.failures import Failure
from hostcall.facts.memory import Holding
from hostcall.facts.run import JobFacts
from hostcall.facts.stacks import Frame, users_frames

Kind = Literal["error", "hang", "failed", "lost", "leak", "incomplete", "unwatched", "none"]

# Facts are kept as they are, so that a renderer can choose among them. `str` words each.
Evidence = str | Holding

_MOST_LINES = 4  # of the user's, in one stack


@dataclass
class Place:
    """A line of the user's. The renderer quotes it, if the file is still the one that ran."""

    role: str  # such as "launched at"
    job: JobFacts
    file: str
    line: int | None
    function: str = ""


class ThreadStack(msgspec.Struct):
    """Where a thread of a job that hangs is."""

    rank: int | None
    name: str
    stack: list[Frame]
    native: list[Frame]  # within the innermost of Python's


@dataclass
class Private:
    """What a finding tells of the program's own data. Whoever may read the job sees it. The journal
    and the metrics have other readers, and never get it."""

    reason: str = ""  # which those who may read it see in place of the failure's message
    verdict: str = ""  # a cause in the user's terms, which they see before the finding's own
    evidence: list[str] = field(default_factory=list)
    address: Address | None = None
    arguments: list[Argument] = field(default_factory=list)


@dataclass(kw_only=True)
class Finding:
    """A cause in the user's terms, the user's lines, what supports it, and what to try next."""

    kind: Kind
    verdict: str  # it has several lines only if a kernel's own message has
    next: str
    cause: str | None = None  # a name for programs, such as "illegal_address"
    job: JobFacts | None = None  # the one to blame
    failure: Failure | None = None  # that it explains
    extent: str = ""  # how much has failed, such as "32 threads"
    kernel: str | None = None
    launch_number: int | None = None
    stack: list[Frame] = field(default_factory=list)  # the host's
    places: list[Place] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    threads: list[ThreadStack] = field(default_factory=list)
    private: Private = field(default_factory=Private)


def place_in(stack: list[Frame], role: str, job: JobFacts) -> list[Place]:
    """The user's line in a host stack, if that has any, and then the user's lines that led to it,
    since the innermost is often a wrapper."""
    return [
        Place("called from" if depth else role, job, frame.file, frame.line, frame.function)
        for depth, frame in enumerate(users_frames(stack)[:_MOST_LINES])
    ]
