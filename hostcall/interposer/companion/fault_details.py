"""Going through after_fault's steps for the job that reports a fault, while its program waits."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from hostcall import _native
from hostcall.core.attempt import reason_for
from hostcall.interposer.companion import fault_report, suspects
from hostcall.interposer.companion.after_fault import address_space, inquiry, instruction
from hostcall.interposer.companion.images import Images
from hostcall.wording.text import remark

if TYPE_CHECKING:
    from hostcall.facts.run import Run

_HELD_SECONDS = 1.2  # that a fault's error waits for second processes


class FaultDetails:
    """A fault's address, its launch's arguments, and the second look."""

    def __init__(self, job: suspects.Suspect, images: Images) -> None:
        self._job = job
        self._images = images
        self._looking: threading.Thread | None = None

    def inquire(self, cause: str, is_alone: bool) -> None:
        """Notes the fault's address, and its launch's arguments once the daemon has named that.
        It `is_alone` unless the fault may have come from another context."""

        def follow_up(facts: Callable[[], Run]) -> None:
            collector.follow_up = None
            with _unless_it_fails():
                arguments = found.conclude(run := facts())
                if look:
                    self._looking = _started(functools.partial(look.run, run, arguments, facts))
                    self._looking.join(held_until - time.monotonic())

        device, link, collector = self._job.device, self._job.core.link, self._job.core.collector
        held_until = time.monotonic() + _HELD_SECONDS
        with _unless_it_fails():
            space = address_space.now(device.index, device.pid)
            report = fault_report.read(
                device.driver, (device.cuda_context, device.id), self._job.log
            )
            report = report._replace(has_all_suspects=report.has_all_suspects and is_alone)
            with device.driver.reading("/proc/self/mem") as read:
                located = instruction.locate(report, self._images.loaded.cubins, read)
            telling = device.driver, link.notes.write, lambda: not collector.explains_all
            found, look = inquiry.Inquiry(report, space, cause, located, *telling), None
            found.begin()
            collector.follow_up = follow_up
            if report.may_read_memory and report.suspects:
                from hostcall.interposer.companion.after_fault.second_look import (
                    Program,
                    SecondLook,
                )

                has_printed = link.segment.activity(_native.PRINT_RING) != 0
                where = device.driver, device.pid, device.index
                program = Program(*where, self._images, link, has_printed)
                look = SecondLook(found, program)

    def await_second_look(self) -> None:
        """It reads the program's memory, and must be off the GPU before a restarted job begins."""
        if self._looking:
            from hostcall.postmortem.rerun import plan

            self._looking.join(plan.LONGEST_SECONDS)


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=_unless_it_fails()(work), daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def _unless_it_fails() -> Iterator[None]:
    """The fault itself must be reported, whatever becomes of its details."""
    try:
        yield
    except Exception as error:
        remark(f"the fault's address and arguments could not be read: {reason_for(error)}")
