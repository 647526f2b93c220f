"""The daemon's own log: JSON lines in its home, and a copy in the journal or on standard error."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import queue
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import structlog

from hostcall_service.system import journal
from hostcall_service.system.config import Config

FORWARDED = "forwarded"  # the logger for jobs' records, which the home's log does not take

_NAME = "daemon.log"
_FILE_BYTES = 2 << 20
_QUEUED_ENTRIES = 20_000


class _Behind(logging.Handler):
    """Writes from a thread of its own, so that a reader who stalls cannot stall the daemon."""

    unsent = 0

    def __init__(self, target: logging.Handler) -> None:
        super().__init__()
        self._target = target
        self._queue = queue.Queue[logging.LogRecord | None](_QUEUED_ENTRIES)
        self._thread = threading.Thread(target=self._run, name="hostcall-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._queue.put_nowait(record)
        except queue.Full:
            _Behind.unsent += 1

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put(None, timeout=1.0)
            self._thread.join(2.0)

    def _run(self) -> None:
        while record := self._queue.get():
            try:
                self._target.emit(record)
            except OSError:
                _Behind.unsent += 1


class _Errors(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Not sys.stderr, whose lock a blocked write would hold at the interpreter's exit.
        with open(sys.stderr.fileno(), "w", closefd=False) as stream:
            print(self.format(record), file=stream)


def unsent() -> int:
    return _Behind.unsent


@contextlib.contextmanager
def recording(directory: Path, config: Config, to_stderr: bool) -> Iterator[None]:
    stamps: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(key="time"),
        structlog.processors.format_exc_info,
    ]
    # JSON everywhere, since names and labels are users' text.
    formatter = structlog.stdlib.ProcessorFormatter(
        processor=structlog.processors.JSONRenderer(), foreign_pre_chain=stamps
    )
    file = logging.handlers.RotatingFileHandler(
        directory / _NAME, maxBytes=_FILE_BYTES, backupCount=1, delay=True
    )
    file.addFilter(lambda record: record.name != FORWARDED)
    file.setFormatter(formatter)
    copies = []
    if (path := config.journal_socket or journal.usual_socket()) or to_stderr:
        target = journal.Handler(path) if path else _Errors()
        target.setFormatter(formatter)
        copies.append(_Behind(target))
    logging.raiseExceptions = False  # on a full disk, the copy has the entry
    logging.basicConfig(handlers=[file, *copies], level=logging.INFO)
    structlog.configure(
        processors=[*stamps, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    try:
        yield
    finally:
        for copy in copies:
            copy.finish()


def last_entries(directory: Path, count: int) -> list[dict[str, Any]]:
    lines: list[bytes] = []
    for name in (f"{_NAME}.1", _NAME):
        with contextlib.suppress(FileNotFoundError):
            lines += (directory / name).read_bytes().splitlines()
    entries = []
    for line in lines[max(len(lines) - count, 0) :]:
        with contextlib.suppress(msgspec.DecodeError):  # a kill can cut a line short
            entries.append(msgspec.json.decode(line, type=dict[str, Any]))
    return entries
