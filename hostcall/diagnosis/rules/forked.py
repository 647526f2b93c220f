"""A process has used CUDA, which its parent had started before it forked."""

from hostcall.diagnosis.driver_findings import driver_error, finding_for
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.run import Run
from hostcall.facts.stacks import called_within, origin


def rule(run: Run) -> Finding | None:
    if not (error := driver_error(run, "forked")):
        return None
    advice = "fork before that line, or have the child call exec"
    if any(frame.file.endswith(".py") or frame.file == "<string>" for frame in error.stack):
        advice = 'start workers with multiprocessing.get_context("spawn"), or fork before that line'
    finding = finding_for(run, error, "a process cannot use CUDA", "it failed at", advice)
    finding.verdict += f" at {origin(error.started_at)}"
    finding.extent = ""
    finding.places[:0] = place_in(error.started_at, "CUDA was started at", run.job_of(error))
    if called := called_within(error.started_at):
        finding.evidence.append(f"CUDA was started by {called}")
    if error.function:
        finding.evidence.append(f"in the child, {error.function} returned {error.error}")
    finding.evidence.append(
        "even counting the GPUs starts CUDA, and no forked child can use it then"
    )
    return finding
