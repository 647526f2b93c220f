"""The shared memory in which a companion keeps a job's stalls. It is rewritten, where notes would
grow with every pause. Its two halves take turns, so a reader always finds one that is whole."""

import os
import struct

import msgspec
import xxhash

from hostcall.facts.stalls import Stalls, Time

_HALF = 4 << 20
BYTES = 2 * _HALF
_HEAD = struct.Struct("<QQQ")  # the turn, the size and the checksum


class Content(msgspec.Struct):
    """What is stored of it."""

    stalls: Stalls
    # The launch log as a zstd frame, from the stall that `began` then, if the GPU has moved since.
    log: bytes = b""
    began: Time = 0.0


decode = msgspec.msgpack.Decoder(Content).decode


def write(descriptor: int, turn: int, content: Content) -> None:
    data = msgspec.msgpack.encode(content)
    if _HEAD.size + len(data) <= _HALF:
        head = _HEAD.pack(turn, len(data), xxhash.xxh64_intdigest(data, turn))
        os.pwrite(descriptor, head + data, turn % 2 * _HALF)


def copy(descriptor: int) -> bytes:
    """The newest content, which is empty if there is none."""
    whole = []
    for start in (0, _HALF):
        turn, size, check = _HEAD.unpack(os.pread(descriptor, _HEAD.size, start).ljust(_HEAD.size))
        data = os.pread(descriptor, min(size, _HALF), start + _HEAD.size)
        whole += [(turn, data)] * (xxhash.xxh64_intdigest(data, turn) == check)
    return max(whole, default=(0, b""))[1]
