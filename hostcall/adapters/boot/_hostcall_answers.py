"""Letting the companion ask this Python after a fault, on a thread of the interposer's."""

from __future__ import annotations

import atexit
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_offered: dict[str, object] = {}  # a function must stay for as long as the interposer may call it


def offer(setter: str, answer: Callable[[bytes], bytes]) -> None:
    """`setter` is in native/faults/questions.cpp. The offer holds until the exit, since a thread
    that asks for the GIL after that never returns. The exit waits for an answer under way."""
    import ctypes

    def write(question: bytes, out: int, room: int) -> int:
        try:
            text = answer(question)
        except BaseException:  # ctypes would print it among the program's output
            return 0
        ctypes.memmove(out, text, size := len(text) * (len(text) <= room))
        return size

    if setter not in _offered:
        form = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
        give = getattr(ctypes.CDLL(None), setter)
        try:
            _offered[setter] = function = form(write)
        except MemoryError:  # the system allows no code to be made
            return
        give(function)
        os.register_at_fork(after_in_child=lambda: give(function))
        atexit.register(give, None)
