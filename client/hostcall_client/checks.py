"""Whether a check passes: for `errors`, `leaks` and `run` with `--check`, and for pytest."""

import msgspec

from hostcall.facts.memory import Leak

PASSED, FOUND, UNKNOWN = range(3)  # the exit statuses of --check

_NOT_INSTRUMENTED = "nothing was instrumented"


def is_leak(row: Leak) -> bool:
    """Whether a check fails on it. A healthy program holds its weights in a pool until the end."""
    return row.exact and (row.memory != "pool" or row.trend == "growing")


class Check(msgspec.Struct, kw_only=True):
    """What a search for errors or leaks came to, and how much it could see.

    Finding nothing is a pass only if nothing can have gone unseen. A caller leaves out the facts
    that its check does not depend on.
    """

    found: bool = False  # something that is certainly wrong
    complete: bool = True  # no record is missing
    missed: bool = False  # some kernel could not be instrumented
    unwatched: str | None = None  # why some memory that is judged is not tracked
    running: bool = False  # some job may yet report more
    instrumented: bool = True  # at least one site was
    allow_empty: bool = False  # the user accepts that none was

    def status(self) -> int:
        if self.found:
            return FOUND
        return UNKNOWN if self.incomplete_reason() else PASSED

    def incomplete_reason(self) -> str | None:
        """Why there may be more than was found."""
        if self.missed:
            return "not every kernel was instrumented"
        if self.unwatched:
            return self.unwatched
        if not self.complete:
            return "some records are missing, so the result is not exact"
        if self.running:
            return "some of its processes are still running"
        if not self.instrumented and not self.allow_empty:
            return _NOT_INSTRUMENTED
        return None

    def cannot_tell(self, question: str) -> str:
        """The message for a status of UNKNOWN."""
        reason = self.incomplete_reason()
        hint = " (--allow-empty lets that pass)" if reason == _NOT_INSTRUMENTED else ""
        return f"cannot tell whether {question}: {reason}{hint}"
