"""An HC_CHECK has failed, or a call of a host function. The kernel went on."""

import shlex

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (failure := failures.kernel_failure(run, "check", "call_failed")):
        return None
    what = "a failed check" if failure.kind == "check" else "a failed host call"
    advice = f"`hostcall errors {shlex.quote(run.name)} --json` has the values of its first threads"
    return failures.of_kernel(run, failure, what, advice)
