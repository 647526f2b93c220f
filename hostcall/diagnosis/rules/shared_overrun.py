"""A kernel has used an address outside its block's shared memory."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run
from hostcall.wording.text import counted


def rule(run: Run) -> Finding | None:
    fault = failures.kernel_failure(run, "fault")
    if not fault or not fault.report or fault.violation != "shared_range":
        return None
    advice = (
        "check the indices into shared arrays, and that the launch asks for enough dynamic shared "
        "memory, which it gives in bytes"
    )
    finding = failures.of_fault(run, fault, "an overrun of shared memory", advice)
    finding.cause = "illegal_address"
    if (held := fault.report.shared_bytes) is not None:
        finding.private.reason = f"each block of the launch has {counted(held, 'byte')} of it"
    return finding
