"""The newest lines of the chosen job, for work that does not grow with its log."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hostcall.cells import thread_text
from hostcall.text import counted, decode, one_line, place, printable
from hostcall.wire import control
from hostcall.wire.pages import PageReader
from hostcall.wire.reports import JobInfo
from hostcall_client.output.joining import Joiner
from hostcall_client.output.lines import Gap, Item, Line
from hostcall_client.output.scratch import Scratch
from hostcall_client.top.feed import Feed, key

KEPT_LINES = 500
WIDEST = 1000  # bytes of a line that are kept
REACHES = (KEPT_LINES, 10_000, 100_000)  # printf calls from the end, tried in turn


@dataclass(frozen=True)
class Output:
    job: JobInfo
    needle: str
    lines: list[tuple[str, str | None]]  # who printed and what, escaped; or a gap and None
    whole: bool  # the search reached the start of the log, or found enough
    end: int  # the number of the record after the last


class OutputFeed(Feed[tuple[JobInfo | None, str], Output]):
    """The filter is plain text. A regular expression that backtracks would hold the GIL, and so
    freeze the screen, for as long as it liked."""

    def _ask(self, wanted: tuple[JobInfo | None, str]) -> None:
        job, needle = wanted
        if job is None:
            return
        old = self.latest
        if old and (key(old.job), old.needle) != (key(job), needle):
            old = None
        for reach in REACHES:
            sought = self._daemons.of(job).one(control.Seek(job=job.id, last=reach), control.Sought)
            if old and (old.job, old.end) == (job, sought.end):
                return
            kept = collections.deque[Item](maxlen=KEPT_LINES)
            for items in self._pages(job, sought):
                if self._overtaken():
                    return
                kept += _matching(items, needle) if needle else items
            whole = sought.earliest or len(kept) == KEPT_LINES
            if whole or reach == REACHES[-1]:
                self.latest = Output(job, needle, list(map(_shown, kept)), whole, sought.end)
                return

    def _pages(self, job: JobInfo, sought: control.Sought) -> Iterator[Iterable[Item]]:
        """Up to where the job was at the seek, since it may print faster than we read."""
        request = control.Read(job=job.id, cursor=sought.cursor, records=True)
        reader = PageReader(self._daemons.of(job), request)
        with contextlib.closing(reader), contextlib.closing(Scratch()) as scratch:
            joiner = Joiner(job, KEPT_LINES, sought.unfinished, scratch)
            while True:
                page = reader.read()
                yield joiner.feed(page)
                if not page.head.more or reader.cursor[1] >= sought.end:
                    break
            yield joiner.flush()


def _matching(items: Iterable[Item], needle: str) -> list[Item]:
    """Capitals matter only in a filter that has some."""
    fold = str.lower if needle == needle.lower() else str
    return [
        item
        for item in items
        if isinstance(item, Line) and needle in fold(printable(f"{_who(item)} {item.text}"))
    ]


def _who(line: Line) -> str:
    thread = thread_text(line.block, line.thread)
    return f"{line.kernel or '?'} {place(line.file, line.line)} {thread} |"


def _shown(item: Item) -> tuple[str, str | None]:
    if isinstance(item, Gap):
        return f"--- {counted(item.dropped, 'printf call')} lost ---", None
    raw = item.raw.removesuffix(b"\n")
    text = printable(decode(raw[:WIDEST])).expandtabs()
    return one_line(_who(item)[:WIDEST]), text + "…" * (len(raw) > WIDEST)
