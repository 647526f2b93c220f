"""Opening the failed process's blocks. They are only ever read."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

from hostcall import _native
from hostcall.driver import LOCAL
from hostcall.errors import HostcallError
from hostcall.postmortem.rerun.plan import Block


class _Handle(ctypes.Structure):
    """A CUipcMemHandle, which the driver takes by value."""

    _fields_ = (("words", ctypes.c_uint64 * 8),)


def read(device: int, blocks: Sequence[Block], span: range) -> bytearray:
    """The bytes that the failed process has at those addresses, which the blocks must cover."""
    pieces = []
    for block in sorted(blocks, key=lambda each: each.address):
        start, stop = max(span.start, block.address), min(span.stop, block.span.stop)
        if start < stop:
            pieces.append(piece := bytearray(stop - start))
            with opened(device, block) as original:
                LOCAL.call("cuMemcpyDtoH_v2", piece, original + start - block.address, len(piece))
    if sum(map(len, pieces)) != len(span):
        raise HostcallError("a part of its memory is not mapped")
    return pieces[0] if len(pieces) == 1 else bytearray().join(pieces)


@contextlib.contextmanager
def opened(device: int, block: Block) -> Iterator[int]:
    """The address at which this process can read it."""
    with contextlib.ExitStack() as undo:
        if isinstance(block.handle, int):
            kind = _native.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            memory = LOCAL.get("cuMemImportFromShareableHandle", block.handle, kind)
            start = LOCAL.get("cuMemAddressReserve", block.size, 0, 0, 0)
            undo.callback(LOCAL.invoke, "cuMemAddressFree", start, block.size)
            undo.enter_context(mapped(device, memory, range(start, start + block.size)))
        else:
            start = _open_ipc(block.handle)
            undo.callback(LOCAL.call, "cuIpcCloseMemHandle", start)
        yield start


@contextlib.contextmanager
def mapped(device: int, memory: int, span: range) -> Iterator[None]:
    """It takes over the handle `memory`. The addresses must have been reserved."""
    access = _native.access_descriptor(_native.CU_MEM_LOCATION_TYPE_DEVICE, device)
    with contextlib.ExitStack() as undo:
        undo.callback(LOCAL.invoke, "cuMemRelease", memory)
        LOCAL.call("cuMemMap", span.start, len(span), 0, memory, 0)
        undo.callback(LOCAL.invoke, "cuMemUnmap", span.start, len(span))
        LOCAL.call("cuMemSetAccess", span.start, len(span), access, 1)
        yield


def _open_ipc(handle: bytes) -> int:
    address, flags = ctypes.c_uint64(), _native.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    function = ctypes.CDLL("libcuda.so.1").cuIpcOpenMemHandle_v2
    if status := function(ctypes.byref(address), _Handle.from_buffer_copy(handle), flags):
        raise HostcallError(f"its memory could not be opened ({LOCAL.error_name(status)})")
    return address.value
