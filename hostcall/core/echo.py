"""Echo: a job reads its own output back from the daemon, and writes it to a standard stream."""

from __future__ import annotations

import sys
import threading
import time

from hostcall import text
from hostcall.errors import HostcallError
from hostcall.wire import control
from hostcall.wire.connection import Connection
from hostcall.wire.pages import Page, PageReader


class Echo:
    """A thread that follows the job's output, as `tail -f` would."""

    def __init__(self, connection: Connection, job: str, stream: str) -> None:
        self._stream = stream
        self._connection = connection
        self._reader = PageReader(connection, control.Read(job=job))
        self._decoder = text.stream_decoder()  # a character may be printed a byte at a time
        self._changed = threading.Condition()
        self._sequence = 0
        self.lost = 0  # records in the gaps that it has passed
        self._writing = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hostcall-echo", daemon=True)
        self._thread.start()

    def wait_for(self, sequence: int, patience: float, deadline: float) -> bool:
        """Waits until that many records are echoed. False if the daemon gives none for `patience`
        seconds; a stream that blocks is the user's choice. Raises TimeoutError."""
        with self._changed:
            while self._sequence < sequence and not self._stopped.is_set():
                left = deadline - time.monotonic()
                if left <= 0:
                    raise TimeoutError
                woken = self._changed.wait(min(patience, left))
                if not woken and not self._writing and patience <= left:
                    return False
        return True

    def stop(self, timeout: float) -> None:
        """The thread ends at the job's last page, and is told to give up after `timeout`."""
        self._thread.join(timeout)
        self._stopped.set()

    def _run(self) -> None:
        try:
            while not self._reader.ended and not self._stopped.is_set():
                try:
                    page = self._reader.read(control.MAX_WAIT_SECONDS)
                except HostcallError:  # synchronize says so if the daemon stays away
                    self._stopped.wait(0.1)
                    continue
                if not self._stopped.is_set():
                    self._show(page)
        except Exception as error:  # whatever the user's stream raises
            text.remark(f"echo has stopped ({error}): `hostcall tail` still has the output")
        finally:
            self._connection.close()
            with self._changed:
                self._stopped.set()
                self._changed.notify_all()

    def _show(self, page: Page) -> None:
        self._writing = True
        shown = text.printable(self._decoder.decode(page.text, final=page.head.ended))
        if shown and (stream := getattr(sys, self._stream)):
            text.write(stream, shown)
            stream.flush()
        for remark in self._reader.remarks(page):
            text.remark(remark)
        with self._changed:
            self._writing = False
            self.lost += page.head.lost
            self._sequence = page.head.cursor[1]
            self._changed.notify_all()
