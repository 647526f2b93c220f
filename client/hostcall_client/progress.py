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


@contextlib.contextmanager
def showing(what: str, total: int | None = None, wanted: bool = True) -> Iterator[Progress]:
    """With no `total`, it only shows that work goes on. `what` must be our own words."""
    progress, finished = Progress(total), threading.Event()
    thread = threading.Thread(target=_draw, args=(what, progress, finished), daemon=True)
    if wanted and sys.stderr and sys.stderr.isatty():
        thread.start()
    try:
        yield progress
    finally:
        finished.set()
        if thread.is_alive():
            thread.join()


def _draw(what: str, progress: Progress, finished: threading.Event) -> None:
    if finished.wait(_AFTER_SECONDS):
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(what, total=progress.total)
        while not finished.wait(0.1):
            bar.update(task, completed=progress.done, total=progress.total)
