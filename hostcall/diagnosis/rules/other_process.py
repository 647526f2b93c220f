"""Memory has run out because other processes hold much of the card."""

from hostcall.diagnosis import shortages
from hostcall.diagnosis.finding import Finding
from hostcall.facts.run import Run
from hostcall.facts.shortage import OtherProcess
from hostcall.wording.text import size

_MOST_SHOWN = 4


def rule(run: Run) -> Finding | None:
    if not (found := shortages.failed(run)) or not shortages.is_crowded(shortage := found[1]):
        return None
    failure = found[0]
    because = f"other processes hold about {size(shortage.outside_bytes)} of the card, "
    because += f"which leaves this one {size(shortage.capacity)}"
    ranks = {job.info.pid: job for job in run.jobs if job.host == failure.host}
    evidence = [
        _about(each, run.name_of(ranks[each.pid]) if each.pid in ranks else None)
        for each in shortage.processes[:_MOST_SHOWN]
    ]
    advice = "end those processes, or choose another GPU with CUDA_VISIBLE_DEVICES"
    if any(each.pid in ranks for each in shortage.processes[:1]):
        advice = "give each of this run's processes a GPU of its own, as with set_device"
    evidence += ["one of those may be this process"] * (shortage.may_list_itself and bool(evidence))
    evidence = evidence or ["NVML does not show them to this process: try nvidia-smi on the host"]
    return shortages.of(run, failure, "other_process", advice, because, (), evidence)


def _about(process: OtherProcess, of_run: str | None) -> str:
    who = ", ".join(filter(None, [f"process {process.pid}", process.name, of_run]))
    return f"{who}: {size(process.bytes) if process.bytes is not None else 'an unknown amount'}"
