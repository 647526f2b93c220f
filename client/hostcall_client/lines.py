"""From printf calls to lines: joining a thread's pieces, and the views over whole lines."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from hostcall.text import decode
from hostcall.wire.pages import RECORD, Page
from hostcall.wire.reports import Index, JobInfo
from hostcall_client.grep import Grep

_MAX_LINE_BYTES = 1 << 20  # of a thread that never prints a newline


class Line(msgspec.Struct, gc=False):
    """Time, file and line are those of its first piece."""

    job: str
    rank: int | None
    device: int
    time: float
    kernel: str | None
    launch: int
    block: Index
    thread: Index
    file: str | None
    line: int | None
    raw: bytes  # exactly as printed, with the newline if there was one
    host: str | None = None
    count: int = 1  # of the lines that a collapsed one stands for

    @property
    def text(self) -> str:
        """Without the newline. Bytes that are not UTF-8 are escaped, and control codes are not."""
        return decode(self.raw.removesuffix(b"\n"))


class Gap(msgspec.Struct):
    """That many printf calls are missing here."""

    job: str
    rank: int | None
    device: int
    dropped: int
    host: str | None = None

    @classmethod
    def of(cls, job: JobInfo, dropped: int) -> Gap:
        return cls(job.id, job.rank, job.device, dropped, job.host)


Item = Line | Gap


class Joiner:
    """For one attachment. A line takes the place of its first piece, if no more than `patience`
    later lines have to wait for its end. Otherwise it comes when it is finished."""

    def __init__(
        self, job: JobInfo, patience: int, begun: Iterable[Sequence[int]], grep: Grep | None
    ) -> None:
        """`begun` are the warps with lines that began before the first page, which are left out."""
        self._grep = grep
        self._begun = {key for warp in begun for key in _threads_of(*warp)}
        self._job, self._patience = job, patience
        self._unfinished: dict[tuple[int, Index, Index], Line] = {}
        self._queue = collections.deque[Line]()
        self._overtaken: dict[int, Line] = {}

    def feed(self, page: Page) -> list[Item]:
        items: list[Item] = []
        if page.head.lost:  # pieces on its two sides may not belong together
            items += (*self.flush(), Gap.of(self._job, page.head.lost))
            self._begun.clear()
        self._join(page)
        queue = self._queue
        while queue and self._unfinished:
            line = queue[0]
            if self._unfinished.get((line.launch, line.block, line.thread)) is not line:
                items.append(queue.popleft())
            elif len(queue) > self._patience:
                self._overtaken[id(line)] = queue.popleft()
            else:
                return items
        items += queue
        queue.clear()
        return items

    def flush(self) -> list[Item]:
        """All that is held, with the lines that have no newline yet."""
        lines: list[Item] = [*self._overtaken.values(), *self._queue]
        for held in (self._overtaken, self._queue, self._unfinished):
            held.clear()
        return lines

    def _join(self, page: Page) -> None:
        text, records = bytes(page.text), page.records
        if self._grep and page.head.whole_lines and not self._unfinished and not self._begun:
            text, records = self._grep.narrow(text, records)
        sites, offset = page.head.sites, page.head.clock_offset
        job, rank, device, host = self._job.id, self._job.rank, self._job.device, self._job.host
        start, unfinished, begun = 0, self._unfinished, self._begun
        for time, end, launch, bx, by, bz, tx, ty, tz, index in RECORD.iter_unpack(records):
            site, block, thread = sites[index], (bx, by, bz), (tx, ty, tz)
            while start < end:
                stop = text.find(b"\n", start, end) + 1
                piece, start = text[start : stop or end], stop or end
                if begun and (launch, block, thread) in begun:
                    if stop:
                        begun.remove((launch, block, thread))
                    continue
                if unfinished and (line := unfinished.pop((launch, block, thread), None)):
                    line.raw += piece
                    if self._overtaken.pop(id(line), None):
                        self._queue.append(line)
                else:
                    when = (time + offset) / 1e9
                    line = Line(
                        job, rank, device, when, site.kernel, launch, block, thread,
                        site.file, site.line, piece, host,
                    )  # fmt: skip
                    self._queue.append(line)
                if not stop and len(line.raw) <= _MAX_LINE_BYTES:
                    unfinished[launch, block, thread] = line


def _threads_of(
    launch: int, x: int, yz: int, warp: int, lanes: int
) -> Iterator[tuple[int, Index, Index]]:
    """As thread_of in the daemon's frames.h."""
    width, height = (warp >> 10 & 1023) + 1, (warp >> 20 & 1023) + 1
    for linear in (lane + (warp & 1023) for lane in range(32) if lanes >> lane & 1):
        row, column = divmod(linear, width)
        yield launch, (x, yz & 0xFFFF, yz >> 16), (column, row % height, row // height)


class Collapser:
    """Makes one line of the equal lines that a block prints at one site in one launch."""

    def __init__(self) -> None:
        self._held: dict[object, Item] = {}

    def feed(self, items: Iterable[Item]) -> None:
        for item in items:
            if isinstance(item, Gap):
                self._held[object()] = item
                continue
            key = (item.job, item.launch, item.block, item.file, item.line, item.raw)
            first = self._held.setdefault(key, item)
            if first is not item and isinstance(first, Line):
                first.count += 1

    def flush(self) -> list[Item]:
        held, self._held = self._held, {}
        return list(held.values())


def in_grid_order(items: Iterable[Item]) -> list[Item]:
    """By rank, launch, block and thread. A thread's lines keep their order, and gaps come last."""
    lines, gaps = list[Line](), list[Item]()
    launches: dict[tuple[str, int], int] = {}  # as they appear, since a graph's ids have no order
    for item in items:
        if isinstance(item, Gap):
            gaps.append(item)
        else:
            lines.append(item)
            launches.setdefault((item.job, item.launch), len(launches))
    lines.sort(
        key=lambda x: (
            x.rank or 0,
            x.device,
            launches[x.job, x.launch],
            x.block[::-1],
            x.thread[::-1],
        )
    )
    return [*lines, *gaps]
