"""A program or a library has no code that this GPU and its driver can run."""

from hostcall.diagnosis.driver_findings import driver_error, finding_for
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run
from hostcall.facts.stacks import origin
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import listed


def rule(run: Run) -> Finding | None:
    if not (error := driver_error(run, "no_kernel_image")):
        return None
    target = f"sm_{error.architecture}" if error.architecture else "native"
    gpu = f"this GPU, which is {target}" if error.architecture else "this GPU"
    whose = short_name(error.kernel) if error.kernel else "an image"
    advice = f"build it with -arch={target}, or install a build that has code for this GPU"
    if "PTX_VERSION" in error.error:
        advice = f"its PTX is newer than the driver: update the driver, or {advice}"
    what = f"{whose} at {origin(error.stack)} has no code for {gpu}"
    finding = finding_for(run, error, what, "launched at" if error.asked else "needed at", advice)
    if error.built_for:
        finding.evidence.append(f"it was built only for {listed(error.built_for)}")
    return finding
