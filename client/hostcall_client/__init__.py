"""Asking the hostcall daemon about jobs, from Python or with the `hostcall` command."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hostcall.facts.jobs import JobInfo, Status
    from hostcall.facts.launches import Candidate, Launch
    from hostcall.facts.memory import Allocs, Block, Holding, Leak
    from hostcall.facts.shortage import Segment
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
    "Segment",
    "Status",
]


def __getattr__(name: str) -> object:
    """They are loaded on first use, so that `hostcall run` starts its program without them."""
    if name not in __all__:
        raise AttributeError(f"module 'hostcall_client' has no attribute {name!r}")
    return getattr(importlib.import_module("hostcall_client.client"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
