"""Ranks wait in a collective, and none of those that are known holds them up."""

from hostcall.diagnosis.finding import Finding
from hostcall.diagnosis.hangs import findings, ranks, standstill
from hostcall.facts.run import Run
from hostcall.wording.text import duration


def rule(run: Run) -> Finding | None:
    if not ((found := standstill.of_run(run)) and (waiting := found.at("collective"))):
        return None
    first, seconds = waiting[0], duration(min(each.seconds for each in waiting))
    is_alike = len(ranks.grouped(waiting)) == 1
    what = f"{first.kind}{findings.at(first.stack)}" if is_alike else "collectives"
    waited = f"{findings.verb(found, waiting, 'have')} waited {seconds} in {what}"
    verdict = f"{findings.who(found, waiting)} {waited}"
    if ranks.missing(run) or not waiting[1:]:
        verdict += ", for a rank that is not seen there"
        advice = findings.asking_all_hosts(found)
    else:
        verdict += ", and none stands out"
        advice = "compare the sizes that the ranks pass, and see the network with NCCL_DEBUG=INFO"
    finding = findings.of(found, waiting, verdict, None, advice)
    finding.job = None
    return finding
