"""The work of a second process: answering each request."""

import ctypes
import functools
import os
import socket
import time

from hostcall import _native
from hostcall.driver import LOCAL
from hostcall.driver.faults import DeviceFault
from hostcall.errors import HostcallError
from hostcall.facts.contents import Contents
from hostcall.postmortem.rerun import launch_file, launching, originals, plan
from hostcall.postmortem.rerun.copies import Copies
from hostcall.postmortem.rerun.plan import Ending, Kernel, Launching, Plan, Reading, Saving

# With dumps on, a wait can end well, before the driver has begun its dump or has reported a fault.
_SILENT_SECONDS = 0.5

_interposer = ctypes.CDLL(None)  # which is preloaded only for what it knows of faults


def serve() -> None:
    """Until the socket is closed, which raises EOFError."""
    companion = socket.socket(fileno=0)
    try:
        gpu = _Gpu(plan.receive(companion, Plan))
    except (HostcallError, DeviceFault, OSError) as error:
        plan.send(companion, Ending(trouble=f"a second process cannot use the GPU: {error}"))
        return
    plan.send(companion, Ending())
    while True:
        match request := plan.receive(companion, Launching | Reading | Saving):
            case Launching():
                plan.send(companion, gpu.run(request))
            case Reading():
                plan.send(companion, gpu.read(request))
            case Saving():
                plan.send(companion, gpu.save(request))


class _Gpu:
    """A context that is set up like the failed one."""

    def __init__(self, given: Plan) -> None:
        self._plan = given
        self._copies = Copies(given.device, (b for each in given.candidates for b in each.blocks))
        self._module = functools.cache(
            lambda image: LOCAL.get("cuModuleLoadData", given.images[image])
        )
        _interposer.hostcall_read_faults()
        LOCAL.call("cuInit", 0)
        self._dump = given.dump
        if self._dump and not _interposer.hostcall_dump_to(b"/proc/self/fd/%d" % self._dump):
            self._dump = None
        self._copies.open_context(given.stack_limit)

    def read(self, reading: Reading) -> Contents | str:
        from hostcall.postmortem.rerun import summaries  # numpy is slow to import

        read = functools.partial(originals.read, self._plan.device, reading.blocks)
        try:
            return summaries.summarize(reading, read)
        except (HostcallError, DeviceFault) as error:
            return str(error)

    def save(self, saving: Saving) -> Ending:
        read = functools.partial(originals.read, self._plan.device, saving.blocks)
        try:
            with open(saving.file, "wb") as file:
                launch_file.write(file, saving.launch, saving.code, read)
        except (HostcallError, DeviceFault, OSError) as error:
            return Ending(trouble=str(error))
        return Ending()

    def run(self, request: Launching) -> Ending:
        candidate = self._plan.candidates[request.candidate]
        kernels = [*enumerate(candidate.kernels)][request.first :]
        try:
            functions = [self._function(kernel) for _, kernel in kernels]
            with self._copies.of(candidate.blocks):
                for (at, kernel), function in zip(kernels, functions, strict=True):
                    if status := self._status_of(kernel, function):
                        told = ctypes.create_string_buffer(_native.STRUCTS["DriverFault"][0])
                        _interposer.hostcall_driver_fault(told)
                        return Ending(status, told.raw, at)
        except (HostcallError, DeviceFault) as error:
            return Ending(trouble=str(error))
        return Ending()

    def _function(self, kernel: Kernel) -> int:
        return LOCAL.get("cuModuleGetFunction", self._module(kernel.image), kernel.symbol)

    def _status_of(self, kernel: Kernel, function: int) -> int:
        """That of its fault, or zero."""
        try:
            stream = launching.narrow_stream(self._plan.device, kernel.setup) if self._dump else 0
            launching.launch(kernel, function, stream)
            LOCAL.call("cuStreamSynchronize", stream)
            ended = time.monotonic()
            while self._dump and (
                os.fstat(self._dump).st_size or time.monotonic() - ended < _SILENT_SECONDS
            ):
                time.sleep(0.005)
                LOCAL.call("cuStreamSynchronize", stream)
        except DeviceFault as error:
            return error.fault.status
        return 0
