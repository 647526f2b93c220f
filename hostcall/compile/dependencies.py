"""The headers that compiled code depends on, and whether they are still as the compiler saw them.

A compiler says which files it read. It does not say where it looked in vain, so the directories
that it searched are watched too, for files of the names that it may have looked for.
"""

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

import msgspec

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, by which Linux dates files
_SECOND = 10**9
_AROUND_NAMES = bytes.maketrans(b'"<>(),=', b" " * 7)

_Stamp = tuple[int, ...]  # what stat says, or nothing for a path that is not there
_Names = dict[str, "_Names"]  # relative paths, as a tree of their parts


class PathState(msgspec.Struct, array_like=True):
    """A file or a directory. The digest decides, and an equal stamp saves computing it."""

    path: bytes
    stamp: _Stamp | None  # None if it could change again and keep its stamp
    digest: bytes


class Dependencies(msgspec.Struct):
    """The state of the file system that one compilation saw."""

    files: list[PathState] = []
    directories: list[PathState] = []
    names: bytes = b""  # of the entries that matter in those directories, joined by slashes
    working_directory: bytes | None = None  # if it is part of some file's path

    def unchanged(self) -> bool:
        try:
            if self.working_directory and self.working_directory != os.getcwdb():
                return False
            for file in self.files:
                if _stamp(file.path) != file.stamp and _digest(_read(file.path)) != file.digest:
                    return False
        except OSError:
            return False
        touched = [each for each in self.directories if _stamp(each.path) != each.stamp]
        names = set(self.names.split(b"/")) if touched else set()
        return all(_digest_of(_entries(each.path, names)) == each.digest for each in touched)


class Recording:
    """What a compiler reads. It is made before the compiler starts, and finished afterwards."""

    def __init__(self) -> None:
        self._files: set[PurePath] = set()
        self._searched: set[PurePath] = set()
        self._texts: list[bytes] = []
        self._installed: list[str] = []
        self._complete = True
        # Once the clock has ticked, a file's date tells an earlier edit from a later one.
        self._began = time.time_ns()
        while 0 <= self._began - time.clock_gettime_ns(_FILE_CLOCK) < _SECOND:
            time.sleep(0.001)

    def add_files(self, files: Iterable[str]) -> None:
        self._files.update(map(PurePath, files))

    def add_directories(self, directories: Iterable[str], installed: Sequence[str]) -> None:
        """Records where the compiler searched. Under `installed` are the headers that come with
        compilers and with hostcall."""
        self._searched.update(map(PurePath, directories))
        self._installed += installed

    def add_source(self, text: str, options: Sequence[str]) -> None:
        """Records what the compiler gets from us, and not from a file."""
        self._texts += [text.encode(), *map(os.fsencode, options)]

    def mark_incomplete(self) -> None:
        """Keeps the result from being used again: the compiler has not said all that it read."""
        self._complete = False

    def finish(self) -> Dependencies | None:
        """The dependencies. None if they are unknown, or if one was edited meanwhile."""
        if not self._complete:
            return None
        try:
            contents = {path: _read(bytes(path)) for path in sorted(self._files)}
            files = [self._state_of(bytes(path), _digest(data)) for path, data in contents.items()]
            if not all(file.stamp for file in files):
                return None
            names, places = self._lookups(contents)
            directories = []
            for place in sorted(places):
                entries = _entries(place, names)
                directories.append(self._state_of(place, _digest_of(entries)))
                if directories[-1].stamp is None:  # any other file in it may be the cause
                    dates = (os.lstat(os.path.join(place, name)).st_ctime_ns for name in entries)
                    if any(map(self._is_recent, dates)):
                        return None
            relative = not all(path.is_absolute() for path in contents)
            where = os.getcwdb() if relative else None
        except OSError:
            return None
        return Dependencies(files, directories, b"/".join(sorted(names)), where)

    def _state_of(self, path: bytes, digest: bytes) -> PathState:
        """The stamp is taken after the digest, so that it shows an edit made in between."""
        stamp = _stamp(path)
        return PathState(path, None if stamp and self._is_recent(stamp[-1]) else stamp, digest)

    def _is_recent(self, date: int) -> bool:
        rounding = 0 if date % _SECOND else 2 * _SECOND  # some file systems keep no fractions
        return date + rounding > self._began

    def _lookups(self, contents: dict[PurePath, bytes]) -> tuple[set[bytes], set[bytes]]:
        """The names that the compiler may have looked for, and the directories where."""
        roots = {root.parts for root in self._searched} | {path.parts[:-1] for path in contents}
        wanted = {
            path.parts[length:]
            for path in contents
            for length in range(path.is_absolute(), len(path.parts))
            if path.parts[:length] in roots
        }
        wanted.update(
            PurePath(os.fsdecode(word)).parts for word in self._has_include_names(contents)
        )
        tree: _Names = {}
        for parts in wanted:
            branch = tree
            for part in parts:
                branch = branch.setdefault(part, {})

        waiting = [("/", tree.pop("/"))] if "/" in tree else []
        waiting += [(str(PurePath(*root)), tree) for root in roots]
        places = set()
        while waiting:
            place, branch = waiting.pop()
            places.add(os.fsencode(place))
            for part, below in branch.items():
                if below and os.path.isdir(inner := os.path.join(place, part)):
                    waiting.append((inner, below))
        return {os.fsencode(part) for parts in wanted for part in parts}, places

    def _has_include_names(self, contents: dict[PurePath, bytes]) -> set[bytes]:
        """What `__has_include` may have asked for: any word of the user's, as no compiler tells."""
        installed = tuple(os.path.join(directory, "") for directory in self._installed)
        own = [
            data
            for path, data in contents.items()
            if not os.path.normpath(path).startswith(installed)
        ]
        text = b" ".join([*self._texts, *own])
        if b"has_include" not in text.lower():  # libraries wrap it in macros of like names
            return set()
        words = set(text.translate(_AROUND_NAMES).split())
        words.update(piece for piece in text.split(b'"') if b"\n" not in piece)  # with spaces
        return {word for word in words if b"\0" not in word}


def _stamp(path: bytes) -> _Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return ()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _read(path: bytes) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError("a pipe or a device cannot be read twice")
    return Path(os.fsdecode(path)).read_bytes()


def _entries(directory: bytes, names: set[bytes]) -> list[bytes]:
    try:
        return sorted(names.intersection(os.listdir(directory)))
    except OSError:
        return []


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def _digest_of(entries: list[bytes]) -> bytes:
    return _digest(b"/".join(entries))
