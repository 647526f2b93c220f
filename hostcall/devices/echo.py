"""Echo: a job's output on one of its own standard streams. native/echo.h makes the text."""

import sys
import threading
import time
from collections.abc import Mapping
from typing import Protocol

from hostcall import _native
from hostcall.wire.jobs.options import Options
from hostcall.wording import text


class Echo(Protocol):
    """Of one job, in this process or in the program of a companion."""

    def set_format(self, site: int, format: bytes, /) -> None: ...

    def wait_until_shown(self, deadline: float) -> None:
        """Waits until all that ended kernels have printed is written. A stream that blocks is the
        user's choice. Raises TimeoutError."""

    def problems(self) -> Mapping[int, int]:
        """By site, as the bits of wire/jobs/printf_problems.py."""

    def left_out(self) -> int:
        """Calls that found the stream blocked for too long."""

    def close(self, timeout: float) -> None: ...


class LocalEcho:
    """A thread that writes to whatever sys.stdout or sys.stderr is. Unless it `escapes`, a stream
    that takes bytes gets those that CUDA would have written."""

    def __init__(self, segment: int, options: Options, escapes: bool) -> None:
        self._native = native = _native.Echo(segment, options.shift, int(options.patience * 1e9))
        self.set_format = native.set_format
        self.problems = native.problems
        self.left_out = native.left_out
        self._stream: str | None = options.echo_to
        self._escapes = escapes
        self._decoder = text.stream_decoder()  # a character may be printed a byte at a time
        self._changed = threading.Condition()
        self._written = 0  # batches
        self._thread = threading.Thread(target=self._run, name="hostcall-output", daemon=True)
        self._thread.start()

    def wait_until_shown(self, deadline: float) -> None:
        wanted = self._native.catch_up()
        with self._changed:
            while self._written < wanted:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                self._changed.wait(min(left, 0.1))  # a Ctrl-C may be seen only at a wait's end

    def close(self, timeout: float) -> None:
        """The thread ends after the last batch, and writes no more after `timeout`."""
        self._native.catch_up()
        self._native.stop()
        self._thread.join(timeout)
        self._stream = None

    def _run(self) -> None:
        while (data := self._native.next_text()) is not None:
            self._show(data)
            with self._changed:
                self._written += 1
                self._changed.notify_all()
        self._show(b"", final=True)

    def _show(self, data: bytes, final: bool = False) -> None:
        try:
            if not (stream := self._stream and getattr(sys, self._stream)):
                return
            if data and not self._escapes and hasattr(stream, "buffer"):
                stream.flush()
                stream.buffer.write(data)
                stream.flush()
            elif shown := self._decoder.decode(data, final):
                if self._escapes and not _native.is_plain(data):
                    shown = text.printable(shown)
                text.write(stream, shown)
                stream.flush()
        except Exception as error:  # whatever the user's stream raises
            self._stream = None
            text.remark(f"echo has stopped ({error}): `hostcall tail` still has the output")
