"""What the rules for failed calls of the driver have in common."""

from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.driver_errors import DriverError, ErrorKind
from hostcall.facts.run import Run
from hostcall.facts.stacks import called_within
from hostcall.wording.text import counted, duration


def driver_error(run: Run, kind: ErrorKind) -> DriverError | None:
    """The failure to explain, if it is of that kind."""
    failure = run.failure
    return failure if isinstance(failure, DriverError) and failure.kind == kind else None


def finding_for(run: Run, error: DriverError, what: str, role: str, next: str) -> Finding:
    """`what` begins the verdict, and `role` is that of the line that made the call."""
    job = run.job_of(error)
    calls = f"{'at least ' * (not error.is_exact_count)}{counted(error.count, 'time')}"
    finding = Finding(
        kind="error",
        verdict=f"{what}: {error.message}",
        next=next,
        cause=error.cause,
        job=job,
        failure=error,
        extent=calls if error.count > 1 else "",
        kernel=error.kernel,
        stack=error.stack,
        places=place_in(error.stack, role, job),
    )
    if called := called_within(error.stack):
        finding.evidence.append(f"within that line, it is from {called}")
    if error.kind == "driver_error" and error.seconds_to_end is not None:
        finding.evidence.append(
            f"the program gave the GPU no more work, and failed {duration(error.seconds_to_end)} "
            "later; only its own messages can tell whether this was why"
        )
    return finding
