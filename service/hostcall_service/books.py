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
        self._replay = _native.Replay(log)
        self._kernels: dict[str | None, int] = {None: 0}  # each has an account
        self._site_accounts: list[int] = []

    def update(self, sites: Sequence[Site], end: int) -> None:
        for site in sites[len(self._site_accounts) :]:
            self._site_accounts.append(self._kernels.setdefault(site.kernel, len(self._kernels)))
        self._replay.into(self.ledger, self._site_accounts, end)
        self.end = max(self.end, end)

    def accounts(self) -> list[tuple[str | None, _native.Account]]:
        pairs = zip(self._kernels, self.ledger.accounts(), strict=False)
        return [(kernel, account) for kernel, account in pairs if account.mallocs]

    def exact(self) -> bool:
        return self.ledger.exact() and not self._replay.missing
