"""A job's ledger, kept up with its heap log."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from hostcall.wire.notes import Site
from hostcall_service import _native


class Books:
    """Hold `lock` to use it."""

    def __init__(self, log: _native.Log) -> None:
        self.lock = threading.Lock()
        self.ledger = _native.Ledger()
        self.end = 0  # how far into the log it has read
        self.kernels: list[str | None] = [None]  # by account
        self._accounts: dict[str | None, int] = {None: 0}
        self._site_accounts: list[int] = []
        self._replay = _native.Replay(log)
        self._later: dict[str, _native.Replay] = {}

    def update(self, sites: Sequence[Site], end: int) -> None:
        for site in sites[len(self._site_accounts) :]:
            if site.kernel not in self._accounts:
                self._accounts[site.kernel] = len(self.kernels)
                self.kernels.append(site.kernel)
            self._site_accounts.append(self._accounts[site.kernel])
        self._replay.into(self.ledger, self._site_accounts, end)
        self.end = max(self.end, end)

    def follow(self, job: str, log: _native.Log) -> None:
        """Takes off the blocks that a later attachment has freed."""
        self._later.setdefault(job, _native.Replay(log)).against(self.ledger)

    def exact(self) -> bool:
        replays = (self._replay, *self._later.values())
        return self.ledger.exact() and not any(replay.missing for replay in replays)
