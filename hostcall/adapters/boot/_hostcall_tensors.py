"""Listing the program's tensors and arrays after a fault, on a thread of the interposer's. It runs
none of the program's code and calls no driver. This Python may have no hostcall."""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Layout = tuple[int, str, Any, Any]  # as a View of hostcall.postmortem.views

_MOST_LISTED = 30_000

_offered: list[Any] = []  # the function must stay for as long as the interposer may call it


def offer() -> None:
    """Until the exit, since a thread that asks for the GIL after that never returns."""
    import ctypes

    if not _offered:
        form = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t)
        give = ctypes.CDLL(None).hostcall_set_tensor_lister
        try:
            _offered.append(function := form(_write_list))
        except MemoryError:  # the system allows no code to be made
            return
        give(function)
        os.register_at_fork(after_in_child=lambda: give(function))
        atexit.register(give, None)


def _write_list(out: int, room: int) -> int:
    import gc

    was_collecting = gc.isenabled()
    gc.disable()  # or the program's destructors would run on this thread
    try:
        import ctypes
        import json

        text = json.dumps(_layouts()).encode()
        ctypes.memmove(out, text, size := len(text) * (len(text) <= room))
    except BaseException:  # ctypes would print it among the program's output
        return 0
    finally:
        if was_collecting:
            gc.enable()
    return size


def _layouts() -> list[Layout]:
    import contextlib
    import gc
    import itertools

    # Not their subclasses, which can have methods of their own.
    readers: dict[int, Callable[[Any], Layout | None]] = {
        id(getattr(sys.modules.get(module), name, None)): read
        for module, name, read in (
            ("torch", "Tensor", _of_tensor),
            ("torch.nn", "Parameter", _of_tensor),
            ("cupy", "ndarray", _of_array),
        )
    }
    objects: list[Any] = []
    every = itertools.chain.from_iterable(map(gc.get_objects, [None]))
    picked = itertools.compress(objects, map(readers.__contains__, map(id, map(type, objects))))
    # These three make no call, after which another thread could get the GIL. That one would fail
    # if the list had a tuple that it is still building.
    objects += every
    wanted = [*picked]
    del objects[:]
    found = []
    for each in wanted[:_MOST_LISTED]:
        with contextlib.suppress(Exception):  # as a sparse one has no address
            found.append(readers[id(type(each))](each))
    return [each for each in found if each]


def _of_tensor(tensor: Any) -> Layout | None:
    # To be asked for its address would have one that is copied on write make its copy.
    if not tensor.is_cuda or sys.modules["torch"]._C._is_cow_tensor(tensor):
        return None
    return tensor.data_ptr(), str(tensor.dtype).rpartition(".")[2], tensor.shape, tensor.stride()


def _of_array(array: Any) -> Layout:
    strides = [step // array.itemsize for step in array.strides]
    return array.data.ptr, array.dtype.name, array.shape, strides
