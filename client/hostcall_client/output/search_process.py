"""The searches of `--grep`, and a process that makes them on request.

Nothing in Python can interrupt a regular expression on a thread other than the main one. So a
pattern that may backtrack runs in a process of its own, which the kernel ends when its time is up.
This file is that process's script, and imports nothing of hostcall's so that it starts quickly.
"""

from __future__ import annotations

import marshal
import re
import resource
import signal
from collections.abc import Callable
from io import BufferedIOBase

LINE_SECONDS = 5  # of processor time, for one long line or for about a hundred short ones
MEMORY_BYTES = 1 << 30
_PAGE_SECONDS = 1  # after which making the page's lines is the lesser cost
_GROUP_BYTES = 16_000  # of the lines that share their time, with 100 more counted for each


class Searcher:
    """Searches with one pattern. It tells `allow` the seconds that its next step may take."""

    def __init__(self, pattern: str, allow: Callable[[float], object] = lambda _: None) -> None:
        self._in_line = re.compile(pattern).search
        self._in_page = re.compile(pattern, re.MULTILINE).search
        self._allow = allow

    def lines(self, lines: list[bytes]) -> list[bool]:
        """Whether each line matches."""
        matches = []
        room = 0
        for line in lines:
            room -= len(line) + 100
            if room < 0:
                self._allow(LINE_SECONDS)
                room = _GROUP_BYTES - len(line)
            text = line.removesuffix(b"\n").decode(errors="backslashreplace")
            matches.append(self._in_line(text) is not None)
        return matches

    def page(self, text: bytes, most: int) -> list[int] | None:
        """For ASCII text: an offset in each line that may match, or None if over `most` may."""
        self._allow(_PAGE_SECONDS)
        page = text.decode()
        offsets: list[int] = []
        at = 0
        while (found := self._in_page(page, at)) and found.start() < len(page):
            if len(offsets) > most:
                return None
            offsets.append(found.start())
            at = page.find("\n", found.start()) + 1 or len(page)
        return offsets


def send(stream: BufferedIOBase, message: object) -> None:
    data = marshal.dumps(message)  # type: ignore[arg-type]
    stream.write(len(data).to_bytes(8))
    stream.write(data)
    stream.flush()


def receive(stream: BufferedIOBase) -> object:
    """Raises EOFError if the other side has ended."""
    return marshal.loads(stream.read(int.from_bytes(stream.read(8))))


def _answer(requests: BufferedIOBase, answers: BufferedIOBase) -> None:
    """The first request is the pattern, and each later one a method's name and arguments."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] <= MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))

    def allow(seconds: float) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)

    searcher = Searcher(str(receive(requests)), allow)
    send(answers, None)
    while isinstance(request := receive(requests), tuple):
        answer = getattr(searcher, request[0])(*request[1:])
        allow(0)
        send(answers, answer)


if __name__ == "__main__":
    _answer(open(0, "rb"), open(1, "wb"))  # noqa: SIM115
