"""Showing a device's text, and other text of a job's, without letting it drive the terminal."""

from __future__ import annotations

import codecs
import contextlib
import decimal
import itertools
import re
import sys
from collections.abc import Sequence
from typing import TextIO, TypeVar

T = TypeVar("T")

# Control codes other than tab and newline, bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_INDENT = "    "
_NAME_CHARACTERS = 256  # as Name in wire/jobs/attach.py
_MOST_LISTED = 8
_PREFIXES = "kmgtp"
_SAFE_ASCII = b"\t\n" + bytes(range(0x20, 0x7F))


def decode(data: bytes) -> str:
    """UTF-8, with every other byte as an escape such as \\xff."""
    return data.decode(errors="backslashreplace")


def encodable(text: str) -> str:
    """Text that UTF-8 can hold. Python keeps the other bytes of a file's name, an argument or a
    variable as lone surrogates, and those become escapes such as \\xe9."""

    def escape(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"\\x{code & 0xFF:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"

    return _SURROGATE.sub(escape, text)


def as_stored(name: T) -> T | str:
    """A name or label as the daemon knows it, with escapes for bytes that are not UTF-8. One that
    only its escapes make too long is cut. What is no name at all is left for a check to refuse."""
    if not isinstance(name, str):
        return name
    return encodable(name)[: max(len(name), _NAME_CHARACTERS)]


def stream_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("backslashreplace")


def write(stream: TextIO, text: str) -> None:
    """Writes the text, with escapes for what the stream's encoding cannot hold."""
    if not text.isascii() and (encoding := getattr(stream, "encoding", None)):
        text = text.encode(encoding, "backslashreplace").decode(encoding)
    stream.write(text)


def printable(text: str) -> str:
    """The text with escapes for all that could drive a terminal. Tabs and newlines stay."""
    if text.isascii() and not text.encode().translate(None, _SAFE_ASCII):
        return text  # nearly always, and ten times faster than the search
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def indented(text: str) -> str:
    """For a text that may have lines, as a traceback has. All but the first are indented, so that
    none can pass for a line of ours."""
    shown = printable(text).replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return shown.replace("\n", f"\n{_INDENT}")


def abridged(text: str) -> str:
    """The first line and the last, where a traceback has its error, as one line."""
    first, *others = text.rstrip("\n").split("\n")
    return one_line(f"{first} … {others[-1]}" if others else first)


def remark(text: str) -> None:
    """Writes one line of hostcall's own to standard error, so that it never mixes with results."""
    _say(one_line(text))


def remark_indented(text: str) -> None:
    """As `remark`, for a text that may have lines."""
    _say(indented(text))


def remark_each(texts: str) -> None:
    """Remarks on each of several `indented` texts that newlines join, as in a KernelError."""
    for text in re.split(f"\n(?!{_INDENT})", texts):
        _say(printable(text))


def _say(shown: str) -> None:
    # With standard error closed, print would fall back on standard output.
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # there is nowhere left to complain
            write(sys.stderr, f"hostcall: {shown}\n")
            sys.stderr.flush()


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def listed(names: Sequence[str]) -> str:
    """Such as `0, 1 and 3`."""
    if len(names) > _MOST_LISTED:
        return f"{', '.join(names[:3])} and {len(names) - 3:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def spans(numbers: Sequence[int]) -> str:
    """Such as `0 to 16, 18 and 19`, for numbers in order."""
    names: list[str] = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        names += [f"{run[0]} to {run[-1]}"] if len(run) > 3 else map(str, run)
    return listed(names) if len(names) <= _MOST_LISTED else listed([*map(str, numbers)])


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.1f}s"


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
