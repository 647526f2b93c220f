"""Compiled code, kept on disk under a hash of everything that went into it."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import platformdirs

from hostcall.errors import HostcallError

PACKAGE = Path(__file__).parent
INCLUDE = PACKAGE / "include"

_INCLUDE_LINE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">])?', re.M)
_PATH_OPTION = re.compile(r"(?:-I|-isystem|--include-path)[= ]*(.*)")
_FILE_OPTION = re.compile(r"(?:-include|--pre-include)[= ]*(.*)")


def key(*inputs: object) -> str:
    return hashlib.sha256(_own_code() + msgspec.msgpack.encode(inputs)).hexdigest()[:40]


def fetch(name: str, build: Callable[[], bytes]) -> Path:
    """The cached file, built first if it is not there. It appears whole or not at all."""
    directory = Path(os.environ.get("HOSTCALL_CACHE") or platformdirs.user_cache_dir("hostcall"))
    path = directory.absolute() / name
    if not path.exists():
        content = build()
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)
        except OSError as error:
            raise HostcallError(
                f"cannot write to the cache {directory} ({error.strerror}): "
                "set HOSTCALL_CACHE to a directory of yours"
            ) from error
    return path


def included_files(source: str, filename: str, options: Sequence[str]) -> list[tuple[str, bytes]]:
    """The user's headers that the source may include, so that editing one changes the key."""
    directories = [Path(value) for value in _values(_PATH_OPTION, options)]
    forced = "".join(f'#include "{value}"\n' for value in _values(_FILE_OPTION, options))
    found: dict[str, bytes] = {}
    waiting = [(Path(filename).parent, source.encode()), (Path(), forced.encode())]
    while waiting:
        beside, text = waiting.pop()
        for name in _INCLUDE_LINE.findall(text):
            if not name:  # named by a macro, so it could be any file
                return [("", os.urandom(16))]
            for directory in (beside, *directories):
                path = directory / os.fsdecode(name)
                if path.is_file() and (real := str(path.resolve())) not in found:
                    found[real] = path.read_bytes()
                    waiting.append((path.parent, found[real]))
    return sorted(found.items())


def _values(option: re.Pattern[str], options: Sequence[str]) -> list[str]:
    pairs = zip(map(option.fullmatch, options), [*options[1:], ""], strict=False)
    return [found[1] or following for found, following in pairs if found]


@functools.cache
def _own_code() -> bytes:
    """Development changes the runtime and the pass without changing the version."""
    digest = hashlib.sha256()
    for folder in ("include", "instrument", "backends", "wire", "nvcc"):
        for path in sorted((PACKAGE / folder).rglob("*")):
            if path.suffix in {".h", ".cuh", ".cu", ".cpp", ".py"}:
                digest.update(path.read_bytes())
    return digest.digest()
