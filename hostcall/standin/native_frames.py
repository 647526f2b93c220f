"""Looking up the lines of native frames in the user's programs, which the daemon cannot read."""

from __future__ import annotations

import collections
import os
import re
import subprocess
import threading
from collections.abc import Iterable

from hostcall.core.note_ring import NoteRing
from hostcall.stacks import Frame, is_library
from hostcall.text import decode
from hostcall.wire import launch_log, notes

_EVERY_SECONDS = 0.25
_LOOKUP_SECONDS = 5.0
_MOST_ADDRESSES = 20_000
_MOST_INLINED = 12
_MOST_CHARACTERS = 500
_PLACE = re.compile(r"(.*):(\d+|\?)(?: \(discriminator \d+\))?")


class NativeFrames:
    """A thread that follows a launch log, and writes a note for each new native frame."""

    def __init__(self, log: int, note_ring: NoteRing) -> None:
        self._log = log
        self._notes = note_ring
        self._read = 0
        self._seen: set[tuple[bytes, int]] = set()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="hostcall-frames", daemon=True).start()

    def catch_up(self) -> None:
        with self._lock:
            if self._stopped.is_set() or launch_log.text_end(self._log) == self._read:
                return
            log = launch_log.Log(launch_log.copy(self._log))
            wanted = collections.defaultdict[bytes, list[int]](list)
            for stack in log.stacks_from(self._read):
                for file, _, address, native in stack:
                    if (
                        native
                        and (file, address) not in self._seen
                        and len(self._seen) < _MOST_ADDRESSES
                    ):
                        self._seen.add((file, address))
                        wanted[file].append(address)
            self._read = log.text_end
            for file, addresses in wanted.items():
                if not is_library(decode(file)):
                    for address, frames in _looked_up(file, addresses):
                        self._notes.write(notes.NativeFrame(file, address, frames))

    def stop(self) -> None:
        self.catch_up()
        with self._lock:
            self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_EVERY_SECONDS):
            self.catch_up()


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
            if line or function != "??":
                frames.append(
                    Frame(source[-_MOST_CHARACTERS:], line or None, function[:_MOST_CHARACTERS])
                )
        if frames:
            yield address, frames[-_MOST_INLINED:]
