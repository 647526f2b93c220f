"""Calls of the CUDA driver. Every argument is a word or a buffer, so that they can also be made in
another process."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from hostcall.devices.device import DeviceFault
from hostcall.errors import HostcallError

Argument = int | bytes | bytearray  # the call may write to a bytearray

RELAXED_CAPTURE = (2).to_bytes(4, "little")  # a CUstreamCaptureMode

_STICKY = {
    f"CUDA_ERROR_{name}"
    for name in (
        *("ASSERT", "ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_PC"),
        *("INVALID_ADDRESS_SPACE", "HARDWARE_STACK_ERROR", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
        *("ECC_UNCORRECTABLE", "TENSOR_MEMORY_LEAK", "CONTAINED"),
    )
}


class Driver:
    def invoke(self, name: str, *arguments: Argument) -> int:
        """The word that the function returns."""
        return _function(name)(*map(_for_ctypes, arguments))

    def status(self, name: str, *arguments: Argument) -> int:
        return self.invoke(name, *arguments) & 0xFFFFFFFF

    def call(self, name: str, *arguments: Argument) -> None:
        if status := self.status(name, *arguments):
            text = ctypes.c_char_p()
            _function("cuGetErrorName")(status, ctypes.byref(text))
            error = (text.value or b"error %d" % status).decode()
            if error in _STICKY:
                raise DeviceFault(error, assertion=error == "CUDA_ERROR_ASSERT")
            raise HostcallError(f"{name.removesuffix('_v2')} failed with {error}")

    def get(self, name: str, *arguments: Argument) -> int:
        """For a function whose first argument points to its result."""
        result = bytearray(8)
        self.call(name, result, *arguments)
        return int.from_bytes(result, "little")


LOCAL = Driver()


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = ctypes.CDLL("libcuda.so.1")[name]
    function.restype = ctypes.c_uint64
    return function


def _for_ctypes(argument: Argument) -> object:
    if isinstance(argument, bytearray):
        return (ctypes.c_char * len(argument)).from_buffer(argument)
    return argument if isinstance(argument, bytes) else ctypes.c_uint64(argument)
