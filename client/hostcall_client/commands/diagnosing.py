"""The commands for a job that has failed or stands still. Their further keywords are `rank` and
`device`."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from hostcall.errors import HostcallError
from hostcall.facts.jobs import JobInfo
from hostcall.facts.progress import MarkedWarps, StoppedWarps
from hostcall.views import flat_rows
from hostcall.wording.text import counted, indented, one_line, remark
from hostcall_client import stopping
from hostcall_client.client import Client, daemons_of
from hostcall_client.commands import shared
from hostcall_client.commands.shared import flag
from hostcall_client.render import show


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying
@shared.optional_job
@shared.as_json
def why(client: Client, job: str | None, as_json: bool, **chosen: Any) -> None:
    """Say what went wrong first, where, and what to try next.

    It looks for errors, for a hang and for missing records, in all the ranks of a run. Without
    JOB, it takes the newest run.

    \b
    Examples:
      hostcall why
      hostcall why train --connect node1:7400 --connect node2:7400
    """
    found = client.why(job, **chosen)
    show.as_json([found]) if as_json else show.write([indented(str(found))])


@click.command(epilog=shared.ABOUT_JOB)
@shared.querying
@shared.job
@flag("--launches", help="Show only launches that are unfinished, and so no idle GPU.")
@flag(
    "--stop",
    help="End the job, and show the source line that each of its warps stands at. It must have "
    "been started with `hostcall run --exact`.",
)
@shared.as_json
def where(
    client: Client, job: str, launches: bool, stop: bool, as_json: bool, **chosen: Any
) -> None:
    """Show where a job's GPU stands, to find a hang.

    Under `hostcall run` it shows each stream's running launch, or that the GPU is idle, with the
    line that the host is at, and names the rank that holds up the others. Warps are grouped by
    their latest call of hc::mark("label"), or by the host function that they wait for. Small groups
    come first, as the likeliest to be stuck.

    \b
    Examples:
      hostcall where train
      hostcall where train --stop
    """
    run = daemons_of(client).run(job, **chosen)
    run.require("launches", "markers")
    if stop:
        _confirm(run.infos)
    stopped = stopping.stop(daemons_of(client), run.infos) if stop else []
    streams, warps = run.streams(busy_only=launches), stopped if stop else run.warps
    if as_json:
        show.as_json(flat_rows.of_progress(streams, warps))
    else:
        show.where(run, streams, warps)

    if stop:
        return _remark_on_stop(stopped)
    troubles = (each.trouble for each in warps if isinstance(each, MarkedWarps))
    for trouble in dict.fromkeys(filter(None, troubles)):
        remark(trouble)
    if not run.streams() and launches:
        remark("no launch is recorded: only `hostcall run` records them, without --no-driver")
    elif not run.streams() and not warps:
        remark("no warp is at a marker or in a call: a kernel sets one with hc::mark")


def _confirm(jobs: Sequence[JobInfo]) -> None:
    running = sum(job.state == "running" for job in jobs)
    if running and sys.stdin and sys.stdin.isatty():
        question = one_line(f"End {counted(running, 'running job')} of {jobs[0].name}?")
        if not click.confirm(question, err=True):
            raise HostcallError("nothing was stopped")


def _remark_on_stop(found: Sequence[StoppedWarps]) -> None:
    if not found:
        raise HostcallError("the job has ended, and was not stopped by `hostcall where --stop`")
    for trouble in dict.fromkeys(row.trouble for row in found if row.trouble):
        remark(f"no line of the kernel is known: {trouble}")
    if not any(row.count or row.trouble for row in found):
        remark("no warp was on the GPU")
