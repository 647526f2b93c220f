"""What the rules for hangs have in common: whether a run stands still, and where."""

import itertools
import shlex
from collections.abc import Sequence

from hostcall.diagnosis.failures import add_candidates
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.progress import Stream
from hostcall.facts.run import STUCK_SECONDS, JobFacts, Run
from hostcall.facts.stacks import users_frame
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import counted, duration, listed, place


def stalled_jobs(run: Run) -> list[JobFacts]:
    """Those with a launch that stands. With none, the running jobs, if all have long been idle."""
    running = [job for job in run.jobs if job.streams and job.is_running]
    is_quiet = run.quiet_seconds >= STUCK_SECONDS
    return [job for job in run.jobs if job.stuck] or (running if is_quiet else [])


def is_collective(stream: Stream | None) -> bool:
    return bool(stream and stream.kernel and stream.kernel.startswith("nccl"))


def state_of(job: JobFacts) -> str:
    """What its GPU does, as a clause."""
    has, is_ = ("has", "is") if job.is_running else ("had", "was")
    if stream := job.idle_after:
        return f"the GPU {has} been idle for {duration(stream.age)}, since {_launch(stream)}"
    stream = job.stuck or job.streams[0]
    if stream.state == "queued":
        return f"{_launch(stream)} {has} waited {duration(stream.age)} for an event or the host"
    if stream.state == "running":
        return f"{_launch(stream)} {has} run for {duration(stream.age)}"
    return f"{_launch(stream)} {is_} not known to be done after {duration(stream.age)}"


def of_stall(run: Run, job: JobFacts, verdict: str) -> Finding:
    """With the launch that `job` stands at, or else its last."""
    stream = job.stuck or job.streams[0]
    role = "launched at" if job.stuck else "its last launch was at"
    finding = Finding(
        kind="hang",
        verdict=verdict,
        next=_advice(run, job),
        job=job,
        kernel=stream.kernel,
        launch_number=stream.launch_number,
        stack=stream.stack,
        places=place_in(stream.stack, role, job),
    )
    add_candidates(finding, run, job, stream.candidates)
    if stream.queued:
        behind = f"{stream.queued:,} (next: {short_name(stream.next_kernel)})"
        finding.evidence.append(f"queued behind it: {behind}")
    finding.evidence += [*about_warps(job), *_missing_ranks(run)]
    return finding


def of_alike(run: Run, jobs: Sequence[JobFacts]) -> Finding:
    """For stalled jobs of which none stands out."""
    first, state = jobs[0], state_of(jobs[0])
    if len(jobs) == 1:
        return of_stall(run, first, f"{run.name_of(first)}: {state}" if run.jobs[1:] else state)
    verdict = f"{run.name_of(*jobs)} stand still, and none stands out"
    finding = of_stall(run, first, f"{verdict}. In {run.name_of(first)}, {state}")
    finding.job = None
    return finding


def about_warps(job: JobFacts) -> list[str]:
    return [
        f"{counted(warps.count, 'warp')} at {warps.label}, {place(warps.file, warps.line)}"
        for warps in job.warps[:3]
    ]


def _launch(stream: Stream) -> str:
    frame = users_frame(stream.stack)
    return f"{stream} from {frame}" if frame else str(stream)


def _missing_ranks(run: Run) -> list[str]:
    ranks = sorted({job.rank for job in run.jobs if job.rank is not None})
    gaps = [
        str(low + 1) if high == low + 2 else f"{low + 1} to {high - 1}"
        for low, high in itertools.pairwise(ranks)
        if high > low + 1
    ]
    why = "it has launched nothing, or is on a daemon that was not asked"
    return [f"there is no job of rank {listed(gaps)}: {why}"] if gaps else []


def _advice(run: Run, job: JobFacts) -> str:
    if job.stuck and job.stuck.state != "queued" and not is_collective(job.stuck):
        stop = f"`hostcall where {shlex.quote(run.name)} --stop` shows the line of each warp"
        if not job.exact:
            return f"under `hostcall run --exact`, {stop}"
        return stop if job.is_running else f"while it hangs, {stop}"
    if not job.is_running:
        return "see in that process's own output why it went no further"
    if is_collective(job.stuck):
        return (
            "see that the ranks call the same collectives in the same order, with NCCL_DEBUG=INFO"
        )
    tools = f"`py-spy dump -p {job.info.pid}` or gdb"
    return f"the GPU waits for the program: see what the program waits for, with {tools}"
