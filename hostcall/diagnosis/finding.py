"""What a rule makes of a run's facts."""

from dataclasses import dataclass, field
from typing import Literal

from hostcall.facts.failures import Failure, Parameter
from hostcall.facts.memory import Holding
from hostcall.facts.run import JobFacts
from hostcall.facts.stacks import Frame, users_frame

Kind = Literal["error", "hang", "failed", "lost", "leak", "incomplete", "unwatched", "none"]

# Facts are kept as they are, so that a renderer can choose among them. `str` words each.
Evidence = str | Parameter | Holding


@dataclass
class Place:
    """A line of the user's. The renderer quotes it, if the file is still the one that ran."""

    role: str  # such as "launched at"
    job: JobFacts
    file: str
    line: int | None
    function: str = ""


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


def place_in(stack: list[Frame], role: str, job: JobFacts) -> list[Place]:
    """The user's line in a host stack, if that has any."""
    frame = users_frame(stack)
    return [Place(role, job, frame.file, frame.line, frame.function)] if frame else []
