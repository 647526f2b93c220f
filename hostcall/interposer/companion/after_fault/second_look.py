"""What second processes find out about a failure, in turn: which candidate it was, what its
arguments held, and the kernel's line. Each step is stored as it ends, since the program can die."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hostcall.core.attempt import reason_for
from hostcall.core.daemon_link import DaemonLink
from hostcall.core.run_settings import requested
from hostcall.errors import HostcallError
from hostcall.facts.failures import OUTSIDE_CAUSES, KernelFailure
from hostcall.facts.launches import Candidate
from hostcall.facts.reruns import MOST_CHARACTERS, Outcome, Trial
from hostcall.facts.run import Run
from hostcall.instrument.elf import BadImage
from hostcall.interposer.companion import fault_report
from hostcall.interposer.companion.after_fault import (
    instruction,
    overtaking,
    saving,
    torch_checks,
    values,
)
from hostcall.interposer.companion.after_fault.arguments import Arguments
from hostcall.interposer.companion.after_fault.frozen_memory import FrozenMemory
from hostcall.interposer.companion.after_fault.inquiry import Inquiry, fatal_failure
from hostcall.interposer.companion.after_fault.recompiled import Recompiled
from hostcall.interposer.companion.after_fault.rerun_plan import Planner
from hostcall.interposer.companion.after_fault.tensors import Listing, Tensors
from hostcall.interposer.companion.fault_report import Access, Suspect
from hostcall.interposer.companion.images import Images
from hostcall.interposer.companion.remote_driver import RemoteDriver
from hostcall.postmortem import findings, line_tables
from hostcall.postmortem.code import OtherLines
from hostcall.postmortem.dump import Dump
from hostcall.postmortem.rerun.plan import Ending, Plan
from hostcall.postmortem.rerun.second_process import SecondProcesses
from hostcall.wire.jobs import notes, runs

_UNFINISHED = "hostcall had not come so far"
_UUID_BYTES = 16


class Program(NamedTuple):
    """The one that has failed."""

    driver: RemoteDriver
    pid: int
    device: int
    images: Images
    link: DaemonLink
    has_printed: bool  # whether any of its kernels has


class SecondLook:
    """Make it before the program is given its error, and `run` it in a thread of its own."""

    def __init__(self, inquiry: Inquiry, program: Program) -> None:
        self._inquiry = inquiry
        self._report = inquiry.report
        self._program = program
        self._listing = Listing(program.driver.within(0))
        self._memory = FrozenMemory(program.driver, inquiry.space)
        program.driver.invoke("cuDeviceGetUuid_v2", gpu := bytearray(_UUID_BYTES), program.device)
        self._processes = SecondProcesses(bytes(gpu))
        self._outcomes: set[Outcome] = set()  # of all that has been run again
        # Under MPS, a second fault would end other clients.
        self._may_replay = requested.replay and not self._report.is_under_mps
        self._lacks_line = self._may_replay and not (
            inquiry.cause in ("assert", *OUTSIDE_CAUSES) or inquiry.instruction
        )
        bare = self._report.suspects if self._lacks_line else ()
        self._recompiled = Recompiled(
            program.driver.within(0), bare, program.images.loaded, self._listing.views
        )

    def run(self, run: Run, arguments: Arguments | None, facts: Callable[[], Run]) -> None:
        """`arguments` are given if the daemon has named the launch in `run`."""
        link = self._program.link
        runs.report(runs.Looking(link.id, is_done=False))
        try:
            failure = fatal_failure(run)
            if failure and failure.launch.is_among_candidates and self._may_replay:
                self._choose(failure.launch.candidates)
                if link.wait_until_stored(math.inf):
                    failure = fatal_failure(run := facts())
                    arguments = self._inquiry.conclude(run)
            if arguments:
                self._examine(arguments, failure)
            if "clean" in self._outcomes and "same_fault" not in self._outcomes:
                self._inspect_hardware()
            link.wait_until_stored(math.inf)
        finally:
            self._memory.close()
            runs.report(runs.Looking(link.id, is_done=True))

    def _examine(self, arguments: Arguments, failure: KernelFailure | None) -> None:
        if needs_replay := self._lacks_line and not self._report.instruction:
            self._write([notes.Retried(_not_run(arguments.launch.number, _UNFINISHED))])
        checks = torch_checks.checks(arguments.launch, failure.message if failure else "")
        self._write(overtaking.find(arguments, checks, self._report.finished, self._inquiry.space))
        self._read(arguments, failure, checks)
        if requested.save_launch:
            self._save(arguments, requested.save_launch)
        if needs_replay:
            self._write(self._retried(arguments.launch))
        elif self._lacks_line:
            self._write(self._located(arguments.launch))

    def _choose(self, candidates: Sequence[Candidate]) -> None:
        trials = {e.launch_number: _not_run(e.launch_number, _UNFINISHED) for e in candidates}
        self._write([notes.Rerun([*trials.values()])])
        left = [*trials]
        try:
            self._require_comparable()
            plan, refused = self._plan(candidates)
            trials |= refused
            left = [number for number in left if number not in refused]
            for ending in self._processes.endings(plan) if left else ():
                number = left.pop(0)
                trials[number] = self._judged(number, ending)
                self._write([notes.Rerun([*trials.values()])])
        except Exception as error:
            trials |= {number: _not_run(number, reason_for(error)) for number in left}
        self._write([notes.Rerun([*trials.values()])])
        self._outcomes |= {each.outcome for each in trials.values()}

    def _inspect_hardware(self) -> None:
        from hostcall.interposer.companion.after_fault import hardware  # pynvml is slow to import

        program = self._program
        found = hardware.inspect(program.driver.within(0), program.device, program.pid)
        self._write([notes.Inspected(found)])

    def _read(
        self,
        arguments: Arguments,
        failure: KernelFailure | None,
        checks: Sequence[torch_checks.Check],
    ) -> None:
        self._write([notes.Unread(_UNFINISHED)])
        launch, space = arguments.launch, self._inquiry.space
        tensors = Tensors(self._listing.views(), space)
        before = [each for each in self._report.finished if each.number < launch.number]
        wanted, troubles = [], []
        for each in (
            *values.of_arguments(arguments, failure, checks, tensors),
            *values.of_line(launch, before, space, tensors),
        ):
            try:
                each.reading.blocks = self._memory.blocks_of(each.known, each.reading.view.span)
                wanted.append(each)
            except HostcallError as error:
                troubles.append(str(error))
        readings = [each.reading for each in wanted]
        found = self._processes.contents(self._program.device, readings) if wanted else ()
        for contents, each in zip(found, wanted, strict=True):
            if isinstance(contents, str):
                troubles.append(contents)
            else:
                self._write([each.note(contents)])
        self._write([notes.Unread(troubles[0][:MOST_CHARACTERS] if troubles else None)])

    def _save(self, arguments: Arguments, path: str) -> None:
        program, trouble = self._program, None
        try:
            plan = self._plan_of(arguments.launch)
            about = self._inquiry.cause, program.driver.architecture(program.device)
            saving.save(path, plan, arguments, *about, self._processes)
        except Exception as error:
            trouble = reason_for(error)
        runs.report(runs.SavedLaunch(trouble))

    def _retried(self, launch: Suspect) -> Iterator[notes.Retried]:
        """With no line table, a second one follows once the program may have given that."""
        try:
            self._require_comparable()
            ending, dump = self._processes.ending_and_dump(self._plan_of(launch))
        except Exception as error:
            yield notes.Retried(_not_run(launch.number, reason_for(error)))
            return
        dumped, ending.status = _read_dump(dump, ending.status)
        trial = self._judged(launch.number, ending)
        self._outcomes.add(trial.outcome)
        self._inquiry.lead_back(dumped.frames)
        yield notes.Retried(trial, dumped if trial.outcome == "same_fault" else None)
        if trial.outcome == "same_fault" and dumped.trouble == findings.NO_LINE_TABLE:
            cubins = self._recompiled.cubins(launch.symbol, launch.image)
            lines = functools.partial(line_tables.frames_at, cubins)
            yield notes.Retried(trial, _read_dump(dump, ending.status, lines)[0])

    def _located(self, launch: Suspect) -> Iterator[notes.Instruction]:
        """The one that the driver has named, if the program gives the kernel's line table."""
        report = self._report._replace(suspects=[launch])
        with self._program.driver.reading("/proc/self/mem") as read:
            found = instruction.locate(report, self._recompiled.cubins, read)
        if found:
            yield notes.Instruction(found.frames, [])  # the launch has been chosen already

    def _require_comparable(self) -> None:
        report, cause = self._report, self._inquiry.cause
        if cause != "assert" and not report.is_from_driver:
            raise HostcallError("this driver reports a fault too late for that")
        if cause == "illegal_address" and not report.access:
            raise HostcallError("the driver gave no address to compare with")

    def _plan_of(self, launch: Suspect) -> Plan:
        plan, refused = self._plan([Candidate(launch.number, None, [])])
        if refused:
            raise HostcallError(refused[launch.number].reason)
        return plan

    def _plan(self, candidates: Sequence[Candidate]) -> tuple[Plan, dict[int, Trial]]:
        """With those that can be run again, and the trials of the others."""
        program, report = self._program, self._report
        plan, refused = Plan(program.device, report.stack_limit), {}
        with program.driver.reading("/proc/self/mem") as read:
            image_of = program.images.originals(read)
            planner = Planner(
                plan, self._inquiry.space, self._memory, image_of, program.has_printed
            )
            for each in candidates:
                numbers = range(each.launch_number, each.launch_number + each.kernels)
                try:
                    planner.add([s for s in report.suspects if s.number in numbers], len(numbers))
                except HostcallError as error:
                    refused[numbers.start] = _not_run(numbers.start, str(error))
        return plan, refused

    def _judged(self, number: int, ending: Ending) -> Trial:
        if ending.trouble:
            return _not_run(number, ending.trouble)
        if not ending.status:
            return Trial(number, "clean")
        access = fault_report.access_in(ending.driver_fault)
        is_same = self._program.driver.fault(ending.status).cause == self._inquiry.cause
        if not is_same or _compared(access) != _compared(self._report.access):
            return Trial(number, "other_fault")
        return Trial(number, "same_fault", kernel=ending.kernel)

    def _write(self, written: Iterable[notes.Note]) -> None:
        for note in written:
            self._program.link.notes.write(note)


def _read_dump(
    dump: bytes, status: int, lines: OtherLines | None = None
) -> tuple[notes.Dumped, int]:
    """Also gives the status that there would have been with no dump."""
    if not (dump and status):
        return notes.Dumped("the driver has given no core dump"), status
    try:
        return findings.of_fault(Dump(dump, lines), status)[:2]
    except BadImage as error:
        return notes.Dumped(str(error)), status


def _compared(access: Access | None) -> Access | None:
    """Trampolines take room in a stack, so the place where it overflows can differ."""
    is_overflow = access and access.violation == "stack_overflow"
    return access._replace(address=None) if access and is_overflow else access


def _not_run(number: int, reason: str) -> Trial:
    return Trial(number, "not_run", reason[:MOST_CHARACTERS])
