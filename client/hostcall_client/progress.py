"""A bar on standard error, for work that turns out to be long. Only a terminal gets one."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_AFTER_SECONDS = 0.5


class Progress:
    """How far some work has come. The worker sets `done` and `total`, and a thread draws them."""

    def __init__(self, total: int | None) -> None:
        self.total = total
        self.done = 0
        self._hidden = threading.Event()
        self._thread: threading.Thread | None = None

    def show(self, what: str) -> None:
        self._thread = threading.Thread(target=self._draw, args=(what,), daemon=True)
        self._thread.start()

    def hide(self) -> None:
        self._hidden.set()
        if self._thread:
            self._thread.join()
            self._thread = None

    def make_way(self) -> None:
        """Hides the bar if results share its terminal. Call it before writing them."""
        if self._thread and sys.stdout.isatty():
            self.hide()

    def _draw(self, what: str) -> None:
        if self._hidden.wait(_AFTER_SECONDS):
            return
        import rich.console
        import rich.progress

        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(what, total=self.total)
            while not self._hidden.wait(0.1):
                bar.update(task, completed=self.done, total=self.total)


@contextlib.contextmanager
def showing(what: str, total: int | None = None, wanted: bool = True) -> Iterator[Progress]:
    """With no `total`, it only shows that work goes on. `what` must be our own words."""
    progress = Progress(total)
    if wanted and sys.stderr and sys.stderr.isatty():
        progress.show(what)
    try:
        yield progress
    finally:
        progress.hide()
