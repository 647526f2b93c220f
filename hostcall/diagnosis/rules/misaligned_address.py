"""A kernel has used an address that is no multiple of the size of its access."""

from hostcall.diagnosis import accesses, failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run
from hostcall.wording.text import counted


def rule(run: Run) -> Finding | None:
    fault = failures.kernel_failure(run, "fault")
    if not fault or not (fault.cause == "misaligned_address" or fault.violation == "misaligned"):
        return None
    address, reason = fault.address, ""
    block = address.block if address else None
    advice = "check the kernel's casts to wider types: an address must be a multiple of their size"
    if argument := next(accesses.flawed(fault, "misaligned"), None):
        value, block = argument.address, argument.block
        reason = f"{accesses.named(argument)} is aligned to only {counted(value & -value, 'byte')}"
        if argument.offset:
            reason += f", since it points {counted(argument.offset, 'byte')} into its block"
        advice = (
            "pass an aligned copy in place of that view, or have the kernel use narrower accesses"
        )
    elif address and address.exact and address.value:
        aligned = counted(address.value & -address.value, "byte")
        reason = f"it used an address in {address.space} memory that is aligned to only {aligned}"
    if not argument:
        advice = failures.toward_line(run, fault, advice)
    finding = failures.of_fault(run, fault, "a misaligned address", advice)
    finding.cause, finding.private.reason = "misaligned_address", reason
    accesses.add_lines_of(finding, run.job_of(fault), block)
    return finding
