"""Where a job's GPU stands: its streams' launches, and its warps' markers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hostcall.facts import reports
from hostcall.facts.stacks import users_frame
from hostcall.views.cells import duration, launch_text
from hostcall.wire.queries import control
from hostcall_client.daemons import Daemons

STUCK_SECONDS = 1.0


@dataclass
class Standing:
    """As the daemon has it now, or had it at the job's end."""

    job: reports.JobInfo
    streams: list[reports.Marker]  # none if its launches are not recorded
    markers: list[reports.Marker]

    @classmethod
    def of(cls, daemons: Daemons, job: reports.JobInfo) -> Standing:
        markers = daemons.rows(job.host, control.GetMarkers(job=job.id), reports.Marker)
        return cls(job, daemons.streams(job), markers)

    @property
    def quiet_seconds(self) -> float:
        """Since any stream has moved."""
        return min((row.age for row in self.streams), default=0.0)

    @property
    def stuck(self) -> reports.Marker | None:
        """The launch that has stood longest. One that is queued may only wait for one that runs."""
        running = [row for row in self.streams if row.state == "running"]
        old = [row for row in running or self.streams if row.age >= STUCK_SECONDS]
        return max((row for row in old if row.state != "done"), key=lambda r: r.age, default=None)

    @property
    def idle_after(self) -> reports.Marker | None:
        """The last launch, if all are done."""
        return next((row for row in self.streams if row.state == "done"), None)

    def text(self) -> str:
        """What its GPU does, as a clause."""
        has, is_ = ("has", "is") if self.job.state == "running" else ("had", "was")
        if row := self.idle_after:
            return f"its GPU {has} been idle for {duration(row.age)}, since {_described(row)}"
        if not self.streams:
            return "its launches are not recorded"
        row = self.stuck or self.streams[0]
        if row.state == "queued":
            return f"{_described(row)} {has} waited {duration(row.age)} for an event or the host"
        if row.state == "running":
            return f"{_described(row)} {has} run for {duration(row.age)}"
        return f"{_described(row)} {is_} not known to be done after {duration(row.age)}"


def _described(row: reports.Marker) -> str:
    frame = users_frame(row.stack)
    return f"{launch_text(row)}{f' from {frame}' if frame else ''}"


def is_collective(row: reports.Marker | None) -> bool:
    return bool(row and row.kernel and row.kernel.startswith("nccl"))


def odd_ones(standings: Sequence[Standing]) -> tuple[list[Standing], list[Standing]]:
    """The jobs that differ from the others, and those others. Nothing if there is no telling."""
    known = [each for each in standings if each.streams]

    def place(row: reports.Marker | None) -> object:
        return row and (row.kernel, users_frame(row.stack))

    for likeness in (
        lambda each: place(each.stuck),
        lambda each: place(each.idle_after),
        lambda each: each.idle_after and each.idle_after.launch_number,
    ):
        groups: dict[object, list[Standing]] = {}
        for each in known:
            groups.setdefault(likeness(each), []).append(each)
        if len(groups) < 2:
            continue

        def weight(group: list[Standing]) -> tuple[bool, int, bool]:
            """Those in a collective wait for the rest, and so do those with nothing to do."""
            return is_collective(group[0].stuck), len(group), not group[0].stuck

        most, second, *_ = sorted(groups.values(), key=weight, reverse=True)
        if weight(most) == weight(second):
            break
        odd = [each for group in groups.values() if group is not most for each in group]
        return [each for each in odd if not is_collective(each.stuck)] or odd, most
    return [], []
