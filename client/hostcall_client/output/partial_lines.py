"""The lines that are being put together from several printf calls."""

import marshal
import struct
from collections.abc import Iterator

import msgspec

from hostcall.facts.rows import Index
from hostcall_client.output.lines import Line
from hostcall_client.output.scratch import Scratch

Thread = tuple[int, Index, Index]  # its launch, block and index

_OVERHEAD_BYTES = 800  # of memory, beside its text
_SHORT_BYTES = 1024  # text that goes to and from the database with its line
_THREAD = struct.Struct(">IHHIHHH")


class PartialLine(msgspec.Struct, gc=False):
    """A line whose first piece had no newline."""

    line: Line  # with no text yet
    thread: Thread | None  # None once it is finished
    number: int  # its place among the partial lines
    text: bytearray  # what follows the stored parts
    size: int  # of all its text
    parts: tuple[int, ...] = ()  # the rows that have the start of its text


class PartialLines:
    """Partial lines by thread and by number. When they outgrow `memory`, all go to the database,
    and each comes back when it is asked for. Long text stays there until its line is taken."""

    def __init__(self, scratch: Scratch, memory: int) -> None:
        self._scratch = scratch
        self._memory = memory
        self._held_bytes = 0
        self._by_thread: dict[Thread, PartialLine] = {}
        self._by_number: dict[int, PartialLine] = {}
        self._table = self._parts_table = ""
        self._stored = 0
        self.unfinished = 0
        self.last_number = 0

    def begin(self, line: Line, thread: Thread) -> int:
        """Returns the new partial line's number."""
        self.last_number += 1
        self.unfinished += 1
        self._hold(PartialLine(line, thread, self.last_number, bytearray(line.raw), len(line.raw)))
        line.raw = b""
        self.make_room()
        return self.last_number

    def of_thread(self, thread: Thread) -> PartialLine | None:
        """The thread's unfinished line."""
        if (partial := self._by_thread.get(thread)) or not self._stored:
            return partial
        return self._load("thread", _key(thread))

    def extend(self, partial: PartialLine, piece: bytes) -> None:
        partial.text += piece
        partial.size += len(piece)
        self._held_bytes += len(piece)

    def finish(self, partial: PartialLine) -> None:
        if partial.thread:
            del self._by_thread[partial.thread]
            partial.thread = None
            self.unfinished -= 1

    def move_to_end(self, partial: PartialLine) -> int:
        """Returns its new number."""
        del self._by_number[partial.number]
        partial.number = self.last_number = self.last_number + 1
        self._by_number[partial.number] = partial
        return partial.number

    def is_finished(self, number: int) -> bool:
        if partial := self._by_number.get(number):
            return partial.thread is None
        asked = f"SELECT thread FROM {self._table} WHERE number = ?"
        return self._scratch.run(asked, number)[0][0] is None

    def take(self, number: int) -> Line:
        """Removes a finished partial line, and returns its line."""
        partial = self._by_number.get(number) or self._load("number", number)
        assert partial is not None
        del self._by_number[number]
        self._held_bytes -= _OVERHEAD_BYTES + len(partial.text)
        return self._line_of(partial)

    def take_all(self) -> Iterator[Line]:
        """The lines of all partial lines, finished or not, by number."""
        if self._stored:
            self._store()
            for row in self._scratch.rows(f"SELECT * FROM {self._table} ORDER BY number"):
                yield self._line_of(self._from_row(*row))
            self._scratch.run(f"DELETE FROM {self._table}")
        yield from map(self._line_of, self._by_number.values())
        self._forget()
        self._stored = self.unfinished = 0

    def make_room(self) -> None:
        """Stores all if memory is short. The caller must not use a PartialLine that it holds."""
        if self._held_bytes > self._memory:
            self._store()

    def _store(self) -> None:
        scratch = self._scratch
        if not self._table:
            self._table = scratch.table("number INTEGER PRIMARY KEY, thread UNIQUE, partial")
            self._parts_table = scratch.table("text")
        for partial in self._by_number.values():
            if len(partial.text) > _SHORT_BYTES:
                scratch.run(f"INSERT INTO {self._parts_table} VALUES (?)", partial.text)
                partial.parts += scratch.run("SELECT last_insert_rowid()")[0]
                partial.text = bytearray()
        rows = map(self._row, self._by_number.values())
        scratch.run_for_each(f"INSERT INTO {self._table} VALUES (?, ?, ?)", rows)
        self._stored += len(self._by_number)
        self._forget()

    def _forget(self) -> None:
        self._by_number.clear()
        self._by_thread.clear()
        self._held_bytes = 0

    def _hold(self, partial: PartialLine) -> None:
        self._by_number[partial.number] = partial
        if partial.thread:
            self._by_thread[partial.thread] = partial
        self._held_bytes += _OVERHEAD_BYTES + len(partial.text)

    def _row(self, partial: PartialLine) -> tuple[int, bytes | None, bytes]:
        rest = (self._scratch.pack(partial.line), bytes(partial.text), partial.size, partial.parts)
        return partial.number, _key(partial.thread) if partial.thread else None, marshal.dumps(rest)

    def _from_row(self, number: int, thread_key: bytes | None, rest: bytes) -> PartialLine:
        packed, text, size, parts = marshal.loads(rest)
        line = self._scratch.unpack(packed)
        thread = (line.launch, line.block, line.thread) if thread_key else None
        return PartialLine(line, thread, number, bytearray(text), size, parts)

    def _load(self, column: str, value: object) -> PartialLine | None:
        rows = self._scratch.run(f"SELECT * FROM {self._table} WHERE {column} = ?", value)
        if not rows:
            return None
        partial = self._from_row(*rows[0])
        self._scratch.run(f"DELETE FROM {self._table} WHERE number = ?", partial.number)
        self._stored -= 1
        self._hold(partial)
        return partial

    def _line_of(self, partial: PartialLine) -> Line:
        """The text moves to the line, so that it is not held twice."""
        partial.line.raw = b"".join([*map(self._take_part, partial.parts), partial.text])
        partial.text.clear()
        return partial.line

    def _take_part(self, row: int) -> bytes:
        where = f"FROM {self._parts_table} WHERE rowid = ?"
        text: bytes = self._scratch.run(f"SELECT text {where}", row)[0][0]
        self._scratch.run(f"DELETE {where}", row)
        return text


def _key(thread: Thread) -> bytes:
    launch, block, index = thread
    return _THREAD.pack(launch, *block[::-1], *index[::-1])
