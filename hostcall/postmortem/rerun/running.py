"""The work of the second process: launching a plan's candidates as they were launched."""

import array
import ctypes
import functools
import socket

from hostcall import _native
from hostcall.driver import LOCAL
from hostcall.driver.faults import DeviceFault
from hostcall.errors import HostcallError
from hostcall.postmortem.rerun import plan
from hostcall.postmortem.rerun.copies import Copies
from hostcall.postmortem.rerun.plan import Candidate, Ending, Kernel, Plan

_interposer = ctypes.CDLL(None)  # which is preloaded only to read what the kernel driver says


def serve() -> None:
    """Until the socket is closed, which raises EOFError."""
    companion = socket.socket(fileno=0)
    given = plan.receive(companion, Plan)
    try:
        gpu = _Gpu(given)
    except (HostcallError, DeviceFault, OSError) as error:
        plan.send(companion, Ending(trouble=f"a second process cannot use the GPU: {error}"))
        return
    plan.send(companion, Ending())
    while True:
        plan.send(companion, gpu.run(given.candidates[plan.receive(companion, int)]))


class _Gpu:
    """A context that is set up like the failed one."""

    def __init__(self, given: Plan) -> None:
        self._copies = Copies(given.device, (b for each in given.candidates for b in each.blocks))
        self._module = functools.cache(
            lambda image: LOCAL.get("cuModuleLoadData", given.images[image])
        )
        _interposer.hostcall_read_faults()
        LOCAL.call("cuInit", 0)
        self._copies.reserve()  # before a context can take them for something else
        LOCAL.call("cuCtxSetCurrent", LOCAL.get("cuDevicePrimaryCtxRetain", given.device))
        if not self._copies.reserve():
            raise HostcallError("the addresses of the memory are in use there")
        if given.stack_limit not in (0, LOCAL.get("cuCtxGetLimit", _native.CU_LIMIT_STACK_SIZE)):
            LOCAL.call("cuCtxSetLimit", _native.CU_LIMIT_STACK_SIZE, given.stack_limit)

    def run(self, candidate: Candidate) -> Ending:
        try:
            functions = [*map(self._function, candidate.kernels)]
            with self._copies.of(candidate.blocks):
                return _launch_all(candidate.kernels, functions)
        except (HostcallError, DeviceFault) as error:
            return Ending(trouble=str(error))

    def _function(self, kernel: Kernel) -> int:
        return LOCAL.get("cuModuleGetFunction", self._module(kernel.image), kernel.symbol)


def _launch_all(kernels: list[Kernel], functions: list[int]) -> Ending:
    try:
        try:
            for kernel, function in zip(kernels, functions, strict=True):
                _launch(kernel, function)
        finally:
            LOCAL.call("cuCtxSynchronize")
    except DeviceFault as error:
        told = ctypes.create_string_buffer(_native.STRUCTS["DriverFault"][0])
        _interposer.hostcall_driver_fault(told)
        return Ending(error.fault.cause, told.raw)
    return Ending()


def _launch(kernel: Kernel, function: int) -> None:
    setup = kernel.setup
    # If the driver refuses one of these and the launch needs it, that is refused too.
    for attribute, value in (
        (_native.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, setup.shared_bytes),
        (_native.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, int(any(setup.cluster))),
    ):
        if value:
            LOCAL.invoke("cuFuncSetAttribute", function, attribute, value)
    config = bytearray()
    shape = setup.grid, setup.block, setup.shared_bytes, setup.cluster
    _native.configure_launch(config, *shape, setup.is_cooperative)
    values = [*map(ctypes.create_string_buffer, kernel.arguments)]
    pointers = array.array("Q", [*map(ctypes.addressof, values), 0])
    LOCAL.call("cuLaunchKernelEx", config, function, pointers.tobytes(), 0)
