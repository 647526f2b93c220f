"""Asking a daemon again and again, where no wait can hold up the screen."""

import contextlib
import threading
import time
from typing import Generic, TypeVar

from hostcall.errors import HostcallError
from hostcall.facts.jobs import JobInfo
from hostcall_client.daemons import Daemons

W = TypeVar("W")
T = TypeVar("T")
Key = tuple[str | None, str]  # of a job: its daemon and its id

_PERIOD_SECONDS = 0.5
_LONGEST_REST_SECONDS = 3.0


def key(job: JobInfo) -> Key:
    return job.host, job.id


class Feed(threading.Thread, Generic[W, T]):
    """A thread that repeats one query. The screen says what it wants, and reads `latest` when it
    draws. Nothing is queued either way, so neither can fall behind. A wait in a query does not
    delay the program's exit."""

    def __init__(self, daemons: Daemons, wanted: W) -> None:
        super().__init__(name=f"hostcall-{type(self).__name__}", daemon=True)
        self.latest: T | None = None  # replaced, and never changed in place
        self.trouble: str | None = None  # why the last query failed
        self.bug: Exception | None = None
        self._daemons = daemons
        self._wanted = wanted
        self._woken = threading.Event()
        self._closed = False

    def want(self, wanted: W, *, urgent: bool) -> None:
        self._wanted = wanted
        if urgent:
            self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def run(self) -> None:
        with contextlib.closing(self._daemons):
            while not self._closed:
                began = time.monotonic()
                try:
                    self._ask(self._wanted)
                    self.trouble = None
                except (HostcallError, OSError) as error:
                    self.trouble = str(error)
                except Exception as error:
                    self.bug = error
                    return
                # Costly questions are asked less often, to leave the machine to the jobs.
                rest = min(3 * (time.monotonic() - began), _LONGEST_REST_SECONDS)
                if self._woken.wait(max(rest, _PERIOD_SECONDS)):
                    self._woken.clear()

    def _ask(self, wanted: W) -> None:
        """Makes the query once, and sets `latest`."""
        raise NotImplementedError
