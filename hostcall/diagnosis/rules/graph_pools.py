"""Memory has run out because captured graphs keep private pools, which nothing else may use."""

from hostcall.diagnosis import shortages
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.run import Run
from hostcall.facts.shortage import Captures
from hostcall.facts.stacks import origin
from hostcall.wording.text import counted, listed, size


def rule(run: Run) -> Finding | None:
    if not (found := shortages.failed(run)):
        return None
    failure, shortage = found
    unused = sum(each.unused_bytes for each in shortage.captures)
    if unused < shortage.unused_bytes or not shortages.accounts_for(shortage, unused):
        return None
    first, count = shortage.captures[0], sum(len(each.sizes) for each in shortage.captures)
    total = size(sum(sum(each.sizes) for each in shortage.captures))
    because = f"the private pools of {counted(count, 'graph')} hold {total}, the largest part from "
    because += f"{origin(first.stack)}, and no tensor uses {size(unused)} of that"
    advice = (
        "give the captures one `pool=`, if they lack it, and begin with the largest, or keep fewer"
    )
    if count == 1:
        advice = "a graph keeps all that its step has needed: capture less, or delete it when done"
    places = place_in(first.stack, "captured at", run.job_of(failure))
    evidence = [*map(_about, shortage.captures[:4])]
    return shortages.of(run, failure, "graph_pools", advice, because, places, evidence)


def _about(captures: Captures) -> str:
    sizes = listed([*map(size, captures.sizes)])
    return f"{counted(len(captures.sizes), 'capture')} at {origin(captures.stack)} took {sizes}"
