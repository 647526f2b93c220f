"""The commands for people who would rather look than read."""

from __future__ import annotations

from typing import Any

import click

from hostcall_client.client import Client
from hostcall_client.commands import shared


@click.command()
@shared.all_users
@shared.connect
def top(all_users: bool, connect: tuple[str, ...]) -> None:
    """Watch jobs, their heaps and their output."""
    from hostcall_client.top import watch

    watch([*connect], all_users)


@click.command()
@shared.querying(Client)
@shared.job
@click.option(
    "--format", type=click.Choice(["home", "trace", "html"], case_sensitive=False), required=True
)
@click.option("--output", "-o", type=click.Path(), required=True, help="A file, or a new home.")
def export(client: Client, job: str, format: str, output: str, **chosen: Any) -> None:
    """Write a copy of a job, a Perfetto trace, or a page."""
    client.export(job, format, output, **chosen)
