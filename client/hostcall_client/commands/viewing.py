"""The commands for people who would rather look than read."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer

from hostcall_client.commands.shared import All, Connect, Device, Job, Rank, asking


class Format(enum.StrEnum):
    home = "home"
    trace = "trace"
    html = "html"


def top(all_users: All = False, connect: Connect = None) -> None:
    """Watch jobs, their heaps and their output."""
    from hostcall_client.top import watch

    watch(connect or [], all_users)


def export(
    job: Job,
    format: Annotated[Format, typer.Option(case_sensitive=False, help="What to make.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A file, or a new home.")],
    rank: Rank = None,
    device: Device = None,
    all_users: All = False,
    connect: Connect = None,
) -> None:
    """Write a copy of a job, a Perfetto trace, or a page."""
    with asking(connect, all_users) as client:
        client.export(job, format.value, output, rank=rank, device=device)
