"""Launching a kernel as the failed process has launched it."""

import array
import ctypes
import math

from hostcall import _native
from hostcall.driver import LOCAL
from hostcall.postmortem.rerun.plan import Kernel, Setup

# A dump takes time for each warp on the GPU, and 6 to 13 s for a full H100.
_MOST_DUMPED_WARPS = 512
_FEW_MULTIPROCESSORS = 8


def launch(kernel: Kernel, function: int, stream: int = 0) -> None:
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
    _native.configure_launch(config, *shape, setup.is_cooperative, stream)
    values = [*map(ctypes.create_string_buffer, kernel.arguments)]
    pointers = array.array("Q", [*map(ctypes.addressof, values), 0])
    LOCAL.call("cuLaunchKernelEx", config, function, pointers.tobytes(), 0)


def narrow_stream(device: int, setup: Setup) -> int:
    """One on which that launch has few enough warps at a time for a quick dump. For a large launch,
    it is of a green context with a few multiprocessors. Raises HostcallError."""
    if math.prod(setup.grid) * -(-math.prod(setup.block) // 32) <= _MOST_DUMPED_WARPS:
        return 0
    whole, part = (bytearray(_native.DEVICE_RESOURCE_BYTES) for _ in range(2))
    LOCAL.call("cuDeviceGetDevResource", device, whole, _native.CU_DEV_RESOURCE_TYPE_SM)
    one = bytearray((1).to_bytes(4, "little"))
    LOCAL.call("cuDevSmResourceSplitByCount", part, one, whole, 0, 0, _FEW_MULTIPROCESSORS)
    description = LOCAL.get("cuDevResourceGenerateDesc", part, 1)
    green = LOCAL.get("cuGreenCtxCreate", description, device, _native.CU_GREEN_CTX_DEFAULT_STREAM)
    return LOCAL.get("cuGreenCtxStreamCreate", green, _native.CU_STREAM_NON_BLOCKING, 0)
