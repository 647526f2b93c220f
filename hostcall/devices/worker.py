"""A thread that runs calls in order."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait


class Worker:
    """A thread with a queue. Unlike ThreadPoolExecutor, it lets the interpreter exit under a kernel
    that never ends, and still takes calls from exit hooks."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, call: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._calls.put((call, future))
        return future

    def call(self, call: Callable[[], None], timeout: float | None) -> None:
        """Waits for the call, and so for those before it. Raises TimeoutError."""
        future = self.submit(call)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        # In short waits: a Ctrl-C that comes just as one begins is only seen at its end.
        while not wait([future], min(max(deadline - time.monotonic(), 0.001), 0.1)).done:
            if time.monotonic() >= deadline:
                raise TimeoutError
        future.result()

    def stop(self) -> None:
        """The thread ends after the calls so far."""
        self._calls.put(None)

    def _run(self) -> None:
        while work := self._calls.get():
            call, future = work
            try:
                call()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            del work, call, future  # its arguments must not outlive the call
