"""A run as one page, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import datetime
import hashlib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

import hostcall
from hostcall.facts import reports
from hostcall.facts.stacks import users_frame
from hostcall.source_files.sources import Sources
from hostcall.views.cells import device_text, job_text, labels_text, launch_cell, memory_text
from hostcall.views.error_text import holders_of
from hostcall.wire.queries import control, memory_kinds
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import counted, place, size
from hostcall_client import diagnosis, progress
from hostcall_client.daemons import Daemons
from hostcall_client.diagnosis.answer import Diagnosis
from hostcall_client.export import atomic, plot
from hostcall_client.export.findings import Findings, shortened
from hostcall_client.export.markup import Content, Markup, tag
from hostcall_client.memory import Coverage, host_rows

MOST_SITES = 500  # of errors, and of leaks
_MOST_MESSAGE = 4000  # characters
_MOST_LINE = 300


def write(daemons: Daemons, jobs: Sequence[reports.JobInfo], path: Path) -> None:
    with atomic.text_file(path) as file, progress.showing("Reading the run", len(jobs)) as bar:
        found = []
        leaks: list[reports.Leak] = []
        for job in jobs:
            leaks += daemons.rows(job.host, control.GetLeaks(job=job.id), reports.Leak)
            leaks += host_rows(daemons, job, control.GetHostLeaks(job=job.id), reports.Leak)
            found.append(Findings.of(daemons, job))
            bar.done += 1
        page = _Page(found, leaks, Coverage.of(daemons, jobs), daemons.sources())
        body = page.body(diagnosis.of_run(daemons, jobs))
        file.write(_document(f"{jobs[0].name} - hostcall", body))


def _document(title: str, body: Markup) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', title).source}\n<style>{style}</style>\n</head>\n{body.source}\n</html>\n"
    )


class _Page:
    """Makes the page's body from what was found in each job."""

    def __init__(
        self,
        found: Sequence[Findings],
        leaks: Sequence[reports.Leak],
        coverage: Coverage,
        sources: Sources,
    ) -> None:
        self._coverage = coverage
        self._found = found
        self._sources = sources
        self._jobs = {(each.job.host, each.job.id): each.job for each in found}
        self._start = min(each.job.started for each in found)
        self._leaks = sorted(leaks, key=reports.Leak.order)
        self._errors = reports.earliest_first(error for each in found for error in each.errors)

    def body(self, why: Diagnosis) -> Markup:
        jobs = self._jobs.values()
        errors = [self._error(error) for error in self._errors[:MOST_SITES]]
        leaks = [self._leak(leak) for leak in self._leaks[:MOST_SITES]]
        histories = [history for each in self._found for history in each.histories]
        heap = [plot.figure(histories, self._start, len(jobs) > 1)] if histories else []
        errors_known = all(job.errors_complete for job in jobs)
        heap_known = all(job.heap_complete for job in jobs)
        return tag(
            "body",
            *self._heading(),
            _verdict(why),
            *self._caveats(),
            tag("h2", "Jobs"),
            self._table(),
            tag("h2", "Errors"),
            *(errors or [self._nothing("errors", errors_known)]),
            *_left_out(len(self._errors), "errors"),
            tag("h2", "Leaks"),
            *(leaks or [self._nothing("live blocks", heap_known)]),
            *_left_out(len(self._leaks), "leaks"),
            *self._covered(),
            tag("h2", "Memory"),
            *(heap or [self._nothing("allocations", heap_known)]),
            tag("footer", f"Made by hostcall {hostcall.__version__}"),
        )

    def _heading(self) -> Iterator[Markup]:
        started = datetime.datetime.fromtimestamp(self._start).astimezone()
        live = size(sum(leak.bytes for leak in self._leaks))
        yield tag("h1", self._found[0].job.name)
        yield _facts(
            f"started {started:%Y-%m-%d %H:%M:%S %Z}",
            f"errors at {counted(len(self._errors), 'site')}",
            f"{live} live at {counted(len(self._leaks), 'site')}",
        )

    def _caveats(self) -> Iterator[Markup]:
        if items := [
            tag("li", f"Job {job_text(each.job)}: {'; '.join(caveats)}.")
            for each in self._found
            if (caveats := each.caveats())
        ]:
            yield tag("aside", tag("strong", "This may not be the whole story"), tag("ul", *items))

    def _table(self) -> Markup:
        rows = [
            {
                "Job": job_text(job := each.job),
                "State": job.state,
                "Device": device_text(job),
                "User": job.user,
                "PID": str(job.pid),
                "Ran for": f"{each.end - job.started:,.1f} s",
                "Lines": f"{job.lines:,}",
                "Dropped": f"{'' if job.dropped_exact else '≥ '}{job.dropped:,}",
                "Labels": labels_text(job),
            }
            for each in self._found
        ]
        head = tag("tr", *(tag("th", name) for name in rows[0]))
        body = (tag("tr", *(tag("td", cell) for cell in row.values())) for row in rows)
        return tag("div", tag("table", head, *body), class_="scrolls")

    def _covered(self) -> Iterator[Markup]:
        """Which memory those are of, and what else is held."""
        coverage = self._coverage
        if coverage.holdings or coverage.is_tracked("heap"):
            yield tag("p", f"That covers blocks {coverage.covered(memory_kinds.KINDS)}.")
        if apart := coverage.apart():
            who = (f"Job {job_text(row)}: " if len(self._jobs) > 1 else "" for row in apart)
            yield tag(
                "ul", *(tag("li", f"{job}{row}") for job, row in zip(who, apart, strict=True))
            )

    def _nothing(self, what: str, known: bool) -> Markup:
        if not self._coverage.is_tracked("heap") and not self._coverage.holdings:
            return tag("p", "Not known: nothing was instrumented.")
        return tag(
            "p", f"No {what}." if known else f"No {what} on record, but some may be missing."
        )

    def _error(self, error: reports.ErrorGroup) -> Markup:
        facts = []
        if extent := reports.extent_of(error):
            facts.append(extent)
        elif not error.cause:  # the GPU does not count the threads of a fault
            facts.append(counted(error.count, "call" if error.memory else "thread"))
        if error.time is not None:
            facts.append(f"first at {error.time - self._start:,.3f} s")
        if error.launch is not None:
            facts.append(f"launch {launch_cell(error.launch_number, error.launch)}")
        elif error.launch_number is not None:
            facts.append(f"launch {error.launch_number}")
        if not error.memory and (frame := users_frame(error.stack)):
            facts.append(f"launched at {frame}")
        facts += (*map(str, error.parameters), *holders_of(error))
        message = tag("p", shortened(error.message, _MOST_MESSAGE), class_="message")
        return self._site(error, tag("span", error.kind, class_="error"), message, _facts(*facts))

    def _leak(self, leak: reports.Leak) -> Markup:
        sizes = " to ".join(f"{each:,}" for each in sorted({leak.smallest, leak.largest}))
        facts = _facts(
            f"{counted(leak.blocks, 'block')} of {sizes} byte{'' if leak.largest == 1 else 's'}",
            f"trend: {leak.trend}",
            f"from {leak.launch_count:,} launch{'' if leak.launch_count == 1 else 'es'}"
            if leak.memory == "heap"
            else memory_text(leak),
            f"oldest at {leak.oldest - self._start:,.3f} s",
            *([] if leak.exact else ["not exact"]),
        )
        return self._site(leak, tag("span", size(leak.bytes), class_="leak"), facts)

    def _site(self, row: reports.ErrorGroup | reports.Leak, what: Markup, *more: Markup) -> Markup:
        where = [place(row.file, row.line)] if row.file else []
        where += [f"job {job_text(row)}"] if len(self._jobs) > 1 else []
        frame = users_frame(row.stack) if row.memory not in (None, "heap") else None
        who = frame.function or "the host" if frame else row.kernel or "an unknown kernel"
        heading = tag("h3", what, f" in {short_name(who)}")
        excerpt = self._sources.around(self._jobs[row.host, row.job], row.file, row.line)
        lines = [
            tag(
                "mark" if number == row.line else "span",
                tag("b", str(number)),
                shortened(line, _MOST_LINE),
            )
            for number, line in excerpt.lines.items()
        ]
        source = [tag("pre", tag("code", *lines))] if lines else []
        source += [tag("p", excerpt.note, class_="note")] if excerpt.note else []
        return tag("article", tag("div", heading, _facts(*where), *more), tag("div", *source))


def _verdict(why: Diagnosis) -> Markup:
    parts = [tag("strong", shortened(why.verdict, _MOST_MESSAGE))]
    for each in why.source:
        parts.append(tag("p", f"{each.role} {place(each.file, each.line)}"))
        parts += [tag("p", each.text, class_="message")] if each.text else []
    evidence = tag("ul", *(tag("li", shortened(fact, _MOST_MESSAGE)) for fact in why.evidence))
    return tag("section", *parts, evidence, tag("p", f"Next: {why.next}"), class_="verdict")


def _facts(*facts: str) -> Markup:
    """A line breaks between facts rather than inside one."""
    parts: list[Content] = []
    for fact in facts:
        parts += (" · ", tag("span", fact))
    return tag("p", *parts[1:], class_="facts")


def _left_out(count: int, command: str) -> Iterator[Markup]:
    if count > MOST_SITES:
        more = f"Not shown: {counted(count - MOST_SITES, 'more site')}. "
        yield tag("p", more, tag("code", f"hostcall {command}"), " lists them all.")
