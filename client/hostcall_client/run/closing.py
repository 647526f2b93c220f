"""The end of `hostcall run`: what was instrumented, and what `--check` makes of the run."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from hostcall import _native
from hostcall.core import identity
from hostcall.core.daemon_link import DaemonLink
from hostcall.errors import HostcallError
from hostcall.facts import reports
from hostcall.system import processes
from hostcall.views.error_text import with_origin
from hostcall.wire.homes import home
from hostcall.wire.jobs import attach, notes, runs
from hostcall.wire.queries import control, memory_kinds
from hostcall.wording.text import counted, remark, remark_indented, size
from hostcall_client import checks, diagnosis
from hostcall_client.client import Client
from hostcall_client.daemons import Daemons
from hostcall_client.memory import Coverage, is_leak
from hostcall_client.render import show

_ENDING_SECONDS = 2.0  # for the daemon to see that a process has died
_SHOWN_MISSES = 10
_REMOVED = "the asserts in {}, which NDEBUG has compiled out: build it without -DNDEBUG"


def report(
    settings: runs.Settings,
    events: Sequence[runs.Event],
    status: int,
    judging: checks.Judging | None,
    quiet: bool,
) -> int:
    """Says the closing lines, and returns the status of `--check`."""
    leaks = bool(judging and judging.leaks)
    verdict = Verdict(settings, events, status)
    verdict.warn()
    verdict.gather(leaks)
    verdict.explain(bool(judging) or not quiet)
    found = verdict.check(leaks, judging.allow_empty) if judging else checks.PASSED
    if not quiet:
        verdict.diagnose()
        verdict.by_test(leaks)
        remark(verdict.summary())
    return found


class Verdict:
    """What came of a run, from its processes' `events` and from the daemon."""

    def __init__(self, settings: runs.Settings, events: Sequence[runs.Event], status: int) -> None:
        self._settings = settings
        self._status = status
        if settings.asserts:
            removed = dict.fromkeys(e.why for e in events if isinstance(e, runs.AssertsRemoved))
            events = [*events, *(runs.Missed(_REMOVED.format(file)) for file in removed)]
        self._precompiled = sum(isinstance(event, runs.Precompiled) for event in events)
        self._explained = {event.job for event in events if isinstance(event, runs.Explained)}
        self._cuda_heaps = {e.job: e.bytes for e in events if isinstance(e, runs.CudaHeap)}
        self._missed = any(type(event) is runs.Missed for event in events)
        self._launches = 0
        self._idle: set[str] = set()  # jobs that have only allocated
        self._has_shown = False  # the findings of --check
        self._outgrown: list[tuple[int, int]] = []  # a heap's peak, and CUDA's limit
        self._modules = [event for event in events if isinstance(event, runs.Served)]
        self._out_of_reach = sorted({e.library for e in events if isinstance(e, runs.OutOfReach)})
        self._attached = [event for event in events if isinstance(event, runs.Attached)]
        self._misses = list(dict.fromkeys(e.why for e in events if isinstance(e, runs.Missed)))
        self._jobs: list[reports.JobInfo] = []
        self._errors: list[reports.ErrorGroup] = []
        self._leaks: list[reports.Leak] = []
        self._judged = memory_kinds.named(settings.memory)
        self._coverage = Coverage([], [])

    def gather(self, leaks: bool) -> None:
        """Asks the daemon for the run's jobs and their errors, and their leaks if wanted."""
        deadline = time.monotonic() + _ENDING_SECONDS
        with contextlib.closing(Daemons()) as daemons:
            # The daemon knows those that could not report, and the report those in another home.
            known = daemons.find(control.Find(under=self._settings.tokens[-1]))
        ids = dict.fromkeys([*(e.job for e in self._attached), *(job.id for job in known)])
        # One that could not report has not said what it missed either.
        self._missed |= len(ids) > len({event.job for event in self._attached})
        with Client() as client:
            for id in ids:
                while _is_ending(client.ps(id)[0]) and time.monotonic() < deadline:
                    time.sleep(0.01)
                with contextlib.suppress(HostcallError):  # as from an older daemon
                    self._coverage.holdings += client.holdings(id)
                is_tracked = any(row.job == id for row in self._coverage.holdings)
                self._errors += client.errors(id, memory="all" if is_tracked else None)
                if leaks and (is_tracked or "heap" in self._judged):
                    memory = self._settings.memory if is_tracked else None
                    self._leaks += client.leaks(id, memory=memory)
                self._count_launches(client, id)
                self._compare_heap(client, id)
                self._jobs += client.ps(id)  # last, since those may have found damage
        self._coverage.jobs = self._jobs
        if not ids:
            self._leave_empty_job()

    def warn(self) -> None:
        """Names what could not be instrumented."""
        for why in self._misses[:_SHOWN_MISSES]:
            remark(f"not instrumented: {why}")
        if (more := len(self._misses) - _SHOWN_MISSES) > 0:
            remark(f"not instrumented: {more:,} more")

    def explain(self, shown_later: bool) -> None:
        """Shows what no process has: a failure that came as the program aborted, and a heap that
        would have run out without hostcall. Errors may be `shown_later` in any case."""
        if self._settings.asserts and self._launches and (self._precompiled or not self._modules):
            remark(
                "--asserts cannot turn on asserts that a build has left out: build your own "
                "kernels without -DNDEBUG, which CMake's Release sets"
            )
        unexplained = [e for e in self._errors if e.memory or e.job not in self._explained]
        if not shown_later:
            fatal = [e for e in unexplained if _is_fatal(e) and (e.stack or e.candidates)]
            self._remark_on(fatal)
        if self._outgrown:
            peak, limit = max(self._outgrown)
            remark(
                f"kernels held {size(peak)} or more from malloc, and without hostcall they would "
                f"have only {size(limit)}: raise cudaLimitMallocHeapSize"
            )

    def diagnose(self) -> None:
        """Shows what `hostcall why` would, if a kernel or an allocation has failed for good. Or
        else the host's other errors, and the memory that grows."""
        if not any(map(_is_fatal, self._errors)):
            self._remark_on([e for e in self._errors if e.memory and not self._has_shown])
            if (self._coverage.growing() or self._coverage.grown()) and not self._has_shown:
                remark("; ".join(self._coverage.others(["heap"])))
        else:
            with contextlib.suppress(HostcallError), contextlib.closing(Daemons()) as daemons:
                remark_indented(f"why: {diagnosis.of_run(daemons, self._jobs)}")

    def by_test(self, leaks: bool) -> None:
        """Where the jobs are those of tests: a line for each with findings, and how many passed."""
        findings: dict[str, list[str]] = {}
        for job in self._jobs:
            if test := job.labels.get("test"):
                errors = sum(error.job == job.id for error in self._errors)
                leaked = sum(
                    leak.bytes for leak in self._leaks if leak.job == job.id and is_leak(leak)
                )
                facts = [counted(errors, "error")] if errors else []
                facts += [f"{size(leaked)} leaked"] if leaked else []
                facts += (
                    ["ended abruptly"]
                    if job.state == "lost" and not errors and not job.errors_complete
                    else []
                )
                found = findings.setdefault(test, [])
                found += [f"{', '.join(facts)} (job {job.id})"] if facts else []
        for test, found in sorted(findings.items()):
            if found:
                remark(f"test {test}: {'; '.join(found)}")
        if clean := sum(not found for found in findings.values()):
            sought = f"error or {' or '.join(self._judged)} leak" if leaks else "error"
            some = f"{counted(clean, 'test')} of {len(findings):,} on the GPU"
            remark(f"{some} had no {sought} in what was watched")

    def summary(self) -> str:
        """The closing line: what was instrumented, what it reported, and where to see more."""
        beyond = "".join(f"; {name}'s own kernels are out of reach" for name in self._out_of_reach)
        if self._misses:
            beyond += f"; {counted(len(self._misses), 'part')} not instrumented"
        if not self._instrumented() and not self._launches and not self._has_allocated():
            if self._modules:
                return f"nothing was instrumented: no kernel prints, asserts or allocates{beyond}"
            return f"nothing was instrumented: no kernel was seen{beyond}"
        figures = [counted(sum(job.lines for job in self._jobs), "printf call")]
        if dropped := sum(job.dropped for job in self._jobs):
            figures.append(f"{dropped:,} lost")
        figures.append(self._errors_figure())
        name = shlex.quote(self._jobs[0].name if self._jobs else self._settings.name)
        query = (
            "errors"
            if self._errors
            else "leaks"
            if self._coverage.growing() or not (self._launches or self._instrumented())
            else "tail"
            if any(job.lines for job in self._jobs) and not self._status
            else "launches"
        )
        if query == "launches" and not self._launches:
            query = "tail"
        return f"{self._watched()}{beyond}: {', '.join(figures)} (hostcall {query} {name})"

    def _watched(self) -> str:
        with_sites = [module for module in self._modules if module.sites]
        parts = []
        if with_sites:
            kernels = counted(sum(module.kernels for module in with_sites), "kernel")
            sites = counted(sum(module.sites for module in with_sites), "call site")
            frameworks = " and ".join(sorted({module.framework for module in with_sites}))
            parts.append(f"{kernels} with {sites} from {frameworks}")
        if self._precompiled:
            parts.append(counted(self._precompiled, "precompiled kernel"))
        if not parts and self._instrumented():
            parts.append("kernels from job.compile")
        text = f"instrumented {' and '.join(parts) or 'no kernel'}"
        if self._launches:
            text += f", and recorded {self._launches:,} launch{'' if self._launches == 1 else 'es'}"
        count = len({job.pid for job in self._jobs})
        return f"{text} in {count} processes" if count > 1 else text

    def _errors_figure(self) -> str:
        """A process that ends under a kernel may have had a fault that nobody heard of."""
        unsure = [job for job in self._jobs if not job.errors_complete]
        if self._errors:
            return counted(len(self._errors), "error")
        if any(job.state == "lost" for job in unsure):
            return "no error before a process ended abruptly, which can hide one"
        if any(job.state == "running" for job in self._jobs):
            return "no error so far"
        return "no error on record, but one may be missing" if unsure else "0 errors"

    def _remark_on(self, errors: Sequence[reports.ErrorGroup]) -> None:
        with self._quoting() as source_line:
            for error in errors[:10]:
                remark_indented(with_origin(error, source_line))

    @contextlib.contextmanager
    def _quoting(self) -> Iterator[Callable[[str, str, int], str]]:
        """Gives lines of source by job, file and number."""
        jobs = {job.id: job for job in self._jobs}
        with contextlib.closing(Daemons()) as daemons:
            sources = daemons.sources()
            yield lambda job, file, line: sources.line(jobs[job], file, line)

    def _count_launches(self, client: Client, job: str) -> None:
        with contextlib.suppress(HostcallError):  # an older daemon, of which the job has said so
            count = sum(last.launch_number for last in client.launches(job, n=1))
            self._launches += count
            if not count and any(row.job == job for row in self._coverage.holdings):
                self._idle.add(job)

    def _compare_heap(self, client: Client, job: str) -> None:
        if (limit := self._cuda_heaps.get(job)) and (kernels := client.allocs(job)):
            peak = max(sum(row.live_bytes for row in kernels), *(row.peak_bytes for row in kernels))
            if peak > limit:
                self._outgrown.append((peak, limit))

    def check(self, leaks: bool, allow_empty: bool) -> int:
        """Shows the findings, and returns the status."""
        self._has_shown = True
        certain = [leak for leak in self._leaks if is_leak(leak)]
        # Standard output is the program's.
        with contextlib.redirect_stdout(sys.stderr), self._quoting() as source_line:
            show.errors(self._errors, source_line, self._jobs)
            show.leaks(certain)
        judges_host = self._judged != ("heap",)
        judges_heap = leaks and "heap" in self._judged
        result = checks.Check(
            found=bool(certain) or any(judges_host or not error.memory for error in self._errors),
            complete=all(
                j.errors_complete and (j.heap_complete or not judges_heap) for j in self._jobs
            ),
            missed=self._missed,
            running=any(
                job.state == "running" and (judges_host or job.id not in self._idle)
                for job in self._jobs
            ),
            instrumented=self._instrumented()
            or (checks.were_watched(self._jobs) and not self._misses)
            or (judges_host and bool(self._coverage.holdings)),
            allow_empty=allow_empty,
        )
        if judges_host and (result.instrumented or not allow_empty):
            result.unwatched = self._coverage.gap(self._judged if leaks else ["driver"])
        if not judges_host and any(error.memory for error in self._errors):
            remark("--check judges errors of the host's allocations only with --memory driver")
        if leaks and result.status() == checks.PASSED and self._coverage.others(self._judged):
            remark(f"--check finds no leak {self._coverage.covered(self._judged)}")
        if result.status() == checks.UNKNOWN:
            remark(result.cannot_tell("the run was clean"))
        return result.status()

    def _has_allocated(self) -> bool:
        return bool(self._coverage.holdings)

    def _instrumented(self) -> bool:
        return any(job.instrumented for job in self._jobs) or any(m.sites for m in self._modules)

    def _leave_empty_job(self) -> None:
        """Records a job with no device, or the run's name would still mean the run before it."""
        who = attach.Identity(
            name=self._settings.name,
            run=self._settings.run,
            process=identity.process(),
            labels=identity.labels(self._settings.labels),
            backend="none",
            device=0,
            shift=_native.MIN_SHIFT,
            clock_offset=0,
        )
        try:
            link = DaemonLink(home.find(), who, 1.0, os.getpid())
        except HostcallError as error:
            return remark(f"the run is not recorded: {error}")
        link.segment.set_closed()
        link.detach(wait=True)


def _is_ending(job: reports.JobInfo) -> bool:
    """Not if its process lives on, as a server's does."""
    return job.state == "running" and not processes.lives_on(job.pid)


def _is_fatal(error: reports.ErrorGroup) -> bool:
    return error.kind in notes.FATAL_KINDS or error.asked_bytes is not None
