"""What a Python under `hostcall run` does as it starts. It may have no hostcall, and be 3.8.

The other modules here are imported when they are needed, so that a Python with no use for them
starts no slower."""

from __future__ import annotations

import atexit
import os
import sys

import _hostcall_failures  # type: ignore[import-not-found]
import _hostcall_watch  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CLOSING_SECONDS = 10.0


def _interposer() -> Any:
    """As hostcall.core.interposer.library, which this Python may not have."""
    try:
        import ctypes

        program = ctypes.PyDLL(None)
    except (ImportError, OSError):  # it was built without ctypes, or is static
        return None
    return program if getattr(program, "hostcall_intercepting", bool)() else None


def _watch_backward(autograd: Any, tell: Any) -> None:
    """Tells the interposer who has called `backward`, whose kernels other threads launch."""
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


def _report(line: str) -> bool:
    """As hostcall.wire.jobs.runs.report."""
    path = os.environ.get("HOSTCALL_REPORT", "")
    try:
        if is_ours := "hostcall-report" in os.readlink(path):
            with open(path, "a") as report:
                print(line, file=report)
    except OSError:
        return False
    return is_ours


def _adapt(module: Any) -> None:
    interposer = _interposer()
    if interposer:
        interposer.hostcall_watch_code()
    if interposer and module.__name__ in ("torch", "cupy", "numba.cuda"):
        __import__("_hostcall_tensors").offer()
    if interposer and module.__name__ == "torch":
        _watch_backward(getattr(module, "autograd", None), interposer.hostcall_backward)
    if interposer and module.__name__ in ("torch", "cupy") and "HOSTCALL_GUARD" in os.environ:
        _guard(module)
    try:
        adapters = _adapters()
    except Exception as error:
        import json

        why = f"{sys.executable} cannot load hostcall's adapters: {error}"
        if module.__name__.startswith("IPython"):
            return
        # Its kernels are instrumented as precompiled ones, but these two need an adapter.
        asked = json.loads(os.environ.get("HOSTCALL_RUN", "{}"))
        if interposer and not (asked.get("asserts") or asked.get("nan")):
            return
        if not _report(json.dumps({"type": "Missed", "why": why})):
            print(f"hostcall: not instrumented: {why}", file=sys.stderr)
    else:
        adapters.adapt(module)


def _adapters() -> Any:
    """This Python's own, if it has hostcall."""
    if "_hostcall" not in sys.modules:
        try:
            from hostcall import adapters

            return adapters
        except Exception:  # it has none, or its path has that of another Python
            if sys.version_info < (3, 10):  # noqa: UP036
                raise ImportError("they need Python 3.10 or later") from None
    from importlib import util

    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    spec = _hostcall_watch.spec_in(os.path.join(package, "guest"), "importing")
    spec.loader.exec_module(importing := util.module_from_spec(spec))
    return importing.adapters()


def _guard(framework: Any) -> None:
    try:
        getattr(__import__("_hostcall_guard"), f"adapt_{framework.__name__}")(framework)
    except Exception as error:
        import json

        why = f"{framework.__name__}'s blocks under --guard, since it does not fit: {error}"
        _report(json.dumps({"type": "Missed", "why": why}))


def _watching_cupys_pool(module: Any) -> Any:
    import contextlib

    if not (interposer := _interposer()):
        return contextlib.nullcontext()
    return __import__("_hostcall_cupy_pool").hooking(module, interposer)


def _listing_arrays(_: Any) -> Any:
    """For JAX, which has no adapter. It drops its arrays at the exit, so ours must come first."""
    import contextlib

    after_import = contextlib.ExitStack()
    if _interposer():
        __import__("_hostcall_tensors").offer()
        after_import.callback(
            atexit.register, _hostcall_failures.tell_if_out_of_memory, _interposer
        )
    return after_import


def _close_as_child_leaves() -> None:
    """For the child of a fork, whose clean end is os._exit. A watchdog may call that in a process
    that is stuck, so closing gets a thread of its own, and only so much time."""
    original = os._exit

    def leave(status: int) -> Any:
        try:
            if interposer := _interposer():
                interposer.hostcall_note_exit(status)
            if interposer and interposer.hostcall_has_jobs():
                import ctypes
                import threading

                closing = threading.Thread(target=ctypes.CDLL(None).hostcall_close, daemon=True)
                closing.start()
                closing.join(_CLOSING_SECONDS)
        finally:
            original(status)

    if getattr(original, "__module__", None) != __name__:  # as in a child's child
        os._exit = leave


if os.environ.get("HOSTCALL_MEMORY") not in ("heap", "driver"):
    _hostcall_watch.run_within["cupy.cuda.memory_hook"] = _watching_cupys_pool
_hostcall_watch.run_within["jax"] = _listing_arrays
os.register_at_fork(after_in_child=_close_as_child_leaves)
os.register_at_fork(after_in_child=lambda: _hostcall_failures.watch_torch_in_child(_interposer))
atexit.register(_hostcall_failures.tell_of_ending, _interposer)
atexit.register(_hostcall_failures.tell_if_out_of_memory, _interposer)
_hostcall_watch.install(_adapt)
