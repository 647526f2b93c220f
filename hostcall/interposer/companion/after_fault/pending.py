"""Work that can hang, in a thread that is waited for only so long."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Pending(Generic[T]):
    """It begins at once, and has `seconds` from then."""

    def __init__(self, work: Callable[[], T], seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._future = concurrent.futures.Future[T]()
        threading.Thread(target=self._run, args=[work], daemon=True).start()

    def result(self, if_late: T) -> T:
        """It raises what the work has raised."""
        try:
            return self._future.result(self._deadline - time.monotonic())
        except TimeoutError:
            return if_late

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._future.set_result(work())
        except Exception as error:
            self._future.set_exception(error)
