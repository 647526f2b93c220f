"""Doing hostcall's work in a program that must go on whatever happens."""

import contextlib
from collections.abc import Iterator

from hostcall.wire.jobs import runs


@contextlib.contextmanager
def attempt(framework: str, what: str) -> Iterator[None]:
    """Whatever goes wrong in here is reported as `what` not being instrumented, and goes no
    further."""
    try:
        yield
    except Exception as error:
        runs.report(runs.Missed(f"{what} of {framework}: {reason_for(error)}"))


def reason_for(error: Exception) -> str:
    """The line of its message that says most."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "error" in line), lines[0])[:500]
