"""Serving the kernels that other frameworks compile. Each adapter swaps a kernel's binary as it is
loaded, so the frameworks' own caches never hold an instrumented one."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from hostcall.adapters.boot import _hostcall_watch
from hostcall.wire import runs

_adapted: set[str] = set()


def install() -> None:
    """For the frameworks that are imported, and those that will be."""
    _hostcall_watch.install(adapt)


def adapt(module: ModuleType) -> None:
    """An adapter looks up all that it needs before it changes anything."""
    if module.__name__ in _adapted:
        return
    _adapted.add(module.__name__)
    adapter, function = _hostcall_watch.WATCHED[module.__name__].split(".")
    try:
        getattr(importlib.import_module(f"{__name__}.{adapter}"), function)(module)
    except Exception as error:
        version = getattr(sys.modules.get(adapter), "__version__", "")
        runs.report(runs.Missed(f"{adapter} {version} does not fit hostcall's adapter: {error}"))
