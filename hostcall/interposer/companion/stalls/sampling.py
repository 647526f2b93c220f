"""One look at the host: the stacks of the program's threads, and of its workers."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from hostcall.errors import HostcallError
from hostcall.facts.stacks import own_frames
from hostcall.facts.stalls import MOST_THREADS, HostThread
from hostcall.interposer.companion.stalls.host_state import Head, Naming
from hostcall.interposer.companion.stalls.memory import Access, Memory
from hostcall.interposer.companion.stalls.python_threads import Interpreter, Layout
from hostcall.system import paths, processes
from hostcall.wire.layouts.texts import RawStack
from hostcall.wording.text import decode

if TYPE_CHECKING:
    from hostcall.interposer.companion.stalls.native_threads import Unwinder

_MOST_WORKERS, _MOST_NATIVE = 64, 16  # that are read
_HELPER = re.compile(rb"hostcall-|cuda")  # the names of our threads, and of the driver's
_RUNS_THREADS = re.compile(rb"/threading\.py$")


class Sample(NamedTuple):
    """The main thread is first, if it could be read."""

    threads: list[HostThread]
    trouble: str | None


class Sampler:
    """For one program."""

    def __init__(self, access: Access, pid: int, head: Head, named: Naming) -> None:
        self._access = access
        self._pid = pid
        self._named = named
        self._layout, self._runtime = Layout.of(head.python), head.python_runtime
        self._descriptors: dict[int, int] = {}  # of each process's memory
        self._python: tuple[bytes, int] | None = None  # its file, and where that begins
        self._native: dict[int, tuple[processes.Thread, RawStack]] = {}  # by the id of a thread
        self._unwinder: Unwinder | None = None

    def take(self, children: list[int], is_thorough: bool) -> Sample:
        """Native stacks and workers take longer, and are read only if it `is_thorough`."""
        for pid in self._descriptors.keys() - {self._pid, *children}:
            os.close(self._descriptors.pop(pid))
        try:
            threads = [*self._of_program(self._memory(self._pid), is_thorough)]
        except (OSError, HostcallError) as error:
            return Sample([], f"the program's threads could not be read: {_reason(error)}")
        trouble = None
        for pid in children[:_MOST_WORKERS] if is_thorough and self._python else ():
            try:
                threads += self._of_worker(self._memory(pid))
            except (OSError, HostcallError) as error:
                if processes.is_alive(pid):
                    trouble = f"a child process could not be read: {_reason(error)}"
        main, others = threads[:1], {(*each.stack, each.is_worker): each for each in threads[1:]}
        by_interest = sorted(others.values(), key=lambda each: not own_frames(each.stack))
        return Sample([*main, *by_interest][:MOST_THREADS], trouble)

    def _memory(self, pid: int) -> Memory:
        if pid not in self._descriptors:
            self._descriptors[pid] = self._access.memory(pid)
        return Memory(pid, self._descriptors[pid])

    def _of_program(self, memory: Memory, is_thorough: bool) -> Iterator[HostThread]:
        found = Interpreter(memory, self._layout, self._runtime).threads() if self._runtime else []
        if found and not self._python:
            self._python = memory.file_at(self._runtime)
        ids = processes.threads(self._pid)
        stacks = {id if id in ids else -at: stack for at, (id, stack) in enumerate(found)}
        if 0 in stacks and self._pid not in stacks:  # the oldest, whose id is not known
            stacks[self._pid] = stacks.pop(0)
        with_python = {id: stack for id, stack in stacks.items() if stack}
        for place, id in enumerate(dict.fromkeys([self._pid, *(with_python or ids)])):
            native: RawStack = ()
            if is_thorough and place < _MOST_NATIVE and id > 0:
                native = self._native_stack(memory, id, is_in_python=id in with_python)
            stack, is_worker = _without_parents(with_python.get(id, ()))
            name = "main" if id == self._pid else _name_of(stack) or f"thread {id}"
            if stack:
                yield HostThread(name, self._named(stack), self._named(native), is_worker)
            elif native or id == self._pid:
                yield HostThread(name, self._named(native))

    def _of_worker(self, memory: Memory) -> list[HostThread]:
        """Nothing for a process that has another Python, or that `multiprocessing` has not made."""
        assert self._python
        path, start = self._python
        there = [m.span.start for m in memory.mappings if m.path == path and not m.offset]
        runtime = there[0] + self._runtime - start if there else 0
        found = Interpreter(memory, self._layout, runtime).threads() if there else []
        stack, is_worker = _without_parents(found[0].stack if found else ())
        return [HostThread(f"worker {memory.pid}", self._named(stack), [], True)] * is_worker

    def _native_stack(self, memory: Memory, id: int, is_in_python: bool) -> RawStack:
        """It is empty unless the thread is blocked, and has not woken as it was read."""
        with contextlib.suppress(OSError, HostcallError):
            before = processes.thread(self._pid, id)
            if platform.machine() != "x86_64" or (_HELPER.match(before.name) and id != self._pid):
                return ()
            if id in self._native and self._native[id][0] == before:
                return self._native[id][1]
            if registers := self._access.blocked_at(self._pid, id):
                from hostcall.interposer.companion.stalls import native_threads  # it is slow

                self._unwinder = self._unwinder or native_threads.Unwinder()
                until = self._python[0] if self._python and is_in_python else b""
                stack = self._unwinder.stack(memory, *registers, until)
                if self._access.blocked_at(self._pid, id) == registers:
                    ours = os.fsencode(paths.INTERPOSER.name)
                    stack = tuple(each for each in stack if not each.file.endswith(ours))
                    self._native = {
                        **dict([*self._native.items()][-_MOST_NATIVE:]),
                        id: (before, stack),
                    }
                    return stack
        return ()


def _without_parents(stack: RawStack) -> tuple[RawStack, bool]:
    """A forked child still has the frames that started it. Also says whether it is such a child."""
    for at, frame in enumerate(stack):
        if frame.function == b"_bootstrap" and frame.file.endswith(b"/multiprocessing/process.py"):
            return stack[: at + 1], True
    return stack, False


def _name_of(stack: RawStack) -> str:
    """A thread is known by the function that it runs."""
    functions = (each.function for each in reversed(stack) if not _RUNS_THREADS.search(each.file))
    return decode(next(functions, b""))


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
