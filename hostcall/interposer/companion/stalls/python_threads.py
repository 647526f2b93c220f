"""The frames of every thread of a Python process. They can change as they are read, so nothing is
trusted, and what does not add up is read again."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hostcall._native import CONSTANTS, TOO_DEEP
from hostcall.interposer.companion.stalls.memory import Memory, word_in
from hostcall.wire.layouts.headers import struct_of
from hostcall.wire.layouts.texts import RawFrame, RawStack

_NONE = 2**32 - 1
_NEXT_THREAD, _LENGTH, _STATE, _BYTES = 8, 16, 32, 32  # offsets that all versions share
_COMPACT, _ASCII = 0x20, 0x40  # bits of a string's state
_CODECS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}  # by the bytes of its characters
_MOST_THREADS, _MOST_CHARACTERS, _MOST_TABLE_BYTES = 512, 1024, 1 << 22
_TRIES = 3


class Layout(NamedTuple):
    """As PythonLayout in python_layout.h."""

    minor: int
    top: int
    through: int
    previous: int
    code: int
    instruction: int
    owner: int
    file: int
    name: int
    first_line: int
    bytecode: int
    lines: int
    thread_id: int
    ascii: int
    wide: int
    interpreters: int
    threads: int

    @classmethod
    def of(cls, packed: bytes) -> "Layout":
        return cls._make(struct_of("PythonLayout", cls._fields).unpack(packed))


class PythonThread(NamedTuple):
    """Python 3.10 does not keep the system's `id` of a thread."""

    id: int | None
    stack: RawStack


class _Code(NamedTuple):
    file: bytes
    name: bytes
    first_line: int
    lines: bytes


class Interpreter:
    """For one look at a process, since it keeps code by its address."""

    def __init__(self, memory: Memory, layout: Layout, runtime: int) -> None:
        self._memory = memory
        self._layout = layout
        self._runtime = runtime
        self._code = functools.cache(self._read_code)
        self._text = functools.cache(self._read_text)

    def threads(self) -> list[PythonThread]:
        """Oldest first. Raises OSError if they keep changing."""
        for _ in range(_TRIES - 1):
            with contextlib.suppress(OSError):
                return self._read_threads()
        return self._read_threads()

    def _read_threads(self) -> list[PythonThread]:
        layout, word = self._layout, self._memory.word
        interpreters, threads = layout.interpreters, layout.threads
        if layout.minor >= 13:
            interpreters, threads = (word(self._runtime + at) for at in (interpreters, threads))
        found: list[PythonThread] = []
        thread = (interpreter := word(self._runtime + interpreters)) and word(interpreter + threads)
        while thread and len(found) < _MOST_THREADS:
            id = None if layout.thread_id == _NONE else word(thread + layout.thread_id)
            found.append(PythonThread(id, self._stack_of(thread)))
            thread = word(thread + _NEXT_THREAD)
        return found[::-1]

    def _stack_of(self, thread: int) -> RawStack:
        for _ in range(_TRIES):
            with contextlib.suppress(OSError, ValueError):
                return tuple(self._frames(thread))
        return ()

    def _frames(self, thread: int) -> Iterator[RawFrame]:
        layout = self._layout
        frame = self._memory.word(thread + layout.top)
        if frame and layout.through != _NONE:
            frame = self._memory.word(frame + layout.through)
        offsets = (layout.previous, layout.code, layout.instruction, layout.owner)
        size = max(at for at in offsets if at != _NONE) + 8
        for _ in range(2 * CONSTANTS["most_frames"]):
            if not frame:
                return
            data = self._memory.read(frame, size)
            frame = word_in(data, layout.previous)
            if (
                layout.owner != _NONE
                and data[layout.owner] >= CONSTANTS["PythonLayout::owned_by_c"]
            ):
                continue
            code = self._code(address := word_in(data, layout.code) & ~7)
            if layout.bytecode == _NONE:
                line = _line_before_3_11(code, 2 * _int_in(data, layout.instruction))
            else:
                line = _line(code, word_in(data, layout.instruction) - address - layout.bytecode)
            if line > 0:  # the interpreter's own have none
                yield RawFrame(code.file, code.name, line, False)
        yield RawFrame(TOO_DEEP.encode(), b"", 0, False)

    def _read_code(self, address: int) -> _Code:
        layout = self._layout
        data = self._memory.read(address, layout.lines + 8)
        table = word_in(data, layout.lines)
        if (size := self._memory.word(table + _LENGTH)) > _MOST_TABLE_BYTES:
            raise ValueError("that is no code")
        file, name = (self._text(word_in(data, at)) for at in (layout.file, layout.name))
        lines = self._memory.read(table + _BYTES, size)
        return _Code(file, name, max(_int_in(data, layout.first_line), 0), lines)

    def _read_text(self, address: int) -> bytes:
        """As UTF-8, with the bytes of a file's name that were no text as they were."""
        head = self._memory.read(address, _STATE + 1)
        length, state = word_in(head, _LENGTH), head[_STATE]
        if not state & _COMPACT or (width := state >> 2 & 7) not in _CODECS:
            raise ValueError("that is no string")
        start = address + (self._layout.ascii if state & _ASCII else self._layout.wide)
        data = self._memory.read(start, min(length, _MOST_CHARACTERS) * width)
        return data.decode(_CODECS[width], "surrogatepass").encode(errors="surrogateescape")


def _int_in(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little", signed=True)


@functools.lru_cache(4096)
def _line(code: _Code, offset: int) -> int:
    """Every Python from 3.11 has the same kind of table, so ours can read it."""
    twin = _int_in.__code__.replace(co_linetable=code.lines, co_firstlineno=code.first_line)
    lines = (line or 0 for start, end, line in twin.co_lines() if start <= offset < end)
    return code.first_line if offset < 0 else next(lines, 0)


def _line_before_3_11(code: _Code, offset: int) -> int:
    """Each entry has the bytes of a stretch of code, and its step in lines, or -128 for no line."""
    entries = [*struct.iter_unpack("Bb", code.lines[: len(code.lines) & ~1])]
    ends = itertools.accumulate(size for size, _ in entries)
    line = code.first_line
    for end, (_, step) in zip(ends, entries, strict=True):
        line += 0 if step == -128 else step
        if offset < end:
            return 0 if step == -128 else line
    return 0
