"""A kernel has written just outside a block from its malloc, which --heap-guard finds."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run
from hostcall.wording.text import counted


def rule(run: Run) -> Finding | None:
    if not (failure := failures.kernel_failure(run, "heap_overrun")):
        return None
    advice = "check the indices into the blocks that this line allocates, against their size"
    finding = failures.of_kernel(run, failure, "a heap overrun", advice)
    finding.extent = counted(failure.count, "block")  # its threads are only those that freed
    return finding
