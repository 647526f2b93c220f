"""Asking the hostcall daemon about jobs, from Python or with the `hostcall` command."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hostcall.facts.jobs import JobInfo, Status
    from hostcall.facts.launches import Candidate, Launch
    from hostcall.facts.memory import Allocs, Block, Holding, Leak
    from hostcall.facts.stacks import Frame
    from hostcall.views.flat_rows import ErrorGroup, Marker
    from hostcall.views.screen import Diagnosis
    from hostcall_client.client import Client
    from hostcall_client.output.lines import Gap, Line

__all__ = [
    "Allocs",
    "Block",
    "Candidate",
    "Client",
    "Diagnosis",
    "ErrorGroup",
    "Frame",
    "Gap",
    "Holding",
    "JobInfo",
    "Launch",
    "Leak",
    "Line",
    "Marker",
    "Status",
]

# Loaded on first use, so that `hostcall run` starts its program without them.
_MODULES = {
    "hostcall.facts.jobs": ("JobInfo", "Status"),
    "hostcall.facts.launches": ("Candidate", "Launch"),
    "hostcall.facts.memory": ("Allocs", "Block", "Holding", "Leak"),
    "hostcall.facts.stacks": ("Frame",),
    "hostcall.views.flat_rows": ("ErrorGroup", "Marker"),
    "hostcall.views.screen": ("Diagnosis",),
    "hostcall_client.client": ("Client",),
    "hostcall_client.output.lines": ("Gap", "Line"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'hostcall_client' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
