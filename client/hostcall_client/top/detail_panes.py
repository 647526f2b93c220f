"""The chosen job's memory by site, with its plot, its errors, and its last launches."""

import itertools
from pathlib import PurePath

from rich.text import Text

from hostcall.facts.memory import Allocs
from hostcall.facts.stacks import origin
from hostcall.views import screen
from hostcall.views.cells import holder_text
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import abridged, counted, duration, one_line, size
from hostcall_client.top import plot, segment_strip
from hostcall_client.top.detail_feed import Detail
from hostcall_client.top.pane import Pane, fit, heading, short_count, table

_AXIS = 11  # columns, for the longest size and a tick


class MemoryPane(Pane):
    """A table of memory use by kernel and by line of the host, beside a plot of it over time."""

    detail: Detail | None = None
    trouble: str | None = None

    def draw(self, width: int, height: int) -> tuple[Text, list[Text]]:
        if not self.detail:
            return heading("Memory"), [Text(one_line(self.trouble or "Reading…"), "dim")]
        sites = self.detail.sites
        pools = [
            one_line(str(row))
            for row in self.detail.apart
            if row.owner in ("pool", "spare") and not row.pinned
        ]
        if not sites:
            others = ", and no line cudaMalloc" if self.detail.apart else ""
            text = Text(f"No kernel of this job has called malloc{others}.", "dim")
            return heading("Memory", *pools), [text]
        strip = [segment_strip.draw(self.detail, width)] if self.detail.segments else []
        height -= len(strip)
        live = size(sum(row.live_bytes for row in sites))
        blocks = counted(sum(row.live_blocks for row in sites), "block")
        shown = sites[: max(height - 1, 1)]
        has_lines = any(row.memory != "heap" for row in sites)
        title = heading(
            "Memory",
            f"{live} live in {blocks}",
            f"{len(shown)} of {len(sites):,} {'sites' if has_lines else 'kernels'}"
            if shown != sites
            else "",
            "" if all(row.exact for row in sites) else "not exact",
            *pools,
        )
        left = min(width // 2, 66)
        name = "SITE" if has_lines else "KERNEL"
        cells = [
            {name: _label(row, place)} | _cells(row, left > 50) for place, row in enumerate(shown)
        ]
        figures = table(cells, left - 1, [name])
        chart = _chart(self.detail, width - left - _AXIS, height - 1)
        pairs = itertools.zip_longest(figures, chart, fillvalue=Text())
        return title, [*(fit(row, left) + beside for row, beside in pairs), *strip]


class ErrorPane(Pane):
    """The chosen job's errors, a line for each."""

    detail: Detail | None = None
    column = 0

    def draw(self, width: int, height: int) -> tuple[Text, list[Text]]:
        findings, count = (self.detail.errors, self.detail.error_count) if self.detail else ([], 0)
        rows = []
        for finding in findings[:height]:
            row = Text(abridged(screen.headline(finding)))
            row.highlight_regex(r"^.*?(?= in | at |:)", "bold red")
            rows.append(row[self.column :] if self.column < len(row) else Text())
        hidden = f"the first {len(rows)} of {count:,}" if count > len(rows) else ""
        return heading("Errors", hidden), rows


class LaunchPane(Pane):
    """The chosen job's last launches, a line for each."""

    detail: Detail | None = None

    def draw(self, width: int, height: int) -> tuple[Text, list[Text]]:
        launches = self.detail.launches if self.detail else []
        cells = [
            {
                "LAUNCH": Text(f"{launch.launch_number:,}"),
                "STATE": Text(launch.state, "bold red" if launch.state == "failed" else ""),
                "KERNEL": Text(one_line(short_name(launch.kernel))),
                "FROM": Text(one_line(origin(launch.stack))),
            }
            for launch in launches[-max(height - 1, 1) :]
        ]
        rows = table(cells, width, ["STATE", "KERNEL", "FROM"]) if cells else []
        return heading("Launches", one_line(self.detail.stuck) if self.detail else ""), rows


def _label(row: Allocs, place: int) -> Text:
    colour = plot.COLOURS[min(place, len(plot.COLOURS) - 1)]
    name = holder_text(row)
    if row.memory != "heap" and row.line:  # there is little room, and a path's end says most
        name = f"{PurePath(row.file or '').name}:{row.line}"
    return Text.assemble(("■ ", colour), one_line(name))


def _cells(row: Allocs, wide: bool) -> dict[str, Text]:
    cells = {
        "LIVE": Text(size(row.live_bytes).rjust(9)),
        "PEAK": Text(size(row.peak_bytes).rjust(9)),
    }
    if wide:
        counts = {"BLOCKS": row.live_blocks, "MALLOCS": row.mallocs, "FREES": row.frees}
        cells |= {name: Text(short_count(count)) for name, count in counts.items()}
    return cells


def _chart(detail: Detail, width: int, height: int) -> list[Text]:
    if width < 12 or height < 1:
        return []
    columns = plot.stack(detail.bands, width)
    top = max(1, *(tops[-1] for tops in columns))
    rows = [
        Text.assemble((f"{'│' if at else f'{size(top)} ┐':>{_AXIS}}", "dim"), row)
        for at, row in enumerate(plot.draw(columns, top, height))
    ]
    end = " now" if detail.job.state == "running" else " end"
    span = duration(detail.seconds) if detail.seconds >= 1 else f"{detail.seconds * 1e3:.3g}ms"
    axis = f"{'0 └':>{_AXIS}}" + f" -{span} ".ljust(width - 4, "─") + end
    return [*rows, Text(axis, "dim")]
