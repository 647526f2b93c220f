"""Blocks outlive their job, so a later sibling, a job with the same heap, may free them."""

import collections
from dataclasses import dataclass

from hostcall import _native as layout
from hostcall_service import _native
from hostcall_service.store.job_ledger import JobLedger, Place, place_of
from hostcall_service.store.stored_job import StoredJob


@dataclass
class _Step:
    """Something that an earlier sibling's ledger must take in from `later`."""

    later: StoredJob
    frees: _native.LaterFrees | None = None  # without them, the ledger reads its log itself
    place: Place = (0, 0, 0)  # up to which `frees` were gathered


class FreeIndex:
    """Which siblings have freed whose blocks. It reads each heap log once, oldest first, where
    every job's ledger would otherwise read the logs of all the later ones."""

    def __init__(self, jobs: list[StoredJob]) -> None:
        self.jobs = jobs  # oldest first, and only ever appended to
        self._owners = _native.Owners()  # with the blocks of the first `_done` jobs
        self._done = 0
        self._numbers: dict[str, int] = {}  # by id, of the jobs whose logs have been begun
        self._replays: dict[StoredJob, _native.Replay] = {}
        self._with_gaps: dict[StoredJob, None] = {}  # whose logs lack records
        self._steps = collections.defaultdict[StoredJob, list[_Step]](list)  # by owner
        # By the later job's id, the earlier jobs whose ledgers depend on its log.
        self._dependents = collections.defaultdict[str, set[StoredJob]](set)

    def catch_up(self) -> None:
        while self._done < len(self.jobs):
            job = self.jobs[self._done]
            ended = not job.running  # first, or its last frames could be missed
            self._read(job)
            if not ended or job is self.jobs[-1]:
                return
            self._add_blocks(job)
            self._done += 1

    def apply(self, job: StoredJob, ledger: JobLedger) -> None:
        """Takes off an ended job's ledger what later siblings have freed."""
        # Nothing says whose blocks are in a gap, or in a log that waits behind a running job's.
        unknown = [*(self._with_gaps if ledger.exact() else ()), *self.jobs[self._done + 1 :]]
        steps = [_Step(later) for later in unknown if later.meta.started > job.meta.started]
        steps += self._steps.get(job, ())
        for step in sorted(steps, key=lambda step: step.later.meta.started):
            later = step.later
            if not ledger.native.live_blocks():
                return
            if step.frees and later not in self._with_gaps:
                ledger.take(later.id, step.frees, step.place)
            elif ledger.exact() or later not in self._with_gaps or self._depends(job, later):
                contents = later.contents
                with contents.ledger.lock:
                    start = contents.ledger.start_for(job.id, ledger.saved_offset(later.id))
                ledger.follow(later.id, contents.logs[layout.HEAP_RING], start)

    def dependents(self, job: StoredJob) -> list[StoredJob]:
        """The earlier siblings whose ledgers may need frames of the job's log."""
        if job.id in self._numbers and job not in self._with_gaps:
            return list(self._dependents.get(job.id, ()))
        return [other for other in self.jobs if other.meta.started < job.meta.started]

    def place(self, job: StoredJob) -> Place | None:
        """Up to where the job's log has been read, if `dependents` are known to need no more."""
        replay = self._replays.get(job)
        return place_of(replay) if replay and job not in self._with_gaps else None

    def _depends(self, job: StoredJob, later: StoredJob) -> bool:
        return job in self._dependents.get(later.id, ())

    def _read(self, job: StoredJob) -> None:
        if job.id not in self._numbers:
            self._begin(job)
        if not (replay := self._replays.get(job)):
            return
        found = self._owners.read(replay)
        for number, frees in found.items():
            self._depend(self.jobs[number], _Step(job, frees, place_of(replay)))
        if replay.missing:
            self._with_gaps[job] = None

    def _begin(self, job: StoredJob) -> None:
        earlier = self._dependents.get(job.id, set()).copy()
        if self._owners.live_blocks() and _may_use_heap(job):
            contents = job.contents
            with contents.ledger.lock:
                handover = contents.ledger.handover()
            self._replays[job] = _native.Replay(contents.logs[layout.HEAP_RING], *handover.place)
            earlier |= {
                self.jobs[self._numbers[id]] for id in handover.saved if id in self._numbers
            }
        for owner in earlier:
            self._depend(owner, _Step(job))
        self._numbers[job.id] = self._done

    def _add_blocks(self, job: StoredJob) -> None:
        if not _may_use_heap(job):
            return
        contents = job.contents_with_notes()
        ledger = contents.ledger
        with ledger.lock:
            ledger.update(contents.sites, contents.logs[layout.HEAP_RING].end())
            self._owners.add(ledger.native, self._done)
            # Blocks that these have freed are gone from the ledger, so `_read` cannot find them.
            for later in ledger.followed():
                self._dependents[later].add(job)

    def _depend(self, owner: StoredJob, step: _Step) -> None:
        self._steps[owner].append(step)
        self._dependents[step.later.id].add(owner)


def _may_use_heap(job: StoredJob) -> bool:
    meta = job.meta
    return meta.state == "running" or meta.sequences[layout.HEAP_RING] > 0
