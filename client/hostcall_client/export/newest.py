"""An attachment's newest lines. `tail -n` would hold them all in memory, so these are counted in
one reading and handed on in a second."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hostcall.wire import control
from hostcall.wire.connection import Connection
from hostcall.wire.pages import PageReader
from hostcall.wire.reports import JobInfo
from hostcall_client.output.joining import Joiner
from hostcall_client.output.lines import Item, Line
from hostcall_client.output.scratch import Scratch


class Newest:
    def __init__(self, connection: Connection, job: JobInfo, most: int) -> None:
        self._connection, self._job = connection, job
        calls = most + 1
        while True:  # a line may take many calls, and lost calls have numbers too
            self._sought = connection.one(control.Seek(job=job.id, last=calls), control.Sought)
            found = sum(isinstance(item, Line) for item in self._read())
            if found > most or self._sought.earliest:
                break
            calls *= 2
        self.count = min(found, most)
        self.left_out = found - self.count  # at least

    def __iter__(self) -> Iterator[Item]:
        """The lines, and the gaps among and just before them."""
        number = -self.left_out
        for item in self._read():
            is_line = isinstance(item, Line)
            if number >= 0 and not (is_line and number >= self.count):  # the job may print on
                yield item
            number += is_line

    def _read(self) -> Iterator[Item]:
        request = control.Read(job=self._job.id, cursor=self._sought.cursor, records=True)
        reader = PageReader(self._connection, request)
        with contextlib.closing(reader), contextlib.closing(Scratch()) as scratch:
            joiner = Joiner(self._job, 0, self._sought.unfinished, scratch)
            while True:
                page = reader.read()
                yield from joiner.feed(page)
                if not page.head.more or reader.cursor[1] >= self._sought.end:
                    break
            yield from joiner.flush()
