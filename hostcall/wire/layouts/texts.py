"""The names and stacks that the interposer writes to a ring in shared memory, each after a word
with its size and kind. interposer/native/stacks/texts.h defines them. A text is known by its
position."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hostcall._native import CONSTANTS, ENUMS
from hostcall.facts.stacks import Frame, shortened
from hostcall.wire.layouts.headers import struct_of
from hostcall.wording.text import decode

_LISTED = struct_of("GridInText", ("name", "shape"))
_FRAME = struct_of("FrameInText", ("file", "function", "line", "native"))
_HEAD_BYTES, _SIZES = 4, 1 << CONSTANTS["text_size_bits"]
_NAME, _STACK, _LIST = (ENUMS["Texts::Kind"][name] for name in ("name", "stack", "list"))
_MOST_BYTES = {
    _NAME: CONSTANTS["Texts::longest_name"],
    _STACK: (CONSTANTS["most_frames"] + 1) * _FRAME.size,
    _LIST: CONSTANTS["most_listed"] * _LISTED.size,
}


class RawFrame(NamedTuple):
    """A frame of a stack. A native one has a library for its file, and an address for its line."""

    file: bytes
    function: bytes
    line: int
    native: bool


RawStack = tuple[RawFrame, ...]
NewStacks = tuple[Iterable[RawStack], int]  # those from a position on, and where they end
NativeFrames = Mapping[tuple[bytes, int], Sequence[Frame]]  # by library and address


class Texts:
    """A copy of a ring that has been written up to `end`, of which the last `good` bytes can be
    trusted. Whatever its bytes are, it gives a text or an empty one."""

    def __init__(self, ring: memoryview, end: int, good: int) -> None:
        self._ring = ring
        self._end = end
        self._good = good
        self.name = functools.cache(self._name)
        self.stack = functools.cache(self._stack)
        self.listed = functools.lru_cache(64)(self._listed)
        self._raw_frame = functools.cache(self._frame_of)

    def has(self, position: int) -> bool:
        """False if it has been overwritten. A position has only its low 32 bits."""
        return 0 < (self._end - position) % 2**32 < self._good

    def frames(self, position: int, native: NativeFrames) -> list[Frame]:
        return named_frames(self.stack(position), native)

    def stacks_between(self, start: int, end: int) -> Iterator[RawStack]:
        while start < end and self.has(start):
            kind, text = self._text(start)
            if kind == _STACK:
                yield self.stack(start)
            start += _HEAD_BYTES + len(text)

    def _name(self, position: int) -> bytes:
        return self._text_of(_NAME, position, 1)

    def _stack(self, position: int) -> RawStack:
        stored = _FRAME.iter_unpack(self._text_of(_STACK, position, _FRAME.size))
        return tuple(map(self._raw_frame, stored))

    def _frame_of(self, stored: tuple[int, int, int, int]) -> RawFrame:
        file, function, line, native = stored
        return RawFrame(self.name(file), self.name(function), line, bool(native))

    def _listed(self, position: int) -> list[tuple[int, bytes]]:
        """A graph's kernels, as the position of a name and a shape."""
        return [*_LISTED.iter_unpack(self._text_of(_LIST, position, _LISTED.size))]

    def _text_of(self, wanted: int, position: int, unit: int) -> bytes:
        kind, text = self._text(position) if self.has(position) else (wanted, b"")
        return text if kind == wanted and not len(text) % unit else b""

    def _text(self, position: int) -> tuple[int, bytes]:
        kind, size = divmod(int.from_bytes(self._slice(position, _HEAD_BYTES), "little"), _SIZES)
        return kind, self._slice(position + _HEAD_BYTES, min(size, _MOST_BYTES.get(kind, 0)))

    def _slice(self, position: int, size: int) -> bytes:
        part = bytes(self._ring[position % max(len(self._ring), 1) :][:size])
        return part + bytes(self._ring[: size - len(part)])


def named_frames(
    stack: Iterable[tuple[bytes, bytes, int, bool]], native: NativeFrames
) -> list[Frame]:
    """A stack, with the lines of native frames that have been looked up."""
    named = (
        (raw.native and native.get((raw.file, raw.line))) or _as_written(raw)
        for raw in map(RawFrame._make, stack)
    )
    return shortened([frame for frames in named for frame in frames])


@functools.lru_cache(4096)
def _as_written(raw: RawFrame) -> tuple[Frame]:
    return (
        Frame(decode(raw.file), None if raw.native else raw.line or None, decode(raw.function)),
    )
