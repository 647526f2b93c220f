"""The diagnosis of a run that has errors."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from hostcall.driver.faults import OUTSIDE_CAUSES
from hostcall.facts.reports import ErrorGroup, JobInfo, threads_of
from hostcall.facts.stacks import called_within, origin, users_frame
from hostcall.views.cells import duration
from hostcall.wire.jobs import notes
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import abridged, counted
from hostcall_client.diagnosis import memory
from hostcall_client.diagnosis.answer import Diagnosis, Run
from hostcall_client.diagnosis.standing import Standing

_MOST_CHARACTERS = 300
_WORDS = {
    "illegal_address": "an illegal address",
    "misaligned_address": "a misaligned address",
    "illegal_instruction": "an illegal instruction",
    "launch_failed": "a trap, or another failure that CUDA does not name",
    "hardware_stack_error": "an error of the stack",
    "assert": "a failed assert",
}


def diagnose(
    run: Run, errors: Sequence[ErrorGroup], standings: Sequence[Standing]
) -> Diagnosis | None:
    """`errors` are given earliest first."""
    if not errors:
        return None
    first, *later = errors
    job = run.job_of(first.host, first.job)
    # The launches of several jobs of one process may be suspected.
    suspects = [each for each in run.jobs if each.id in {c.job for c in first.candidates}] or [job]
    who = f"{run.subject(*suspects)} failed{' first' * (len(run.jobs) > len(suspects))}: "
    who = who if len(run.jobs) > len(suspects) or job.rank is not None else ""
    found = run.answer("error", who + _in_words(first), job)
    if any(each.job for each in first.candidates):
        found.job = None
    found.kernel, found.launch_number, found.stack = first.kernel, first.launch_number, first.stack
    found.source = run.quote(job, "in the kernel at", first.file, first.line)
    if frame := users_frame(first.stack):
        found.source += run.quote(job, "launched at", frame.file, frame.line)
    found.evidence = _about(first) + _consequences(run, job, first, later, standings)
    if not any(error.kind in notes.FATAL_KINDS for error in errors):
        found.evidence += (
            f"{run.subject(each.job)}: {each.text()}" for each in standings if each.stuck
        )
    found.next = _advice(run, first)
    if first.memory:
        memory.add_to(found, run, first)
    return found


def _in_words(error: ErrorGroup) -> str:
    if error.memory:
        return f"{error.kind.replace('_', ' ')} at {origin(error.stack)}: {error.message}"
    if error.cause in OUTSIDE_CAUSES:
        return OUTSIDE_CAUSES[error.cause]
    kernel = short_name(error.kernel) if error.kernel else "an unknown kernel"
    if not error.kernel and (count := len(error.candidates)):
        kernel = f"one of {count:,} launches" if count > 1 else "a replay of a graph"
        kernel = kernel if count > 1 or error.candidates[0].kernels > 1 else "an unknown kernel"
    if error.cause:
        return f"{error.exception or _WORDS.get(error.cause, error.message)} in {kernel}"
    what = "a failed assert" if error.kind == "assert" else error.kind.replace("_", " ")
    return f"{what} in {kernel}: {abridged(error.message)[:_MOST_CHARACTERS]}"


def _about(error: ErrorGroup) -> list[str]:
    facts = []
    if error.launch_number is not None:
        facts.append(f"it is launch {error.launch_number:,}, and can be no other")
    if not error.memory and (called := called_within(error.stack)):
        facts.append(f"within that line, it is from {called}")
    facts += (f"it may be {each}, from {origin(each.stack)}" for each in error.candidates[:8])
    if len(error.candidates) > 8:
        facts.append(f"or one of {len(error.candidates) - 8:,} more")
    facts += map(str, sorted(error.parameters, key=lambda each: not each.block.freed)[:4])
    if error.threads and error.kind != "heap_overrun":
        facts.append(threads_of(error))
    if len(error.device_stack) > 1 or (error.device_stack and not error.line):
        facts.append(f"on the device: {', from '.join(map(str, error.device_stack[:4]))}")
    return facts + ([error.trouble] if error.trouble else [])


def _consequences(
    run: Run,
    job: JobInfo,
    first: ErrorGroup,
    later: Sequence[ErrorGroup],
    standings: Sequence[Standing],
) -> list[str]:
    facts = []
    for error in later[:3]:
        after = (
            "then"
            if not (error.time and first.time)
            else f"{duration(error.time - first.time)} later"
        )
        who = f" in {run.subject(run.job_of(error.host, error.job))}" if len(run.jobs) > 1 else ""
        facts.append(f"{after}{who}: {_in_words(error)}")
    if len(later) > 3:
        facts.append(f"and {counted(len(later) - 3, 'later error')}")
    failed = {run.job_of(error.host, error.job).rank for error in (first, *later)}
    fates: dict[str, list[JobInfo]] = {}
    for each in standings:
        if each.job.rank not in failed and job.rank is not None and each.job.rank is not None:
            fates.setdefault(_fate(each, first), []).append(each.job)
    return facts + [f"{run.subject(*jobs)}: {fate}" for fate, jobs in fates.items()]


def _fate(other: Standing, first: ErrorGroup) -> str:
    if other.job.ended is None:
        waits = f", and waiting in {short_name(other.stuck.kernel)}" if other.stuck else ""
        return f"no GPU error, still running{waits}"
    if first.time is None:
        return "no GPU error, and ended"
    if other.job.ended < first.time:
        return "no GPU error, and ended before that"
    return "no GPU error, and ended after that, which may be a consequence"


def _advice(run: Run, error: ErrorGroup) -> str:
    name = shlex.quote(run.name)
    if error.kind == "heap_overrun":
        return "check the indices into the blocks that this line allocates, against their size"
    if any(each.block.freed for each in error.parameters):
        return "the launch was given a block that had been freed: keep that until the launch"
    if error.kind not in notes.FATAL_KINDS:
        return f"`hostcall errors {name} --json` has the values of its first threads"
    if error.cause in OUTSIDE_CAUSES:
        return "ask the machine's operator, or see `dmesg` and the log of MPS for that time"
    if not error.cause:
        return "check the values that this launch is given against the condition"
    if error.line:
        return "check the indices and pointers on that line; compute-sanitizer names the address"
    if error.device_stack:
        return "build the kernel with -lineinfo, and run it again with --exact"
    if error.trouble:
        return "run it under compute-sanitizer, which can name the line"
    launch = "the one launch and " * (error.launch_number is None)
    return f"run it again with `hostcall run --exact`, for {launch}the kernel's line"
