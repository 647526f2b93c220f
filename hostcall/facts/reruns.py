"""What became of a fault's candidates when a second process ran them again."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

import msgspec

MOST_CHARACTERS = 300  # of a reason

# `same_fault` has the fault's error, and its page or address if the driver gave one.
Outcome = Literal["same_fault", "other_fault", "clean", "not_run"]


class Trial(msgspec.Struct):
    """One candidate, run alone on copies of the memory as the fault left it."""

    number: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]  # of the launch, or a graph's first
    outcome: Outcome
    reason: Annotated[str, msgspec.Meta(max_length=MOST_CHARACTERS)] = ""  # why it was not run
    # With the same fault, which of its kernels gave it, from 0, if the later ones ran to their end.
    kernel: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None


def chosen(trials: Sequence[Trial], candidates: Collection[int]) -> Trial | None:
    """The one candidate that gave the same fault, if every other ran to its end. A different fault
    clears no candidate, since memory that was not copied can stop it before its real one."""
    if sorted(each.number for each in trials) != sorted(candidates):
        return None
    left = [each for each in trials if each.outcome != "clean"]
    return left[0] if len(left) == 1 and left[0].outcome == "same_fault" else None
