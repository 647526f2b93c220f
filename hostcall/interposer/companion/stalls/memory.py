"""Reading the memory of the program and of its workers while they run."""

import functools
import os
import struct

from hostcall.errors import HostcallError
from hostcall.interposer.companion.remote_driver import RemoteDriver
from hostcall.system import processes

_WORD = struct.Struct("<Q")


class Access:
    """Opens the files of /proc that need the right to trace a process. Where Yama leaves that right
    to a process and its ancestors, as on Ubuntu, a thread of the interposer's opens them."""

    def __init__(self, driver: RemoteDriver, program: int) -> None:
        self._driver = driver
        self._program = program

    def memory(self, pid: int) -> int:
        """Returns a descriptor."""
        try:
            return os.open(path := f"/proc/{pid}/mem", os.O_RDONLY)
        except PermissionError:
            return self._asking().take_descriptor(self._driver.open(path, os.O_RDONLY))

    def blocked_at(self, pid: int, thread: int) -> tuple[int, int] | None:
        """The thread's stack pointer and next instruction, unless it is running."""
        try:
            with open(path := f"/proc/{pid}/task/{thread}/syscall", "rb") as file:
                words = file.read().split()
        except PermissionError:
            with self._asking().reading(path) as read:
                words = read(0, 256).split()
        return (int(words[-2], 16), int(words[-1], 16)) if len(words) > 2 else None

    def _asking(self) -> RemoteDriver:
        if processes.is_stopped(self._program):
            raise HostcallError("the program is stopped")
        return self._driver


class Memory:
    """A process's, with its mappings as they are when first asked for. A bad address raises
    OSError, and does the process no harm."""

    def __init__(self, pid: int, descriptor: int) -> None:
        self.pid = pid
        self._descriptor = descriptor

    def read(self, address: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, address) if 0 < address < 2**62 else b""
        if len(data) < size:
            raise OSError("a bad address")
        return data

    def read_up_to(self, address: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, address)

    def word(self, address: int) -> int:
        return word_in(self.read(address, _WORD.size), 0)

    @functools.cached_property
    def mappings(self) -> list[processes.Mapping]:
        return processes.mappings(self.pid)

    def is_code(self, address: int) -> bool:
        return any(address in span for span in self._code)

    @functools.cached_property
    def _code(self) -> list[range]:
        return [each.span for each in self.mappings if each.is_code]

    def file_at(self, address: int) -> tuple[bytes, int] | None:
        """The path and the start of the library or program at an address, or just before it."""
        files = [each for each in self.mappings if each.path and each.span.start <= address]
        starts = [each for each in files if each.path == files[-1].path and not each.offset]
        return (starts[-1].path, starts[-1].span.start) if starts else None


def word_in(data: bytes, offset: int) -> int:
    return _WORD.unpack_from(data, offset)[0]  # type: ignore[no-any-return]
