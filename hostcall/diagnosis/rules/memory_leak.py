"""Memory has run out because a line of a loop keeps blocks from every step."""

from hostcall.diagnosis import shortages
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.run import Run
from hostcall.facts.shortage import Growth, Shortage
from hostcall.facts.stacks import called_within, own_frames
from hostcall.wording.text import counted

_PLAIN_SHARE = 0.3  # from which it is the cause, even if the last step has asked for something new


def rule(run: Run) -> Finding | None:
    if not (found := shortages.failed(run)) or not _is_cause(shortage := found[1]):
        return None
    failure, (first, *others) = found[0], shortage.growths
    because = f"a leak at {shortages.about_growth(first)}"
    at = first.stack.index(first.line) if first.line in first.stack else 0
    places = place_in(first.stack[at:], "what grows is from", run.job_of(failure))
    evidence = [*filter(None, [_holder(first)])]
    inner = own_frames(first.stack[:at])
    if made_by := str(inner[0]) if inner else called_within(first.stack):
        evidence.append(f"the largest part of what grows is made by {made_by}")
    evidence += (
        f"{shortages.about_growth(each)} too" for each in others if 10 * each.bytes >= first.bytes
    )
    return shortages.of(run, failure, "leak", _advice(shortage), because, places, evidence)


def _is_cause(shortage: Shortage) -> bool:
    grown = shortage.grown_bytes
    if not grown or grown < shortages.lacking(shortage):
        return False
    if grown < 2 * shortage.enlarged_bytes:
        return False
    is_large = grown >= _PLAIN_SHARE * shortage.capacity
    # A step that is like the earlier ones would fit but for what has grown, however little that is.
    is_usual = shortage.has_come_here_before and grown >= 2 * shortage.needed_bytes
    return is_large or (shortage.growths[0].is_sure and is_usual)


def _holder(growth: Growth) -> str | None:
    if not (holder := growth.holder):
        return None
    name = f"`{holder.name}`" + f" in {holder.function}" * (holder.function != "<module>")
    if holder.uses:
        return f"{name} has an autograd graph that goes back through many steps"
    return (
        f"{name} holds {counted(holder.items, 'item')}" + ", with their graphs" * holder.has_graphs
    )


def _advice(shortage: Shortage) -> str:
    holder = shortage.growths[0].holder
    if holder and (holder.has_graphs or holder.uses):
        return (
            f"give `{holder.name}` a result's .detach(), or its .item(), so that its graph can go"
        )
    if holder:
        return f"keep less in `{holder.name}`, or move it to the host: a view keeps its whole block"
    if shortage.pool:
        return "drop the references to what that line makes: a view or a graph keeps all of it"
    return "free what that line allocates"
