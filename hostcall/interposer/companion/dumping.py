"""The companion's part in `--exact`: reading the dumps that native/faults/dumps.cpp receives."""

import contextlib
import math
import os
import signal
import threading
import time

from hostcall._native import ENUMS
from hostcall.core.daemon_link import DaemonLink
from hostcall.instrument.elf import BadImage
from hostcall.interposer.companion.remote_driver import RemoteDriver
from hostcall.postmortem import findings
from hostcall.postmortem.dump import Dump
from hostcall.wire.jobs import notes
from hostcall.wording.text import remark

_REASONS = {
    "on": None,
    "not_asked": "the program's environment has lost HOSTCALL_EXACT",
    "users_own": "the program has settings of its own for core dumps, which come first",
    "refused": "the driver does not take hostcall's settings for core dumps",
    "no_place": "the folder for temporary files is full or cannot be written, and core dumps need "
    "a pipe there",
    "sandboxed": "core dumps do not work under gVisor",
}
OBSTACLES = {state: _REASONS[name] for name, state in ENUMS["DumpState"].items()}
_ATTEMPTS = 5  # on a shared GPU, a dump has no warps unless it is the job's turn
_LONGEST_STOP_SECONDS = 120.0  # in case the client that asked for it has gone


class Dumping:
    """Of one process, whose dumps cover all its contexts."""

    def __init__(self, driver: RemoteDriver, descriptor: int, pid: int) -> None:
        self._driver = driver
        self._descriptor = descriptor
        self._pid = pid
        self._lock = threading.Lock()
        self.may_end = threading.Event()
        self.contexts: list[int] = []  # that have a job that can be stopped
        self._stopping = threading.Lock()
        self._stopped: tuple[dict[int, list[notes.StoppedWarps]], str | None] | None = None

    @property
    def was_asked_to_stop(self) -> bool:
        """A dump then need not be a fault's."""
        return self._stopping.locked() or self._stopped is not None

    def examine(self, status: int) -> findings.OfFault:
        try:
            return findings.of_fault(self._take("hostcall_await_dump"), status)
        except BadImage as error:
            return findings.OfFault(notes.Dumped(str(error)), status)

    def _stopped_warps(self) -> tuple[dict[int, list[notes.StoppedWarps]], str | None]:
        """By context, or else why there are none."""
        try:
            for attempt in range(_ATTEMPTS):
                time.sleep(0.05 * attempt)
                if groups := findings.of_stop(self._take("hostcall_request_dump")):
                    return groups, None
        except BadImage as error:
            return {}, str(error)
        return {}, None

    def stop(self, link: DaemonLink, context: int) -> None:
        """Notes where the context's warps are, and ends the program once `may_end` is set."""
        with self._stopping:
            self._stopped = self._stopped or self._stopped_warps()
            by_context, trouble = self._stopped
            # The first job also gets the warps of contexts that have no job.
            its = [each for each in by_context if each == context or each not in self.contexts]
            groups = [group for each in its for group in by_context.pop(each)]
        if groups and not any(frame.line for group in groups for frame in group.frames):
            trouble = findings.NO_LINE_TABLE
        for group in groups:
            link.notes.write(group)
        link.notes.write(notes.Stopped(trouble))
        link.wait_until_stored(math.inf)
        self.may_end.wait(_LONGEST_STOP_SECONDS)
        remark("ending the program, as `hostcall where --stop` has asked")
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def _take(self, how: str) -> Dump:
        """`how` is the interposer's function that returns once the dump is whole."""
        with self._lock:
            if obstacle := OBSTACLES[self._driver.invoke("hostcall_dump_state")]:
                raise BadImage(obstacle)
            self._driver.invoke(how)
            content = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
            os.ftruncate(self._descriptor, 0)
        if not content:
            raise BadImage("the driver has given no core dump")
        return Dump(content)
