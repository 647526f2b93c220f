"""The allocation table: the blocks that a context's host code has allocated, in memory that the
interposer writes and the daemon reads. allocation_table_layout.h defines its structures.

    head        counts, flags, and the last allocation that found no room
    bad frees   those that the driver refused, by site
    freed       two rings of the blocks that were freed last: the driver's, and the pools'
    sites       an account for each stack and kind of block, with its live bytes over time
    blocks      a slot for each live block. It keeps its place, so a reader misses none that stays.
    text        as texts.py describes. It is never overwritten.

A `copy`, which is also what is stored, has only the used part of the last three. Times are Unix
nanoseconds. A *tick* is an allocation or a launch, and measures how far a job has come.
"""

from __future__ import annotations

import functools
import itertools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hostcall.wire.layouts import texts

# By BlockKind. The last two are a block in a pool, and the site of a free.
KINDS = ("plain", "pitched", "managed", "stream-ordered", "virtual", "pinned", "array", "graph")
MANAGED, PINNED, ARRAY = map(KINDS.index, ("managed", "pinned", "array"))
POOLED, FREEING = len(KINDS), len(KINDS) + 1
USER, POOL, LIBRARY = range(3)  # owners
# The head's flags.
HAS_POOLS, INCOMPLETE, IS_FINAL, EXITED_CLEANLY, EXITED_WITH_FAILURE = (
    1 << bit for bit in range(5)
)

_HEAD = struct.Struct("<12Q")
_FAILURE = struct.Struct("<8Q")
_BLOCK = struct.Struct("<3Q2I")
_FREED = struct.Struct("<3Q2IQ")
_BAD_FREE = struct.Struct("<2I3Q32s")
_SITE = struct.Struct("<4Q328s2I2BHI8Q1024s")
_SITES, _BLOCKS, _TEXT_BYTES, _KEPT_FREES, _BAD_FREES = 1 << 14, 1 << 20, 1 << 25, 1 << 12, 256
_BAD_START = _HEAD.size + _FAILURE.size
_FREED_START = _BAD_START + _BAD_FREES * _BAD_FREE.size
_SITES_START = _FREED_START + 2 * _KEPT_FREES * _FREED.size
_BLOCKS_START = _SITES_START + _SITES * _SITE.size
_TEXT_START = _BLOCKS_START + _BLOCKS * _BLOCK.size
_OWN_BYTES_AT = 7 * 8

BYTES = _TEXT_START + _TEXT_BYTES


class Head(NamedTuple):
    """What the table begins with."""

    text_end: int
    sites: int
    slots: int
    bad_frees: int
    flags: int
    launches: int
    allocations: int
    own_bytes: int  # that hostcall holds on the card
    start: int
    shift: int  # each of a site's points spans 2^shift nanoseconds, from `start` on
    driver_frees: int
    pool_frees: int

    @property
    def ticks(self) -> int:
        return self.allocations + self.launches

    def sizes(self) -> tuple[int, int, int]:
        """Of the used sites, blocks and text, in bytes."""
        sites, slots = min(self.sites, _SITES), min(self.slots, _BLOCKS)
        return sites * _SITE.size, slots * _BLOCK.size, min(self.text_end, _TEXT_BYTES)


class Failure(NamedTuple):
    """An allocation that found no room, and the card's state then."""

    time: int
    site: int
    size: int
    tick: int
    free_bytes: int
    total_bytes: int  # zero if the driver did not say
    own_bytes: int
    is_made_good: bool  # its stack has allocated a good part of it since, or another has as much


class Site(NamedTuple):
    """The account of one stack that allocates one kind of block."""

    mallocs: int
    frees: int
    live_bytes: int
    peak_bytes: int
    packed_sizes: bytes
    stack: int
    owner_name: int  # of the library or the pool
    kind: int
    owner: int
    points_used: int
    enlargements: int  # allocations larger than the one before, since the last that was smaller
    last_size: int
    most_blocks: int
    last_rise: int  # the last of its allocations, from 1, after which it held more than ever
    first_tick: int
    rise_tick: int
    enlarged_tick: int
    blocks_at_failure: int
    bytes_at_failure: int
    packed_points: bytes

    @property
    def live_blocks(self) -> int:
        return max(self.mallocs - self.frees, 0)

    def sizes(self) -> list[int]:
        """Its allocations, by the power of two that their size rounds up to."""
        return memoryview(self.packed_sizes).cast("Q").tolist()

    def points(self) -> list[int]:
        """Its live bytes at the end of each span, up to the last in which they changed."""
        return memoryview(self.packed_points).cast("Q")[: self.points_used].tolist()


class Block(NamedTuple):
    """An array has its handle for an address, and virtual memory none until it is mapped."""

    address: int
    size: int
    time: int
    site: int
    freed_by: int  # a site, or a number past them all
    freed_at: int = 0


class BadFree(NamedTuple):
    """The frees of one site that the driver refused for one reason, and the first of them."""

    site: int
    twice: bool
    calls: int
    address: int
    time: int
    block: Block | None  # that holds the address, or that was freed there


def head_of(descriptor: int) -> Head:
    return Head._make(_HEAD.unpack(_read(descriptor, _HEAD.size, 0)))


def copy(descriptor: int, flags: int = 0) -> bytes:
    """It reads and does not map, so the writer can do the reader no harm."""
    head = head_of(descriptor)
    head = head._replace(flags=head.flags | flags)
    starts = (_SITES_START, _BLOCKS_START, _TEXT_START)
    parts = [(_SITES_START - _HEAD.size, _HEAD.size), *zip(head.sizes(), starts, strict=True)]
    return b"".join([_HEAD.pack(*head), *(_read(descriptor, *part) for part in parts)])


def texts_of(descriptor: int) -> tuple[texts.Texts, int]:
    """And where they end."""
    size = head_of(descriptor).sizes()[2]
    return _texts(memoryview(_read(descriptor, size, _TEXT_START))), size


def set_own_bytes(descriptor: int, count: int) -> None:
    os.pwrite(descriptor, count.to_bytes(8, "little"), _OWN_BYTES_AT)


def _read(descriptor: int, size: int, start: int) -> bytes:
    return os.pread(descriptor, size, start).ljust(size, b"\0")


def _texts(written: memoryview) -> texts.Texts:
    return texts.Texts(written, len(written), len(written) + 1)


class AllocationTable:
    """A `copy`. Whatever its bytes are, it gives rows or leaves them out."""

    def __init__(self, copied: bytes) -> None:
        self.head = Head._make(_HEAD.unpack_from(copied.ljust(_HEAD.size, b"\0")))
        ends = [*itertools.accumulate((_SITES_START, *self.head.sizes()))]
        self._data = data = memoryview(copied.ljust(ends[-1], b"\0"))
        sites, self._blocks, written = (data[a:b] for a, b in itertools.pairwise(ends))
        self.sites = [*map(Site._make, _SITE.iter_unpack(sites))]
        self.texts = _texts(written)

    @functools.cached_property
    def failure(self) -> Failure | None:
        found = Failure._make(_FAILURE.unpack_from(self._data, _HEAD.size))
        return found if found.time and found.site < len(self.sites) else None

    def live(self) -> Iterator[tuple[int, int, int, int, int]]:
        """The fields of each Block, since making those would take most of the time."""
        count = len(self.sites)
        return (row for row in _BLOCK.iter_unpack(self._blocks) if row[2] and row[3] < count)

    def freed(self) -> Iterator[Block]:
        """The last few, in no order."""
        blocks = itertools.starmap(Block, _FREED.iter_unpack(self._data[_FREED_START:_SITES_START]))
        return filter(self._is_block, blocks)

    def bad_frees(self) -> Iterator[BadFree]:
        rows = _BAD_FREE.iter_unpack(self._data[_BAD_START:_FREED_START])
        for site, twice, *fields, packed in itertools.islice(
            rows, min(self.head.bad_frees, _BAD_FREES)
        ):
            block = Block(*_BLOCK.unpack(packed))
            if site < len(self.sites):
                calls, address, time = fields
                known = block if self._is_block(block) else None
                yield BadFree(site, bool(twice), calls, address, time, known)

    def _is_block(self, block: Block) -> bool:
        return bool(block.time) and block.site < len(self.sites)
