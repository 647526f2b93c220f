"""The daemon's own log: JSON lines in its home, and on standard error in the foreground."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import sys
from pathlib import Path
from typing import Any

import msgspec
import structlog

_NAME = "daemon.log"
_FILE_BYTES = 2 << 20


def configure(directory: Path, to_stderr: bool) -> None:
    handlers: list[logging.Handler] = [
        logging.handlers.RotatingFileHandler(directory / _NAME, maxBytes=_FILE_BYTES, backupCount=1)
    ]
    if to_stderr:
        handlers.append(logging.StreamHandler(sys.stderr))
    stamps: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(key="time"),
        structlog.processors.format_exc_info,
    ]
    # JSON everywhere, since names and labels are users' text.
    formatter = structlog.stdlib.ProcessorFormatter(
        processor=structlog.processors.JSONRenderer(), foreign_pre_chain=stamps
    )
    for handler in handlers:
        handler.setFormatter(formatter)
    logging.basicConfig(handlers=handlers, level=logging.INFO)
    structlog.configure(
        processors=[*stamps, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )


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
