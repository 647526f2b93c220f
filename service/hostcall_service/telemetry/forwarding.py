"""Passing device errors, and output if asked, to the log that the operator's shipper reads."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import structlog

from hostcall import _native as layout
from hostcall import diagnosis
from hostcall.facts.driver_errors import DriverError
from hostcall.facts.failures import KernelFailure
from hostcall.facts.run import Run
from hostcall.views import screen
from hostcall.wire.queries import control
from hostcall.wire.queries.pages import RECORD
from hostcall.wording.text import counted, decode
from hostcall_service import _native
from hostcall_service.query import blame, fault_accesses, job_reports
from hostcall_service.store.catalog import Store
from hostcall_service.store.stored_job import StoredJob
from hostcall_service.system import daemon_log
from hostcall_service.system.config import Config
from hostcall_service.system.workers import Workers

_ERRORS_A_TURN = 20  # of one job. The rest wait for the next turn.
_LINE_BYTES = 1024  # on average, which bounds a turn's text

log = structlog.get_logger()
forwarded = structlog.get_logger(daemon_log.FORWARDED)


@dataclass
class _Progress:
    """What has been forwarded of one job."""

    cursor: control.Cursor
    fingerprint: object = None  # the job's, when nothing was left to send
    counts: dict[object, int] = field(default_factory=dict)  # as last sent, by error group


class Forwarding:
    """Logs what is new in each job, a little at a time. Unless `wanted`, it does nothing."""

    def __init__(self, store: Store, config: Config, workers: Workers, wanted: bool) -> None:
        self._store = store
        self._workers = workers
        self._errors = wanted and config.forward_errors
        self._lines = config.forward_lines if wanted else 0
        self._turns: dict[StoredJob, asyncio.Task[None]] = {}
        self._progress: dict[StoredJob, _Progress] = {}
        for job in store.running() if self._lines else ():  # an earlier daemon has seen to those
            printed = job.contents.logs[layout.PRINT_RING]
            self._progress[job] = _Progress((printed.end(), printed.totals().sequence))

    async def forward(self) -> None:
        """Gives each job a turn. Call it once a second."""
        active = self._store.active() if self._errors or self._lines else []
        self._progress = {job: self._progress.get(job) or _Progress((0, 0)) for job in active}
        for job, progress in self._progress.items():
            if job not in self._turns and progress.fingerprint != job.fingerprint():
                self._turns[job] = asyncio.create_task(self._turn(job, progress))

    async def finish(self) -> None:
        await asyncio.gather(*self._turns.values())
        await self.forward()
        await asyncio.gather(*self._turns.values())

    async def _turn(self, job: StoredJob, progress: _Progress) -> None:
        fingerprint = job.fingerprint()
        try:
            if await self._workers.run(("forward", job.meta.uid), self._send, job, progress):
                progress.fingerprint = fingerprint
        except Exception:
            progress.fingerprint = fingerprint
            if self._store.has(job):
                log.exception("cannot forward a job's records", job=job.id)
        finally:
            del self._turns[job]

    def _send(self, job: StoredJob, progress: _Progress) -> bool:
        """Logs the job's new lines and errors, and returns whether it has sent all."""
        meta = job.meta
        about = {**job_reports.job_fields(job), "name": meta.identity.name, "user": meta.user}
        if self._lines:
            self._send_lines(job, progress, about)
        return not self._errors or self._send_errors(job, progress, about)

    def _send_errors(self, job: StoredJob, progress: _Progress, about: dict[str, Any]) -> bool:
        """A group is sent when it is new, when its count has grown tenfold, and at the end."""
        growth = 10 if job.running else 1
        sent = 0
        failures = job_reports.failures(job)
        if any(each.is_fatal for each in failures):  # for others it would take a pass each second
            failures = blame.failures(job, job)
            fault_accesses.add_report(failures, job)
        run = Run.of([job_reports.job_facts(job)])
        found: list[KernelFailure | DriverError] = [
            *failures,
            *job_reports.driver_errors(job, failures),
        ]
        for failure in found:
            key = failure.key
            if key in progress.counts and failure.count <= progress.counts[key] * growth:
                continue
            if (sent := sent + 1) > _ERRORS_A_TURN:
                return False
            progress.counts[key] = failure.count
            fields = {
                name: failure.get(name) for name in ("kind", "kernel", "file", "line", "count")
            }
            said = screen.public_headline(diagnosis.explain(run, failure))
            message = f"{about['name']}, {run.name_of(failure)}: {said}"
            forwarded.error("device error", message=message, **fields, **about)
        return True

    def _send_lines(self, job: StoredJob, progress: _Progress, about: dict[str, Any]) -> None:
        """Sends the first calls that are new, and skips the rest."""
        printed = job.contents.logs[layout.PRINT_RING]
        last = printed.totals().sequence
        end = printed.end()
        contents = job.contents_with_notes()
        first = progress.cursor[1]
        sent = 0
        cursor = progress.cursor
        everything = _native.Filter(None, [], [], 0)
        budget = self._lines * _LINE_BYTES
        while cursor[1] < last and sent < self._lines and budget > 0:
            _, text, records, _, after, _ = contents.output.read(
                cursor, end, everything, True, budget
            )
            if after == cursor:
                break
            cursor = after
            start = 0
            budget -= len(text)
            for _, stop, *_, index in RECORD.iter_unpack(
                records[: (self._lines - sent) * RECORD.size]
            ):
                line = decode(text[start:stop]).removesuffix("\n")
                place = job_reports.site_fields(contents.site(index))
                forwarded.info("device output", message=line or " ", **place, **about)
                start = stop
                sent += 1
        progress.cursor = cursor if cursor[1] >= last else contents.output.seek_sequence(last)
        if skipped := progress.cursor[1] - first - sent:
            message = f"job {job.id}: {counted(skipped, 'printf call')} not forwarded"
            forwarded.warning("output skipped", message=message, count=skipped, **about)
