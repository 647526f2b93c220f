"""Copies of the failed process's blocks, at the addresses that they have there."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator, Sequence

from hostcall import _native
from hostcall.driver import LOCAL
from hostcall.errors import HostcallError
from hostcall.postmortem.rerun.plan import Block
from hostcall.wording.text import size as size_in_words

_PAGE = 2 << 20  # the driver maps no less
_STEP = 64 << 20  # it takes addresses from the system in large steps
_SHARE_OF_FREE = 0.5  # of the card's free memory, which the copies may take


class _Handle(ctypes.Structure):
    """A CUipcMemHandle, which the driver takes by value."""

    _fields_ = (("words", ctypes.c_uint64 * 8),)


class Copies:
    """Of any of the blocks that it is made with."""

    def __init__(self, device: int, blocks: Iterable[Block]) -> None:
        place = _native.CU_MEM_LOCATION_TYPE_DEVICE, device
        self._properties = _native.allocation_properties(*place)
        self._access = _native.access_descriptor(*place)
        self._wanted = _covering(blocks, _STEP)

    def reserve(self) -> bool:
        """Asks CUDA for the addresses that it still lacks, and returns whether it has all."""
        self._wanted = [each for each in self._wanted if not _reserve(each)]
        return not self._wanted

    @contextlib.contextmanager
    def of(self, blocks: Sequence[Block]) -> Iterator[None]:
        """Meanwhile these are mapped, and no other. The originals are not, so no stray write can
        reach them."""
        ranges = _covering(blocks, _PAGE)
        free, needed = LOCAL.get("cuMemGetInfo_v2", bytearray(8)), sum(map(len, ranges))
        if needed > free * _SHARE_OF_FREE:
            raise HostcallError(
                f"copies would take {size_in_words(needed)}, over half of the GPU's free memory"
            )
        with contextlib.ExitStack() as mapped:
            for each in ranges:
                memory = LOCAL.get("cuMemCreate", len(each), self._properties, 0)
                mapped.callback(LOCAL.invoke, "cuMemRelease", memory)
                LOCAL.call("cuMemMap", each.start, len(each), 0, memory, 0)
                mapped.callback(LOCAL.invoke, "cuMemUnmap", each.start, len(each))
                LOCAL.call("cuMemSetAccess", each.start, len(each), self._access, 1)
            for block in blocks:
                with _opened(block) as original:
                    LOCAL.call("cuMemcpy", block.address, original, block.size)
                    LOCAL.call("cuCtxSynchronize")
            yield


@contextlib.contextmanager
def _opened(block: Block) -> Iterator[int]:
    """The address at which this process can read the original."""
    address, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(block.handle)
    flags = _native.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    function = ctypes.CDLL("libcuda.so.1").cuIpcOpenMemHandle_v2
    if status := function(ctypes.byref(address), handle, flags):
        raise HostcallError(f"its memory could not be opened ({LOCAL.error_name(status)})")
    try:
        yield address.value
    finally:
        LOCAL.call("cuIpcCloseMemHandle", address.value)


def _covering(blocks: Iterable[Block], step: int) -> list[range]:
    """The fewest ranges of whole steps."""
    found: list[range] = []
    for start, end in sorted((each.address, each.address + each.size) for each in blocks):
        start, end = start // step * step, -(-end // step) * step
        if found and start <= found[-1].stop:
            last = found.pop()
            start, end = last.start, max(last.stop, end)
        found.append(range(start, end))
    return found


def _reserve(wanted: range) -> bool:
    """The driver takes the address as a hint."""
    result = bytearray(8)
    if LOCAL.status("cuMemAddressReserve", result, len(wanted), 0, wanted.start, 0):
        return False
    if (given := int.from_bytes(result, "little")) != wanted.start:
        LOCAL.invoke("cuMemAddressFree", given, len(wanted))
    return given == wanted.start
