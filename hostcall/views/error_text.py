"""An error in several lines for people: where it came from, and who held the memory."""

from __future__ import annotations

from collections.abc import Callable

from hostcall.facts.reports import ErrorGroup
from hostcall.facts.stacks import Frame, users_frame
from hostcall.wording.text import one_line, size

_SHOWN_CANDIDATES = _SHOWN_LINES = 8


def with_origin(group: ErrorGroup, read_line: Callable[[str, str, int], str] | None = None) -> str:
    """The error's line, and lines that say where it was launched. `read_line` gives the text of
    a job's line."""
    lines = [str(group)]

    def add(what: str, stack: list[Frame]) -> None:
        frame = users_frame(stack)
        lines.append(one_line(f"{what} at {frame}" if frame else what))
        if frame and frame.line and read_line and frame not in quoted:
            quoted.add(frame)
            if text := read_line(group.job, frame.file, frame.line).strip():
                lines.append(f"  {one_line(text[:200])}")

    quoted: set[Frame] = set()
    if group.memory:
        add("called", group.stack)
        lines += map(one_line, holders_of(group))
    elif group.stack and group.certain:
        add("launched", group.stack)
    else:
        for candidate in group.candidates[:_SHOWN_CANDIDATES]:
            add(f"may be {candidate}, launched", candidate.stack)
        if (more := len(group.candidates) - _SHOWN_CANDIDATES) > 0:
            lines.append(f"or one of {more:,} more, which `hostcall errors --json` lists")
    lines += (one_line(str(each)) for each in group.parameters)
    if group.trouble:
        lines.append(one_line(group.trouble))
    return "\n".join(lines)


def holders_of(group: ErrorGroup, most: int = _SHOWN_LINES) -> list[str]:
    """Who held what at a failed allocation, with up to `most` of the user's lines."""
    lines = [row for row in group.held if row.owner == "user"]
    shown = sorted(lines, key=lambda row: (row.trend != "growing", not row.name))[:most]
    texts = [*map(str, shown)]
    if rest := sum(row.bytes for row in lines) - sum(row.bytes for row in shown):
        texts.append(f"{size(rest)} from other lines")
    return texts + [str(row) for row in group.held if row.owner != "user" and row.bytes]
