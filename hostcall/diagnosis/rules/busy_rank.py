"""Some ranks wait in a collective, while another goes on with its own work on the GPU."""

from hostcall.diagnosis.finding import Finding
from hostcall.diagnosis.hangs import findings, ranks
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    if not (held := ranks.held_up(run)):
        return None
    found, late, others = held
    if not (busy := [each for each in late if each.state == "moving"]):
        return None
    stack = busy[0].job.streams[0].stack
    launching = f"{findings.verb(found, busy, 'be')} still launching kernels{findings.at(stack)}"
    verdict = f"{findings.who(found, busy)} {launching}{findings.others_wait(found, busy, others)}"
    advice = "share that work among the ranks, or give their group a longer timeout"
    finding = findings.of(found, [*dict.fromkeys([*busy, *late])], verdict, None, advice)
    finding.stack = stack
    return finding
