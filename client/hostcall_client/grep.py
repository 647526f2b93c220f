"""`--grep`. Searching a whole page is a hundred times faster than making its lines first."""

from __future__ import annotations

import bisect
import re

from hostcall.wire.pages import RECORD

# What could match in a line alone and not among its neighbours, or run on over many lines: anchors
# of the whole text, lookarounds, flags, possessive repeats, and whatever may take a newline.
_NEEDS_LINES = re.compile(
    r"\\[AZzDWnxuUN0-9]|\(\?[^:P]|[*+?}]\+|\[\^|[\x00-\n]|\\[abt]-|(?:\[[^]]*|[(|])\\s"
)
_DENSE = 8  # past one match in so many calls, narrowing does not pay


class Grep:
    def __init__(self, pattern: str) -> None:
        try:
            self.search = re.compile(pattern).search
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        plain = re.sub(r"^\(\?i\)", "", pattern)
        self._in_page = None if _NEEDS_LINES.search(plain) else re.compile(pattern, re.M).search

    def narrow(self, text: bytes, records: memoryview) -> tuple[bytes, memoryview]:
        """For a page whose calls all end their lines: the page less calls that cannot match."""
        if not self._in_page or not text.isascii() or not records:
            return text, records
        page, ends = text.decode(), records.cast("I")[2 :: RECORD.size // 4]
        kept, kept_records, at = bytearray(), bytearray(), 0
        while (found := self._in_page(page, at)) and found.start() < len(page):
            if len(kept_records) * _DENSE > len(records):
                return text, records
            index = bisect.bisect_right(ends, found.start())
            at = ends[index]
            kept += text[ends[index - 1] if index else 0 : at]
            time, _, *rest = RECORD.unpack_from(records, index * RECORD.size)
            kept_records += RECORD.pack(time, len(kept), *rest)
        return bytes(kept), memoryview(kept_records)
