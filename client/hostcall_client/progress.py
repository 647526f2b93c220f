"""A bar on standard error, for work that turns out to be long. Only a terminal gets one."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

_AFTER_SECONDS = 0.5


class Progress:
    def __init__(self, total: int | None) -> None:
        self.total, self.done = total, 0
        self._finished = threading.Event()
        self._thread: threading.Thread | None = None

    def make_way(self) -> None:
        """Call it before writing results: the bar goes if they share its terminal."""
        if self._thread and sys.stdout.isatty():
            self._finish()

    def _finish(self) -> None:
        self._finished.set()
        if self._thread:
            self._thread.join()
            self._thread = None


@contextlib.contextmanager
def showing(what: str, total: int | None = None, wanted: bool = True) -> Iterator[Progress]:
    """With no `total`, it only shows that work goes on. `what` must be our own words."""
    progress = Progress(total)
    if wanted and sys.stderr and sys.stderr.isatty():
        progress._thread = threading.Thread(target=_draw, args=(what, progress), daemon=True)
        progress._thread.start()
    try:
        yield progress
    finally:
        progress._finish()


def _draw(what: str, progress: Progress) -> None:
    finished = progress._finished
    if finished.wait(_AFTER_SECONDS):
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(what, total=progress.total)
        while not finished.wait(0.1):
            bar.update(task, completed=progress.done, total=progress.total)
