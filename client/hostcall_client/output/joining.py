"""From printf calls to lines: joining the pieces that each thread prints."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from hostcall.wire.pages import RECORD, Page
from hostcall.wire.reports import JobInfo
from hostcall_client.output.grep import Grep
from hostcall_client.output.lines import Gap, Item, Line
from hostcall_client.output.partial_lines import Drafts, Thread
from hostcall_client.output.scratch import Queue, Scratch

AMPLE_MEMORY = 1 << 30  # enough for every thread of a full GPU to be in the middle of a line
_MAX_LINE_BYTES = 1 << 20  # of a thread that never prints a newline


class Joiner:
    """For one attachment. A line takes the place of its first piece, if no more than `patience`
    later lines have to wait for its end. Otherwise it is overtaken, and comes when it is finished.

    Each iterator that it returns must be used up before the next is asked for.
    """

    def __init__(
        self,
        job: JobInfo,
        patience: int,
        begun: Iterable[Sequence[int]],
        scratch: Scratch,
        grep: Grep | None = None,
        memory: int = AMPLE_MEMORY,
    ) -> None:
        """`begun` are the warps with lines that began before the first page, which are left out.
        Lines that wait take up to `memory` bytes, and the rest go to `scratch`."""
        self._job = job
        self._patience = patience
        self._grep = grep
        self._begun = {thread for warp in begun for thread in _threads_of(*warp)}
        self._drafts = Drafts(scratch, memory * 2 // 3)
        # Whole lines and the numbers of drafts, from the first unfinished line on.
        self._waiting = Queue[Line | int](scratch, memory // 6)
        self._passed = 0  # drafts up to this number have left the queue
        self._overtaken = 0  # how many of those are still unfinished

    def feed(self, page: Page) -> Iterator[Item]:
        if page.head.lost:  # pieces on its two sides may not belong together
            yield from self.flush()
            yield Gap.of(self._job, page.head.lost)
            self._begun.clear()
        yield from self._join(page)
        yield from self._release(self._patience)

    def flush(self) -> Iterator[Line]:
        """All that is held, with the lines that have no newline yet."""
        drafted = self._drafts.take_all()
        yield from itertools.islice(drafted, self._overtaken)
        self._overtaken = 0
        for entry in self._waiting.drain():
            yield next(drafted) if isinstance(entry, int) else entry
        next(drafted, None)  # at whose end the drafts are forgotten

    def _release(self, patience: int | None) -> Iterator[Line]:
        """The lines up to an unfinished one that may keep its place, as any may for None."""
        waiting, drafts = self._waiting, self._drafts
        while waiting.length:
            entry = waiting.first()
            if not isinstance(entry, int):
                waiting.pop()
                yield entry
                continue
            finished = drafts.is_finished(entry)
            if not finished and (patience is None or waiting.length <= patience):
                return
            waiting.pop()
            self._passed = entry
            if finished:
                yield drafts.take(entry)
            else:
                self._overtaken += 1

    def _join(self, page: Page) -> Iterator[Line]:
        text, records = bytes(page.text), page.records
        waiting, drafts, begun = self._waiting, self._drafts, self._begun
        if self._grep and page.head.whole_lines and not drafts.unfinished and not begun:
            text, records = self._grep.narrow(text, records)
        sites, offset = page.head.sites, page.head.clock_offset
        job, rank, device, host = self._job.id, self._job.rank, self._job.device, self._job.host
        start = 0
        for time, end, launch, bx, by, bz, tx, ty, tz, index in RECORD.iter_unpack(records):
            site, block, thread = sites[index], (bx, by, bz), (tx, ty, tz)
            while start < end:
                stop = text.find(b"\n", start, end) + 1
                piece, start = text[start : stop or end], stop or end
                if begun and (launch, block, thread) in begun:
                    if stop:
                        begun.remove((launch, block, thread))
                    continue
                if drafts.unfinished and (draft := drafts.of_thread((launch, block, thread))):
                    drafts.extend(draft, piece)
                    if draft.number <= self._passed:
                        self._overtaken -= 1
                        waiting.append(drafts.move_to_end(draft))
                    if stop or draft.size > _MAX_LINE_BYTES:
                        drafts.finish(draft)
                        if waiting.first() == draft.number:
                            yield from self._release(None)
                    drafts.make_room()
                    continue
                when = (time + offset) / 1e9
                line = Line(
                    job, rank, device, when, site.kernel, launch, block, thread,
                    site.file, site.line, piece, host,
                )  # fmt: skip
                if not stop and len(piece) <= _MAX_LINE_BYTES:
                    waiting.append(drafts.begin(line, (launch, block, thread)))
                elif waiting.length:
                    waiting.append(line)
                else:
                    yield line


def _threads_of(launch: int, x: int, yz: int, warp: int, lanes: int) -> Iterator[Thread]:
    """As thread_of in the daemon's frames.h."""
    width, height = (warp >> 10 & 1023) + 1, (warp >> 20 & 1023) + 1
    for linear in (lane + (warp & 1023) for lane in range(32) if lanes >> lane & 1):
        row, column = divmod(linear, width)
        yield launch, (x, yz & 0xFFFF, yz >> 16), (column, row % height, row // height)
