"""A kernel has done something else that the GPU does not allow, such as a trap."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run

_WORDS: dict[str | None, str] = {
    "illegal_instruction": "an illegal instruction",
    "invalid_address_space": "an address in the wrong kind of memory",
    "launch_failed": "a trap, or another failure that CUDA does not name,",
    "hardware_stack_error": "an error of the stack",
}


def rule(run: Run) -> Finding | None:
    if not (fault := failures.kernel_failure(run, "fault")):
        return None
    what = (fault.dump and fault.dump.exception) or _WORDS.get(fault.cause, "a fault")
    advice = failures.toward_line(run, fault, "check what the kernel does with these arguments")
    return failures.of_fault(run, fault, what, advice)
