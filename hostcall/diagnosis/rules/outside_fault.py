"""A fault that the hardware or the MPS server has caused. No launch is to blame."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.failures import OUTSIDE_CAUSES
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    fault = failures.kernel_failure(run, "fault")
    if not fault or fault.cause not in OUTSIDE_CAUSES:
        return None
    return Finding(
        kind="error",
        verdict=f"{OUTSIDE_CAUSES[fault.cause]}: {fault.message}",
        next="ask the machine's operator, or see `dmesg` and the log of MPS for that time",
        job=run.job_of(fault),
        failure=fault,
        evidence=[*filter(None, [fault.launch.trouble])],
    )
