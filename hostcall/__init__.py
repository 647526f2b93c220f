"""Host services for GPU kernels: printf, errors and heap reports, through a daemon."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from hostcall.errors import CompileError, HostcallError, HostcallWarning, KernelError

if TYPE_CHECKING:
    from hostcall.api.attaching import attach
    from hostcall.api.functions import function
    from hostcall.api.hooks import global_hook
    from hostcall.api.job import Job
    from hostcall.api.module import Kernel, Module

__version__ = "0.2.0"
__all__ = [
    "CompileError",
    "HostcallError",
    "HostcallWarning",
    "Job",
    "Kernel",
    "KernelError",
    "Module",
    "attach",
    "function",
    "get_include",
    "global_hook",
]

# Loaded on first use: the daemon and the commands import this package, and need no numpy.
_LAZY = {
    "attach": "api.attaching",
    "function": "api.functions",
    "global_hook": "api.hooks",
    "Job": "api.job",
    "Kernel": "api.module",
    "Module": "api.module",
}


def get_include() -> str:
    """The folder that has <hostcall.cuh>, for a compiler's -I."""
    from hostcall.system import paths

    return str(paths.INCLUDE)


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'hostcall' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hostcall.{_LAZY[name]}"), name)
