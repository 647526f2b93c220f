"""What is derived from a job's logs. The files are the truth, and this is rebuilt from them."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hostcall import _native as layout
from hostcall.facts.driver_calls import CallEvent
from hostcall.facts.stacks import Frame
from hostcall.wire.jobs import notes
from hostcall_service import _native
from hostcall_service.store.failures import Failures
from hostcall_service.store.fault_notes import FaultNote, FaultNotes
from hostcall_service.store.job_ledger import JobLedger

LOG_NAMES = ("print", "heap", "failure", "note")  # in the order of the rings
UNKNOWN_SITE = notes.Site()
_KEPT_MARKS = 65_536
_FRAMES_BYTES = 32 << 20
_CALL_EVENTS_BYTES = 16 << 20
_MOST_INLINED = 12
_MOST_STOPPED = 500
_MOST_BUILT, _MOST_INODES = 8192, 2048


class Contents:
    """A job's open logs, and the sites, time marks, failures and ledger that they give."""

    def __init__(self, directory: Path, sequences: Sequence[int], live_blocks: int) -> None:
        ends = zip(LOG_NAMES, sequences, strict=True)
        self.logs = [_native.Log(directory / name, sequence) for name, sequence in ends]
        self.output = _native.Output(self.logs[layout.PRINT_RING])
        self.sites: list[notes.Site] = []
        self.marks: dict[str, notes.Mark] = {}  # the latest of each name, oldest first
        self.native_frames: dict[tuple[bytes, int], list[Frame]] = {}  # by library and address
        self._frames_room = _FRAMES_BYTES
        self.call_events: list[CallEvent] = []
        self._call_events_room = _CALL_EVENTS_BYTES
        self.began: notes.Began | None = None
        self.built: dict[str, float] = {}  # the earliest time of each file's key
        self.built_near: set[str] = set()
        self.inodes: dict[str, int] = {}  # the first of each path
        self.is_watched: bool | None = None
        self.surveyed, self.neighbours = notes.Surveyed(), notes.Neighbours()
        self.fault = FaultNotes()
        self.stopped: notes.Stopped | None = None
        self.stopped_warps: list[notes.StoppedWarps] = []
        self.failures = Failures(self.logs[layout.FAILURE_RING])
        self.lock = threading.RLock()  # over the above, but for the logs and the output
        self.ledger = JobLedger(directory, self.logs[layout.HEAP_RING], live_blocks)
        self._notes_read = -1  # the record of the note log up to which all is taken in
        self._notes = _native.Replay(self.logs[layout.NOTE_RING])

    def site(self, index: int) -> notes.Site:
        return self.sites[index] if index < len(self.sites) else UNKNOWN_SITE

    def has_unread_notes(self) -> bool:
        return self._notes_read < self.logs[layout.NOTE_RING].totals().sequence

    def read_notes(self) -> bool:
        """Takes in the new notes, and returns whether none are missing."""
        last = self.logs[layout.NOTE_RING].totals().sequence
        while self._notes_read < last:
            with self.lock:
                for data in self._notes.notes():
                    # A job that writes garbage loses its own sites.
                    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                        self._take(notes.decode(data))
                self._notes_read = self._notes.sequence
        return not self._notes.missing

    def _take(self, note: notes.Note) -> None:
        """Files one note under its kind. A new kind of note gets a branch here."""
        if isinstance(note, notes.Mark):
            self.marks.pop(note.name, None)
            self.marks[note.name] = note
            if len(self.marks) > _KEPT_MARKS:
                del self.marks[next(iter(self.marks))]
        elif isinstance(note, notes.NativeFrame):
            self._frames_room -= len(notes.encode(note)) + 200 * (1 + len(note.frames))
            if self._frames_room > 0:
                self.native_frames[note.library, note.address] = note.frames[:_MOST_INLINED]
        elif isinstance(note, CallEvent):
            self._call_events_room -= 3 * len(notes.encode(note)) + 200
            if self._call_events_room > 0:
                self.call_events.append(note)
        elif isinstance(note, notes.Began):
            self.began = self.began or note
        elif isinstance(note, notes.Built):
            for file in note.files:
                if file in self.built or (len(self.built) < _MOST_BUILT and len(file) < 256):
                    self.built[file] = min(self.built.get(file, note.time), note.time)
                    self.built_near.update([file] * note.is_near)
        elif isinstance(note, notes.Inodes):
            for path, inode in note.by_path.items():
                if len(self.inodes) < _MOST_INODES and len(path) < 1024:
                    self.inodes.setdefault(path, inode)
        elif isinstance(note, notes.Watched):
            self.is_watched = note.all_code and self.is_watched is not False
        elif isinstance(note, notes.Surveyed):
            self.surveyed = note
        elif isinstance(note, notes.Neighbours):
            self.neighbours = note
        elif isinstance(note, FaultNote):
            self.fault.take(note)
        elif isinstance(note, notes.Stopped):
            self.stopped = self.stopped or note
        elif isinstance(note, notes.StoppedWarps):
            if not self.stopped and len(self.stopped_warps) < _MOST_STOPPED:
                self.stopped_warps.append(note)
        elif not isinstance(note, notes.Sites):
            self.failures.take(note)
        elif len(self.sites) <= note.first <= notes.MAX_SITES - len(note.sites):
            for index, site in enumerate(note.sites, note.first):
                if site.format is not None:
                    self.output.set_format(index, site.format)
            self.sites += [UNKNOWN_SITE] * (note.first - len(self.sites)) + note.sites
