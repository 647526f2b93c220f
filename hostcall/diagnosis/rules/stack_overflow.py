"""A thread has needed more stack than CUDA gives each, as deep recursion does."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run
from hostcall.wording.text import counted

_IN_A_DUMP = "an overflow of the stack"


def rule(run: Run) -> Finding | None:
    fault = failures.kernel_failure(run, "fault")
    in_dump = fault and fault.dump and fault.dump.exception == _IN_A_DUMP
    if not fault or not (in_dump or fault.violation == "stack_overflow"):
        return None
    advice = (
        "raise the limit with cudaDeviceSetLimit(cudaLimitStackSize, bytes) before the launch, or "
        "make the recursion less deep"
    )
    finding = failures.of_fault(run, fault, "a stack overflow", advice)
    finding.cause = "stack_overflow"
    if limit := fault.report and fault.report.stack_bytes:
        finding.private.reason = f"a thread needed more than its limit of {counted(limit, 'byte')}"
    return finding
