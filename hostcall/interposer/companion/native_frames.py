"""Looking up the lines of native frames in the user's programs, which the daemon cannot read."""

import collections
import contextlib
import functools
import itertools
import mmap
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from hostcall.core.note_ring import NoteRing
from hostcall.facts.stacks import Frame, is_library
from hostcall.instrument.elf import Elf
from hostcall.source_files import sources
from hostcall.wire.jobs import notes
from hostcall.wire.layouts import texts
from hostcall.wording.text import decode

_EVERY_SECONDS = 0.25
_LOOKUP_SECONDS = 5.0
_MOST_ADDRESSES = 20_000
_MOST_INLINED = 12
_MOST_CHARACTERS = 500
_OF_HEADERS = ("__gthread", "__gnu_cxx::", "std::")  # how their functions' names begin
_PLACE = re.compile(r"(.*):(\d+|\?)(?: \(discriminator \d+\))?")

_Source = Callable[[int], texts.NewStacks]
_Stack = Iterable[tuple[bytes, bytes, int, bool]]  # of texts.RawFrame


class NativeFrames:
    """A thread that notes each new native frame and file in a launch log or an allocation table."""

    def __init__(self, note_ring: NoteRing, pid: int) -> None:
        self._pid = pid
        self._notes = note_ring
        self._sources: dict[_Source, int] = {}  # with how far each has been read
        self._seen: set[tuple[bytes, int | None]] = set()
        self._found: dict[tuple[bytes, int], list[Frame]] = {}  # by library and address
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def follow(self, source: _Source) -> None:
        with self._lock:
            self._sources[source] = 0
            if len(self._sources) == 1:
                threading.Thread(target=self._run, name="hostcall-frames", daemon=True).start()

    def catch_up(self) -> None:
        with self._lock:
            stacks: list[_Stack] = []
            for source, start in () if self._stopped.is_set() else self._sources.items():
                new, self._sources[source] = source(start)
                stacks += new
            self._note(stacks)

    def add(self, stacks: Iterable[_Stack]) -> None:
        """For stacks that are in no source."""
        with self._lock:
            self._note(stacks)

    def named(self, stack: Sequence[tuple[bytes, bytes, int, bool]]) -> list[Frame]:
        """Adds one such stack, and gives it as the daemon would."""
        self.add([stack])
        return texts.named_frames(stack, self._found)

    def _note(self, stacks: Iterable[_Stack]) -> None:
        for note in notes_of(stacks, self._seen, self._pid):
            self._notes.write(note)
            if isinstance(note, notes.NativeFrame):
                self._found[note.library, note.address] = note.frames

    def stop(self) -> None:
        self.catch_up()
        with self._lock:
            self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_EVERY_SECONDS):
            self.catch_up()


def notes_of(
    stacks: Iterable[_Stack], seen: set[tuple[bytes, int | None]], pid: int
) -> Iterator[notes.Note]:
    """For the frames and files that are not yet in `seen`, to which it adds them."""
    wanted = collections.defaultdict[bytes, list[int]](list)
    for file, _, address, native in itertools.chain.from_iterable(stacks):
        new = (file, address if native else None)
        if new in seen or len(seen) >= _MOST_ADDRESSES:
            continue
        seen.add(new)
        if native:
            wanted[file].append(address)
        elif file.startswith(b"/") and not is_library(decode(file)):
            yield sources.note_of_path(os.fsdecode(file))
    for file, addresses in wanted.items():
        if not is_library(decode(file)):
            found = dict(_looked_up(file, addresses))
            named = {frame.file for frames in found.values() for frame in frames}
            yield from sources.notes_of_binary(file, named, pid)
            yield from map(sources.note_of_path, itertools.filterfalse(is_library, named))
            yield from (notes.NativeFrame(file, *each) for each in found.items())


def _looked_up(file: bytes, addresses: list[int]) -> Iterable[tuple[int, list[Frame]]]:
    """Each address's frames, which are several where calls were inlined. None without binutils."""
    command = ["addr2line", "-aCfi", "-e", os.fsdecode(file)]
    asked = "".join(f"{address:#x}\n" for address in addresses).encode()
    try:
        done = subprocess.run(command, input=asked, capture_output=True, timeout=_LOOKUP_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return
    answers = re.split(r"(?m)^0x[0-9a-f]+\n", decode(done.stdout))[1:]
    for address, answer in zip(addresses, answers, strict=False):
        lines = answer.splitlines()
        frames = []
        for function, where in zip(lines[::2], lines[1::2], strict=False):
            found = _PLACE.fullmatch(where)
            line = int(found[2]) if found and found[2] != "?" else 0
            source = found[1] if found and line else decode(file)
            if source.endswith(".cudafe1.cpp") or function.startswith(_OF_HEADERS):
                source = _first_files(file).get(os.path.basename(source), source)
            if line or function != "??":
                frames.append(
                    Frame(source[-_MOST_CHARACTERS:], line or None, function[:_MOST_CHARACTERS])
                )
        if frames:
            yield address, frames[-_MOST_INLINED:]


@functools.cache
def _first_files(file: bytes) -> dict[str, str]:
    """File 1 of each line table of DWARF 5, by the name of file 0. addr2line 2.40 gives the one for
    the other. That shows where file 0 is nvcc's temporary one, or the function is a header's."""
    from hostcall.postmortem.line_table import first_files

    found = {}
    with contextlib.suppress(Exception), open(file, "rb") as stream:  # damage raises many kinds
        mapped = memoryview(mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ))
        for unit, first in first_files(Elf(mapped, any_machine=True)):
            found[os.path.basename(unit)] = first
    return found
