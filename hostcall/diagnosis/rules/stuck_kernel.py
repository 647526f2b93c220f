"""A launch has not ended, or has not begun, for a long time."""

import shlex

from hostcall.diagnosis.finding import Finding
from hostcall.diagnosis.hangs import findings, ranks
from hostcall.diagnosis.hangs.positions import Position
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (held := ranks.held_up(run)):
        return None
    found, late, others = held
    stuck = late or found.at("kernel")
    if (
        not stuck
        or any(each.state != "kernel" for each in stuck)
        or not (stream := stuck[0].stream)
    ):
        return None
    verdict = findings.of_launch(stream, found.time is not None, stuck[0].seconds)
    if stuck[1:]:
        stand = f"{findings.who(found, stuck)} {findings.verb(found, stuck, 'be')} in kernels"
        verdict = f"{stand} that do not end. In {run.name_of(stuck[0].job)}, {verdict}"
    elif run.jobs[1:]:
        verdict = f"{run.name_of(stuck[0].job)}: {verdict}"
    if others:
        verdict += findings.others_wait(found, stuck, others)
    if stream.state == "queued":
        advice = "see what its stream waits for: another stream's event, or a host function"
        return findings.of(found, stuck, verdict, None, advice)
    return findings.of(found, stuck, verdict, "kernel_stuck", _advice(run, stuck[0]))


def _advice(run: Run, stuck: Position) -> str:
    stop = f"`hostcall where {shlex.quote(run.name)} --stop` shows the line of each warp"
    if not stuck.job.exact:
        return f"under `hostcall run --exact`, {stop}"
    return stop if stuck.job.is_running else f"while it hangs, {stop}"
