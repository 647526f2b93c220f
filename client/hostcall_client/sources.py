"""The source lines around a site. A job names the file, and a report is made to be passed on, so
little is read on the job's word."""

from __future__ import annotations

import codecs
import functools
import os
import pwd
import stat
from dataclasses import dataclass, field

from hostcall import text
from hostcall.wire.reports import JobInfo

_SUFFIXES = (
    *(".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx"),
    *(".inc", ".inl", ".ipp", ".tpp", ".ptx", ".py"),
)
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
    """Reads excerpts from source files, for the user's own local jobs alone."""

    def __init__(self) -> None:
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
        try:
            lines, changed = self._read(file)
        except _NotShownError as reason:
            return Excerpt(note=f"The source {reason}.")
        if not 0 < line <= len(lines):
            return Excerpt(note=f"The source was not found: the file here has no line {line}.")
        numbers = range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(lines)) + 1)
        shown = {n: text.decode(lines[n - 1].removesuffix(b"\r")) for n in numbers}
        newer = job.ended is not None and changed > job.ended
        return Excerpt(shown, "The file is newer than the job, and may differ." if newer else None)


def _read(name: str) -> tuple[list[bytes], float]:
    """The lines, and when they were last changed."""
    try:
        path = os.path.realpath(name, strict=True)
        # Links are judged by where they lead. Merely opening a device can have effects.
        if not path.lower().endswith(_SUFFIXES) or not stat.S_ISREG(os.stat(path).st_mode):
            raise _NotShownError("was not read: it is not a regular file with a source suffix")
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # in case it has just been swapped
        with open(os.open(path, flags), "rb") as file:
            data = file.read(_MOST_BYTES + 1) or b""
            changed = os.fstat(file.fileno()).st_mtime
    except (FileNotFoundError, NotADirectoryError, ValueError):
        relative = "" if os.path.isabs(name) else " in the directory where this page was made"
        raise _NotShownError(f"was not found{relative}") from None
    except OSError as error:
        raise _NotShownError(f"could not be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise _NotShownError(f"was not read: it is over {text.size(_MOST_BYTES)}")
    return data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").split(b"\n"), changed
