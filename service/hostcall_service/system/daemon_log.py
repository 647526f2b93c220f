"""The daemon's own log: JSON lines in its home, and a copy in the journal or on standard error."""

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
_EXIT_SECONDS = 2.0


class _Queueing(logging.handlers.QueueHandler):
    """Queues entries for `_Writer`, and counts those for which the queue has no room."""

    lost = 0

    def handleError(self, record: logging.LogRecord) -> None:
        _Queueing.lost += 1


class _Writer(logging.handlers.QueueListener):
    """Writes from a thread of its own, so that a reader who stalls cannot stall the daemon."""

    queue: queue.Queue[logging.LogRecord]

    def handle(self, record: logging.LogRecord) -> None:
        try:
            self.handlers[0].emit(record)  # without its lock, which logging takes at exit
        except OSError:
            _Queueing.lost += 1

    def enqueue_sentinel(self) -> None:
        self.queue.join()  # since a full queue would refuse it
        super().enqueue_sentinel()

    def finish(self) -> None:
        """As `stop`, but gives up on a reader who has stalled."""
        stopping = threading.Thread(target=self.stop, daemon=True)
        stopping.start()
        stopping.join(_EXIT_SECONDS)


class _StandardError(logging.Handler):
    """Writes each entry to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # Not sys.stderr, whose lock a blocked write would hold at the interpreter's exit.
        with open(sys.stderr.fileno(), "w", closefd=False) as stream:
            print(self.format(record), file=stream)


def lost_entries() -> int:
    return _Queueing.lost


@contextlib.contextmanager
def recording(directory: Path, config: Config, to_stderr: bool) -> Iterator[None]:
    processors: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(key="time"),
        structlog.processors.format_exc_info,
    ]
    # JSON everywhere, since names and labels are users' text.
    formatter = structlog.stdlib.ProcessorFormatter(
        processor=structlog.processors.JSONRenderer(), foreign_pre_chain=processors
    )
    file = logging.handlers.RotatingFileHandler(
        directory / _NAME, maxBytes=_FILE_BYTES, backupCount=1, delay=True
    )
    file.addFilter(lambda record: record.name != FORWARDED)
    file.setFormatter(formatter)
    logging.raiseExceptions = False  # on a full disk, the copy has the entry
    logging.basicConfig(handlers=[file], level=logging.INFO)
    structlog.configure(
        processors=[*processors, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    with contextlib.ExitStack() as stack:
        if (path := config.journal_socket or journal.usual_socket()) or to_stderr:
            queueing = _Queueing(queue.Queue(_QUEUED_ENTRIES))
            queueing.setFormatter(formatter)
            logging.root.addHandler(queueing)
            writer = _Writer(queueing.queue, journal.Handler(path) if path else _StandardError())
            writer.start()
            stack.callback(writer.finish)
        yield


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
