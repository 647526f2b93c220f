"""Launches as rows, and the launch behind an error."""

from __future__ import annotations

import contextlib

from hostcall.errors import HostcallError
from hostcall.kernel_names import is_named
from hostcall.wire import control, launch_log, notes, reports
from hostcall_service.query import job_reports
from hostcall_service.store import launches
from hostcall_service.store.launches import Launch, Launches
from hostcall_service.store.stored_job import StoredJob

_MOST_ERRORS = 100  # that are matched with launches
_MOST_CANDIDATES = 8
# How far the device's clock may be from the host's: at the start, and as a share of the job's age.
_CLOCK_SECONDS, _CLOCK_DRIFT = 0.01, 1e-4


def rows(job: StoredJob, request: control.GetLaunches) -> list[reports.Launch]:
    if not (found := launches.of_job(job)):
        return []
    groups = job_reports.errors(job)
    _add_launches(job, found, groups)
    failed = {error.launch_number for error in groups if error.kind in notes.FATAL_KINDS}
    name = request.kernel
    chosen = [each for each in found.all if name is None or is_named(each.kernel, name)]

    def row(launch: Launch) -> reports.Launch:
        record = launch.record
        has_failed = record.kind == launch_log.REFUSED or record.number in failed
        return reports.Launch(
            **job_reports.job_fields(job),
            launch_number=record.number,
            kernel=launch.kernel,
            grid_dim=record.grid,
            block_dim=record.block,
            stream=record.stream,
            time=record.time / 1e9,
            state="failed" if has_failed else "done" if launch.done_by else "unknown",
            stack=found.stack(launch),
        )

    return [*map(row, chosen[max(0, len(chosen) - request.last) :])]


def errors(job: StoredJob) -> list[reports.ErrorGroup]:
    """With their launches. Damage to those does not hide the errors."""
    groups = job_reports.errors(job)
    with contextlib.suppress(HostcallError):
        if groups and (found := launches.of_job(job)):
            _add_launches(job, found, groups)
    return groups


def _add_launches(job: StoredJob, found: Launches, errors: list[reports.ErrorGroup]) -> None:
    """Gives each error its launch and its stack, as far as no other can be behind it."""
    by_kernel: dict[str | None, list[Launch]] = {}
    for launch in found.all:
        by_kernel.setdefault(launch.kernel, []).append(launch)
    for error in errors[:_MOST_ERRORS]:
        if not (error.kernel and error.time):
            continue
        slack = _CLOCK_SECONDS + _CLOCK_DRIFT * max(error.time - job.meta.started, 0)
        if not _reaches_back(found, error, slack):
            continue
        possible = [each for each in by_kernel.get(error.kernel, ()) if _may_be(each, error, slack)]
        by_position = {each.record.stack: each for each in possible}
        by_stack = {tuple(found.stack(each)): each for each in by_position.values()}
        if len(possible) == 1:
            error.launch_number = possible[0].record.number
        if len(by_stack) == 1:
            error.stack = found.stack(possible[0])
        else:
            error.candidates = [
                reports.Candidate(each.record.number, each.kernel, list(stack))
                for stack, each in [*by_stack.items()][:_MOST_CANDIDATES]
            ]


def _reaches_back(found: Launches, error: reports.ErrorGroup, slack: float) -> bool:
    """Whether the launch cannot be one that the log has lost."""
    if not found.all or found.all[0].record.number == 1 or error.kind in notes.FATAL_KINDS:
        return True
    done_by = found.all[0].done_by
    return done_by is not None and done_by / 1e9 < (error.time or 0) - slack


def _may_be(launch: Launch, error: reports.ErrorGroup, slack: float) -> bool:
    record = launch.record
    if record.kind == launch_log.REFUSED:
        return False
    if error.kind in notes.FATAL_KINDS:
        return launch.done_by is None
    time = error.time or 0
    return record.time / 1e9 <= time + slack and (
        not launch.done_by or launch.done_by / 1e9 >= time - slack
    )
