"""A kernel has done something else that the GPU does not allow, such as a trap."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (fault := failures.kernel_failure(run, "fault")):
        return None
    advice = failures.toward_line(run, fault, "check what the kernel does with these arguments")
    return failures.of_fault(run, fault, failures.kind_of(fault), advice)
