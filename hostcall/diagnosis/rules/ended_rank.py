"""A rank has failed, and the others have gone on waiting for it."""

from hostcall.diagnosis.finding import Finding, place_in
from hostcall.diagnosis.hangs import endings, findings, ranks
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (held := ranks.held_up(run)):
        return None
    found, late, others = held
    if not (late and late[0].state == "ended" and endings.has_failed(job := late[0].job)):
        return None
    stack = job.ending.stack if job.ending else []
    how = "ended abruptly" if job.info.state == "lost" else "exited with a failure"
    how = f"ended with an exception{findings.at(stack)}" if stack else how
    verdict = f"{run.name_of(job)} {how}{findings.others_wait(found, late, others)}"
    advice = "read that rank's own messages, and in `dmesg` whether the host's memory ran out"
    finding = findings.of(found, late, verdict, None, advice)
    finding.stack = stack
    finding.places[:0] = place_in(stack, "raised at", job)
    return finding
