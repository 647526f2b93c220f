"""A run as one page, with no script and nothing to fetch."""

import base64
import contextlib
import datetime
import hashlib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

import hostcall
from hostcall import diagnosis
from hostcall.diagnosis.coverage import Coverage
from hostcall.errors import HostcallError
from hostcall.facts.failures import Failure
from hostcall.facts.jobs import JobInfo
from hostcall.facts.memory import HeapHistory, Leak
from hostcall.facts.rows import Row
from hostcall.facts.run import JobFacts, Run
from hostcall.facts.shortage import Segment
from hostcall.facts.stacks import Frame, is_library, users_frame
from hostcall.source_files.quoting import Sources
from hostcall.views import screen
from hostcall.views.cells import device_text, job_text, labels_text, memory_text
from hostcall.wire.queries import control, memory_kinds
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import counted, place, size
from hostcall_client import progress
from hostcall_client.daemons import Daemons
from hostcall_client.export import atomic, plot, segments
from hostcall_client.export.markup import Content, Markup, tag
from hostcall_client.export.shared import caveats, end_of, shortened

MOST_SITES = 500  # of errors, and of leaks
_MOST_MESSAGE = 4000  # characters
_MOST_LINE = 300
_MOST_POOLS = 8  # jobs whose segments are drawn


def write(daemons: Daemons, jobs: Sequence[JobInfo], path: Path) -> None:
    with atomic.text_file(path) as file, progress.showing("Reading the run", len(jobs)) as bar:
        leaks: list[Leak] = []
        histories: list[HeapHistory] = []
        pools: list[list[Segment]] = []
        for job in jobs:
            leaks += daemons.rows_of([job], control.GetLeaks(), Leak)
            histories += daemons.rows_of([job], control.GetHistory(), HeapHistory)
            with contextlib.suppress(HostcallError):  # damage is among the caveats
                pools += filter(None, [daemons.rows_of([job], control.GetSegments(), Segment)])
            bar.done += 1
        run = daemons.run_of(jobs)  # last, since reading may have found damage
        body = _Page(run, leaks).body(histories, pools)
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
    """Makes the page's body from the run's facts."""

    def __init__(self, run: Run, leaks: Sequence[Leak]) -> None:
        self._run = run
        self._coverage = Coverage(run)
        self._sources = Sources()
        self._start = run.jobs[0].info.started
        self._leaks = sorted(leaks, key=Leak.order)

    def body(self, histories: Sequence[HeapHistory], pools: Sequence[list[Segment]]) -> Markup:
        run = self._run
        errors = [self._error(failure) for failure in run.failures[:MOST_SITES]]
        leaks = [self._leak(leak) for leak in self._leaks[:MOST_SITES]]
        heap = [plot.figure(histories, self._start, run.name_of)] if histories else []
        # Those that have run out come first.
        for its in sorted(pools, key=lambda its: not its[0].is_at_failure)[:_MOST_POOLS]:
            heap.append(segments.figure(its, "".join(f" in {who}" for who in self._job_of(its[0]))))
        errors_known = all(job.errors_complete for job in run.infos)
        heap_known = all(job.heap_complete for job in run.infos)
        # A framework's pool is not among them, and it may hold the whole card.
        own = " of the program's own lines" * bool(self._coverage.apart())
        return tag(
            "body",
            *self._heading(),
            _verdict(screen.worded(diagnosis.diagnose(run), self._sources)),
            *self._caveats(),
            tag("h2", "Jobs"),
            self._table(),
            tag("h2", "Errors"),
            *(errors or [self._nothing("errors", errors_known)]),
            *_left_out(len(run.failures), "errors"),
            tag("h2", "Leaks"),
            *(leaks or [self._nothing(f"live blocks{own}", heap_known)]),
            *_left_out(len(self._leaks), "leaks"),
            *self._covered(),
            tag("h2", "Memory"),
            *([*heap, *self._held_apart()] or [self._nothing("allocations", heap_known)]),
            tag("footer", f"Made by hostcall {hostcall.__version__}"),
        )

    def _heading(self) -> Iterator[Markup]:
        started = datetime.datetime.fromtimestamp(self._start).astimezone()
        live = size(sum(leak.bytes for leak in self._leaks))
        pooled = sum(row.bytes for row in self._coverage.untracked_pools())
        yield tag("h1", self._run.name)
        yield _facts(
            f"started {started:%Y-%m-%d %H:%M:%S %Z}",
            f"errors at {counted(len(self._run.failures), 'site')}",
            f"{live} live at {counted(len(self._leaks), 'site')}",
            *([f"{size(pooled)} in pools"] if pooled else []),
        )

    def _caveats(self) -> Iterator[Markup]:
        if items := [
            tag("li", f"{self._run.name_of(job)}: {'; '.join(found)}.")
            for job in self._run.jobs
            if (found := caveats(job))
        ]:
            yield tag("aside", tag("strong", "This may not be the whole story"), tag("ul", *items))

    def _table(self) -> Markup:
        rows = [
            {
                "Job": job_text(job := each.info),
                "State": job.state,
                "Device": device_text(job),
                "User": job.user,
                "PID": str(job.pid),
                "Ran for": f"{end_of(each) - job.started:,.1f} s",
                "Lines": f"{job.lines:,}",
                "Dropped": f"{'' if job.dropped_exact else '≥ '}{job.dropped:,}",
                "Labels": labels_text(job),
            }
            for each in self._run.jobs
        ]
        head = tag("tr", *(tag("th", name) for name in rows[0]))
        body = (tag("tr", *(tag("td", cell) for cell in row.values())) for row in rows)
        return tag("div", tag("table", head, *body), class_="scrolls")

    def _covered(self) -> Iterator[Markup]:
        """Which memory those are of."""
        if self._coverage.holdings or self._coverage.is_tracked("heap"):
            yield tag("p", f"That covers blocks {self._coverage.covered(memory_kinds.KINDS)}.")

    def _held_apart(self) -> list[Markup]:
        """What pools and libraries hold, which no line of the plot has."""
        rows = [
            tag("li", ": ".join([*self._job_of(row), str(row)])) for row in self._coverage.apart()
        ]
        return [tag("ul", *rows)] if rows else []

    def _nothing(self, what: str, known: bool) -> Markup:
        if not self._coverage.is_tracked("heap") and not self._coverage.holdings:
            return tag("p", "Not known: nothing was instrumented.")
        return tag(
            "p", f"No {what}." if known else f"No {what} on record, but some may be missing."
        )

    def _error(self, failure: Failure) -> Markup:
        finding = diagnosis.explain(self._run, failure)
        title = screen.verdict_of(finding).removesuffix(f": {failure.message}")
        when = [] if failure.time is None else [f"first at {failure.time - self._start:,.3f} s"]
        about = tag(
            "div",
            tag("h3", tag("span", shortened(title, _MOST_LINE), class_="error")),
            tag("p", shortened(failure.message, _MOST_MESSAGE), class_="message"),
            _facts(*self._job_of(failure), *filter(None, [finding.extent]), *when),
            tag("ul", *(tag("li", each) for each in screen.evidence_of(finding))),
            *_stack(finding.stack),
        )
        sources = [
            part
            for each in finding.places
            for part in (
                _facts(f"{each.role} {place(each.file, each.line)}"),
                *self._excerpt(each.job, each.file, each.line),
            )
        ]
        unknown = self._excerpt(self._run.job_of(failure), None, None)
        return tag("article", about, tag("div", *(sources or unknown)))

    def _leak(self, leak: Leak) -> Markup:
        sizes = " to ".join(f"{each:,}" for each in sorted({leak.smallest, leak.largest}))
        facts = _facts(
            f"{counted(leak.blocks, 'block')} of {sizes} byte{'' if leak.largest == 1 else 's'}",
            f"trend: {leak.trend}",
            f"from {counted(leak.launch_count, 'launch')}"
            if leak.memory == "heap"
            else memory_text(leak),
            f"oldest at {leak.oldest - self._start:,.3f} s",
            *([] if leak.exact else ["not exact"]),
        )
        frame = users_frame(leak.stack)
        who = frame.function or "the host" if frame else leak.kernel or "an unknown kernel"
        heading = tag("h3", tag("span", size(leak.bytes), class_="leak"), f" in {short_name(who)}")
        where = _facts(*([place(leak.file, leak.line)] if leak.file else []), *self._job_of(leak))
        source = self._excerpt(self._run.job_of(leak), leak.file, leak.line)
        about = tag("div", heading, where, facts, *_stack(leak.stack))
        return tag("article", about, tag("div", *source))

    def _job_of(self, row: Row) -> list[str]:
        return [self._run.name_of(row)] if len(self._run.jobs) > 1 else []

    def _excerpt(self, job: JobFacts, file: str | None, line: int | None) -> list[Markup]:
        excerpt = self._sources.around(job, file, line)
        lines = [
            tag("mark" if at == line else "span", tag("b", str(at)), shortened(text, _MOST_LINE))
            for at, text in excerpt.lines.items()
        ]
        source = [tag("pre", tag("code", *lines))] if lines else []
        return source + ([tag("p", excerpt.note, class_="note")] if excerpt.note else [])


def _verdict(why: screen.Diagnosis) -> Markup:
    parts = [tag("strong", shortened(why.verdict, _MOST_MESSAGE))]
    for each in why.source:
        parts.append(tag("p", f"{each.role} {place(each.file, each.line)}"))
        parts += [tag("p", each.text, class_="message")] if each.text else []
    evidence = tag("ul", *(tag("li", shortened(fact, _MOST_MESSAGE)) for fact in why.evidence))
    advice = tag("p", f"Next: {why.next}")
    return tag("section", *parts, evidence, *_stack(why.stack), advice, class_="verdict")


def _stack(frames: Sequence[Frame]) -> list[Markup]:
    """The host's, innermost first, with the user's own frames in bold."""
    items = (
        tag("li", str(each) if is_library(each.file) else tag("strong", str(each)))
        for each in frames
    )
    title = tag("summary", "The host's stack")
    return [tag("details", title, tag("ol", *items), class_="stack")] if frames else []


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
