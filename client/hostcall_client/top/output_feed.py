"""The newest lines of the chosen job, for work that does not grow with its log."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from hostcall.facts.jobs import JobInfo
from hostcall.views.cells import thread_text
from hostcall.wire.queries import control
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import decode, one_line, place, printable
from hostcall_client.output import last_lines
from hostcall_client.output.job_reader import JobReader
from hostcall_client.output.joining import AMPLE_MEMORY
from hostcall_client.output.lines import Gap, Item, Line, gap_text
from hostcall_client.output.scratch import Scratch
from hostcall_client.top.feed import Feed

KEPT_LINES = 500
WIDEST = 1000  # bytes of a line that are kept
SEARCHED_CALLS = 100_000  # the newest printf calls, which are all that the filter looks at


@dataclass(frozen=True)
class Output:
    """A job's last lines that pass the filter, ready to be drawn."""

    job: JobInfo
    filter_text: str
    lines: list[tuple[str, str | None]]  # who printed and what, escaped; or a gap and None
    whole: bool  # the search reached the start of the log, or found enough
    end: int  # the number of the record after the last


class _NoLongerWantedError(Exception):
    """The screen has asked for something else in the middle of a reading."""


class OutputFeed(Feed[tuple[JobInfo | None, str], Output]):
    """Reads the chosen job's last lines. The filter is plain text, since a regular expression
    that backtracks would hold the GIL, and so freeze the screen, for as long as it liked."""

    def _ask(self, wanted: tuple[JobInfo | None, str]) -> None:
        job, filter_text = wanted
        if job is None:
            return
        old = self.latest
        if old and (old.job, old.filter_text) == wanted and old.end == self._end_of(job):
            return
        with contextlib.suppress(_NoLongerWantedError), contextlib.closing(Scratch()) as scratch:
            self.latest = self._read(job, filter_text, scratch)

    def _end_of(self, job: JobInfo) -> int:
        seek = control.Seek(job=job.id, last=0)
        return self._daemons.connection_to(job).one(seek, control.Sought).end

    def _read(self, job: JobInfo, filter_text: str, scratch: Scratch) -> Output:
        def select(items: Iterable[Item]) -> Iterable[Item]:
            if self._woken.is_set():
                raise _NoLongerWantedError
            return _matching(items, filter_text) if filter_text else items

        def open_reader(calls: int) -> list[JobReader]:
            return [
                JobReader(
                    self._daemons, job, calls, scratch, select=select, most_waiting=KEPT_LINES
                )
            ]

        last, [reader] = last_lines.read(
            open_reader, KEPT_LINES, scratch, memory=AMPLE_MEMORY, most_calls=SEARCHED_CALLS
        )
        whole = reader.from_start or last.count == KEPT_LINES
        return Output(job, filter_text, list(map(_shown, last)), whole, reader.end)


def _matching(items: Iterable[Item], filter_text: str) -> list[Item]:
    """The lines that have the filter's text. Capitals matter only in a filter that has some."""
    fold = str.lower if filter_text == filter_text.lower() else str

    def matches(line: Line) -> bool:
        return filter_text in fold(printable(f"{_who(line, line.kernel or '?')} {line.text}"))

    return [item for item in items if isinstance(item, Line) and matches(item)]


def _who(line: Line, kernel: str) -> str:
    thread = thread_text(line.block, line.thread)
    return f"{kernel} {place(line.file, line.line)} {thread} |"


def _shown(item: Item) -> tuple[str, str | None]:
    if isinstance(item, Gap):
        return gap_text(item), None
    raw = item.raw.removesuffix(b"\n")
    text = printable(decode(raw[:WIDEST])).expandtabs()
    return one_line(_who(item, short_name(item.kernel))[:WIDEST]), text + "…" * (len(raw) > WIDEST)
