"""From the facts of a run to a Finding. Nothing here asks the daemon, reads a file or prints.

docs/internals/diagnosis.md follows a fault through it.
"""

from hostcall.diagnosis import context, rules
from hostcall.diagnosis.finding import Finding
from hostcall.facts.failures import Failure
from hostcall.facts.run import Run


def diagnose(run: Run, about: Failure | None = None) -> Finding:
    """What went wrong first, or else that failure, with what became of the rest of the run."""
    finding = explain(run, about) if about else _first_finding(run)
    context.add(finding, run, explain)
    return finding


def explain(run: Run, failure: Failure) -> Finding:
    """One of the run's failures, by itself."""
    return _first_finding(run.with_failures([failure]))


def explain_hang(run: Run) -> Finding | None:
    """If the run stands still or did, whatever its errors are."""
    finding = _first_finding(run.with_failures([]))
    return finding if finding.kind == "hang" else None


def _first_finding(run: Run) -> Finding:
    return next(finding for rule in rules.in_order() if (finding := rule(run)))
