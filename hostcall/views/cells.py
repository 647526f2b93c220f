"""Reports as a person reads them, cell by cell: for the commands, and for a notebook."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Mapping, Sequence

from hostcall.facts.jobs import JobInfo
from hostcall.facts.memory import Allocs, HeapHistory, Leak
from hostcall.facts.rows import Index
from hostcall.facts.stacks import origin
from hostcall.wire.queries import memory_kinds
from hostcall.wording.job_names import JobNames, OfJob
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import duration, one_line, place

Row = Mapping[str, object]  # whole numbers are set right, with separators
OfSite = Leak | Allocs | HeapHistory


class Leaks(list[Leak]):
    """A list that a notebook shows as a table. `memory` is what was asked for."""

    def __init__(self, rows: Iterable[Leak] = (), memory: str | None = None) -> None:
        super().__init__(rows)
        self._kinds = memory_kinds.shown(memory)

    def _repr_html_(self) -> str:
        if not self:
            return f"<p>no leaks on record in {', '.join(self._kinds)} memory</p>"
        exact = all(leak.exact for leak in self)
        return _as_html(leak_cells(self)) + ("" if exact else "<p>Some records are missing.</p>")


def cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else one_line(str(value))


def leak_cells(rows: Sequence[Leak]) -> list[Row]:
    job_of, site_of = job_column(rows), site_columns(rows)
    has_heap = any(row.memory == "heap" for row in rows)
    return [
        job_of(row)
        | site_of(row)
        | {
            "SITE": site_text(row),
            "BLOCKS": row.blocks,
            "BYTES": row.bytes,
            "SIZE": "-".join(f"{size:,}" for size in sorted({row.smallest, row.largest})),
            "AGE": duration(row.age),
            "TREND": row.trend,
        }
        | (_callers(row) if has_heap else {})
        for row in rows
    ]


def _callers(row: Leak) -> dict[str, object]:
    if row.memory != "heap":
        return {"LAUNCHES": "", "THREADS": ""}
    threads = (thread_text(t.block, t.thread) for t in row.threads)
    return {"LAUNCHES": _launches_text(row), "THREADS": first_few(threads, row.blocks, 2)}


def site_columns(rows: Sequence[OfSite]) -> Callable[[OfSite], dict[str, object]]:
    """Returns a function that gives a row's MEMORY and KERNEL cells, where any row has those."""
    kinds = {row.memory for row in rows}

    def cells_of(row: OfSite) -> dict[str, object]:
        found: dict[str, object] = {"MEMORY": memory_text(row)} if kinds != {"heap"} else {}
        if "heap" in kinds:
            found["KERNEL"] = short_name(row.kernel) if row.memory == "heap" else ""
        return found

    return cells_of


def memory_text(row: OfSite) -> str:
    """Such as `driver pinned`."""
    return row.memory if row.allocator in (None, "plain") else f"{row.memory} {row.allocator}"


def site_text(row: OfSite) -> str:
    return place(row.file, row.line) if row.memory == "heap" else origin(row.stack)


def holder_text(row: OfSite) -> str:
    """The kernel, or the host's line."""
    return short_name(row.kernel) if row.memory == "heap" else origin(row.stack)


def launch_cell(number: int | None, grid_id: int) -> str:
    """The launch's number, or else the device's id for it."""
    return f"id {grid_id}" if number is None else str(number)


def _launches_text(row: Leak) -> str:
    names = [*map(str, row.launch_numbers)] or [launch_cell(None, id) for id in row.launches]
    return first_few(names, row.launch_count, 3)


def job_column(rows: Sequence[OfJob]) -> Callable[[OfJob], dict[str, object]]:
    """Returns a function that gives a row's JOB cell, or none if all rows are of one job."""
    name_of = JobNames(rows)
    return lambda row: {"JOB": name_of(row)} if name_of.are_several else {}


def job_text(row: OfJob) -> str:
    """With its id, for where the other jobs are not known."""
    job = f"{row.host} {row.job}" if row.host else row.job
    return job if row.rank is None else f"{job} rank {row.rank}"


def device_text(job: JobInfo) -> str:
    """Such as `cuda:0`. A run in which no kernel was instrumented has no device, and gets `-`."""
    return "-" if job.backend == "none" else f"{job.backend}:{job.device}"


def labels_text(job: JobInfo) -> str:
    return " ".join(f"{key}={value}" for key, value in job.labels.items())


def first_few(samples: Iterable[str], total: int, most: int) -> str:
    """Up to `most` samples, and how many of `total` that leaves out, as in `1, 2 +7`."""
    shown = list(samples)[:most]
    return ", ".join(shown) + (f" +{total - len(shown):,}" if total > len(shown) else "")


def thread_text(block: Index, thread: Index) -> str:
    return f"b{index_text(block)} t{index_text(thread)}"


def index_text(index: Index) -> str:
    x, y, z = index
    return f"{x},{y},{z}" if z else f"{x},{y}" if y else str(x)


def _as_html(rows: Sequence[Row]) -> str:
    def line(tag: str, values: Sequence[object]) -> str:
        cells = (
            f'<{tag} style="text-align: {"right" if isinstance(value, int) else "left"}">'
            f"{html.escape(cell(value))}</{tag}>"
            for value in values
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", list(row.values())) for row in rows)
    # The class keeps a notebook from reading dollar signs as mathematics.
    head = f"<thead>{line('th', [name.capitalize() for name in rows[0]])}</thead>"
    return f'<table class="tex2jax_ignore mathjax_ignore">{head}<tbody>{body}</tbody></table>'
