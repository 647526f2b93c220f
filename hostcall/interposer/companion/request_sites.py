"""The sites of hc:: in precompiled kernels. Only the kernel knows a call's file and line, so it
asks for a site as it first gets there, by a host function. precompiled.cu is the other side."""

import struct
from collections.abc import Callable

import msgspec

from hostcall import _native
from hostcall.calls.signature import Signature
from hostcall.wire.jobs.notes import MAX_NAME_BYTES, Site
from hostcall.wording.text import decode

NAME = _native.SITE_FUNCTION
SIGNATURE = Signature.from_code(_native.CONSTANTS["site_signature"])

_PIECE = struct.Struct("<5Q")


class RequestSites:
    """`sites` are the device's so far, and `add` gives a new one its id."""

    def __init__(self, sites: list[Site], add: Callable[[Site], int]) -> None:
        self._sites = sites
        self._add = add
        self._known: dict[int, int] = {}
        self._files: dict[int, bytes] = {}  # as far as each has come

    def __call__(self, key: int, where: int, what: int, *words: int) -> int:
        """Takes a piece of the file's name. Returns the site plus one, or zero for the next."""
        if key not in self._known:
            (line, kernel), (service, offset) = divmod(where, 2**32), divmod(what, 2**32)
            file = self._files.get(key, b"")
            if offset == len(file):
                file = self._files[key] = file + _PIECE.pack(*words)
            if b"\0" not in file and len(file) < MAX_NAME_BYTES - _PIECE.size:
                return 0
            name = decode(self._files.pop(key).partition(b"\0")[0])[: MAX_NAME_BYTES // 4]
            # Two services on one line must not share a counter, so the format tells them apart.
            site = msgspec.structs.replace(
                self._sites[kernel],
                file=name or None,
                line=line or None,
                format=b"%d" % service,
                heap=False,
            )
            self._known[key] = self._add(site)
        return self._known[key] + 1
