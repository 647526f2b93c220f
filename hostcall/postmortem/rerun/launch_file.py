"""A file with a failed launch, its code and its memory. docs/reference/replay.md has the format."""

import contextlib
import itertools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Annotated

import msgspec

from hostcall.errors import HostcallError
from hostcall.postmortem.rerun.plan import Region, SavedLaunch

FORMAT = 1
MOST_BYTES = 4 << 30  # of memory
_PIECE_BYTES = 32 << 20
_MOST_DESCRIBED_BYTES, _MOST_CODE_BYTES = 4 << 20, 1 << 30
_DESCRIPTION, _CODE = "hostcall-launch.json", "code"
_METHODS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
# What zipfile and msgspec raise for bytes that are not what they should be.
_DAMAGE = (zipfile.BadZipFile, zlib.error, msgspec.DecodeError)
_ALSO_DAMAGE = (EOFError, KeyError, NotImplementedError, RuntimeError, ValueError, OSError)


class _Version(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


def write(
    file: IO[bytes], launch: SavedLaunch, code: bytes, read: Callable[[range], bytearray]
) -> None:
    """`read` gives the bytes at some addresses."""
    with zipfile.ZipFile(file, "w") as archive:
        description = {"format": FORMAT, **msgspec.to_builtins(launch)}
        archive.writestr(_DESCRIPTION, msgspec.json.encode(description))
        archive.writestr(_CODE, code)
        for region in launch.saved:
            with archive.open(_name_of(region), "w", force_zip64=True) as member:
                for start in region.span[::_PIECE_BYTES]:
                    member.write(read(range(start, min(start + _PIECE_BYTES, region.span.stop))))


class LaunchFile:
    """Making one, and reading its memory, raise HostcallError if the file is not whole."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._name = name
        with self._unless_damaged():
            self._archive = zipfile.ZipFile(file)
            if {each.compress_type for each in self._archive.infolist()} - _METHODS:
                raise ValueError(name)
            description = self._member(_DESCRIPTION, _MOST_DESCRIBED_BYTES)
            if (version := msgspec.json.decode(description, type=_Version).format) > FORMAT:
                raise HostcallError(f"{name} has format {version}, which needs a newer hostcall")
            self.launch = msgspec.json.decode(description, type=SavedLaunch)
            self.code = self._member(_CODE, _MOST_CODE_BYTES)
            sizes = [self._archive.getinfo(_name_of(each)).file_size for each in self.launch.saved]
            if sizes != [each.size for each in self.launch.saved] or sum(sizes) > MOST_BYTES:
                raise ValueError(sizes)

    def memory(self) -> Iterator[tuple[int, bytes]]:
        """Pieces of it, each with its address."""
        with self._unless_damaged():
            for region in self.launch.saved:
                with self._archive.open(_name_of(region)) as member:
                    pieces = iter(lambda: member.read(_PIECE_BYTES), b"")
                    yield from zip(itertools.count(region.address, _PIECE_BYTES), pieces)

    def _member(self, name: str, most_bytes: int) -> bytes:
        if self._archive.getinfo(name).file_size > most_bytes:
            raise ValueError(name)
        return self._archive.read(name)

    @contextlib.contextmanager
    def _unless_damaged(self) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, *_ALSO_DAMAGE) as error:
            raise HostcallError(
                f"{self._name} is not a launch from `hostcall run --save-launch`, or is damaged"
            ) from error


def _name_of(region: Region) -> str:
    return f"memory/{region.address:x}"
