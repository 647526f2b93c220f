"""Showing a device's text, and other text of a job's, without letting it drive the terminal."""

from __future__ import annotations

import codecs
import decimal
import re
import sys
from typing import TextIO

# Control codes other than tab and newline, bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PREFIXES = "kmgtp"
_SAFE_ASCII = b"\t\n" + bytes(range(0x20, 0x7F))


def decode(data: bytes) -> str:
    """UTF-8, with every other byte as an escape such as \\xff."""
    return data.decode(errors="backslashreplace")


def stream_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("backslashreplace")


def write(stream: TextIO, text: str) -> None:
    """Escapes what the stream's encoding cannot hold."""
    if not text.isascii() and (encoding := getattr(stream, "encoding", None)):
        text = text.encode(encoding, "backslashreplace").decode(encoding)
    stream.write(text)


def printable(text: str) -> str:
    if text.isascii() and not text.encode().translate(None, _SAFE_ASCII):
        return text  # nearly always, and ten times faster than the search
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def remark(text: str) -> None:
    """hostcall's own words, which never mix with results."""
    print(f"hostcall: {one_line(text)}", file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def place(file: str | None, line: int | None) -> str:
    return f"{file or '?'}:{line}" if line else file or "?"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.4g} {_PREFIXES[power - 1].upper()}iB" if power else f"{count} B"


def parse_size(text: str) -> int:
    """`4 GiB` and `4G` are binary, as in systemd, and `4 GB` is decimal."""
    pattern = rf"([0-9][0-9_]*(?:\.[0-9]+)?)\s*(?:([{_PREFIXES}])(i?b?)|b|bytes)?"
    if not (found := re.fullmatch(pattern, text.strip().lower())):
        raise ValueError("must be a size such as 512 MiB or 4 GiB")
    power = _PREFIXES.index(found[2]) + 1 if found[2] else 0
    return int(decimal.Decimal(found[1]) * (1000 if found[3] == "b" else 1024) ** power)
