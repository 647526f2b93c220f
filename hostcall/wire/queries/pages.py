"""Reading a job's output a page at a time. All the state is the cursor, which the reader holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from hostcall._native import ENUMS
from hostcall.wire.jobs.notes import Site
from hostcall.wire.layouts.headers import struct_of
from hostcall.wire.queries import control
from hostcall.wire.queries.connection import Connection
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import place

_FIELDS = "time", "end", "launch", "block_x", "block_y", "block_z", "thread", "site"
RECORD = struct_of("Record", _FIELDS)

_WORDS = {
    "null_format": "the format is a null pointer",
    "bad_conversion": "the format has a conversion that C does not know, which is printed as it "
    "stands",
    "null_string": "a %s argument is a null pointer",
    "cut": "text is cut at [cut]: by default a string may have 4 KiB, and a call 64 KiB",
    "no_format": "the format did not reach the daemon",
    "no_arguments": "the format has a conversion and the call has no arguments: write %% for a "
    "percent sign",
}
PROBLEMS = {bit: _WORDS[name] for name, bit in ENUMS["Problem"].items()}

_decode_head = msgspec.msgpack.Decoder(control.PageHead).decode


def problems_of(site: Site, bits: int) -> list[str]:
    where = f"{short_name(site.kernel)} at {place(site.file, site.line)}"
    return [f"printf in {where}: {text}" for bit, text in PROBLEMS.items() if bits & bit]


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
