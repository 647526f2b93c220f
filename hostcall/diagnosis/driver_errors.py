"""Which failed calls of the driver are errors. Most are not: a library asks, is refused, and takes
another way. docs/reference/driver-errors.md has these rules in words."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hostcall._native import (
    CONSTANTS,
    CUDA_ERROR_NO_BINARY_FOR_GPU,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
)
from hostcall.diagnosis import misfits
from hostcall.diagnosis.launch_limits import Excess, excesses
from hostcall.facts.driver_calls import (
    AskedLaunch,
    CallEvent,
    CallFailed,
    Exited,
    FailedAgain,
    Raised,
    RawStack,
    WentOn,
)
from hostcall.facts.driver_errors import DriverError, ErrorKind
from hostcall.facts.stacks import Frame, is_library, users_frame
from hostcall.wording.kernel_names import without_parameters
from hostcall.wording.text import decode

Naming = Callable[[RawStack], list[Frame]]

_SOON_SECONDS = 5.0  # within which a program ends on a failure, or has got over it
_FOLLOWED_LAUNCHES = CONSTANTS["followed_launches"]
_MOST_COUNTED = CONSTANTS["most_counted_failures"]
_CRASHES = {signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_NO_CODE = (CUDA_ERROR_NO_BINARY_FOR_GPU, CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
_RUNS_HANDLERS = ("exit", "fork", "__fork", "__libc_fork")  # in which CUDA's runtime tidies up
_OUR_HOOK = "/_hostcall_failures.py"

# Native code that calls for Python code, whose own file says whose call it is.
_GO_BETWEEN = re.compile(r"libffi|_ctypes|__triton_launcher|/cuda_utils|/python[\d.]*$|/libpython")
# These deal with their own failures, or else return them.
_SELF_RELIANT = re.compile(r"/lib(cu(?!da)|nccl|npp|nv)[^/]*$|xla_cuda|/jaxlib/")
_TUNING = re.compile(r"autotun|bench", re.IGNORECASE)  # a library's function that tries launches
_PROBING = re.compile(r"is_available|device_count|is_\w+_supported|__del__")


class Ending(NamedTuple):
    """What else is known of how the events' processes have ended."""

    time: float  # of the end, or else the present
    is_over: bool = True
    run_status: int | None = None  # negative for a signal
    has_process_failed: bool | None = None  # where that is known apart from the events
    has_other_cause: bool = False  # a fault, or a lack of memory

    @property
    def has_run_failed(self) -> bool:
        """By itself, and not since it was interrupted or killed."""
        status = self.run_status or 0
        return 0 < status < 128 or status > 128 + signal.NSIG or abs(status) % 128 in _CRASHES


def errors(
    events: Iterable[CallEvent], ending: Ending, named: Naming, who: Mapping[str, Any]
) -> list[DriverError]:
    """Earliest first. `who` has the fields with which a row names its job."""
    processes: dict[int, _Process] = {}
    for event in sorted(events, key=lambda each: each.time):
        processes.setdefault(event.pid, _Process(named)).take(event)
    for process in processes.values():
        process.end(ending)
    merged: dict[object, DriverError] = {}
    for site in _wrong_sites([*processes.values()], ending):
        error = site.as_error(who)
        place = users_frame(error.stack)
        same = (error.kind, place, error.kernel if error.kind == "refused_launch" else None)
        if (first := merged.setdefault(same, error)) is not error:
            first.count += error.count * (error.kind == "refused_launch")
            first.is_fatal |= error.is_fatal
    return sorted(merged.values(), key=lambda error: error.time)


@dataclass
class _Site:
    """A call that has failed from one stack, and what has followed."""

    call: CallFailed
    named: Naming
    last_time: int
    count: int = 1
    launches: list[tuple[AskedLaunch | None, list[Frame]]] = field(default_factory=list)
    is_fatal: bool = False
    seconds_to_end: float | None = None  # where it is not certain that it was fatal

    def __post_init__(self) -> None:
        frames = self.named(self.call.stack)
        self.stack = [frame for frame in frames if not frame.file.endswith(_OUR_HOOK)]
        self.is_native = all(native for *_, native in self.call.stack)
        caller = decode(self.call.caller)
        if (not caller or _GO_BETWEEN.search(caller)) and not self.is_native:
            caller = frames[0].file
        self.is_users = bool(caller) and not is_library(caller)

    @property
    def kind(self) -> ErrorKind:
        if self.call.started_at is not None:
            return "forked"
        if self.call.status in _NO_CODE:
            return "no_kernel_image"
        return "refused_launch" if self.call.launch else "driver_error"

    @property
    def excess(self) -> Excess | None:
        found = excesses(self.call.launch, self.call.limits) if self.call.launch else []
        return found[0] if found else None

    def is_within(self, functions: re.Pattern[str]) -> bool:
        """Whether the user's line has called such a function of a Python library."""
        own = users_frame(self.stack)
        inner = (
            self.stack[: self.stack.index(own)] if own and not is_library(own.file) else self.stack
        )
        return not self.is_native and any(functions.search(frame.function) for frame in inner)

    def has_raised(self, raised: Raised) -> bool:
        """Whether the exception has come from this call."""
        lines = {(frame.file, frame.line) for frame in self.named(raised.stack)}
        frames = self.stack[:1]
        if raised.topic in ("cuda", "fork") or self.call.function == b"cuInit":
            frames += filter(None, [users_frame(self.stack)])
        return any((frame.file, frame.line) in lines for frame in frames)

    def is_error(self, ending: Ending) -> bool:
        """For any kind but a fork."""
        if self.kind == "driver_error":
            return self.is_fatal and not ending.has_other_cause
        if self.is_fatal:
            return True
        is_settled = ending.is_over or ending.time - self.call.time / 1e9 > _SOON_SECONDS
        if not self.call.launch:  # CUDA's runtime loads a kernel as it is first launched
            is_launching = any("__device_stub_" in frame.function for frame in self.stack)
            return self.is_users and (is_launching or (ending.is_over and not self.launches))
        if self.is_within(_TUNING):  # also through a launcher that it has compiled into a cache
            return False
        if self.is_users:
            return not self._was_launched_in_smaller_blocks(self.call.launch)
        if _SELF_RELIANT.search(decode(self.call.caller)):
            return False
        is_settled |= len(self.launches) == _FOLLOWED_LAUNCHES
        return is_settled and not self._has_library_got_over(self.call.launch)

    def _was_launched_in_smaller_blocks(self, asked: AskedLaunch) -> bool:
        """At once, from the same line, and with no fewer threads in all."""
        again, stack = self.launches[0] if self.launches else (None, [])
        if not (again and self.excess and self.excess.of == "block"):
            return False
        least = (math.prod(asked.grid) - 1) * math.prod(asked.block) or math.prod(asked.block)
        return (
            again.signature == asked.signature
            and _users_lines(stack) == _users_lines(self.stack)
            and math.prod((*again.grid, *again.block)) >= least
        )

    def _has_library_got_over(self, asked: AskedLaunch) -> bool:
        """It has gone on within the user's line, or the kernel has run with other settings."""
        is_tunable = not self.excess or self.excess.of != "grid"
        return any(
            _users_lines(stack) == _users_lines(self.stack)
            or (is_tunable and again and again.signature == asked.signature)
            for again, stack in self.launches
        )

    def as_error(self, who: Mapping[str, Any]) -> DriverError:
        call = self.call
        error = decode(call.error) or f"error {call.status}"
        said = f"{error} ({decode(call.meaning)})" if call.meaning else error
        if self.kind == "refused_launch" and self.excess:
            said = self.excess.said
        elif call.misfit:
            said = misfits.said(call.misfit)
        elif self.kind == "forked":
            said = "it was forked after its parent had started CUDA"
        return DriverError(
            **who,
            kind=self.kind,
            message=said,
            count=self.count,
            time=call.time / 1e9,
            stack=self.stack,
            is_fatal=self.is_fatal,
            is_exact_count=self.count < _MOST_COUNTED,
            function=re.sub(r"(_v\d+)?(_pt[ds][sz])?$", "", decode(call.function), count=1),
            error=error,
            kernel=without_parameters(decode(call.launch.signature)) or None
            if call.launch
            else None,
            asked=call.launch,
            limits=call.limits,
            misfit=call.misfit,
            architecture=call.architecture,
            built_for=call.built_for,
            started_at=self.named(call.started_at or []),
            seconds_to_end=self.seconds_to_end,
        )


def _users_lines(stack: list[Frame]) -> list[Frame]:
    return [frame for frame in stack if not is_library(frame.file)]


class _Process:
    """One process's events, taken in the order in which they came."""

    def __init__(self, named: Naming) -> None:
        self.sites: dict[int, _Site] = {}
        self.raised: Raised | None = None
        self.exited: Exited | None = None
        self.named = named
        self._last: dict[int, _Site] = {}  # those that have failed since it last went on
        self._followed: list[_Site] = []

    def take(self, event: CallEvent) -> None:
        if self.exited:
            return
        if isinstance(event, CallFailed):
            site = _Site(event, self.named, event.time)
            if not any(frame.function in _RUNS_HANDLERS for frame in site.stack if site.is_native):
                self.sites[event.site] = self._last[event.site] = site
                self._followed.append(site)
        elif isinstance(event, FailedAgain):
            if again := self.sites.get(event.site):
                again.count, again.last_time = event.count, event.time
                self._last[event.site] = again
        elif isinstance(event, WentOn):
            self._last.clear()
            if event.stack is not None:
                launch = event.launch, self.named(event.stack)
                for each in self._followed:
                    each.launches.append(launch)
                self._followed = [s for s in self._followed if len(s.launches) < _FOLLOWED_LAUNCHES]
        elif isinstance(event, Raised):
            self._blame_exception(event)
        else:
            self.exited = event

    def end(self, ending: Ending) -> None:
        """A process that has failed soon after a call is taken to have ended on that."""
        has_failed = ending.has_process_failed
        if self.exited or has_failed is None:
            has_failed = bool(self.exited.status) if self.exited else ending.has_run_failed
        if ending.is_over and has_failed:
            # Every Python framework looks for a GPU, and one that needs it raises.
            sites = (s for s in self._last.values() if s.is_native or s.is_users or not _probes(s))
            self._suspect(sites, self.exited.time / 1e9 if self.exited else ending.time)

    def _blame_exception(self, raised: Raised) -> None:
        self.raised = raised
        if sure := _likeliest(site for site in self._last.values() if site.has_raised(raised)):
            sure.is_fatal = True
        elif raised.topic == "cuda":
            self._suspect(self._last.values(), raised.time / 1e9)
        self._last.clear()

    def _suspect(self, sites: Iterable[_Site], time: float) -> None:
        site = _likeliest(each for each in sites if not each.is_within(_TUNING))
        if site and (seconds := time - site.last_time / 1e9) < _SOON_SECONDS:
            site.is_fatal, site.seconds_to_end = True, max(seconds, 0.0)


def _probes(site: _Site) -> bool:
    return site.call.function == b"cuInit" or site.is_within(_PROBING)


def _likeliest(sites: Iterable[_Site]) -> _Site | None:
    """The last to fail. But a capture that one call has spoiled fails all that follow."""
    spoiled = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    return max(sites, key=lambda site: (site.call.status != spoiled, site.last_time), default=None)


def _wrong_sites(processes: list[_Process], ending: Ending) -> Iterator[_Site]:
    sites = [site for process in processes for site in process.sites.values()]
    yield from (site for site in sites if site.kind != "forked" and site.is_error(ending))
    if forked := next(_forked_sites(processes, ending), None):
        yield forked


def _forked_sites(processes: list[_Process], ending: Ending) -> Iterator[_Site]:
    """A pool's worker lives on after its failure, and hands the exception to its parent."""
    exceptions = [process.raised for process in processes if process.raised]
    has_raised = any(raised.topic in ("fork", "worker") for raised in exceptions)
    for process in processes:
        for site in process.sites.values():
            if site.kind != "forked" or site.is_within(_PROBING):
                continue
            is_recent = ending.time - site.last_time / 1e9 < _SOON_SECONDS
            ends_run = ending.has_run_failed and (has_raised if exceptions else is_recent)
            has_failed = bool(process.exited and process.exited.status)
            if ends_run or has_failed or (site.is_native and site.is_users):
                site.is_fatal = ending.has_run_failed
                yield site
    # A framework may have refused in the child, where hostcall has not seen it.
    for process in processes:
        if (raised := process.raised) and raised.topic == "fork" and raised.started_at is not None:
            call = CallFailed(
                pid=raised.pid,
                time=raised.time,
                site=0,
                function=b"",
                status=0,
                stack=raised.stack,
                started_at=raised.started_at,
            )
            yield _Site(call, process.named, raised.time, is_fatal=True)
