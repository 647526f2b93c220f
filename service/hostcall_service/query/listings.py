"""Lists that take more than one reply. All the pieces of one come from the same moment."""

from __future__ import annotations

import asyncio
import collections
import itertools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from hostcall.wire.queries import control

KEPT_BYTES = 64 << 20  # for all readers together
KEPT_LISTS = 256
_KEPT_SECONDS = 60.0  # after a reader's last request
_SLACK_BYTES = 1024  # of a reply, for all but its rows


class Piece(NamedTuple):
    """The rows of a list that fit one reply."""

    skip: int  # as in the request that it answers
    body: msgspec.Raw  # a control.Rows


class Reader(NamedTuple):
    """Who is reading which list."""

    uid: int
    connection: int
    request: bytes


def cut(rows: Iterable[object], skip: int, reply_bytes: int) -> list[Piece]:
    """The rows after `skip` as replies: the first, and as many more as may be kept."""
    encoded = map(msgspec.msgpack.encode, rows)
    checksum = 0
    for data in itertools.islice(encoded, skip):
        checksum = zlib.crc32(data, checksum)
    pieces = list[Piece]()
    taken = list[msgspec.Raw]()
    size = _SLACK_BYTES
    before = checksum
    room = KEPT_BYTES

    def piece(more: bool) -> Piece:
        return Piece(skip, msgspec.Raw(msgspec.msgpack.encode(control.Rows(taken, more, before))))

    for data in encoded:
        if size + len(data) > reply_bytes and taken:
            pieces.append(piece(more=True))
            skip += len(taken)
            taken = []
            size = _SLACK_BYTES
            before = checksum
            room -= reply_bytes
            if room < 0:
                return pieces
        taken.append(msgspec.Raw(data))
        size += len(data)
        checksum = zlib.crc32(data, checksum)
    return [*pieces, piece(more=False)]


@dataclass
class _Kept:
    """The rest of one reader's list."""

    pieces: list[Piece]
    size: int
    expiry: asyncio.TimerHandle


class Listings:
    """The pieces that readers have yet to ask for. Used from the event loop alone."""

    def __init__(self) -> None:
        self._kept: dict[Reader, _Kept] = {}  # the longest unused first

    def take(self, reader: Reader, skip: int) -> list[Piece]:
        """The pieces from `skip` on, or none. Either way the reader's are no longer kept."""
        if not (kept := self._kept.pop(reader, None)):
            return []
        kept.expiry.cancel()
        return kept.pieces if kept.pieces[0].skip == skip else []

    def keep(self, reader: Reader, pieces: list[Piece]) -> None:
        self.take(reader, 0)
        if not pieces:
            return
        size = sum(len(piece.body) for piece in pieces)
        expiry = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self.take, reader, 0)
        self._kept[reader] = _Kept(pieces, size, expiry)
        while len(self._kept) > KEPT_LISTS or self.size() > KEPT_BYTES:
            self._drop_one()

    def size(self) -> int:
        return sum(kept.size for kept in self._kept.values())

    def _drop_one(self) -> None:
        """The oldest of the user who holds most, so that one user cannot push out another's."""
        held = collections.Counter[int]()
        for reader, kept in self._kept.items():
            held[reader.uid] += max(kept.size, KEPT_BYTES // KEPT_LISTS)
        [(uid, _)] = held.most_common(1)
        self.take(next(reader for reader in self._kept if reader.uid == uid), 0)
