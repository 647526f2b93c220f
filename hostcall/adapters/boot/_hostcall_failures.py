"""Telling the interposer what only Python knows of a failure: the exception that has ended the
program, and that torch has refused to work in a forked child. This Python may have no hostcall."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any

# Sought in an exception's type and text. Many name CUDA and are no error of it, as one about a
# tensor on "cuda:0" does.
_OF_FORK = (
    "forked subprocess|before forking|ErrorInitializationError|CUDA_ERROR_NOT_INITIALIZED"
    r"|CUDA(\]| error): initialization error"
)
_OF_CUDA = (
    r"(?i:\b(cu(da|dnn|blas|fft|solver|sparse)|nccl)[\w ]{0,24}(error|fail|_status))"
    r"|\[CUDA\]|\bNo CUDA|CUDA is not available|\bcu(da)?[A-Z][a-z]"
)
_FROM_WORKER = "RemoteTraceback|in DataLoader worker|ProcessRaisedException"
_OF_LOST_WORKER = (
    r"worker \(pid|BrokenProcessPool|ProcessExitedException|multiprocessing\.context\.TimeoutError"
)
# The same, for telling a wait that was given up from a failure that came after it.
_ENDS_OF_WAITS = {
    "interrupt": r"(?m)^\S*\.(KeyboardInterrupt|SignalException|SIGTERMException)$",
    "peer": r"(?i)(closed|reset) by (remote )?peer|remote process exited",
    # A text must say that it has happened, since the word alone is often a setting's name.
    "timeout": r"(?m)^\S+\.\w*Timed?[Oo]ut\w*$|^socket\.timeout$"
    r"|^_?queue\.(Empty|Full)$|^threading\.BrokenBarrierError$"
    r"|(?i:\btimed[ -]?out\b|communicator was aborted|more than set timeout"
    r"|\b(operation|application|socket|connect(ion)?|read|write|wait|watchdog) time ?out\b"
    r"(?! (must|should|is|can))"
    r"|\btime ?out (after|at|while|when|waiting|expired|exceeded|reached)\b)",
}
_OF_NO_ROOM = ("outofmemory", "out of memory", "resource_exhausted")
_ENDS = 1000  # characters at each end of a text. A worker's traceback has its error last.
_MOST_CHAINED = 8
_MOST_BYTES = 16_000  # of a stack, as in failed_calls.cpp


def tell_of_exception(interposer: Any, error: BaseException, is_last: bool = False) -> None:
    """It `is_last` if it has ended Python. After Ctrl-C nothing may be imported that calls `eval`,
    as `re` and `json` do, or Python would forget to end by the signal."""
    said, stack = _text_of(error), _as_json(_steps_of(error))
    is_ctrl_c = type(error) is KeyboardInterrupt
    if is_last:
        about = "interrupt" if is_ctrl_c else end_of_wait_in(said)
        interposer.hostcall_note_python_ending(f'{{"about":"{about}","stack":{stack}}}'.encode())
    topic = "other" if is_ctrl_c else topic_of(said)
    interposer.hostcall_note_exception(f'"{topic}"'.encode(), stack.encode())


def tell_if_out_of_memory(find_interposer: Callable[[], Any]) -> None:
    """At the exit, and only once."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception) or "_hostcall_shortage" in sys.modules:
        return
    try:
        said = _text_of(error)
        if any(sign in said.lower() for sign in _OF_NO_ROOM) and (interposer := find_interposer()):
            __import__("_hostcall_shortage").tell(interposer, said, _steps_of(error))
    except Exception:  # which must not add to the program's output
        pass


def _chain_of(error: BaseException) -> list[BaseException]:
    """Its first cause comes first."""
    chain = [error]
    while len(chain) < _MOST_CHAINED and (cause := chain[0].__cause__ or chain[0].__context__):
        chain.insert(0, cause)
    return chain


def _text_of(error: BaseException) -> str:
    """It runs none of the program's code, so it does not ask the exception for its text."""
    return "\n".join(
        f"{part[:_ENDS]}\n{part[_ENDS:][-_ENDS:]}"
        for each in _chain_of(error)
        for part in (f"{type(each).__module__}.{type(each).__name__}", *each.args)
        if isinstance(part, str)
    )


def _steps_of(error: BaseException) -> list[TracebackType]:
    """Innermost first."""
    every: list[TracebackType] = []
    for each in _chain_of(error):
        steps = [each.__traceback__]
        while steps[-1]:
            steps.append(steps[-1].tb_next)
        every += filter(None, reversed(steps))
    return every


def _as_json(steps: list[TracebackType]) -> str:
    import binascii

    def encoded(name: str) -> str:
        data = name[-1000:].encode(errors="surrogateescape")
        return binascii.b2a_base64(data, newline=False).decode()

    frames, room = [], _MOST_BYTES
    for step in steps:
        code, line = step.tb_frame.f_code, max(step.tb_lineno or 0, 0)
        frame = f'["{encoded(code.co_filename)}","{encoded(code.co_name)}",{line},false]'
        if (room := room - len(frame) - 1) <= 0:
            break
        frames.append(frame)
    return f"[{','.join(frames)}]"


def topic_of(said: str) -> str:
    """As `Raised` of hostcall.facts.driver_calls has it."""
    import re

    if re.search(_OF_FORK, said):
        return "fork"
    if re.search(_OF_CUDA, said):
        return "worker" if re.search(_FROM_WORKER, said) else "cuda"
    return "worker" if re.search(_OF_LOST_WORKER, said) else "other"


def end_of_wait_in(said: str) -> str:
    """As `Ending` of hostcall.facts.stalls has it."""
    import re

    return next((end for end, sign in _ENDS_OF_WAITS.items() if re.search(sign, said)), "other")


def tell_of_ending(find_interposer: Callable[[], Any]) -> None:
    """At the exit. Python keeps the exception that it has printed. With none, only the time is
    told, and only where that needs no import."""
    error = getattr(sys, "last_value", None)
    try:
        if isinstance(error, BaseException) and (interposer := find_interposer()):
            tell_of_exception(interposer, error, is_last=True)
        elif "ctypes" in sys.modules and (interposer := find_interposer()):
            interposer.hostcall_note_python_ending(b"")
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
