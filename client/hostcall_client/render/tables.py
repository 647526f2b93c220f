"""Tables as text that fits the terminal."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence

import click
from rich.cells import cell_len, set_cell_size

from hostcall.views.cells import Row, cell

_GAP = "  "
_NARROWEST = 12  # that a cell is shortened to
_COLOURS = {"running": "green", "lost": "red", "growing": "red"}


def as_lines(rows: Sequence[Row], expendable: Sequence[str] = ()) -> list[str]:
    """On a narrow terminal the widest texts are shortened a little, and then the `expendable`
    columns go, in that order. Anywhere else all is kept."""
    if not rows:
        return []
    columns = {name: [name, *(cell(row.get(name, "")) for row in rows)] for name in rows[0]}
    numeric = {name for name in columns if any(isinstance(row.get(name), int) for row in rows)}
    widths = {name: max(map(cell_len, cells)) for name, cells in columns.items()}
    if sys.stdout.isatty():
        _fit(widths, numeric, expendable, shutil.get_terminal_size().columns)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    colour = colour and os.environ.get("TERM") != "dumb"

    def shown(name: str, index: int) -> str:
        text = _shortened(columns[name][index], widths[name])
        padding = " " * (widths[name] - cell_len(text))
        if colour and not index:
            text = click.style(text, bold=True)
        elif colour and name in ("STATE", "TREND") and text in _COLOURS:
            text = click.style(text, fg=_COLOURS[text])
        return padding + text if name in numeric else text + padding

    return [_GAP.join(shown(name, at) for name in widths).rstrip() for at in range(len(rows) + 1)]


def _fit(widths: dict[str, int], numeric: set[str], expendable: Sequence[str], room: int) -> None:
    def excess() -> int:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - room

    def shorten(least: int) -> None:
        while excess() > 0:
            widest = max(widths, key=lambda name: 0 if name in numeric else widths[name])
            if widths[widest] <= least or widest in numeric:
                return
            widths[widest] -= 1

    natural = dict(widths)
    shorten(room // 3)
    for name in expendable:
        if excess() > 0:
            widths.pop(name, None)
    widths.update({name: natural[name] for name in widths})
    shorten(_NARROWEST)


def _shortened(text: str, width: int) -> str:
    """In the middle, since a path's end and a name's start say most."""
    if cell_len(text) <= width:
        return text
    end = set_cell_size(text[::-1], (width - 2) * 2 // 3)[::-1]
    return f"{set_cell_size(text, width - 2 - cell_len(end))}..{end}"
