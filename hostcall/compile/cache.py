"""Compiled code, kept on disk under a hash of everything that went into it.

Which headers go into it is known only after compiling. So a name leads to an index, which lists
the versions built so far with the headers of each. Every file is checked against a hash when read.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import platformdirs

from hostcall import _native
from hostcall.compile import cache_limit
from hostcall.compile.dependencies import Dependencies, Recording
from hostcall.errors import HostcallError
from hostcall.system.paths import INCLUDE, PACKAGE

_VERSIONS_KEPT = 8  # of one source, whose headers differ by branch or by working directory
_HASH_DIGITS = 40


class Compiled(NamedTuple):
    """What the cache hands out. Different code never has the same path, which dlopen relies on."""

    path: Path  # it stays for a minute at least
    content: bytes
    dependencies: Dependencies | None  # None if it must not be used again


class _Version(msgspec.Struct):
    """An entry of an index: one build, and the headers that it was made from."""

    file: str
    checksum: str
    dependencies: Dependencies


def key(*inputs: object) -> str:
    """A hash of the inputs and of hostcall's own code."""
    return _hash(_own_code() + msgspec.msgpack.encode(inputs))


def read(name: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, which must depend on nothing but the name."""
    return _get(name, lambda: (build(), Dependencies())).content


def compiled(name: str, build: Callable[[Recording], bytes]) -> Compiled:
    """What `build` returns, which also depends on the headers that it records."""

    def record() -> tuple[bytes, Dependencies | None]:
        recording = Recording()
        return build(recording), recording.finish()

    return _get(name, record)


def _get(name: str, build: Callable[[], tuple[bytes, Dependencies | None]]) -> Compiled:
    chosen = os.environ.get("HOSTCALL_CACHE") or platformdirs.user_cache_dir("hostcall")
    directory = Path(chosen).absolute()
    index = directory / f"{cache_limit.PREFIX}{key(name)}.index"
    for version in _versions(index):
        if version.dependencies.unchanged():
            content = cache_limit.read_and_touch(directory / version.file)
            if content is not None and _hash(content) == version.checksum:
                return Compiled(directory / version.file, content, version.dependencies)

    limit = cache_limit.most_bytes()
    content, dependencies = build()
    checksum = _hash(content)
    headers = [file.digest for file in dependencies.files] if dependencies else None
    path = directory / f"{cache_limit.PREFIX}{key(name, headers, checksum)}{Path(name).suffix}"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write(path, content)
        if dependencies:
            versions = [_Version(path.name, checksum, dependencies), *_versions(index)]
            listed = msgspec.msgpack.encode(versions[:_VERSIONS_KEPT])
            _write(index, _hash(listed).encode() + listed)
    except OSError as error:
        raise HostcallError(
            f"cannot write to the cache {directory} ({error.strerror}): "
            "set HOSTCALL_CACHE to a directory of yours"
        ) from error
    cache_limit.trim(directory, limit)
    return Compiled(path, content, dependencies)


def _versions(index: Path) -> list[_Version]:
    """Newest first. A missing or damaged index has none."""
    data = cache_limit.read_and_touch(index) or b""
    listed = data[_HASH_DIGITS:]
    if _hash(listed).encode() != data[:_HASH_DIGITS]:
        return []
    return msgspec.msgpack.decode(listed, type=list[_Version])


def _write(path: Path, content: bytes) -> None:
    """Replaces the file. It never writes in place, since a process may have the old one mapped."""
    descriptor, draft = tempfile.mkstemp(prefix=f"{path.stem}.draft_", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_HASH_DIGITS]


@functools.cache
def _own_code() -> bytes:
    """A hash of the package's files, which development changes without changing the version."""
    files = {"_native": _native.__file__}  # it reads formats and demangles names for the pass
    package = str(PACKAGE)
    include = str(INCLUDE)
    for folder, folders, names in os.walk(package):
        folders[:] = set(folders) - {"__pycache__"}
        for name in names:
            if not name.startswith(".") and (name.endswith(".py") or folder.startswith(include)):
                files[f"{folder.removeprefix(package)}/{name}"] = f"{folder}/{name}"
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        with open(path, "rb", buffering=0) as file:
            digest.update(os.fsencode(name) + b"\0" + file.readall())
    return digest.digest()
