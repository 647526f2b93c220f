"""Collapsing, sorting and merging, which see all lines before they give one, in little memory."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator

import msgspec

from hostcall_client.output.lines import Gap, Item, Line, in_batches, weight
from hostcall_client.output.scratch import Scratch

_COLLAPSER_BYTES = 32 << 20
_KEY_BYTES = 200  # of memory, beside each line
_REMEMBERED_LAUNCHES = 50_000

# Sort keys, which compare as bytes.
_LAUNCH = struct.Struct(">IQQ")  # the rank, the device and the launch's number
_THREAD = struct.Struct(">HHIHHH")  # z, y and x of the block, and then of the thread
_AFTER_ALL_LINES = b"\xff"


class Collapser:
    """Makes one line of the equal lines that a block prints at one site in one launch."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._held: dict[object, Item] = {}
        self._held_bytes = 0
        self._table = ""
        self._has_stored = False

    def feed(self, items: Iterable[Item]) -> None:
        held = self._held
        for item in items:
            key: object
            if isinstance(item, Gap):
                key = object()
            else:
                key = (item.job, item.launch, item.block, item.file, item.line, item.raw)
            first = held.setdefault(key, item)
            if first is item:
                self._held_bytes += weight(item) + _KEY_BYTES
                if self._held_bytes > _COLLAPSER_BYTES:
                    self._store()
            elif isinstance(first, Line):
                first.count += 1

    def flush(self) -> Iterator[Item]:
        """In the order in which they first came."""
        if self._has_stored:
            self._store()
            rows = self._scratch.rows(f"SELECT count, item FROM {self._table} ORDER BY rowid")
            for count, packed in rows:
                item = self._scratch.unpack(packed)
                if isinstance(item, Line):
                    item.count = count
                yield item
            self._scratch.run(f"DELETE FROM {self._table}")
            self._has_stored = False
        yield from self._held.values()
        self._forget()

    def _store(self) -> None:
        pack = self._scratch.pack
        self._table = self._table or self._scratch.table("key UNIQUE, count, item")
        self._scratch.run_for_each(
            f"INSERT INTO {self._table} VALUES (?, ?, ?) "
            "ON CONFLICT (key) DO UPDATE SET count = count + excluded.count",
            (
                (_short_key(key), item.count, pack(item))
                if isinstance(item, Line)
                else (None, 1, pack(item))
                for key, item in self._held.items()
            ),
        )
        self._has_stored = True
        self._forget()

    def _forget(self) -> None:
        self._held.clear()
        self._held_bytes = 0


def _short_key(key: object) -> bytes:
    """It begins with the job, launch and block, so that neighbours share pages of the index."""
    import hashlib  # it would slow each command's start

    encoded = msgspec.msgpack.encode(key)
    return encoded[:24] + hashlib.blake2b(encoded, digest_size=16).digest()


def in_grid_order(items: Iterable[Item], scratch: Scratch) -> Iterator[Item]:
    """By rank, launch, block and thread. A thread's lines keep their order, and gaps come last."""
    launches = _Launches(scratch)

    def key(item: Item) -> bytes:
        if isinstance(item, Gap):
            return _AFTER_ALL_LINES
        return launches.key(item) + _THREAD.pack(*item.block[::-1], *item.thread[::-1])

    return _sorted(((key(item), item) for item in items), scratch)


def merged_by_time(streams: Iterable[Iterable[Item]], scratch: Scratch) -> Iterator[Item]:
    """What heapq.merge gives by `time_of`, but it reads one stream after another."""

    def keyed() -> Iterator[tuple[float, Item]]:
        for stream in streams:
            latest = -math.inf  # an item cannot pass one that is before it in its stream
            for item in stream:
                latest = max(latest, time_of(item))
                yield latest, item

    return _sorted(keyed(), scratch)


def time_of(item: Item) -> float:
    return getattr(item, "time", 0)


def _sorted(keyed: Iterable[tuple[object, Item]], scratch: Scratch) -> Iterator[Item]:
    """A stable sort."""
    table = scratch.table("key, item")
    packed_rows = ((key, scratch.pack(item)) for key, item in keyed)
    # In lists, since whatever gives the items may use the database too.
    for rows in in_batches(packed_rows, lambda row: len(row[1]) + _KEY_BYTES):
        scratch.run_for_each(f"INSERT INTO {table} VALUES (?, ?)", rows)
    # An index sorts the keys alone. SQLite's sort of whole rows holds one row from each of its
    # runs in memory, which for long lines is a large share of them all.
    scratch.run(f"CREATE INDEX {table}_key ON {table} (key)")
    in_order = f"SELECT item FROM {table} INDEXED BY {table}_key ORDER BY key, rowid"
    for (packed,) in scratch.rows(in_order):
        yield scratch.unpack(packed)


class _Launches:
    """Numbers launches as they appear, since the ids of a graph's launches have no order."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._table = scratch.table("job, launch, UNIQUE (job, launch)")
        self._recent: dict[tuple[str, int], bytes] = {}

    def key(self, line: Line) -> bytes:
        """The start of the line's sort key."""
        launch = (line.job, line.launch)
        if known := self._recent.get(launch):
            return known
        if len(self._recent) > _REMEMBERED_LAUNCHES:
            self._recent.clear()
        run = self._scratch.run
        run(f"INSERT OR IGNORE INTO {self._table} VALUES (?, ?)", *launch)
        [(number,)] = run(f"SELECT rowid FROM {self._table} WHERE job = ? AND launch = ?", *launch)
        key = self._recent[launch] = _LAUNCH.pack(line.rank or 0, line.device, number)
        return key
