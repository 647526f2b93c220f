"""Telling the interposer what only Python knows of a failure: the exception that has ended the
program, and that torch has refused to work in a forked child. This Python may have no hostcall."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# What an exception is of, by the first of these that is in its type's name or its text.
_TOPICS = {
    "fork": "forked subprocess|before forking|ErrorInitializationError|CUDA_ERROR_NOT_INITIALIZED"
    "|CUDA error: initialization error",
    "cuda": r"cuda|cudnn|cublas|cufft|cusolver|cusparse|nccl|\bcu(?-i:[A-Z][a-z])",
    "worker": "worker|BrokenProcessPool|multiprocessing",
}
_MOST_CHAINED = 8
_MOST_BYTES = 16_000  # of a stack, as in failed_calls.cpp


def tell_of_exception(interposer: Any, error: BaseException) -> None:
    """It runs none of the program's code, so it does not ask the exception for its text."""
    import base64
    import json
    import re
    import traceback

    def encoded(name: str) -> str:
        return base64.b64encode(name[-1000:].encode(errors="surrogateescape")).decode()

    chain = [error]
    while len(chain) < _MOST_CHAINED and (cause := chain[0].__cause__ or chain[0].__context__):
        chain.insert(0, cause)
    said = " ".join(
        part[:1000]
        for each in chain
        for part in (f"{type(each).__module__}.{type(each).__name__}", *each.args)
        if isinstance(part, str)
    )
    topic = next((name for name, words in _TOPICS.items() if re.search(words, said, re.I)), "other")
    frames, room = [], _MOST_BYTES
    for each in chain:
        for frame, line in reversed([*traceback.walk_tb(each.__traceback__)]):
            names = encoded(frame.f_code.co_filename), encoded(frame.f_code.co_name)
            if (room := room - len("".join(names)) - 20) > 0:
                frames.append([*names, max(line or 0, 0), False])
    interposer.hostcall_note_exception(json.dumps(topic).encode(), json.dumps(frames).encode())


def tell_if_uncaught(find_interposer: Callable[[], Any]) -> None:
    """At the exit. Python keeps the exception that it has printed."""
    error = getattr(sys, "last_value", None)
    try:
        if isinstance(error, BaseException) and (interposer := find_interposer()):
            tell_of_exception(interposer, error)
    except Exception:  # such as a MemoryError, which must not add to the program's output
        pass


def watch_torch_in_child(find_interposer: Callable[[], Any]) -> None:
    """torch asks this function for many reasons, but `_lazy_init` raises if it says yes."""
    cuda: Any = sys.modules.get("torch.cuda")
    original = getattr(cuda, "_is_in_bad_fork", None)

    def is_in_bad_fork() -> Any:
        is_bad = original and original()
        is_refusing = is_bad and sys._getframe(1).f_code.co_name == "_lazy_init"
        if is_refusing and (interposer := find_interposer()):
            interposer.hostcall_note_bad_fork()
        return is_bad

    if original and getattr(original, "__module__", None) != __name__:  # as in a child's child
        cuda._is_in_bad_fork = is_in_bad_fork
