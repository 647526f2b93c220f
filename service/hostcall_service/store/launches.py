"""A job's newest launches: from its launch log while it runs, and from a copy afterwards."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from hostcall.errors import HostcallError
from hostcall.facts.launches import Candidate
from hostcall.facts.stacks import Frame
from hostcall.wire.layouts import launch_log, texts
from hostcall.wire.layouts.launch_numbers import LaunchNumbers, Stamp
from hostcall.wording.kernel_names import without_parameters
from hostcall.wording.text import decode
from hostcall_service.store.shared_files import LAUNCHES
from hostcall_service.store.stored_job import StoredJob

_MOST_LISTED = 1 << 16  # launches. A replay is one record, and can have thousands.


class Launch(NamedTuple):
    """A kernel's launch, by itself or in a replay."""

    number: int
    kernel: str | None
    shape: bytes
    record: launch_log.Record


class Launches:
    """Those that a job has at one moment."""

    def __init__(self, copied: bytes, native: texts.NativeFrames) -> None:
        self.log = launch_log.Log(copied)
        self.name = functools.cache(functools.partial(_name, self.log.texts))
        self.stack_at = functools.cache(functools.partial(self.log.texts.frames, native=native))

    def newest_first(self) -> Iterator[Launch]:
        launches = (each for r in self.log.newest_first() for each in reversed(self.of_record(r)))
        return itertools.islice(launches, _MOST_LISTED)

    def of_record(self, record: launch_log.Record) -> list[Launch]:
        if record.kind != launch_log.REPLAYED:
            return [Launch(record.number, self.name(record.kernel), record.shape, record)]
        listed = self.log.texts.listed(record.kernel)[: record.kernels]
        named = [(self.name(name), shape) for name, shape in listed]
        named += [(None, launch_log.NO_SHAPE)] * (min(record.kernels, _MOST_LISTED) - len(named))
        return [
            Launch(n, name, shape, record) for n, (name, shape) in enumerate(named, record.number)
        ]

    def stack(self, record: launch_log.Record) -> list[Frame]:
        return self.stack_at(record.stack)

    def candidate(self, record: launch_log.Record) -> Candidate:
        kernel = self.of_record(record)[0].kernel if record.kernels == 1 else None
        return Candidate(record.number, kernel, self.stack(record), record.kernels)

    def stamps(self) -> list[Stamp]:
        return [Stamp(n, self.name(name), *rest) for n, name, *rest in self.log.stamps()]


def _name(written: texts.Texts, position: int) -> str | None:
    return without_parameters(decode(written.name(position))) or None


def of_job(job: StoredJob) -> Launches | None:
    """None if its launches were not recorded."""
    copied = LAUNCHES.read(job)
    return None if copied is None else Launches(copied, job.contents_with_notes().native_frames)


def unless_damaged(job: StoredJob) -> Launches | None:
    """As `of_job`, for where damage to the launches must hide nothing else."""
    with contextlib.suppress(HostcallError):
        return of_job(job)
    return None


def numbers(job: StoredJob, interposer_job: StoredJob) -> LaunchNumbers:
    """For the job's records. `interposer_job` has its launches."""
    if found := unless_damaged(interposer_job):
        return LaunchNumbers(found.stamps())
    return LaunchNumbers(ids_are_numbers=job.meta.identity.backend == "cpu")
