"""What every Python under `hostcall run` starts with. It then makes way for the user's own."""

from __future__ import annotations

import os
import sys

import _hostcall_watch  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CLOSING_SECONDS = 10.0


def _stand_in() -> Any:
    """As hostcall.core.stand_in.library, which this Python may not have."""
    import ctypes

    program = ctypes.PyDLL(None)
    return program if getattr(program, "hostcall_intercepting", bool)() else None


def _watch_backward(autograd: Any, tell: Any) -> None:
    """Tells the stand-in who has called `backward`, whose kernels other threads launch."""
    import functools

    if original := getattr(autograd, "_engine_run_backward", None):

        @functools.wraps(original)
        def run_backward(*arguments: Any, **keywords: Any) -> Any:
            tell(1)
            try:
                return original(*arguments, **keywords)
            finally:
                tell(0)

        autograd._engine_run_backward = run_backward


def _adapt(module: Any) -> None:
    stand_in = _stand_in()
    if stand_in and module.__name__ == "torch":
        _watch_backward(getattr(module, "autograd", None), stand_in.hostcall_backward)
    try:
        from hostcall import adapters
    except Exception as error:  # it is another environment's, or another Python's
        import json

        why = f"{sys.executable} cannot import hostcall ({error}): install it there too"
        if module.__name__.startswith("IPython"):
            return
        # Its kernels are instrumented as finished ones, but only an adapter turns asserts on.
        if stand_in and not json.loads(os.environ["HOSTCALL_RUN"]).get("asserts"):
            return
        try:
            with open(os.environ["HOSTCALL_REPORT"], "a") as report:
                print(json.dumps({"type": "Missed", "why": why}), file=report)
        except (KeyError, OSError):
            print(f"hostcall: not instrumented: {why}", file=sys.stderr)
    else:
        adapters.adapt(module)


def _watch_cupys_pool() -> None:
    if stand_in := _stand_in():
        import _hostcall_cupy_pool as pool  # type: ignore[import-not-found]

        _hostcall_watch.run_within["cupy.cuda.memory_hook"] = lambda it: pool.hooking(it, stand_in)


def _close_as_child_leaves() -> None:
    """For the child of a fork, whose clean end is os._exit. A watchdog may call that in a process
    that is stuck, so closing gets a thread of its own, and only so much time."""
    original = os._exit

    def leave(status: int) -> Any:
        try:
            if (stand_in := _stand_in()) and stand_in.hostcall_has_jobs():
                import ctypes
                import threading

                closing = threading.Thread(target=ctypes.CDLL(None).hostcall_close, daemon=True)
                closing.start()
                closing.join(_CLOSING_SECONDS)
        finally:
            original(status)

    if getattr(original, "__module__", None) != __name__:  # as in a child's child
        os._exit = leave


def _make_way() -> None:
    ours = sys.modules.pop(__name__)
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is under way looks for it


if os.environ.get("HOSTCALL_MEMORY") in ("pool", "all"):
    _watch_cupys_pool()
os.register_at_fork(after_in_child=_close_as_child_leaves)
_hostcall_watch.install(_adapt)
_make_way()
