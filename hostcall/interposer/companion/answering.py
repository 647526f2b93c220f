"""The companion: it answers the interposer, and holds a job for each context of the program that
allocates or launches."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from hostcall._native import ENUMS
from hostcall.core.attempt import attempt, reason_for
from hostcall.core.run_settings import requested
from hostcall.driver.faults import DeviceFault
from hostcall.errors import HostcallError
from hostcall.interposer.companion.early_segment import EarlySegment
from hostcall.interposer.companion.images import Images
from hostcall.interposer.companion.remote_driver import RemoteDriver
from hostcall.wire.jobs import notes, runs
from hostcall.wire.jobs.options import Options

if TYPE_CHECKING:
    from hostcall.instrument.fatbin import Read
    from hostcall.interposer.companion.context_job import ContextJob
    from hostcall.interposer.companion.stalls.watch import StallWatch

Answer = dict[str, int]  # by the fields of Answer in message_layout.h


class Context(NamedTuple):
    """A CUDA context. Both are zero for a message about no context."""

    handle: int
    id: int


class Companion:
    """Each `_on_` method handles a kind of message, with its context, text and details. Threads
    call them at once, but for one context one at a time, and may repeat what another has said."""

    def __init__(self, pid: int, driver: RemoteDriver, dumps: int) -> None:
        self._pid = pid
        self._driver = driver
        self._options = Options(**requested.options or {})
        self._images = Images(driver, pid)
        self.early_segment = EarlySegment(self._options.shift)
        self._dumping = None
        if requested.exact:
            # Imported here, since the program waits for each import.
            from hostcall.interposer.companion.dumping import Dumping

            self._dumping = Dumping(driver, dumps, pid)
        self._jobs: dict[Context, ContextJob] = {}
        self._turns: dict[Context, threading.Lock] = {}
        self._refusals: dict[Context, str] = {}  # why a context has no job
        self._shared: set[int] = set()  # contexts in which the program has a job of its own
        self._intercepting = False
        self._stalls: StallWatch | None = None
        kinds = ENUMS["MessageHead::Kind"].items()
        self._handlers = {kind: getattr(self, f"_on_{name}") for name, kind in kinds}

    def answer(
        self, kind: int, handle: int, id: int, text: bytes, details: dict[str, int]
    ) -> Answer:
        answer = None
        context = Context(handle, id)
        try:
            try:
                with self._turn(context) if id else contextlib.nullcontext():
                    answer = self._handlers[kind](context, text, **details)
            finally:
                self._update_jobs()
        except DeviceFault:  # the program's next call returns it, and then has it explained
            pass
        except Exception as error:
            self._images.skip(reason_for(error))
        return answer or {}

    def outlive_program(self) -> None:
        for job in [*self._jobs.values()]:
            job.outlive_program()
        _finish_functions()

    def _turn(self, context: Context) -> threading.Lock:
        return self._turns.setdefault(context, threading.Lock())

    def _on_image(self, _: Context, path: bytes, address: int, **__: int) -> Answer:
        """The program loads an image. The answer is the address of one to load in its place,
        whether that calls free, and its number."""
        with contextlib.ExitStack() as stack:
            read: Read = self._driver.read_memory
            if path:
                try:
                    read = stack.enter_context(self._driver.reading(path))
                except HostcallError:  # the driver will say so
                    return {}
            image, frees, number = self._images.replacement(read, address, path)
        kept = self._driver.invoke("keep_bytes", image) if image else 0
        return {"image": kept, "frees": frees, "line_table": number}

    def _on_refused(self, _: Context, __: bytes, refusal: int, frees: int, **___: int) -> None:
        """The driver took the program's image, and not ours."""
        self._images.skip(
            f"the driver does not take it instrumented (error {refusal})", bool(frees)
        )

    def _on_open(
        self, context: Context, _: bytes, device: int, intercepting: int, with_table: int, **__: int
    ) -> Answer:
        """A context has allocated for the first time, or is about to launch."""
        self._intercepting = bool(intercepting)
        if context not in self._jobs and context not in self._refusals:
            if intercepting:  # now, while the card has room and the context's threads wait for us
                self._images.self_check(self._driver.within(context.handle))
            self._begin_job(context, device, bool(with_table))
        if not (job := self._jobs.get(context)):
            return {}
        segment = {"header": job.device.header, "shift": self._options.shift}
        return {**segment, "activity": job.activity, **job.for_interposer}

    def _begin_job(self, context: Context, index: int, with_table: bool) -> None:
        try:
            from hostcall.interposer.companion.context_job import ContextJob
            from hostcall.interposer.companion.remote_device import RemoteDevice

            device = RemoteDevice(self._driver, self._pid, index, *context)
            with self.early_segment.taken() as memory:
                job = ContextJob(device, self._options, self._images, self._dumping, memory)
        except Exception as error:
            self._refusals[context] = reason_for(error)
            if self._intercepting:
                runs.report(runs.Skipped(f"a process's kernels: {reason_for(error)}"))
            return
        self._jobs[context] = job
        try:
            if with_table:
                job.begin_allocations()
            if self._intercepting:
                job.begin_launch_log()
                job.begin_stalls(self._stall_watch())
        except Exception as error:
            runs.report(runs.Skipped(f"a process's launches: {reason_for(error)}"))

    def _stall_watch(self) -> StallWatch:
        from hostcall.interposer.companion.stalls.watch import StallWatch

        with self._turn(Context(0, 0)):
            self._stalls = self._stalls or StallWatch(self._driver, self._pid)
        return self._stalls

    def _on_launching(self, context: Context, _: bytes, **__: int) -> None:
        """It is about to launch for the first time. Later, loading our code for precompiled kernels
        could wait for a kernel that runs. Earlier, running that would fix CUDA's limits."""
        if job := self._jobs.get(context):
            job.begin_launching()

    def _on_name_frames(self, context: Context, _: bytes, **__: int) -> None:
        """An allocation or a free has failed."""
        if job := self._jobs.get(context):
            job.frames.catch_up()
            job.look_at_card()

    def _on_call_event(self, context: Context, event: bytes, function: int, **_: int) -> None:
        """A call of the driver has failed, or this is what has followed."""
        from hostcall.interposer.companion import call_events

        if job := self._jobs.get(context):
            call_events.store(event, function, job, self._images)

    def _on_shortage(self, context: Context, survey: bytes, **_: int) -> None:
        """Python has ended for lack of memory on that context's GPU."""
        if job := self._jobs.get(context):
            job.core.link.notes.write(msgspec.json.decode(survey, type=notes.Surveyed))

    def _on_kernel(self, context: Context, symbol: bytes, module: int, **_: int) -> Answer:
        """A kernel of an image that we replaced is about to launch for the first time. The answer
        is whether it needs stamps."""
        try:
            return {"writes_records": self._job(context).connect_kernel(module, symbol)}
        except Exception:
            self._images.others_free = True
            raise

    def _on_unit(
        self, context: Context, framework: bytes, anchor: int, layout: int, version: int, **_: int
    ) -> None:
        if anchor or not self._intercepting:  # a file that the pass missed is precompiled code
            with attempt(framework.decode(), "a file"):
                self._job(context).connect_unit(framework.decode(), anchor, layout, version)

    def _on_module(self, context: Context, framework: bytes, module: int, **_: int) -> None:
        with attempt(framework.decode(), "a module"):
            self._job(context).connect_module(framework.decode(), module)

    def _on_shared(self, context: Context, _: bytes, **__: int) -> None:
        self._shared.add(context.handle)

    def _on_follow(self, context: Context, _: bytes, **__: int) -> Answer:
        """A kernel has failed, or may have. The answer is whether to go on asking, when, and what
        error to give in place of the driver's."""
        if not (job := self._jobs.get(context)):
            return {}
        job.core.catch_up()
        goes_on = not job.core.failure and not job.core.closed
        return {"goes_on": goes_on, "activity": job.activity, **job.statuses}

    def _on_close(self, context: Context, _: bytes, has_gone: int, **__: int) -> None:
        if job := self._take(context):
            job.close_with_context(bool(has_gone))

    def _on_exit(self, *_: object, **__: int) -> None:
        since = time.monotonic()
        for context in [*self._jobs]:
            with self._turn(context):
                if taken := self._take(context):
                    taken.close_at_exit(since)
        _finish_functions()

    def _take(self, context: Context) -> ContextJob | None:
        self._refusals[context] = "its context has ended"
        return self._jobs.pop(context, None)

    def _job(self, context: Context) -> ContextJob:
        if context not in self._jobs:
            raise HostcallError(self._refusals.get(context, "its context has no job"))
        return self._jobs[context]

    def _update_jobs(self) -> None:
        for context, job in [*self._jobs.items()]:
            job.note_images()
            why = None
            if context.handle in self._shared:
                job.core.collector.explains_all = False
                why = "the program has a job of its own"
            if self._images.others_free:
                why = "a module that is not instrumented calls free"
            if why and not job.uses_cudas_heap:
                with self._turn(context):
                    if context in self._jobs:
                        job.use_cudas_heap(why)


def _finish_functions() -> None:
    if requested.functions:
        from hostcall.calls import provided

        provided.finish()
