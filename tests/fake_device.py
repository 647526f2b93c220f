"""Writes frames into a real segment by hand, as layout.h specifies them. It makes what the CPU
backend cannot: frames of many lanes, formats in the site table, torn frames and garbage."""

import ctypes
import math
import os
import struct
import uuid

from hostcall.core.daemon_link import DaemonLink
from hostcall.wire.homes import home
from hostcall.wire.jobs import attach, notes

PRINT, PRINT_KNOWN, MALLOC, FREE = range(4)
SHIFT = 16


def text(data, flags=0):
    return struct.pack("<I", len(data) | flags) + data + bytes(-len(data) % 4)


def units_of(data):
    data += bytes(-len(data) % 12)
    return [data[at : at + 12] for at in range(0, len(data), 12)]


class FakeDevice:
    def __init__(self, sites=(), name="fake", process=None, patience=10.0):
        identity = attach.Identity(
            name, "fake", process or uuid.uuid4().hex, {}, "cpu", 0, SHIFT, 0
        )
        self.link = DaemonLink(home.find(), identity, patience, os.getpid())
        self.id, self.segment = self.link.id, self.link.segment
        self.heads, self.dead = [0, 0], False
        self.link.notes.write(notes.Sites(0, list(sites) or [notes.Site("k", "k.cu", 1)]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self.dead:
            self.settle()
            self.segment.set_closed()
        self.link.detach(wait=True)
        self.segment.unmap()

    def frame(self, kind, rows, shared=b"", site=0, lanes=None, warp=1023 << 10, block=0, **more):
        columns = [units_of(row) for row in rows]
        width = max(map(len, columns))
        body = units_of(shared)
        body += [c[i] if i < len(c) else bytes(12) for i in range(width) for c in columns]
        label = 3 + len(body) | kind << 13 | site << 16
        lanes = (1 << len(rows)) - 1 if lanes is None else lanes
        head = struct.pack(
            "<6IQI", label, lanes, more.get("dropped", 0), block, 0, warp, 1, more.get("launch", 1)
        )
        self.write(int(kind >= MALLOC), units_of(head) + body, more.get("missing", ()))

    def print(self, format, *rows, **options):
        self.frame(PRINT, rows or [b""], text(format), **options)

    def flood(self, lines):
        """Lines of 4,000 bytes, each with its number."""
        for number in range(lines):
            self.print(b"%d %s\n", struct.pack("<i", number) + text(b"x" * 3990))
        self.wait()

    def blocks(self, kind, blocks, **options):
        rows = [
            struct.pack("<3I", at & 0xFFFFFFFF, at >> 32 | size >> 32 << 24, size & 0xFFFFFFFF)
            for at, size in blocks
        ]
        self.frame(kind, rows, **options)

    def write(self, ring, units, missing=(), start=1):
        if self.heads[ring] % (1 << SHIFT - 1) + len(units) >= 1 << SHIFT - 1:
            self.wait()  # twice a lap, so that nothing unread is overwritten
        base = self.segment.address + 4096 + (16 << SHIFT) * ring
        image = bytearray()
        for index, unit in enumerate(units):
            position = self.heads[ring] + index
            tag = position >> SHIFT << 2 | 2 | (start if index == 0 else 0)
            image += bytes(16) if index in missing else unit + struct.pack("<I", tag)
        # All but the first tag, which then shows the daemon a frame that is whole.
        first = self.heads[ring] % (1 << SHIFT) * 16
        fitting = min(len(image), (16 << SHIFT) - first)
        ctypes.memmove(base, bytes(image[fitting:]), len(image) - fitting)
        ctypes.memmove(base + first + 16, bytes(image[16:fitting]), fitting - 16)
        ctypes.memmove(base + first, bytes(image[:12]), 12)
        ctypes.c_uint32.from_address(base + first + 12).value = int.from_bytes(
            image[12:16], "little"
        )
        self.heads[ring] += len(units)

    def settle(self):
        for ring, head in enumerate(self.heads):
            ctypes.c_uint64.from_address(self.segment.address + 256 + 384 * ring + 128).value = head

    def wait(self):
        """Until the daemon has stored all that was written."""
        self.settle()
        assert self.link.wait_until_stored(math.inf)

    def die(self):
        self.dead = True
        self.segment.set_context_dead()
        assert self.link.wait_until_stored(math.inf)
