"""The launch behind an error, or the few that it can be."""

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import msgspec

from hostcall.facts import reruns
from hostcall.facts.failures import OUTSIDE_CAUSES, CoreDump, KernelFailure, LaunchMatch
from hostcall.facts.launches import Candidate
from hostcall.facts.rows import ThreadId
from hostcall.facts.stacks import Frame, origin, users_frame
from hostcall.wire.jobs import notes
from hostcall.wire.layouts import launch_log, stream_heads
from hostcall.wire.layouts.launch_numbers import LaunchNumbers, is_same_kernel
from hostcall_service.query import job_reports
from hostcall_service.store import launches
from hostcall_service.store.contents import Contents
from hostcall_service.store.launches import Launch, Launches
from hostcall_service.store.stored_job import StoredJob

_MOST_ERRORS = 100  # that are matched with launches
_MOST_CANDIDATES = 256
_MOST_SEARCHED = 1 << 15  # kernels, for one of a name
_MOST_STACKS = 8
# How far the device's clock may be from the host's: at the start, and as a share of the job's age.
_CLOCK_SECONDS, _CLOCK_DRIFT = 0.01, 1e-4
_PAST_FAULTS = "the launch is not known: the program's own core dumps let the GPU run past faults"
_UNDER_MPS = (
    "under MPS, the fault of any client ends all the others, so it may be another program's"
)
_UNCAUGHT = (
    "the driver reported the fault before hostcall had seen where the GPU stopped, and the first "
    "of each stream is the likeliest"
)


def failures(
    job: StoredJob, interposer_job: StoredJob, of_process: Sequence[StoredJob] = ()
) -> list[KernelFailure]:
    """With their launches. `interposer_job` has those, and for a fault so can other jobs
    `of_process`. Damage to the launches does not hide the failures."""
    found = job_reports.failures(job)
    contents = interposer_job.contents_with_notes()
    with_launches(job, found, launches.unless_damaged(interposer_job) if found else None, contents)
    others = [other for other in of_process if other.id in job.contents.failures.other_jobs]
    for error in (error for error in found if error.cause and others):
        for other in others:
            if its_launches := launches.unless_damaged(other):
                its = msgspec.structs.replace(error, launch=LaunchMatch())
                _Blame(other, its_launches).fatal(its, contents.fault.dumped, (), is_shared=True)
                error.launch.candidates += its.launch.candidates
                error.launch.trouble = error.launch.trouble or its.launch.trouble
    return found


def with_launches(
    job: StoredJob, errors: list[KernelFailure], found: Launches | None, contents: Contents
) -> list[KernelFailure]:
    """`contents` are those of the job that has the launches."""
    dumped = contents.fault.dumped
    blame = _Blame(job, found, contents.fault.rerun) if found else None
    for error in errors[:_MOST_ERRORS]:
        is_bare = error.is_fatal and error.grid_id is None  # only the driver has reported it
        if is_bare and dumped:
            _add_dump(error, dumped)
        if is_bare and contents.fault.instruction and not error.line:
            _add_frames(error, contents.fault.instruction.frames, error.dump)
        if error.is_fatal and contents.fault.inspected:
            error.hardware = contents.fault.inspected.hardware
        if blame and error.is_fatal:
            is_shared = is_bare and bool(job.contents.failures.other_jobs)
            narrowed = contents.fault.implicated or contents.fault.instruction
            implicated = narrowed.numbers if is_bare and narrowed else ()
            blame.fatal(error, dumped if is_bare else None, implicated, is_shared)
            if is_bare and contents.fault.retried:
                _add_retrial(error, contents.fault.retried)
            _lead_back(error, contents.fault.originals)
        elif blame:
            blame.nonfatal(error)
        elif job.meta.identity.backend == "cpu":
            error.launch.number = error.grid_id
    return errors


def _add_retrial(error: KernelFailure, retried: notes.Retried) -> None:
    if retried.trial.number == error.launch.number:
        error.launch.retrial = retried.trial
        if retried.dumped:
            _add_dump(error, msgspec.structs.replace(retried.dumped, kernel=None))


def _lead_back(
    error: KernelFailure, originals: Mapping[tuple[str, int | None], tuple[str, int]]
) -> None:
    """From a copy of the user's code to the user's own file."""
    if error.file and (own := originals.get((error.file, error.line))):
        error.file, error.line = own
    if error.dump and originals:
        places = (((each.file, each.line), each.function) for each in error.dump.stack)
        _add_frames(error, [Frame(*originals.get(at, at), name) for at, name in places], error.dump)


def _add_dump(error: KernelFailure, dumped: notes.Dumped) -> None:
    error.kernel = dumped.kernel or error.kernel
    trouble = dumped.trouble and f"no line of the kernel is known: {dumped.trouble}"
    _add_frames(error, dumped.frames, CoreDump(dumped.exception, [], trouble))
    if dumped.thread:
        error.threads = [ThreadId(*dumped.thread)]
        error.messages = [error.message]


def _add_frames(error: KernelFailure, frames: list[Frame], dump: CoreDump | None) -> None:
    error.dump = CoreDump(dump.exception if dump else None, frames, dump.trouble if dump else None)
    if frame := users_frame([frame for frame in frames if frame.line]):
        error.file, error.line, error.dump.trouble = frame.file, frame.line, None


def _of_kernel(
    launches: Sequence[Launch], kernel: str | None, dumped: notes.Dumped | None
) -> list[Launch]:
    possible = [each for each in launches if not each.kernel or is_same_kernel(each.kernel, kernel)]
    shape = dumped and dumped.shape
    return [each for each in possible if launch_log.dimensions(each.shape) == shape] or possible


class _Blame:
    """Gives errors their launches. It names none unless no other can be behind the error."""

    def __init__(self, job: StoredJob, found: Launches, rerun: notes.Rerun | None = None) -> None:
        self._job = job
        self._trials = rerun.trials if rerun else []
        self._found = found

    def fatal(
        self,
        error: KernelFailure,
        dumped: notes.Dumped | None,
        implicated: Collection[int],
        is_shared: bool,
    ) -> None:
        """Its launch is unfinished, so it is at the front of some stream. If it `is_shared`, that
        may be a stream of another job. If any launches are `implicated`, it is one of those."""
        log = self._found.log
        if self._by_stamp(error):
            return
        if error.cause in OUTSIDE_CAUSES:
            error.launch.trouble = "it has come from outside the program, and no launch is to blame"
            return
        if log.saved_at and (error.time or math.inf) > log.saved_at / 1e9:
            error.launch.trouble = (
                "the launch is not known: the job was killed while it had no daemon"
            )
            return
        if log.flags & launch_log.RUNS_PAST_FAULTS:
            error.launch.trouble = _PAST_FAULTS
            return
        records, whole, are_bounded, were_polled_too_soon = stream_heads.suspects(log)
        # The one suspect may not have begun, or may have ended before a copy began.
        is_unbounded = len(records) == 1 and not are_bounded
        has_kernel = bool(dumped.kernel if dumped else error.kernel and error.grid_id is not None)
        if has_kernel or implicated:
            launches = (launch for record in records for launch in self._found.of_record(record))
            possible = [*itertools.islice(launches, _MOST_SEARCHED)]
            whole &= len(possible) < _MOST_SEARCHED
            if has_kernel:
                possible = _of_kernel(possible, error.kernel, dumped)
            possible = [each for each in possible if each.number in implicated] or possible
            candidates = [*map(self._candidate, possible[: _MOST_CANDIDATES + 1])]
        else:
            candidates = [*map(self._found.candidate, records[: _MOST_CANDIDATES + 1])]
        if not has_kernel and not all(is_same_kernel(c.kernel, error.kernel) for c in candidates):
            error.kernel = None  # the job's own guess, from the launches that it made itself
        for each in candidates if is_shared else ():
            each.job, each.device = self._job.id, self._job.meta.identity.device

        is_alone = whole and len(candidates) <= _MOST_CANDIDATES
        if not is_alone:
            error.launch.trouble = "it can also be a launch that is not listed"
        elif not has_kernel and log.flags & launch_log.SHARES_FAULTS:
            error.launch.trouble, is_alone = _UNDER_MPS, False
        elif not has_kernel and log.flags & launch_log.COPY_MAY_HAVE_FAILED:
            self._blame_copy(error, candidates, is_shared)
            return
        elif len(candidates) > 1 and were_polled_too_soon:
            error.launch.trouble = _UNCAUGHT
        elif not (has_kernel or implicated or is_shared) and is_unbounded:
            error.launch.candidates = candidates
            return
        self._name(error, candidates, is_alone and not is_shared)

    def _blame_copy(
        self, error: KernelFailure, candidates: list[Candidate], is_shared: bool
    ) -> None:
        position = self._found.log.copy_stack
        stack = [] if position is None else self._found.stack_at(position)
        error.kernel, error.launch.candidates = None, candidates
        if candidates or is_shared:
            called = f", called at {origin(stack)}" if stack else ""
            error.launch.trouble = f"it can also be a copy or a memset{called}"
        else:
            error.launch.is_copy, error.launch.stack = True, stack

    def nonfatal(self, error: KernelFailure) -> None:
        """For an error after which the kernel went on."""
        if self._by_stamp(error) or not (error.kernel and error.time):
            return
        if min(self._by_number, default=0) != 1:  # the log has lost launches
            return
        slack = _CLOCK_SECONDS + _CLOCK_DRIFT * max(error.time - self._job.meta.started, 0)
        possible = [
            launch
            for launch in self._by_kernel.get(error.kernel, ())
            if launch.record.time / 1e9 <= error.time + slack
        ]
        last_of_each = {launch.record.stack: launch for launch in reversed(possible)}
        chosen = [*map(self._candidate, [*last_of_each.values()][:_MOST_STACKS])]
        self._name(error, chosen, whole=len(possible) == 1)
        if len(last_of_each) == 1:
            error.launch.stack = chosen[0].stack

    def _by_stamp(self, error: KernelFailure) -> bool:
        if error.grid_id is None or error.time is None:
            return False
        time = job_reports.device_time(self._job, error.time)
        if (number := self._numbers.of(error.kernel, error.grid_id, time)) is None:
            return False
        launch = self._by_number.get(number)
        if launch and launch.record.kind == launch_log.REPLAYED:
            # The stamp cannot tell that kernel's launches in one replay apart.
            same = [p for p in self._found.of_record(launch.record) if p.kernel == launch.kernel]
            self._name(error, [*map(self._candidate, same)], whole=True)
        elif launch:
            self._name(error, [self._candidate(launch)], whole=True)
        else:
            error.launch.number = number
        return True

    def _name(self, error: KernelFailure, candidates: list[Candidate], whole: bool) -> None:
        """`whole` says that it can be no other than these."""
        if whole and error.is_fatal and sum(each.kernels for each in candidates) > 1:
            candidates = self._after_rerun(error, candidates)
        if whole and len({tuple(each.stack) for each in candidates}) == 1:
            error.launch.stack = candidates[0].stack
        if whole and len(candidates) == 1 and (kernel := error.kernel or candidates[0].kernel):
            error.kernel = kernel
            error.launch.number = candidates[0].launch_number
        else:
            error.launch.candidates = candidates[:_MOST_CANDIDATES]

    def _after_rerun(self, error: KernelFailure, candidates: list[Candidate]) -> list[Candidate]:
        numbers = [each.launch_number for each in candidates]
        error.launch.trials = [each for each in self._trials if each.number in numbers]
        if (chosen := reruns.chosen(self._trials, numbers)) is None:
            error.launch.is_among_candidates = len(candidates) <= _MOST_CANDIDATES
            return candidates
        error.launch.trouble = None
        one = candidates[numbers.index(chosen.number)]
        if one.kernels > 1 and chosen.kernel is not None and chosen.kernel < one.kernels:
            node = self._by_number.get(chosen.number + chosen.kernel)
            return [self._candidate(node) if node else one]
        return [one]

    def _candidate(self, launch: Launch) -> Candidate:
        return Candidate(launch.number, launch.kernel, self._found.stack(launch.record))

    @functools.cached_property
    def _numbers(self) -> LaunchNumbers:
        return LaunchNumbers(self._found.stamps())

    @functools.cached_property
    def _by_number(self) -> dict[int, Launch]:
        return {launch.number: launch for launch in self._found.newest_first()}

    @functools.cached_property
    def _by_kernel(self) -> dict[str | None, list[Launch]]:
        """Newest first, less those that the driver refused."""
        found: dict[str | None, list[Launch]] = {}
        for launch in self._by_number.values():
            if not launch.record.flags & launch_log.REFUSED:
                found.setdefault(launch.kernel, []).append(launch)
        return found
