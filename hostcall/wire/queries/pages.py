"""Reading a job's output a page at a time. All the state is the cursor, which the reader holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from hostcall.wire.jobs.printf_problems import problems_of
from hostcall.wire.layouts.headers import struct_of
from hostcall.wire.queries import control
from hostcall.wire.queries.connection import Connection

_FIELDS = "time", "end", "launch", "block_x", "block_y", "block_z", "thread", "site"
RECORD = struct_of("Record", _FIELDS)

_decode_head = msgspec.msgpack.Decoder(control.PageHead).decode


@dataclass
class Page:
    """A stretch of a job's output: its text, and a RECORD for each call if those were asked for."""

    head: control.PageHead
    text: memoryview
    records: memoryview


class PageReader:
    """Reads one job's pages in order, and asks for the next before the caller needs it."""

    def __init__(self, connection: Connection, request: control.Read) -> None:
        self._connection = connection
        self._request = request
        self._next_ticket: int | None = None
        self._remarked: set[str] = set()
        self.job = request.job
        self.cursor = request.cursor
        self.ended = False

    def read(self, wait: float = 0.0, others: Mapping[str, int] | None = None) -> Page:
        ticket = self._next_ticket or self._ask(wait, others or {})
        self._next_ticket = None
        body, (text, records) = self._connection.receive(ticket, wait)
        page = Page(_decode_head(body), text.buffer, records.buffer)
        self.cursor = page.head.cursor
        self.ended = page.head.ended
        if page.head.more:  # the daemon formats the next page while the caller uses this one
            self._next_ticket = self._ask(0.0, {})
        return page

    def remarks(self, page: Page) -> Iterator[str]:
        """What is wrong with the page's calls, each said once."""
        for index, bits in page.head.problems.items():
            for text in problems_of(page.head.sites[index], bits):
                if text not in self._remarked:
                    self._remarked.add(text)
                    yield text

    def close(self) -> None:
        if self._next_ticket:
            self._connection.forget(self._next_ticket)
            self._next_ticket = None

    def _ask(self, wait: float, others: Mapping[str, int]) -> int:
        changes = {"cursor": self.cursor, "wait": wait, "others": dict(others)}
        return self._connection.send(msgspec.structs.replace(self._request, **changes))
