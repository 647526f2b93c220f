"""Comparing what a refused copy or memset has asked for with the program's blocks."""

from collections.abc import Sequence

from hostcall.facts.driver_calls import Misfit, Span
from hostcall.facts.stacks import users_frames
from hostcall.interposer.companion.after_fault import address_space
from hostcall.interposer.companion.context_job import ContextJob

_MOST_CALLERS = 2  # of an allocation, whose own line is often in a wrapper


def misfit_of(spans: Sequence[Span], job: ContextJob) -> Misfit | None:
    space = address_space.now(job.device.index, job.device.pid)
    space.look_up(span.address for span in spans)
    misfits = filter(None, (_misfit(span, space, job) for span in spans))
    # The driver knows nothing of what a pool has freed, so any other flaw is the likelier reason.
    return min(misfits, key=lambda each: each.flaw == "freed", default=None)


def _misfit(span: Span, space: address_space.AddressSpace, job: ContextJob) -> Misfit | None:
    if span.size < 0:
        return Misfit("negative", span.role, span.size)
    relation, known, _ = space.meaning(span.address)
    if relation == "null":
        return Misfit("null", span.role, span.size)
    if relation == "host" and span.must_be_on_gpu:
        return Misfit("host", span.role, span.size)
    if not known or known.kind == "virtual":  # a copy may go on into the next mapping
        return None
    if relation != "freed" and span.address + span.size <= known.end:
        return None
    return Misfit(
        "freed" if relation == "freed" else "past_end",
        span.role,
        span.size,
        span.address - known.start,
        known.block.size,
        users_frames(job.frames.named(known.stack))[:_MOST_CALLERS],
    )
