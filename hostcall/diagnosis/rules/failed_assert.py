"""An assert has failed in a kernel, or an index of an hc::span is out of bounds."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (failure := failures.kernel_failure(run, "assert", "bounds")):
        return None
    what = "a failed assert" if failure.kind == "assert" else "an index out of bounds"
    advice = "check the values that this launch is given against the condition"
    finding = failures.of_kernel(run, failure, what, advice)
    finding.cause = "assert"
    return finding
