"""A run's live blocks as flame graphs, in the file format of speedscope."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hostcall
from hostcall.facts.jobs import JobInfo
from hostcall.facts.memory import Leak
from hostcall.facts.stacks import Frame
from hostcall.wire.queries import control, memory_kinds
from hostcall.wording.job_names import JobNames
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import one_line, place
from hostcall_client.daemons import Daemons
from hostcall_client.export import atomic

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def write(daemons: Daemons, jobs: Sequence[JobInfo], path: Path) -> None:
    """There is a profile for each job and kind of memory, with a sample for each stack."""
    frames: dict[Frame, int] = {}
    profiles = []
    name_of = JobNames(jobs)
    for job in jobs:
        rows = daemons.rows_of([job], control.GetLeaks(by_stack=True), Leak)
        for kind in memory_kinds.KINDS:
            if own := [row for row in rows if row.memory == kind]:
                profiles.append(_profile(f"{kind} memory of {name_of(job)}", own, frames))
    document = {
        "$schema": _SCHEMA,
        "name": one_line(jobs[0].name),
        "exporter": f"hostcall@{hostcall.__version__}",
        "shared": {"frames": [*map(_frame, frames)]},
        "profiles": sorted(profiles, key=lambda each: -each["endValue"])
        or [_profile("no live block is on record", [], frames)],
    }
    with atomic.text_file(path) as file:
        json.dump(document, file)


def _profile(name: str, rows: Sequence[Leak], frames: dict[Frame, int]) -> dict[str, Any]:
    stacks = (row.stack or [Frame(row.file or "?", row.line, row.kernel or "?")] for row in rows)
    return {
        "type": "sampled",
        "name": one_line(name),
        "unit": "bytes",
        "startValue": 0,
        "endValue": sum(row.bytes for row in rows),
        "samples": [[frames.setdefault(f, len(frames)) for f in stack[::-1]] for stack in stacks],
        "weights": [row.bytes for row in rows],
    }


def _frame(frame: Frame) -> dict[str, object]:
    name = f"{short_name(frame.function or '?')} {place(Path(frame.file).name, frame.line)}"
    line = {"line": frame.line} if frame.line else {}
    return {"name": one_line(name), "file": one_line(frame.file), **line}
