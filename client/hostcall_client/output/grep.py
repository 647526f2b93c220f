"""`--grep`. Searching a whole page is a hundred times faster than making its lines first."""

import bisect
import contextlib
import re
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from hostcall.errors import HostcallError
from hostcall.wire.queries.pages import RECORD
from hostcall_client.output import search_process
from hostcall_client.output.lines import Gap, Item, Line, in_batches

# What could match in a line alone and not among its neighbours, or run on over many lines: anchors
# of the whole text, lookarounds, flags, possessive repeats, and whatever may take a newline.
_NEEDS_LINES = re.compile(
    r"\\[AZzDWnxuUN0-9]|\(\?[^:P]|[*+?}]\+|\[\^|[\x00-\n]|\\[abt]-|(?:\[[^]]*|[(|])\\s"
)
# A short pattern with no repeat and no alternative cannot backtrack.
_HARMLESS = re.compile(r"[^*+?{|]{0,256}")
_DENSE = 8  # past one match in so many calls, narrowing does not pay


class Grep:
    """A pattern, and the lines that match it. Close it, since it may have started a process."""

    def __init__(self, pattern: str) -> None:
        try:
            searcher = search_process.Searcher(pattern)
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise ValueError(f"{pattern!r} is not a regular expression: {reason}") from None
        plain = pattern.removeprefix("(?i)")
        self._pattern = pattern
        self._searches_pages = not _NEEDS_LINES.search(plain)
        self._here = searcher if _HARMLESS.fullmatch(plain) else None
        self._process: _SearchProcess | None = None

    def matching(self, items: Iterable[Item]) -> Iterator[Item]:
        """The gaps, and the lines that match. Raises ValueError if a search does not end."""
        for batch in in_batches(items):
            try:
                found = iter(self._ask("lines", [x.raw for x in batch if isinstance(x, Line)]))
            except EOFError:
                raise ValueError(
                    f"{self._pattern!r} backtracks too much: a search took over "
                    f"{search_process.LINE_SECONDS} s or {search_process.MEMORY_BYTES >> 30} GiB. "
                    "Leave out a leading .* and repeats within repeats, such as (a+)+"
                ) from None
            yield from (item for item in batch if isinstance(item, Gap) or next(found))

    def narrow(self, text: bytes, records: memoryview) -> tuple[bytes, memoryview]:
        """For a page whose calls all end their lines: the page less calls that cannot match."""
        if not self._searches_pages or not text.isascii() or not records:
            return text, records
        ends = records.cast("I")[2 :: RECORD.size // 4]
        try:
            offsets = self._ask("page", text, len(ends) // _DENSE)
        except EOFError:  # the pattern may yet be quick enough on single lines
            self._searches_pages = False
            return text, records
        if offsets is None:
            return text, records
        kept = bytearray()
        kept_records = bytearray()
        for index in dict.fromkeys(bisect.bisect_right(ends, offset) for offset in offsets):
            kept += text[ends[index - 1] if index else 0 : ends[index]]
            time, _, *rest = RECORD.unpack_from(records, index * RECORD.size)
            kept_records += RECORD.pack(time, len(kept), *rest)
        return bytes(kept), memoryview(kept_records)

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _ask(self, method: str, *arguments: object) -> Any:
        """Calls a method of the searcher. Raises EOFError if that runs out of time or memory."""
        if self._here:
            return getattr(self._here, method)(*arguments)
        self._process = self._process or _SearchProcess(self._pattern)
        try:
            return self._process.ask((method, *arguments))
        except BaseException:
            self.close()
            raise


class _SearchProcess:
    """A child process that runs search_process.py, and the socket to it."""

    def __init__(self, pattern: str) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # whatever default timeout the program has set
        with contextlib.ExitStack() as stack, ours, theirs:
            self._stream = stack.enter_context(ours.makefile("rwb"))
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-S", search_process.__file__],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # so that Ctrl-C is ours alone
                )
                stack.callback(process.wait)
                stack.callback(process.kill)
                theirs.close()
                self.ask(pattern)
            except (OSError, EOFError) as error:
                raise HostcallError(f"cannot start {sys.executable} to search: {error}") from None
            self._resources = stack.pop_all()

    def ask(self, request: object) -> Any:
        try:
            search_process.send(self._stream, request)
            return search_process.receive(self._stream)
        except ConnectionError:
            raise EOFError("it has ended") from None

    def close(self) -> None:
        with contextlib.suppress(ConnectionError):  # from a request that was cut short
            self._resources.close()
