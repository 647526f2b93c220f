"""What a job notes of its source files, so that quoting.py can tell whether one has changed."""

import codecs
import contextlib
import os
import re
import stat
import time
from collections.abc import Iterable
from pathlib import Path

from hostcall.system import processes
from hostcall.wire.jobs import notes
from hostcall.wording import text

_SUFFIXES = (
    *(".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx"),
    *(".inc", ".inl", ".ipp", ".tpp", ".ptx", ".py"),
)
_COMPILED = re.compile(rb"\.(?:%s)(?!\w)" % "|".join(s[1:] for s in _SUFFIXES[:-1]).encode())
_KEY = re.compile(r"[\w.+-]*\Z", re.ASCII)
_KEY_CHARACTERS = 100
_FILES_PER_NOTE = 200
_MOST_BYTES = 4 << 20


class NotShownError(Exception):
    """Why a file is not shown, as the words that follow "The source"."""


def key(file: str) -> str:
    """The end of a file's name, as far as it can be told from the bytes around it in a binary."""
    found = _KEY.search(file[-_KEY_CHARACTERS:])
    return found[0] if found else ""


def began(pid: int) -> float:
    """A forked child runs code that its ancestors have read."""
    moment = time.time()
    with contextlib.suppress(OSError):
        moment = processes.start_time(pid)
        while processes.is_forked(pid) and (pid := processes.parent_of(pid)):
            moment = processes.start_time(pid)
    return moment


def notes_of_process(pid: int) -> list[notes.Note]:
    folder = _folder_of(pid)
    return [notes.Began(began(pid), text.encodable(folder)), note_of_path(folder)]


def note_of_path(path: str) -> notes.Inodes:
    return notes.Inodes(inodes(path))


def notes_of_binary(path: bytes, files: Iterable[str], pid: int) -> list[notes.Note]:
    """For the source files of a program or a library that the process has loaded."""
    keys = sorted({*map(key, files)})
    try:
        made = min(os.stat(path).st_mtime, began(pid))  # it may have been built again since
    except OSError:
        made = 0.0
    real = os.path.realpath(os.fsdecode(path))
    is_near = Path(real).is_relative_to(_folder_of(pid))
    starts = range(0, len(keys), _FILES_PER_NOTE)
    built = (notes.Built(keys[at : at + _FILES_PER_NOTE], made, is_near) for at in starts)
    return [*built, note_of_path(real)] if keys else []


def named_in(code: bytes) -> set[str]:
    """The source files that asserts, sites and line tables name in a cubin or in PTX."""
    ends = (found.end() for found in _COMPILED.finditer(code))
    return {key(code[max(end - _KEY_CHARACTERS, 0) : end].decode("latin-1")) for end in ends}


def note_of_text(file: str, source: str) -> notes.Built | None:
    """For source that is compiled now under that name, which need not be that of its file."""
    if file.endswith(".py"):
        return None
    now = time.time()
    try:
        lines = [line.decode(errors="replace") for line in read(file)[0]]
    except NotShownError:
        lines = None
    is_same = lines == re.split(r"\r?\n", re.sub(r"^\ufeff|\r?\n\Z", "", source))
    return notes.Built([key(file)], now if is_same else 0.0)


def _folder_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/cwd")
    return ""


def inodes(path: str) -> dict[str, int]:
    """Of an absolute path, and of each folder above it."""
    found = {}
    for each in (Path(path), *Path(path).parents) if os.path.isabs(path) else ():
        with contextlib.suppress(OSError, ValueError):
            found[text.encodable(str(each))] = each.stat().st_ino
    return found


def read(name: str) -> tuple[list[bytes], os.stat_result]:
    try:
        path = os.path.realpath(name, strict=True)
        # Links are judged by where they lead. Merely opening a device can have effects.
        if not path.lower().endswith(_SUFFIXES) or not stat.S_ISREG(os.stat(path).st_mode):
            raise NotShownError("was not read: it is not a regular file with a source suffix")
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # in case it has just been swapped
        with open(os.open(path, flags), "rb") as file:
            data = file.read(_MOST_BYTES + 1) or b""
            about = os.fstat(file.fileno())  # second, in case it is being written
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise NotShownError("was not found") from None
    except OSError as error:
        raise NotShownError(f"could not be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise NotShownError(f"was not read: it is over {text.size(_MOST_BYTES)}")
    lines = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").split(b"\n")
    return [line.removesuffix(b"\r") for line in lines], about
