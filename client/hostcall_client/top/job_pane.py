"""The table of jobs, and the choice of one."""

import time

from rich.text import Text

from hostcall.facts.jobs import JobInfo
from hostcall.views.cells import device_text, labels_text
from hostcall.wording.text import duration, one_line, size
from hostcall_client.top.feed import Key, key
from hostcall_client.top.job_feed import JobRow
from hostcall_client.top.pane import Pane, fit, heading, short_count, table

_WIDE = 126  # columns, from which there is room for more than the figures
_WORDS = ("HOST", "ID", "NAME", "STATE", "USER", "DEVICE", "LABELS")
_STATE_STYLES = {"running": "green", "exited": "dim", "lost": "red"}
_EMPTY = """
  No jobs yet. They appear here as they start. In another terminal, try:

    hostcall demo
    hostcall run -- python train.py"""


class JobPane(Pane):
    """The table of jobs, with a cursor on the chosen one."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[JobRow] | None = None  # until a daemon has answered
        self._cursor = self._first = self._running_jobs = 0
        self._user_has_chosen = False

    @property
    def chosen(self) -> JobInfo | None:
        return self.rows[self._cursor].info if self.rows else None

    def on_screen(self) -> frozenset[Key]:
        rows = (self.rows or [])[self._first : self._first + max(self.size.height - 2, 0)]
        return frozenset(key(row.info) for row in rows)

    def show(self, rows: list[JobRow]) -> None:
        """The choice stays with its job. Until the user has made one, a running job is better."""
        was = self.chosen and key(self.chosen)
        kept = min(self._cursor, max(len(rows) - 1, 0))
        self.rows = rows
        self._cursor = next((at for at, row in enumerate(rows) if key(row.info) == was), kept)
        self._running_jobs = sum(row.info.state == "running" for row in rows)
        if not self._user_has_chosen and self._cursor >= self._running_jobs > 0:
            self._cursor = 0

    def move(self, by: int) -> None:
        if self.rows:
            self._cursor = min(max(self._cursor + by, 0), len(self.rows) - 1)
            self._user_has_chosen = True

    def draw(self, width: int, height: int) -> tuple[Text, list[Text]]:
        if not self.rows:
            words = "\n  Asking the daemon…" if self.rows is None else _EMPTY
            return heading("Jobs"), list(map(Text, words.split("\n")))
        room = max(height - 1, 1)
        total = len(self.rows)
        self._first = min(self._first, self._cursor, max(total - room, 0))
        self._first = max(self._first, self._cursor - room + 1)
        shown = self.rows[self._first : self._first + room]
        head, *lines = table([_cells(row, width >= _WIDE) for row in shown], width, _WORDS)
        at = self._cursor - self._first
        lines[at] = Text(fit(lines[at], width).plain, "reverse")
        counts = f"{self._running_jobs:,} running", f"{total - self._running_jobs:,} ended"
        position = f"row {self._cursor + 1:,}" if total > room else ""
        return heading("Jobs", *counts, position), [head, *lines]


def _cells(row: JobRow, wide: bool) -> dict[str, Text]:
    job = row.info
    activity = row.activity
    live = activity if job.state == "running" else None
    errors = sum(activity.errors.values()) if activity else 0
    name = job.name if job.rank is None else f"{job.name} rank {job.rank}"
    cells = {"HOST": Text(one_line(job.host))} if job.host else {}
    cells |= {
        "ID": Text(one_line(job.id)),
        "NAME": Text(one_line(name)),
        "STATE": Text(job.state, _STATE_STYLES[job.state]),
    }
    if wide:
        cells |= {
            "USER": Text(one_line(job.user)),
            "PID": Text(str(job.pid)),
            "DEVICE": Text(one_line(device_text(job))),
            "TIME": Text(duration(max((job.ended or time.time()) - job.started, 0))),
        }
    cells |= {
        "LINES": Text(short_count(job.lines)),
        "LINES/S": Text("" if row.rate is None else short_count(row.rate)),
        "RING": _ring(live.ring_fill, wide) if live else Text(),
        "DROPS": _red_count(job.dropped, job.dropped_exact),
        "ERRORS": _red_count(errors, job.errors_complete) if activity else Text(),
        "HEAP": Text(size(live.live_bytes).rjust(9) if live else ""),
    }
    if wide and job.host is None:
        cells["LABELS"] = Text(one_line(labels_text(job)), "dim")
    return cells


def _ring(fill: float, wide: bool) -> Text:
    style = "red" if fill >= 0.9 else "yellow" if fill >= 0.5 else ""
    tenths = round(min(max(fill, 0), 1) * 10)
    bar = Text.assemble(("■" * tenths, style), ("·" * (10 - tenths), "dim"), " ")
    return Text.assemble(bar if wide else "", (f"{fill:4.0%}", style))


def _red_count(count: int, exact: bool) -> Text:
    return Text(f"{'' if exact else '≥'}{short_count(count)}", "bold red" if count else "")
