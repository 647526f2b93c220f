"""The driver has refused a launch, so its kernel has never run."""

from hostcall.diagnosis.driver_findings import driver_error, finding_for
from hostcall.diagnosis.finding import Finding
from hostcall.diagnosis.launch_limits import excesses, sizes_text
from hostcall.facts.run import Run
from hostcall.facts.stacks import origin
from hostcall.wording.kernel_names import short_name

_UNEXPLAINED = "see that the kernel, its stream and its arguments are valid, and of the current GPU"


def rule(run: Run) -> Finding | None:
    if not (error := driver_error(run, "refused_launch")) or not (asked := error.asked):
        return None
    found = excesses(asked, error.limits)
    kernel = short_name(error.kernel) if error.kernel else "a kernel"
    what = f"the driver refused the launch of {kernel} at {origin(error.stack)}"
    finding = finding_for(
        run, error, what, "launched at", found[0].remedy if found else _UNEXPLAINED
    )
    finding.evidence += [f"also, {each.said}" for each in found[1:]]
    finding.evidence.append(
        f"it asked for a grid of {sizes_text(asked.grid)}, blocks of {sizes_text(asked.block)} "
        f"and {asked.shared_bytes:,} bytes of dynamic shared memory, and got {error.error}"
    )
    if not error.is_fatal:
        finding.evidence.append(
            "the kernel did not run; in C++, only cudaGetLastError after the launch tells of that"
        )
    return finding
