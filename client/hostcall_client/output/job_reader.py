"""Reading one job's output from its daemon, as pages or as lines."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import msgspec

from hostcall.facts.jobs import JobInfo
from hostcall.wire.layouts.launch_numbers import LaunchNumbers, Stamp
from hostcall.wire.queries import control
from hostcall.wire.queries.pages import Page, PageReader
from hostcall_client.daemons import Daemons
from hostcall_client.output.grep import Grep
from hostcall_client.output.joining import AMPLE_MEMORY, Joiner
from hostcall_client.output.lines import Item
from hostcall_client.output.scratch import Scratch

Select = Callable[[Iterable[Item]], Iterable[Item]]

_UNFILTERED = control.Read(job="", records=True)


class JobReader:
    """Reads a job's last `calls` printf calls, or all of them for None.

    `request` has the filters that the daemon applies, and `select` filters each page's lines.
    `on_page` is given each page with the number of calls that it has moved past. `numbered`
    gives lines their launch numbers. The remaining arguments are the Joiner's.
    """

    def __init__(
        self,
        daemons: Daemons,
        job: JobInfo,
        calls: int | None,
        scratch: Scratch,
        *,
        select: Select,
        request: control.Read = _UNFILTERED,
        on_page: Callable[[PageReader, Page, int], None] = lambda *_: None,
        numbered: bool = False,
        most_waiting: int = 0,
        grep: Grep | None = None,
        memory: int = AMPLE_MEMORY,
    ) -> None:
        connection = daemons.connection_to(job)
        seek = control.Seek(job=job.id, since=request.since, last=calls)
        sought = connection.one(seek, control.Sought)
        request = msgspec.structs.replace(request, job=job.id, cursor=sought.cursor)
        self.job = job
        self.end = sought.end  # the number of the call after the last, when reading began
        self.from_start = sought.earliest  # more `calls` would find nothing older
        self.pages = PageReader(connection, request)
        self._joiner = Joiner(job, most_waiting, sought.unfinished, scratch, grep, memory)
        if job.backend == "cpu":
            self._joiner.numbers = LaunchNumbers(ids_are_numbers=True)
        self._stamps_from = connection if job.backend == "cuda" else None
        self._numbered = numbered
        self._select = select
        self._on_page = on_page

    @property
    def position(self) -> int:
        """The number of the next call."""
        return self.pages.cursor[1]

    def next_page(self, wait: float = 0.0, others: Iterable[JobReader] = ()) -> Page:
        """At the end, it waits up to `wait` seconds for this job or one of `others` to print."""
        watched = {other.job.id: other.position for other in others if other is not self}
        before = self.position
        page = self.pages.read(wait, watched)
        self._on_page(self.pages, page, self.position - before)
        return page

    def stored_pages(self) -> Iterator[Page]:
        """Up to where the job was when reading began, since it may print faster than we read."""
        with contextlib.closing(self.pages):
            while True:
                page = self.next_page()
                yield page
                if not page.head.more or self.position >= self.end:
                    return

    def stored_lines(self, following: bool = False) -> Iterator[Item]:
        """The lines and gaps of `stored_pages`. For a caller that is `following` the job, lines
        that have no newline yet are held back."""
        return itertools.chain.from_iterable(self.stored_stretches(following))

    def stored_stretches(self, following: bool = False) -> Iterator[Iterable[Item]]:
        """As `stored_lines`, in stretches that must each be used up before the next."""
        for page in self.stored_pages():
            yield from self.stretches_of(page)
        if not following or self.pages.ended:
            yield self.held_lines()

    def stretches_of(self, page: Page) -> Iterator[Iterable[Item]]:
        needed = self._numbered or not all(site.kernel for site in page.head.sites.values())
        if self._stamps_from and needed and page.head.stamped and page.records:
            stamps = self._stamps_from.rows(control.GetStamps(job=self.job.id), Stamp)
            self._joiner.numbers = LaunchNumbers(stamps)
            if self.job.state != "running":  # they will stay as they are
                self._stamps_from = None
        return map(self._select, self._joiner.feed(page))

    def held_lines(self) -> Iterable[Item]:
        """Lets go of the lines that have no newline yet, and of those that wait behind them."""
        return self._select(self._joiner.flush())
