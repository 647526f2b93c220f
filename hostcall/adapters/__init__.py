"""Instrumenting the kernels that frameworks compile. Each adapter swaps a kernel's binary as it is
loaded, so the frameworks' own caches never hold an instrumented one.

To add a framework, follow cupy.py here, and name the new module in WATCHED in
boot/_hostcall_watch.py:

1. Patch the function that loads a kernel, and do the rest inside `attempt`.
2. If `images.needs_instrumenting` and `connecting.device` say so, build it again through the pass.
3. Load that binary in place of the first, and give it to `connecting.adopt`.
4. Wrap the framework's waits with `connecting.after_synchronize`.

Its tests go in tests/job/adapters.
"""

import importlib
import sys
from types import ModuleType

from hostcall.adapters.boot import _hostcall_watch
from hostcall.wire.jobs import runs

_adapted: set[str] = set()


def install() -> None:
    """Adapts the frameworks that are imported, and those that will be."""
    _hostcall_watch.install(adapt)


def adapt(module: ModuleType) -> None:
    """Patches a framework that has just been imported. One that does not fit is left as it was,
    since an adapter looks up all that it needs before it changes anything."""
    if module.__name__ in _adapted:
        return
    _adapted.add(module.__name__)
    adapter, function = _hostcall_watch.WATCHED[module.__name__].split(".")
    try:
        getattr(importlib.import_module(f"{__name__}.{adapter}"), function)(module)
    except Exception as error:
        version = getattr(sys.modules.get(adapter), "__version__", "")
        runs.report(runs.Missed(f"{adapter} {version} does not fit hostcall's adapter: {error}"))
