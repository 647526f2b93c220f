"""What the rules for running out of memory have in common.

Nearly any unused memory would have made room for the last small block. So a cause must also account
for a good share of what the program could have had.
"""

from collections.abc import Sequence

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Evidence, Finding, Place
from hostcall.facts.failures import FailedAllocation
from hostcall.facts.run import Run
from hostcall.facts.shortage import Enlargement, Growth, Shortage
from hostcall.facts.stacks import origin
from hostcall.wording.text import counted, size

_SHOWN_LINES = 4
_LARGE_SHARE = 0.25


def failed(run: Run) -> tuple[FailedAllocation, Shortage] | None:
    """If that is the failure to explain, and it is about the card."""
    failure = run.failure
    is_short = isinstance(failure, FailedAllocation) and failure.shortage
    return (failure, failure.shortage) if is_short else None  # type: ignore[return-value,union-attr]


def lacking(shortage: Shortage) -> int:
    return max(shortage.needed_bytes - shortage.room, 0)


def accounts_for(shortage: Shortage, unused: int) -> bool:
    """Whether so many bytes that the program holds and does not use are the cause. Beside another
    process, so little may be left to it that any pool wastes a quarter."""
    share = _LARGE_SHARE * (2 if is_crowded(shortage) else 1)
    return unused >= max(lacking(shortage), share * shortage.capacity, shortage.grown_bytes, 1)


def is_crowded(shortage: Shortage) -> bool:
    others = shortage.outside_bytes
    return others >= max(lacking(shortage), _LARGE_SHARE * (others + shortage.capacity), 1)


def of(
    run: Run,
    failure: FailedAllocation,
    cause: str | None,
    next: str,
    because: str = "",
    places: Sequence[Place] = (),
    evidence: Sequence[str] = (),
) -> Finding:
    """If it is `because` of other `places`, those lead, and the call that has failed follows."""
    finding = failures.of_call(run, failure, "asked for at", next)
    finding.cause = cause
    if because:
        finding.verdict = f"out of memory: {because}"
        finding.places = [*places, *finding.places[:1]]
    finding.evidence += [*evidence, *[f"there was {failure.message}"] * bool(because)]
    finding.evidence += _holders(failure)
    return finding


def about_growth(growth: Growth) -> str:
    steps = f"in {counted(growth.blocks, 'block')}"
    if growth.steps:
        steps = (
            f"by {size(growth.bytes // growth.steps)} in each of {counted(growth.steps, 'step')}"
        )
    return f"{growth.line or origin(growth.stack)} has grown to {size(growth.bytes)}, {steps}"


def about_enlargement(line: Enlargement) -> str:
    earlier = f"no more than {size(line.earlier)} in recent steps"
    return f"{origin(line.stack)} needs {size(line.size)} now, and {earlier}"


def _holders(failure: FailedAllocation) -> list[Evidence]:
    lines = [row for row in failure.held if row.owner == "user"]
    shown = sorted(lines, key=lambda row: not row.name)[:_SHOWN_LINES]
    rest = sum(row.bytes for row in lines) - sum(row.bytes for row in shown)
    is_limited = failure.shortage and failure.shortage.is_limited
    others = (
        row
        for row in failure.held
        if row.owner != "user"
        and row.bytes
        and not (is_limited and row.owner in ("rest", "hostcall"))
    )
    return [*shown, *([f"{size(rest)} from other lines"] if rest else []), *others]
