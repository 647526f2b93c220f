"""The companion: `python -m hostcall.standin.companion PID`.

The stand-in of that process starts it, with its own socket as descriptor 3, the channels after
that, and then the memory for dumps. It holds a job for each context that allocates or launches.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import queue
import select
import socket
import struct
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from hostcall import _native
from hostcall.core.attempt import attempt, reason_for
from hostcall.core.run_settings import requested
from hostcall.errors import HostcallError
from hostcall.faults import DeviceFault
from hostcall.options import Options
from hostcall.standin.images import Images
from hostcall.standin.remote_driver import (
    RemoteDriver,
    StandardError,
    StandardOutput,
    before_leaving,
    leave,
    receive,
)
from hostcall.wire import runs

if TYPE_CHECKING:
    from hostcall.standin.context_job import ContextJob

# As in native/companion.h.
_MESSAGE = struct.Struct("<6Q")  # a kind, a context, three words, and the size of a text
_ANSWER = struct.Struct("<8Q")
_CHANNELS = range(4, 10)
_DUMPS = _CHANNELS.stop
_EXITS, _WILL_GO, _HAS_GONE = range(3)

Answer = tuple[int, ...] | None


class Companion:
    """Answers the stand-in. Each handler takes a message's context, its text and its words."""

    def __init__(self, pid: int, driver: RemoteDriver) -> None:
        self._pid = pid
        self._driver = driver
        self._options = Options(**requested.options or {})
        self._images = Images(driver)
        self._dumping = None
        if requested.exact:
            from hostcall.standin.dumping import Dumping  # the program waits for each import

            self._dumping = Dumping(driver, _DUMPS, pid)
        self._jobs: dict[int, ContextJob] = {}
        self._refusals: dict[int, str] = {}  # why a context has no job
        self._shared: set[int] = set()  # contexts in which the program has a job of its own
        self._intercepting = False
        self._handlers: list[Callable[..., Answer]] = [
            *(self._image, self._refused, self._open, self._kernel, self._unit, self._module),
            *(self._share, self._follow, self._close, self._launching, self._name_frames),
        ]

    def answer(self, kind: int, context: int, text: bytes, *words: int) -> tuple[int, ...]:
        answer = None
        try:
            answer = self._handlers[kind](context, text, *words)
            self._choose_heaps()
        except DeviceFault:  # the program hears of it next, and then has it explained
            pass
        except Exception as error:
            runs.report(runs.Skipped(f"a finished module: {reason_for(error)}"))
        return (*(answer or ()), *[0] * 8)[:8]

    def outlive_program(self) -> None:
        for job in [*self._jobs.values()]:
            job.outlive_program()

    def _image(self, _: int, path: bytes, address: int, *__: int) -> Answer:
        """The program loads an image. The answer is the address of one to load in its place."""
        with contextlib.ExitStack() as stack:
            try:
                read = stack.enter_context(self._driver.reading(path or "/proc/self/mem"))
            except HostcallError:
                if path:  # the driver will say so
                    return None
                raise
            image = self._images.replacement(read, address)
        return (self._driver.invoke("keep_image", image, len(image)),) if image else None

    def _refused(self, _: int, __: bytes, status: int, *___: int) -> Answer:
        """The driver took the program's image, and not ours."""
        self._images.skip_last(f"the driver does not take it instrumented (error {status})")
        return None

    def _open(self, context: int, _: bytes, index: int, intercepting: int, books: int) -> Answer:
        """A context has allocated for the first time, or is about to launch."""
        self._intercepting = bool(intercepting)
        try:
            from hostcall.standin.context_job import ContextJob
            from hostcall.standin.remote_device import RemoteDevice

            device = RemoteDevice(self._driver, index, context)
            job = ContextJob(device, self._options, self._pid, self._images)
        except Exception as error:
            self._refusals[context] = reason_for(error)
            if intercepting:
                runs.report(runs.Skipped(f"a process's kernels: {reason_for(error)}"))
            return None
        self._jobs[context] = job
        try:
            if books:
                job.begin_books()
            if intercepting:
                job.begin_launch_log(self._dumping)
        except Exception as error:
            runs.report(runs.Skipped(f"a process's launches: {reason_for(error)}"))
        return device.header, self._options.shift, job.activity, job.books, *job.for_launching

    def _launching(self, context: int, *_: object) -> Answer:
        """It is about to launch for the first time. Later, loading our code for finished kernels
        could wait for a kernel that runs. Earlier, running that would fix CUDA's limits."""
        if self._images.gated and (job := self._jobs.get(context)):
            job.finished_kernels()
        return None

    def _name_frames(self, context: int, *_: object) -> Answer:
        """An allocation or a free has failed."""
        if job := self._jobs.get(context):
            job.name_frames()
        return None

    def _kernel(self, context: int, symbol: bytes, module: int, *_: int) -> Answer:
        """A kernel of an image that we replaced is about to launch for the first time. The answer
        is whether it needs stamps."""
        try:
            return (self._job(context).connect_kernel(module, symbol),)
        except Exception:
            self._images.others_free = True
            self._choose_heaps()
            raise

    def _unit(self, context: int, framework: bytes, anchor: int, layout: int, _: int) -> Answer:
        if anchor or not self._intercepting:  # a file that the pass missed is finished code
            with attempt(framework.decode(), "a file"):
                self._job(context).connect_unit(framework.decode(), anchor, layout)
        return None

    def _module(self, context: int, framework: bytes, module: int, *_: int) -> Answer:
        with attempt(framework.decode(), "a module"):
            self._job(context).connect_module(framework.decode(), module)
        return None

    def _share(self, context: int, *_: object) -> Answer:
        self._shared.add(context)
        return None

    def _follow(self, context: int, *_: object) -> Answer:
        """The program has waited. The answer is whether to go on asking, when, and what
        error to give in place of the driver's."""
        if not (job := self._jobs.get(context)):
            return None
        job.core.collector.explains_all = context not in self._shared
        job.core.catch_up()
        return not job.core.failure and not job.core.closed, job.activity, *job.undumped

    def _close(self, context: int, _: bytes, why: int, *__: int) -> Answer:
        self._refusals.pop(context, None)
        if job := self._jobs.pop(context, None):
            job.core.collector.explains_all = context not in self._shared
            job.close(context_remains=why == _EXITS, context_is_gone=why == _HAS_GONE)
        if requested.functions and why == _EXITS and not self._jobs:
            _finish_functions()
        return None

    def _job(self, context: int) -> ContextJob:
        if context not in self._jobs:
            raise HostcallError(self._refusals[context])
        return self._jobs[context]

    def _choose_heaps(self) -> None:
        for context, job in self._jobs.items():
            if self._images.others_free:
                job.use_cudas_heap("a module that is not instrumented calls free")
            elif context in self._shared:
                job.use_cudas_heap("the program has a job of its own")


def _finish_functions() -> None:
    from hostcall.calls import provided

    provided.finish()


def serve(pid: int) -> None:
    stand_in = socket.socket(fileno=3)
    ended = _native.pidfd(pid)
    channels = queue.SimpleQueue[socket.socket]()
    for number in _CHANNELS:
        os.set_inheritable(number, False)
        channels.put(socket.socket(fileno=number))
    with contextlib.suppress(OSError):  # only --exact has it
        os.set_inheritable(_DUMPS, False)
    driver = RemoteDriver(stand_in, channels)
    sys.stdout = StandardOutput(driver)
    sys.stderr = StandardError(driver)
    companion = Companion(pid, driver)
    before_leaving.append(companion.outlive_program)
    if requested.functions:
        before_leaving.append(_finish_functions)
    # The program can load its images meanwhile, and then make its context.
    later = ("hostcall.standin.context_job",)
    threading.Thread(target=importlib.import_module, args=later, daemon=True).start()
    # Children of the program may keep the socket open.
    while ended not in select.select([stand_in.fileno(), ended], [], [])[0]:
        kind, context, *words, size = _MESSAGE.unpack(receive(stand_in, _MESSAGE.size))
        answer = companion.answer(kind, context, receive(stand_in, size), *words)
        driver.answer(_ANSWER.pack(*answer))


if __name__ == "__main__":
    gc.set_threshold(50_000)  # none during the imports that the program waits for
    os.closerange(_DUMPS + requested.exact, os.sysconf("SC_OPEN_MAX"))
    with contextlib.suppress(BrokenPipeError, ProcessLookupError):  # the program has ended
        serve(int(sys.argv[1]))
    leave()
