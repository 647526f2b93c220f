"""Log entries as the systemd journal takes them: a datagram of fields."""

import json
import logging
import os
import socket
import struct
from collections.abc import Mapping
from pathlib import Path

from hostcall.wording.text import one_line, printable

_USUAL_SOCKET = Path("/run/systemd/journal/socket")
_PRIORITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6}
_FIELD_CHARACTERS = 8192  # so that an entry fits a datagram


def usual_socket() -> Path | None:
    """The journal's, if our standard error goes to the journal anyway."""
    errors = os.fstat(2)
    connected = os.environ.get("JOURNAL_STREAM") == f"{errors.st_dev}:{errors.st_ino}"
    return _USUAL_SOCKET if connected else None


class Handler(logging.Handler):
    """Sends each entry, whose message is JSON, to the journal's socket."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = str(path)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(5.0)

    def emit(self, record: logging.LogRecord) -> None:
        self._socket.sendto(encode(json.loads(self.format(record))), self._path)


def encode(entry: Mapping[str, object]) -> bytes:
    """`message`, or else the event and its details, is what journalctl shows."""
    details = {key: value for key, value in entry.items() if value not in (None, [])}
    level = details.pop("level")
    event = details["event"]
    del details["time"]
    shown = (f"{key}={json.dumps(value)}" for key, value in details.items() if key != "event")
    fields = {
        "MESSAGE": one_line(str(details.pop("message", None) or " ".join([str(event), *shown]))),
        "PRIORITY": _PRIORITIES[str(level)],
        "SYSLOG_IDENTIFIER": "hostcall",
        **{f"HOSTCALL_{key.upper()}": value for key, value in details.items()},
    }
    datagram = b""
    for name, value in fields.items():
        text = value if isinstance(value, str) else json.dumps(value)
        data = printable(text)[:_FIELD_CHARACTERS].encode()
        # With its length, so that a newline in a user's text cannot begin another field.
        datagram += name.encode() + b"\n" + struct.pack("<Q", len(data)) + data + b"\n"
    return datagram
