"""Finding the code that the driver would take from an image: a cubin, PTX, or a fatbin of both."""

import functools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hostcall.instrument.cubin import elf_size
from hostcall.instrument.elf import MAGIC, BadImage

MAX_BYTES = 512 << 20  # of one cubin or PTX text

Read = Callable[[int, int], bytes]  # a position and a size. It gives less where the image ends.

_WRAPPER = struct.Struct("<IIQ")  # the runtime's: a magic number, a version, the fatbin's address
_WRAPPER_MAGIC = 0x466243B1
_HEAD = struct.Struct("<IHHQ")  # a magic number, a version, its own size, the entries' size
_MAGIC = 0xBA55ED50
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_STORED_SIZES, _STORED_SIZES_AT = struct.Struct("<QI"), 8  # in an entry: with padding, and without
_UNPACKED_SIZE, _UNPACKED_SIZE_AT = struct.Struct("<Q"), 56
_PTX, _CUBIN = 1, 2
_LZ4, _ZSTD, _ARCHITECTURE_SPECIFIC, _FAMILY_SPECIFIC = 0x2000, 0x8000, 0x100000, 0x200000
_TEGRA = (72, 87, 88, 101, 110)  # whose machine code and families are their own
_MOST_ENTRIES = 4096
_TEXT_STEP = 1 << 16


@dataclass(frozen=True)
class _Entry:
    """One architecture's code in a fatbin."""

    kind: int
    architecture: int
    flags: int
    position: int
    size: int
    unpacked_size: int
    head_size: int  # before that position

    @property
    def is_packed(self) -> bool:
        return bool(self.flags & (_ZSTD | _LZ4))

    @property
    def target(self) -> str:
        suffix = "a" if self.flags & _ARCHITECTURE_SPECIFIC else ""
        suffix = suffix or "f" * bool(self.flags & _FAMILY_SPECIFIC)
        return f"{'compute' if self.kind == _PTX else 'sm'}_{self.architecture}{suffix}"

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.architecture, self.flags & _ARCHITECTURE_SPECIFIC, self.flags & _FAMILY_SPECIFIC


@dataclass(frozen=True)
class Stored:
    """A cubin or PTX as its image holds it, which may be compressed."""

    data: bytes
    entry: _Entry | None = None  # if the image is a fatbin
    head: bytes = b""  # of that entry

    @property
    def packed_cubin_size(self) -> int:
        """How large it is unpacked, or zero unless it is a compressed cubin."""
        entry = self.entry
        return entry.unpacked_size if entry and entry.kind == _CUBIN and entry.is_packed else 0

    @functools.cached_property
    def code(self) -> bytes:
        """Raises BadImage."""
        if not (entry := self.entry):
            return self.data
        code = _unpacked(self.data, entry) if entry.is_packed else self.data
        return code if entry.kind == _CUBIN else code.partition(b"\0")[0]

    def replaced_by(self, cubin: bytes) -> bytes:
        """For a compressed cubin: a fatbin that has only this other one. It is compressed and
        described as the original is, so any driver that can read that can read it."""
        assert self.entry
        data = _packed(cubin, self.entry)
        padded = data + bytes(-len(data) % 8)
        head = bytearray(self.head)
        _STORED_SIZES.pack_into(head, _STORED_SIZES_AT, len(padded), len(data))
        _UNPACKED_SIZE.pack_into(head, _UNPACKED_SIZE_AT, len(cubin))
        return _HEAD.pack(_MAGIC, 1, _HEAD.size, len(head) + len(padded)) + head + padded


def find(read: Read, position: int, architecture: int, force_ptx: bool = False) -> Stored:
    """The cubin or the PTX that would run on that architecture, or no bytes. Raises BadImage."""
    position, start = _unwrapped(read, position)
    if start.startswith(MAGIC):
        size = elf_size(lambda at, n: _exactly(read, position + at, n))
        return Stored(_exactly(read, position, size))
    if not start.startswith(_MAGIC.to_bytes(4, "little")):
        return Stored(_text(read, position))

    entries = list(_entries(read, position))
    cubins = [entry for entry in entries if entry.kind == _CUBIN]
    texts = [entry for entry in entries if entry.kind == _PTX]
    chosen = (None if force_ptx else _best(cubins, architecture)) or _best(texts, architecture)
    if not chosen:
        if unknown := {entry.kind for entry in entries} - {_PTX, _CUBIN}:
            raise BadImage(f"it holds code of a kind that hostcall does not know ({min(unknown)})")
        return Stored(b"")
    head = _exactly(read, chosen.position - chosen.head_size, chosen.head_size)
    return Stored(_exactly(read, chosen.position, chosen.size), chosen, head)


def code_in(image: bytes, architecture: int) -> bytes:
    """As `find`, for an image that is at hand."""
    return find(lambda at, size: image[at : at + size], 0, architecture).code


def targets(read: Read, position: int) -> tuple[str, ...]:
    """What a fatbin has code for, as nvcc names that. Any other image gives none."""
    position, start = _unwrapped(read, position)
    entries = _entries(read, position) if start.startswith(_MAGIC.to_bytes(4, "little")) else ()
    return tuple(dict.fromkeys(entry.target for entry in entries))


def _unwrapped(read: Read, position: int) -> tuple[int, bytes]:
    """Where the image itself is, and its first bytes."""
    start = read(position, _WRAPPER.size)
    if len(start) == _WRAPPER.size and _WRAPPER.unpack(start)[0] == _WRAPPER_MAGIC:
        position = _WRAPPER.unpack(start)[2]
        start = read(position, _WRAPPER.size)
    return position, start


def _entries(read: Read, position: int) -> Iterator[_Entry]:
    _, version, head_size, size = _HEAD.unpack(_exactly(read, position, _HEAD.size))
    if version != 1:
        raise BadImage(f"it is a fatbin of version {version}")
    at = position + head_size
    end = at + size
    for _ in range(_MOST_ENTRIES):
        if at == end:
            return
        fields = _ENTRY.unpack(_exactly(read, at, _ENTRY.size))
        kind, skip, padded, packed, architecture, flags, unpacked = fields
        if skip < _ENTRY.size or packed > padded or at + skip + padded > end:
            break
        yield _Entry(kind, architecture, flags, at + skip, packed or padded, unpacked, skip)
        at += skip + padded
    raise BadImage("its table of architectures is damaged")


def _best(entries: list[_Entry], architecture: int) -> _Entry | None:
    """The newest that can run, and among those the one made for the fewest architectures."""
    fitting = [entry for entry in entries if _runs_on(entry, architecture)]
    best = max(fitting, key=lambda entry: entry.rank, default=None)
    if best and sum(entry.rank == best.rank for entry in fitting) > 1:
        raise BadImage(f"it holds several modules for sm_{best.architecture}")
    return best


def _runs_on(entry: _Entry, architecture: int) -> bool:
    if entry.architecture >= architecture or entry.flags & _ARCHITECTURE_SPECIFIC:
        return entry.architecture == architecture
    if entry.kind == _PTX and not entry.flags & _FAMILY_SPECIFIC:
        return True
    return entry.architecture // 10 == architecture // 10 and entry.architecture not in _TEGRA


def _unpacked(data: bytes, entry: _Entry) -> bytes:
    _check_size(entry.unpacked_size)
    # Each is imported only when needed, since a short program waits for this.
    if entry.flags & _ZSTD:
        import zstandard

        try:
            return zstandard.ZstdDecompressor().stream_reader(data).read(entry.unpacked_size)
        except zstandard.ZstdError as error:
            raise BadImage(f"it cannot be unpacked ({error})") from None
    import lz4.block

    try:
        return bytes(lz4.block.decompress(data, entry.unpacked_size))
    except lz4.block.LZ4BlockError as error:
        raise BadImage(f"it cannot be unpacked ({error})") from None


def _packed(code: bytes, entry: _Entry) -> bytes:
    if entry.flags & _ZSTD:
        import zstandard

        return zstandard.compress(code)
    import lz4.block

    return bytes(lz4.block.compress(code, store_size=False))


def _text(read: Read, position: int) -> bytes:
    text = bytearray()
    while piece := read(position + len(text), _TEXT_STEP):
        before, end, _ = piece.partition(b"\0")
        text += before
        _check_size(len(text))
        if end:
            break
    if b".target" not in text:
        raise BadImage("it is no cubin, fatbin or PTX")
    return bytes(text)


def _exactly(read: Read, position: int, size: int) -> bytes:
    _check_size(size)
    if len(data := read(position, size)) < size:
        raise BadImage("it is cut short")
    return data


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadImage(f"it is larger than {MAX_BYTES >> 20} MiB")
