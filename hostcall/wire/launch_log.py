"""The launch log: a context's newest launches, in memory that the stand-in writes and the daemon
reads. standin/native/launch_log.cpp is the writer. A job's last log is stored as it is.

    head      the records so far, and the bytes of text so far: 64 bits each, in 64 bytes
    records   a ring of launches, and of waits that have seen launches done
    text      a ring of names and stacks, each after 16 bits of size and 16 of kind

A record has positions in the text, and a stack has those of its names. Both rings are overwritten.
"""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

ALL_STREAMS = 2**64 - 1
LAUNCHED, REFUSED, WAITED = range(3)

_HEAD = struct.Struct("<2Q48x")
_RECORD = struct.Struct("<3Q9I4x")
_TEXT_HEAD = struct.Struct("<HH")
_FRAME = struct.Struct("<4I")
_RECORDS = 1 << 14
_TEXT_BYTES = 1 << 21
_TEXT_START = _HEAD.size + _RECORDS * _RECORD.size
_UNDER_WAY = 1 << 13  # bytes of text that may be half written
_NAME, _STACK = range(2)
_MOST_FRAMES = 64
_MOST_NAME_BYTES = 4096

BYTES = _TEXT_START + _TEXT_BYTES


class Record(NamedTuple):
    """A launch, or a wait, after which the stream's launches up to `number` were done."""

    number: int
    time: int  # Unix nanoseconds
    stream: int
    kind: int
    kernel: int
    stack: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


class RawFrame(NamedTuple):
    """A frame of a stack. A native one has a library for its file, and an address for its line."""

    file: bytes
    function: bytes
    line: int
    native: bool


def copy(descriptor: int) -> bytes:
    """The log as it is now, after a head from before the copy began. It reads and does not map, so
    the writer can do the reader no harm."""
    before = os.pread(descriptor, _HEAD.size, 0)
    content = os.pread(descriptor, BYTES - _HEAD.size, _HEAD.size)
    return before + os.pread(descriptor, _HEAD.size, 0) + content


def text_end(descriptor: int) -> int:
    return int(_HEAD.unpack(os.pread(descriptor, _HEAD.size, 0))[1])


class Log:
    """A `copy`. Whatever its bytes are, it gives records and texts or leaves them out."""

    def __init__(self, copied: bytes) -> None:
        copied = copied.ljust(BYTES + _HEAD.size, b"\0")
        self._records, self.text_end = _HEAD.unpack_from(copied)
        self._later_records, self._later_text_end = _HEAD.unpack_from(copied, _HEAD.size)
        self._data = memoryview(copied)[_HEAD.size :]
        self.name = functools.cache(self._name)
        self.stack = functools.cache(self._stack)

    def records(self) -> Iterator[Record]:
        """Oldest first."""
        first = max(0, max(self._records, self._later_records) - _RECORDS + 1)
        for at in range(first, self._records):
            f = _RECORD.unpack_from(self._data, _HEAD.size + at % _RECORDS * _RECORD.size)
            yield Record(f[0], f[1], f[2], f[3], f[4], f[5], f[6:9], f[9:12])

    def stacks_from(self, start: int) -> Iterator[tuple[RawFrame, ...]]:
        """Those written since the text ended at `start`, or else those of the records."""
        if self._text(start) is None:
            yield from map(self.stack, {record.stack for record in self.records()})
            return
        while start < self.text_end and (found := self._text(start)):
            if found[0] == _STACK:
                yield self.stack(start)
            start += _TEXT_HEAD.size + len(found[1])

    def _name(self, position: int) -> bytes:
        kind, text = self._text(position) or (_NAME, b"")
        return text[:_MOST_NAME_BYTES] if kind == _NAME else b""

    def _stack(self, position: int) -> tuple[RawFrame, ...]:
        kind, text = self._text(position) or (_STACK, b"")
        if kind != _STACK or len(text) % _FRAME.size or len(text) > _MOST_FRAMES * _FRAME.size:
            return ()
        return tuple(
            RawFrame(self.name(file), self.name(function), line, bool(native))
            for file, function, line, native in _FRAME.iter_unpack(text)
        )

    def _text(self, position: int) -> tuple[int, bytes] | None:
        """None if it has been overwritten. A position has only its low 32 bits."""
        age = (self._later_text_end - position) % 2**32
        if not 0 < age < _TEXT_BYTES - _UNDER_WAY:
            return None
        size, kind = _TEXT_HEAD.unpack(self._slice(position, _TEXT_HEAD.size))
        return kind, self._slice(position + _TEXT_HEAD.size, min(size, _MOST_NAME_BYTES))

    def _slice(self, position: int, size: int) -> bytes:
        text = self._data[_TEXT_START:BYTES]
        part = bytes(text[position % _TEXT_BYTES :][:size])
        return part + bytes(text[: size - len(part)])
