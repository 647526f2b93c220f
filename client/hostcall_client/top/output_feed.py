"""The newest lines of the chosen job, for work that does not grow with its log."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from hostcall.cells import thread_text
from hostcall.text import counted, decode, one_line, place, printable
from hostcall.wire import control
from hostcall.wire.reports import JobInfo
from hostcall_client.output import last_lines
from hostcall_client.output.job_reader import JobReader
from hostcall_client.output.joining import AMPLE_MEMORY
from hostcall_client.output.lines import Gap, Item, Line
from hostcall_client.output.scratch import Scratch
from hostcall_client.top.feed import Feed

KEPT_LINES = 500
WIDEST = 1000  # bytes of a line that are kept
SEARCHED_CALLS = 100_000  # the newest printf calls, which are all that the filter looks at


@dataclass(frozen=True)
class Output:
    job: JobInfo
    needle: str
    lines: list[tuple[str, str | None]]  # who printed and what, escaped; or a gap and None
    whole: bool  # the search reached the start of the log, or found enough
    end: int  # the number of the record after the last


class _NoLongerWantedError(Exception):
    """The screen has asked for something else in the middle of a reading."""


class OutputFeed(Feed[tuple[JobInfo | None, str], Output]):
    """The filter is plain text. A regular expression that backtracks would hold the GIL, and so
    freeze the screen, for as long as it liked."""

    def _ask(self, wanted: tuple[JobInfo | None, str]) -> None:
        job, needle = wanted
        if job is None:
            return
        old = self.latest
        if old and (old.job, old.needle) == wanted and old.end == self._end_of(job):
            return
        with contextlib.suppress(_NoLongerWantedError), contextlib.closing(Scratch()) as scratch:
            self.latest = self._read(job, needle, scratch)

    def _end_of(self, job: JobInfo) -> int:
        seek = control.Seek(job=job.id, last=0)
        return self._daemons.connection_to(job).one(seek, control.Sought).end

    def _read(self, job: JobInfo, needle: str, scratch: Scratch) -> Output:
        def select(items: Iterable[Item]) -> Iterable[Item]:
            if self._woken.is_set():
                raise _NoLongerWantedError
            return _matching(items, needle) if needle else items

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
        return Output(job, needle, list(map(_shown, last)), whole, reader.end)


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
