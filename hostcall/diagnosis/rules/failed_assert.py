"""An assert has failed in a kernel, or an index of an hc::span is out of bounds."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (failure := failures.kernel_failure(run, "assert", "bounds")):
        return None
    advice = "check the values that this launch is given against the condition"
    return failures.of_assert(run, failure, advice)
