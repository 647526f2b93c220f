"""The driver has refused a cudaFree."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.failures import FailedFree
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not isinstance(run.failure, FailedFree):
        return None
    advice = "free each block once, by the address and with the call that its allocation gave"
    return failures.of_call(run, run.failure, "freed at", advice)
