"""Quoting the source that a job ran. A job names the file, and a report is made to be passed on, so
little is read on the job's word, and nothing that has been written since the code was made."""

from __future__ import annotations

import codecs
import contextlib
import functools
import linecache
import os
import pwd
import re
import stat
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hostcall.errors import HostcallError
from hostcall.facts.reports import JobInfo, SourceTimes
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
_CONTEXT = 2  # lines on each side


@dataclass
class Excerpt:
    """A few lines of source, or a note that says why there are none."""

    lines: dict[int, str] = field(default_factory=dict)  # by number
    note: str | None = None


class _NotShownError(Exception):
    """Why a file is not shown, as the words that follow "The source"."""


class Sources:
    """Reads excerpts from source files, for the user's own local jobs alone. `times_of` asks the
    daemon about a job."""

    def __init__(self, times_of: Callable[[JobInfo], Iterable[SourceTimes]]) -> None:
        self._times_of = times_of
        self._times: dict[str, SourceTimes] = {}
        self._read = functools.lru_cache(16)(_read)
        try:
            self._user = pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            self._user = str(os.geteuid())

    def around(self, job: JobInfo, file: str | None, line: int | None) -> Excerpt:
        if not file or not line:
            return Excerpt(note="The source line is not known.")
        if job.host is not None or job.user != self._user:
            return Excerpt(note="Source is read only for your own jobs on the local daemon.")
        times = self._times_for(job)
        path = os.path.join(times.folder or "", file)
        # A compiler's relative name is from wherever that ran.
        is_found = os.path.isabs(file) or file.endswith(".py") or key(file) in times.near
        if not is_found or not os.path.isabs(path):
            return Excerpt(note="The source was not found: its name is relative.")
        try:
            lines, about = self._read(path)
        except _NotShownError as reason:
            return Excerpt(note=f"The source {reason}.")
        # A copy or a move can bring an old mtime along, and a build may be older than the process.
        made = times.built.get(key(file), times.began)
        is_newer = about.st_mtime > made or about.st_ctime > max(made, times.began)
        # Moving a folder or switching a link changes no time of the file.
        if is_newer or any(times.inodes.get(at, now) != now for at, now in _inodes(path).items()):
            return Excerpt(note="The source is not shown: the file may differ from what ran.")
        if not 0 < line <= len(lines):
            return Excerpt(note=f"The source was not found: the file here has no line {line}.")
        numbers = range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(lines)) + 1)
        return Excerpt({n: text.decode(lines[n - 1]) for n in numbers})

    def line(self, job: JobInfo, file: str, line: int) -> str:
        """Empty if it cannot be shown. The job's own process also has a notebook's cells."""
        if job.pid == os.getpid() and not os.path.exists(file) and file in linecache.cache:
            return linecache.getline(file, line)
        return self.around(job, file, line).lines.get(line, "")

    def _times_for(self, job: JobInfo) -> SourceTimes:
        if job.id not in self._times:
            told = None
            with contextlib.suppress(HostcallError):  # an older daemon
                told = next(iter(self._times_of(job)), None)
            guess = SourceTimes(job=job.id, rank=job.rank, device=job.device, began=job.started)
            self._times[job.id] = told or guess
        return self._times[job.id]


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
    return notes.Inodes(_inodes(path))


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
        lines = [line.decode(errors="replace") for line in _read(file)[0]]
    except _NotShownError:
        lines = None
    is_same = lines == re.split(r"\r?\n", re.sub(r"^\ufeff|\r?\n\Z", "", source))
    return notes.Built([key(file)], now if is_same else 0.0)


def _folder_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/cwd")
    return ""


def _inodes(path: str) -> dict[str, int]:
    """Of an absolute path, and of each folder above it."""
    found = {}
    for each in (Path(path), *Path(path).parents) if os.path.isabs(path) else ():
        with contextlib.suppress(OSError, ValueError):
            found[text.encodable(str(each))] = each.stat().st_ino
    return found


def _read(name: str) -> tuple[list[bytes], os.stat_result]:
    try:
        path = os.path.realpath(name, strict=True)
        # Links are judged by where they lead. Merely opening a device can have effects.
        if not path.lower().endswith(_SUFFIXES) or not stat.S_ISREG(os.stat(path).st_mode):
            raise _NotShownError("was not read: it is not a regular file with a source suffix")
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # in case it has just been swapped
        with open(os.open(path, flags), "rb") as file:
            data = file.read(_MOST_BYTES + 1) or b""
            about = os.fstat(file.fileno())  # second, in case it is being written
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise _NotShownError("was not found") from None
    except OSError as error:
        raise _NotShownError(f"could not be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise _NotShownError(f"was not read: it is over {text.size(_MOST_BYTES)}")
    lines = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").split(b"\n")
    return [line.removesuffix(b"\r") for line in lines], about
