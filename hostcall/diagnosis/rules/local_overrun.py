"""A thread has used an address outside its own stack, which holds its local arrays."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    fault = failures.kernel_failure(run, "fault")
    if not fault or fault.violation != "local_range":
        return None
    advice = (
        "check the indices into the kernel's local arrays; if it recurses, raise cudaLimitStackSize"
    )
    finding = failures.of_fault(run, fault, "an access outside a thread's stack", advice)
    finding.cause = "illegal_address"
    return finding
