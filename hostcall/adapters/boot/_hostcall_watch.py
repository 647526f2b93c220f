"""Noticing that a framework has been imported. Every process under `hostcall run` loads this, so it
imports nothing that the interpreter has not."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# A module, and the function of hostcall.adapters that takes it once it has run.
WATCHED = {
    "cupy": "cupy.adapt",
    "IPython.core.compilerop": "ipython.adapt",
    "numba.cuda": "numba.adapt",
    "torch": "torch.adapt",
    "torch._inductor.codecache": "inductor.adapt_cache",
    "torch._inductor.codegen.triton": "inductor.adapt_codegen",
    "torch._inductor.config": "inductor.adapt_config",
    "torch._inductor.output_code": "inductor.adapt_output",
    "triton": "triton.adapt",
}

# For a module, what gives a context manager that it is to be run in.
run_within: dict[str, Callable[[ModuleType], Any]] = {}

_watchers: list[_Watcher] = []


def install(adapt: Callable[[ModuleType], None]) -> None:
    if not _watchers:
        _watchers.append(_Watcher(adapt))
        sys.meta_path.insert(0, _watchers[0])
        for name in WATCHED:
            if module := sys.modules.get(name):
                adapt(module)


def spec_in(folder: str, name: str) -> ModuleSpec | None:
    from importlib.machinery import PathFinder

    return PathFinder.find_spec(name, [folder])


class _Watcher:
    """An import finder that wraps the loader of a watched module. It also finds the modules of this
    folder, which leaves the path once Python has started."""

    def __init__(self, adapt: Callable[[ModuleType], None]) -> None:
        self._adapt = adapt
        self._finding: set[str] = set()  # Numba's finder asks all the others, and so us again

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("_hostcall_"):
            return spec_in(__file__.rpartition("/")[0], name)
        if (name not in WATCHED and name not in run_within) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.remove(name)
        if spec and spec.origin and spec.loader:
            spec.loader = _Loader(spec.loader, self._adapt)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs a module as its own loader does, and then adapts it."""

    def __init__(self, loader: Any, adapt: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._adapt = adapt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        if module.__name__ in run_within:
            with run_within[module.__name__](module):
                self._loader.exec_module(module)
        else:
            self._loader.exec_module(module)
            self._adapt(module)
