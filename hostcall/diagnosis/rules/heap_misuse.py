"""A kernel has freed a block twice, or a pointer that is no block."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (failure := failures.kernel_failure(run, "double_free", "invalid_free")):
        return None
    what = "a double free" if failure.kind == "double_free" else "an invalid free"
    advice = "free each block once, from one thread, by the pointer that malloc gave"
    return failures.of_kernel(run, failure, what, advice)
