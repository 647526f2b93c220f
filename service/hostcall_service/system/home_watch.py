"""Noticing that the home has been deleted under the daemon."""

import os
from pathlib import Path

from hostcall.errors import HostcallError
from hostcall.wire.homes.home import Home, is_replaced
from hostcall.wire.jobs import spool


class HomeDeleted(HostcallError):
    """The daemon's files are gone."""


class HomeWatch:
    """Whether the store's directories are still the ones that the daemon started with."""

    def __init__(self, home: Home, jobs_directory: Path) -> None:
        self._home = home
        # Held open, so that no new directory gets the same inode. Jobs watch the spool's too.
        paths = (jobs_directory, spool.directory(home))
        self._descriptors = [os.open(path, os.O_PATH) for path in paths]
        self._jobs_directory = jobs_directory
        self._original = os.fstat(self._descriptors[0])

    def close(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def check(self) -> None:
        if is_replaced(self._jobs_directory, self._original):
            raise HomeDeleted(
                f"the home {self._home} was deleted or moved while its daemon ran, "
                "so that daemon can store and show nothing more"
            )
