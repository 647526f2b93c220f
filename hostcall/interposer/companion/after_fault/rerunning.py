"""Running a fault's candidates again, and judging how each ends. The daemon chooses by that."""

import itertools
import threading

from hostcall.core.attempt import reason_for
from hostcall.errors import HostcallError
from hostcall.facts import launches
from hostcall.facts.reruns import MOST_CHARACTERS, Trial
from hostcall.interposer.companion import fault_report
from hostcall.interposer.companion.after_fault.address_space import AddressSpace
from hostcall.interposer.companion.after_fault.rerun_plan import Planner
from hostcall.interposer.companion.fault_report import Access, FaultReport
from hostcall.interposer.companion.images import Images
from hostcall.interposer.companion.remote_driver import RemoteDriver
from hostcall.postmortem.rerun import second_process
from hostcall.postmortem.rerun.plan import Block, Ending, Plan

_UNFINISHED = "hostcall had not come so far when the program was given its error"


def judged(number: int, ending: Ending, cause: str, access: Access | None) -> Trial:
    """`cause` and `access` are those of the program's own fault."""
    if ending.trouble:
        return _not_run(number, ending.trouble)
    if not ending.cause:
        return Trial(number, "clean")
    again = fault_report.access_in(ending.driver_fault)
    is_same = ending.cause == cause and _compared(again) == _compared(access)
    return Trial(number, "same_fault" if is_same else "other_fault")


class Rerun:
    """It goes on in a thread of its own, since the program cannot wait for long."""

    def __init__(
        self,
        candidates: list[launches.Candidate],
        report: FaultReport,
        cause: str,
        driver: RemoteDriver,
        device: int,
        images: Images,
        space: AddressSpace,
        has_printed: bool,
    ) -> None:
        """`has_printed` says whether any kernel of the program has."""
        self._report = report
        self._cause = cause
        self._driver = driver
        self._images = images
        self._trials = {
            each.launch_number: _not_run(each.launch_number, _UNFINISHED) for each in candidates
        }
        self._is_judged = threading.Event()
        arguments = candidates, Plan(device, report.stack_limit), space, has_printed
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()

    @property
    def trials(self) -> list[Trial]:
        """As far as it has come."""
        return [*self._trials.values()]

    def wait(self, seconds: float | None = None) -> bool:
        """Returns whether the trials are final."""
        return self._is_judged.wait(seconds)

    def await_processes(self) -> None:
        self._thread.join()

    def _run(
        self,
        candidates: list[launches.Candidate],
        plan: Plan,
        space: AddressSpace,
        has_printed: bool,
    ) -> None:
        left = [*self._trials]
        try:
            exported = [*itertools.starmap(Block, fault_report.exported_blocks(self._driver))]
            with self._driver.reading("/proc/self/mem") as read:
                image_of = self._images.originals(read)
                planner = Planner(plan, space, exported, image_of, has_printed)
                left = [each.launch_number for each in candidates if self._add(each, planner)]
            for ending in second_process.endings(plan):
                number = left.pop(0)
                self._trials[number] = judged(number, ending, self._cause, self._report.access)
                if not left:  # the processes take a while to go
                    self._is_judged.set()
        except Exception as error:
            self._trials.update({number: _not_run(number, reason_for(error)) for number in left})
        self._is_judged.set()

    def _add(self, candidate: launches.Candidate, planner: Planner) -> bool:
        numbers = range(candidate.launch_number, candidate.launch_number + candidate.kernels)
        suspects = [each for each in self._report.suspects if each.number in numbers]
        try:
            if self._cause != "assert" and not self._report.is_from_driver:
                raise HostcallError("this driver reports a fault too late for that")
            if self._cause == "illegal_address" and not self._report.access:
                raise HostcallError("the driver gave no address to compare with")
            if len(suspects) != len(numbers):
                raise HostcallError("its arguments are not known")
            planner.add(suspects)
        except HostcallError as error:
            self._trials[numbers.start] = _not_run(numbers.start, str(error))
            return False
        return True


def _compared(access: Access | None) -> Access | None:
    """Trampolines take room in a stack, so the place where it overflows can differ."""
    is_overflow = access and access.violation == "stack_overflow"
    return access._replace(address=None) if access and is_overflow else access


def _not_run(number: int, reason: str) -> Trial:
    return Trial(number, "not_run", reason[:MOST_CHARACTERS])
