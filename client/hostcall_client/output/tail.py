"""Reading the output of a run, which may be several attachments, now or as it arrives."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from hostcall.errors import HostcallError
from hostcall.wire import control
from hostcall.wire.pages import Page, PageReader
from hostcall.wire.reports import JobInfo
from hostcall_client.daemons import Daemons
from hostcall_client.output import arranging
from hostcall_client.output.grep import Grep
from hostcall_client.output.joining import AMPLE_MEMORY, Joiner
from hostcall_client.output.lines import Gap, Item, Line, in_batches
from hostcall_client.output.scratch import Queue, Scratch
from hostcall_client.progress import Progress

_QUIET_SECONDS = 1.0  # after which a follower shows what it has held back, and looks for new ranks
_HOLD_SECONDS = 5.0  # the longest that it holds collapsed lines while output flows
_TURN_SECONDS = 0.05
_HELD_LINES = 500_000  # behind an unfinished one, to keep their order

# Sorting and collapsing stay under 400 MB. These are the shares that arranging.py does not set.
_JOINING_BYTES = 96 << 20
_LAST_LINES_BYTES = 16 << 20
_READ_TOGETHER = 4  # attachments, each of which holds a page or two


@dataclass
class Source:
    job: JobInfo
    reader: PageReader
    joiner: Joiner
    end: int  # the number of the record after the last, when reading began
    earliest: bool


@dataclass
class Tail:
    daemons: Daemons
    jobs: list[JobInfo]
    find_again: Callable[[], list[JobInfo]]  # the run's attachments as they are now
    request: control.Read  # the filters that the daemon applies
    remark: Callable[[str], None]
    follow: bool = False
    last: int | None = None
    grep: Grep | None = None
    collapse: bool = False
    sort: bool = False
    progress: Progress = field(default_factory=lambda: Progress(None))  # in calls
    _scratch: Scratch = field(default_factory=Scratch, init=False)

    def raw(self) -> Iterator[bytes | memoryview | Gap]:
        """The bytes as they were printed. Pieces are only joined where an option needs lines."""
        if self.last is not None or self.grep or self.collapse or self.sort:
            for items in self.batches():
                for is_gap, run in itertools.groupby(items, lambda item: isinstance(item, Gap)):
                    if is_gap:
                        yield from (gap for gap in run if isinstance(gap, Gap))
                    else:
                        yield b"".join(line.raw for line in run if isinstance(line, Line))
            return
        self.request = msgspec.structs.replace(self.request, records=False)
        sources = [self._open(job, None) for job in self.jobs]
        stored = ((source, page) for source in sources for page in self._stored(source))
        for source, page in self._followed(sources) if self.follow else stored:
            if page and page.head.lost:
                yield Gap.of(source.job, page.head.lost)
            if page and page.text:
                yield page.text

    def batches(self) -> Iterator[list[Item]]:
        """Lines and gaps, in lists that are each worth a write."""
        try:
            if self.sort:
                unsorted = itertools.chain.from_iterable(self._unsorted(None))
                yield from in_batches(self._last(arranging.in_grid_order(unsorted, self._scratch)))
            else:
                for items in self._unsorted(self.last):
                    yield from in_batches(items)
        finally:
            self._scratch.close()
            if self.grep:
                self.grep.close()

    @property
    def _reads_all(self) -> bool:
        """Whether lines are gathered before they are shown, which must not take much memory."""
        return self.sort or self.collapse

    def _unsorted(self, last: int | None) -> Iterator[Iterable[Item]]:
        """Stretches of output. There may be a long wait after each, so it is to be shown whole."""
        if last is not None:
            sources, items = self._window(last)
            yield items
        else:
            sources = [self._open(job, None) for job in self.jobs]
            if not self.follow:
                yield self._combined([self._stored_items(source) for source in sources])
        if self.follow:
            yield from self._live(sources)

    def _window(self, last: int) -> tuple[list[Source], Iterable[Item]]:
        """Filters may pass few lines, so it reads ever further back until it has enough."""
        records: int | None = None if self.collapse else last
        while True:
            sources = [self._open(job, records) for job in self.jobs]
            found = collections.Counter[str]()

            def counted(source: Source, found: collections.Counter[str] = found) -> Iterator[Item]:
                for item in self._stored_items(source):
                    found[source.job.id] += isinstance(item, Line)
                    yield item

            items = self._last(self._combined([counted(source) for source in sources]))
            if all(source.earliest or found[source.job.id] >= last for source in sources):
                return sources, items
            records = records and max(records * 16, 4096)

    def _last(self, items: Iterable[Item]) -> Iterable[Item]:
        if self.last is None:
            return items
        memory = _LAST_LINES_BYTES if self._reads_all else AMPLE_MEMORY // 2
        return arranging.last_lines(items, self.last, Queue(self._scratch, memory))

    def _combined(self, streams: list[Iterator[Item]]) -> Iterable[Item]:
        items: Iterable[Item]
        if self._reads_all and len(streams) > _READ_TOGETHER:
            items = arranging.merged_by_time(streams, self._scratch)
        else:
            items = heapq.merge(*streams, key=arranging.time_of)
        if not self.collapse:
            return items
        collapser = arranging.Collapser(self._scratch)
        collapser.feed(items)
        return collapser.flush()

    def _stored_items(self, source: Source) -> Iterator[Item]:
        for page in self._stored(source):
            yield from self._matching(source.joiner.feed(page))
        if not self.follow or source.reader.ended:
            yield from self._matching(source.joiner.flush())

    def _live(self, sources: list[Source]) -> Iterator[Iterable[Item]]:
        collapser, shown = arranging.Collapser(self._scratch), time.monotonic()
        for source, page in self._followed(sources):
            if self._reads_all and len(sources) > _READ_TOGETHER:
                source.reader.close()  # or each would hold the page that it has asked for ahead
            items: Iterable[Item] = source.joiner.feed(page) if page else ()
            if not page or page.head.ended:
                items = itertools.chain(items, source.joiner.flush())
            if not self.collapse:
                yield self._matching(items)
                continue
            collapser.feed(self._matching(items))
            if not page or (not page.head.more and time.monotonic() - shown > _HOLD_SECONDS):
                yield collapser.flush()
                shown = time.monotonic()
        yield collapser.flush()

    def _matching(self, items: Iterable[Item]) -> Iterable[Item]:
        return self.grep.matching(items) if self.grep else items

    def _open(self, job: JobInfo, last: int | None, among: int = 0) -> Source:
        """`among` counts the attachments that share the memory, if more have come since."""
        seek = control.Seek(job=job.id, since=self.request.since, last=last)
        sought = self.daemons.of(job).one(seek, control.Sought)
        request = msgspec.structs.replace(self.request, job=job.id, cursor=sought.cursor)
        self.progress.total = (self.progress.total or 0) + sought.end - sought.cursor[1]
        reader = PageReader(self.daemons.of(job), request)
        patience = 0 if self.follow else _HELD_LINES
        sharing = among or len(self.jobs)
        if not self.follow:
            sharing = min(sharing, _READ_TOGETHER)
        memory = _JOINING_BYTES // sharing if self._reads_all else AMPLE_MEMORY
        joiner = Joiner(job, patience, sought.unfinished, self._scratch, self.grep, memory)
        return Source(job, reader, joiner, sought.end, sought.earliest)

    def _read(self, source: Source, wait: float = 0.0, others: Iterable[Source] = ()) -> Page:
        watched = {other.job.id: other.reader.cursor[1] for other in others if other is not source}
        before = source.reader.cursor[1]
        page = source.reader.read(wait, watched)
        self.progress.done += source.reader.cursor[1] - before
        for text in source.reader.remarks(page):
            self.remark(text)
        return page

    def _stored(self, source: Source) -> Iterator[Page]:
        """Up to where the job was when reading began, since it may print faster than we read."""
        with contextlib.closing(source.reader):
            while True:
                page = self._read(source)
                yield page
                if not page.head.more or source.reader.cursor[1] >= source.end:
                    return

    def _followed(self, sources: list[Source]) -> Iterator[tuple[Source, Page | None]]:
        """Pages until every attachment has ended. None says that a source has gone quiet."""
        heard = {source.job.id: time.monotonic() for source in sources}
        looked = turn = time.monotonic()
        try:
            while True:
                live = [source for source in sources if not source.reader.ended]
                # One waits for all, and the daemon answers at once if any of them has news.
                # Several daemons cannot do that for each other, so they are asked in turn.
                together = len({source.job.host for source in live}) == 1
                if live and not together and max(heard.values()) < turn:
                    time.sleep(_TURN_SECONDS)
                turn = time.monotonic()
                for source in live:
                    before, waits = source.reader.cursor, together and source is live[0]
                    try:
                        page = (
                            self._read(source, _QUIET_SECONDS, live)
                            if waits
                            else self._read(source)
                        )
                    except HostcallError as error:
                        self.daemons.fail(source.job.host, error)
                        for other in live:
                            other.reader.ended |= other.job.host == source.job.host
                        break
                    now = time.monotonic()
                    if source.reader.cursor != before or page.head.ended:
                        heard[source.job.id] = now
                        yield source, page
                    elif now - heard[source.job.id] >= _QUIET_SECONDS:
                        yield source, None
                if not live or time.monotonic() - looked > _QUIET_SECONDS:
                    looked = time.monotonic()
                    late = [job for job in self.find_again() if job.id not in heard]
                    added = [self._open_late(job, len(sources) + len(late)) for job in late]
                    heard |= {source.job.id: looked for source in added}
                    sources += added
                    if not live and not added:
                        return
        finally:
            for source in sources:
                source.reader.close()

    def _open_late(self, job: JobInfo, among: int) -> Source:
        """An attachment that began after we did has nothing from before any mark."""
        if isinstance(self.request.since, str):
            self.request = msgspec.structs.replace(self.request, since=None)
        return self._open(job, None, among)
