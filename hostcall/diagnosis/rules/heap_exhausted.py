"""A kernel's malloc has returned null."""

import shlex

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (failure := failures.kernel_failure(run, "out_of_memory")):
        return None
    advice = f"`hostcall leaks {shlex.quote(run.name)}` shows which lines hold the heap"
    return failures.of_kernel(run, failure, "out of memory", advice)
