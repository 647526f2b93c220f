"""A job's ledger, kept up with its heap log, and the checkpoints that let old frames go."""

import os
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec
import structlog

from hostcall.system import disk
from hostcall.wire.jobs.notes import Site
from hostcall_service import _native
from hostcall_service.store import files

Place = tuple[int, int, int]  # of a Replay: offset, sequence and missing

log = structlog.get_logger()


class Handover(msgspec.Struct):
    """Says that earlier siblings need no frame of this one's heap log before `place`."""

    place: Place = (0, 0, 0)
    # Those whose blocks such frames have freed, and how far their own checkpoints had read by then.
    saved: dict[str, int] = {}


class _Label(msgspec.Struct):
    """What a checkpoint has besides the ledger."""

    kernels: list[str | None]
    own: Place
    later: dict[str, Place]
    handover: Handover = msgspec.field(default_factory=Handover)


class JobLedger:
    """The native ledger of a job, and how far it has read which logs. Hold `lock` to use it."""

    kernels: list[str | None]  # by account
    _accounts: dict[str | None, int]
    _replay: _native.Replay

    def __init__(self, directory: Path, heap: _native.Log, limit: int) -> None:
        self.lock = threading.RLock()
        self._directory = directory
        self._heap = heap
        self._limit = limit
        self._site_accounts: list[int] = []
        self._opened = False
        self._start(_native.Ledger(limit), _Label([None], (0, 0, 0), {}))

    def behind(self) -> bool:
        return not self._opened or self._replay.behind()

    @property
    def offset(self) -> int:
        return self._replay.offset

    def update(self, sites: Sequence[Site], end: int, most: int = 1 << 62) -> None:
        """Reads up to the offset `end`, or about `most` bytes."""
        if not self._opened:
            self._resume()
        for site in sites[len(self._site_accounts) :]:
            if site.kernel not in self._accounts:
                self._accounts[site.kernel] = len(self.kernels)
                self.kernels.append(site.kernel)
            self._site_accounts.append(self._accounts[site.kernel])
        self._replay.into(self.native, self._site_accounts, min(end, self.offset + most))
        self.live_bytes = sum(kernel.live_bytes for kernel in self.native.kernels())

    def follow(self, job: str, heap: _native.Log, start: Place) -> None:
        """Takes off the blocks that a later sibling has freed. It reads no frame twice, and
        none before `start`."""
        reached = self._later.get(job, start)
        replay = _native.Replay(heap, *max(reached[:2], start[:2]), reached[2])
        replay.against(self.native)
        self._later[job] = place_of(replay)

    def take(self, job: str, frees: _native.LaterFrees, place: Place) -> None:
        """As `follow`, for frees that were gathered from that sibling's log up to `place`."""
        if self._later.get(job, (0, 0, 0)) < place:
            frees.against(self.native)
            self._later[job] = place

    def followed(self) -> Collection[str]:
        return self._later.keys()

    def saved_offset(self, job: str) -> int:
        """How far the checkpoint has read a later sibling's log."""
        return self._saved_later.get(job, (0, 0, 0))[0]

    def lacks_later_frees(self) -> bool:
        """Whether later siblings' frees have changed the ledger since its checkpoint."""
        return self._later != self._saved_later and self._state() != self._saved_state

    def handover(self) -> Handover:
        if not self._opened:
            self._resume()
        return self._handover

    def hand_over(self, handover: Handover) -> None:
        self._handover = handover

    def start_for(self, earlier: str, saved_offset: int) -> Place:
        """Where an earlier sibling may begin to read this one's log. If it has lost the
        checkpoint that it had, that is the start, where it will find what is missing."""
        handover = self.handover()
        return handover.place if saved_offset >= handover.saved.get(earlier, 0) else (0, 0, 0)

    def exact(self) -> bool:
        missing = self._replay.missing or any(place[2] for place in self._later.values())
        return self.native.exact() and not missing

    def save(self) -> None:
        """Writes a checkpoint. It has its name only once it is on the disk, so frames below it may
        then go."""
        label = _Label(self.kernels, place_of(self._replay), self._later, self._handover)
        draft = self._directory / "draft"
        path = self._directory / f"{files.CHECKPOINT}{self.offset:016x}"
        try:
            self.native.save(draft, msgspec.json.encode(label).decode())
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        disk.sync(self._directory)
        for older in self._checkpoints()[:-1]:
            older.unlink()
        self._remember_saved()

    def _checkpoints(self) -> list[Path]:
        return sorted(self._directory.glob(f"{files.CHECKPOINT}*"))

    def _resume(self) -> None:
        for path in self._checkpoints()[-1:]:
            native = _native.Ledger(self._limit)
            try:
                self._start(native, msgspec.json.decode(native.load(path), type=_Label))
            except (OSError, ValueError) as error:  # the frames that it stood for will be missed
                log.error("cannot read a checkpoint", path=str(path), reason=str(error))
        self._opened = True

    def _start(self, native: _native.Ledger, label: _Label) -> None:
        self.native = native
        self.live_bytes = 0
        self.kernels = label.kernels
        self._accounts = {kernel: index for index, kernel in enumerate(label.kernels)}
        self._replay = _native.Replay(self._heap, *label.own)
        self._later = label.later
        self._handover = label.handover
        self._remember_saved()

    def _remember_saved(self) -> None:
        self._saved_later = self._later.copy()
        self._saved_state = self._state()

    def _state(self) -> object:
        return self.offset, self.native.live_blocks(), self.exact()


def place_of(replay: _native.Replay) -> Place:
    return replay.offset, replay.sequence, replay.missing
