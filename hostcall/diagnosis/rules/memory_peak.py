"""Memory has run out because one step needs more than there is."""

from hostcall.diagnosis import shortages
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.run import Run
from hostcall.facts.shortage import Shortage
from hostcall.facts.stacks import origin
from hostcall.wording.text import size

_SMALL_SHARE = 0.1  # of growth, that cannot be the cause
_STEADILY = 8  # times in a row


def rule(run: Run) -> Finding | None:
    if not (found := shortages.failed(run)) or not _is_cause(shortage := found[1]):
        return None
    failure, job = found[0], run.job_of(found[0])
    evidence = [*map(shortages.about_enlargement, shortage.enlargements[:2])]
    if shortage.could_never_fit:
        reason = f"that is more than all of the {size(shortage.capacity)} that the program can have"
        advice = "check the size that this line computes, or do its work in parts"
    elif shortage.enlargements:
        reason = "this step is larger than those before it"
        advice = "cap the size of a batch, or split the large ones"
    elif shortage.holds_more:
        reason = "this step holds more blocks from that line than any before it"
        advice = "cap the length of a sequence, or of whatever this step loops over"
    else:
        reason = "the program has not held this much before, and little of it is waste"
        advice = "use a smaller batch or model, a narrower type, or checkpoint the activations"
    if shortage.limit:
        advice += "; or raise the limit"
    finding = shortages.of(run, failure, "peak", advice, evidence=evidence)
    finding.verdict += f": {reason}"
    fullest = (row for row in failure.held if row.owner == "user" and row.stack)
    for row in [row for row in fullest if row.bytes > failure.asked_bytes][:1]:
        if origin(row.stack) != origin(failure.stack):
            finding.places += place_in(row.stack, "the largest part is from", job)[:1]
    return finding


def _is_cause(shortage: Shortage) -> bool:
    if shortage.could_never_fit:
        return True
    grown, more = shortage.grown_bytes, shortage.enlarged_bytes
    if not shortage.is_seen_inside or grown > max(_SMALL_SHARE * shortage.capacity, more / 2):
        return False
    if shortage.pool != "JAX" and shortages.accounts_for(shortage, shortage.unused_bytes):
        return False
    if shortage.enlargements:  # arrays that are made ever larger, as by `cat`, may be a leak
        return shortage.enlargements[0].times < _STEADILY
    is_new = shortage.newly_held_bytes - grown >= _SMALL_SHARE * shortage.capacity
    return is_new or shortage.holds_more or not shortage.has_come_here_before
