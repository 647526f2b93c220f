"""A job's ledger, kept up with its heap log, and the checkpoints that let old frames go."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec
import structlog

from hostcall.wire.notes import Site
from hostcall_service import _native, files

_Place = tuple[int, int, int]  # of a Replay: offset, sequence and missing

log = structlog.get_logger()


class _Label(msgspec.Struct):
    """What a checkpoint has besides the ledger."""

    kernels: list[str | None]
    own: _Place
    later: dict[str, _Place]


class Books:
    """Hold `lock` to use it."""

    kernels: list[str | None]  # by account
    _accounts: dict[str | None, int]
    _replay: _native.Replay

    def __init__(self, directory: Path, heap: _native.Log, limit: int) -> None:
        self.lock = threading.Lock()
        self._directory, self._heap, self._limit = directory, heap, limit
        self._site_accounts: list[int] = []
        self._later: dict[str, _native.Replay] = {}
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
        self._replay.into(self.ledger, self._site_accounts, min(end, self.offset + most))
        self.live_bytes = sum(kernel.live_bytes for kernel in self.ledger.kernels())

    def follow(self, job: str, heap: _native.Log) -> None:
        """Takes off the blocks that a later attachment has freed."""
        replay = self._later[job] = _native.Replay(heap, *self._places().get(job, (0, 0, 0)))
        replay.against(self.ledger)

    def follows(self, job: str) -> bool:
        return job in self._places()

    def exact(self) -> bool:
        missing = self._replay.missing or any(place[2] for place in self._places().values())
        return self.ledger.exact() and not missing

    def save(self) -> None:
        """The file has its name only once it is on the disk, so frames below it may then go."""
        label = _Label(self.kernels, _place(self._replay), self._places())
        draft = self._directory / "draft"
        path = self._directory / f"{files.CHECKPOINT}{self.offset:016x}"
        try:
            self.ledger.save(draft, msgspec.json.encode(label).decode())
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        files.sync(self._directory)
        for older in self._checkpoints()[:-1]:
            older.unlink()

    def _checkpoints(self) -> list[Path]:
        return sorted(self._directory.glob(f"{files.CHECKPOINT}*"))

    def _resume(self) -> None:
        for path in self._checkpoints()[-1:]:
            ledger = _native.Ledger(self._limit)
            try:
                self._start(ledger, msgspec.json.decode(ledger.load(path), type=_Label))
            except (OSError, ValueError) as error:  # the frames that it stood for will be missed
                log.error("cannot read a checkpoint", path=str(path), reason=str(error))
        self._opened = True

    def _start(self, ledger: _native.Ledger, label: _Label) -> None:
        self.ledger, self.live_bytes = ledger, 0
        self.kernels = label.kernels
        self._accounts = {kernel: index for index, kernel in enumerate(label.kernels)}
        self._replay = _native.Replay(self._heap, *label.own)
        self._saved_places = label.later

    def _places(self) -> dict[str, _Place]:
        return self._saved_places | {job: _place(replay) for job, replay in self._later.items()}


def _place(replay: _native.Replay) -> _Place:
    return replay.offset, replay.sequence, replay.missing
