"""The ring that the host writes. wire/jobs/notes.py has what can go through it."""

import collections
import threading

from hostcall import _native
from hostcall.wire.jobs import notes


class NoteRing:
    """Any thread may write to it. It never waits and never drops: what does not fit is kept."""

    def __init__(self, segment: _native.Segment) -> None:
        self._segment = segment
        self._unsent: collections.deque[bytes] = collections.deque()
        self._lock = threading.Lock()

    def write(self, note: notes.Note) -> None:
        self._unsent.append(notes.encode(note))
        self.flush()

    def flush(self) -> bool:
        """Writes what was kept, as far as there is room. Returns whether that was all."""
        with self._lock:
            while self._unsent and self._segment.write_note(self._unsent[0]):
                self._unsent.popleft()
            return not self._unsent
