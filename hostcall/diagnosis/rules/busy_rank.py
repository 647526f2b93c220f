"""Some ranks wait in a collective, while another goes on with its own work on the GPU."""

from hostcall.diagnosis.finding import Finding
from hostcall.diagnosis.hangs import findings, ranks, standstill
from hostcall.facts.run import Run


def rule(run: Run) -> Finding | None:
    late, others = ranks.holding_up(found) if (found := standstill.of_run(run)) else ([], [])
    if not (found and (busy := [each for each in late if each.state == "moving"])):
        return None
    stack = busy[0].job.streams[0].stack
    launching = f"{findings.verb(found, busy, 'be')} still launching kernels{findings.at(stack)}"
    verdict = f"{findings.who(found, busy)} {launching}{findings.others_wait(found, busy, others)}"
    advice = "share that work among the ranks, or give their group a longer timeout"
    finding = findings.of(found, [*dict.fromkeys([*busy, *late])], verdict, None, advice)
    finding.stack = stack
    return finding
