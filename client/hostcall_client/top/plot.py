"""Bytes over time, as stacked bands of block characters."""

import bisect
import itertools
import math
from collections.abc import Sequence

from rich.text import Text

STEPS = 512
COLOURS = ("cyan", "magenta", "yellow", "green", "blue", "default")
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def resample(points: Sequence[tuple[float, int, int]], start: float, end: float) -> list[int]:
    """The most that was held in each step, so that a short spike still shows."""
    steps = [0] * STEPS
    held = 0
    done = -1
    for time, live, peak in points:
        step = min(int((time - start) / (end - start or 1) * STEPS), STEPS - 1)
        if step > done:
            steps[done + 1 : step + 1] = [held] * (step - done)
            done = step
        steps[done] = max(steps[done], peak, live)
        held = live
    steps[done + 1 :] = [held] * (STEPS - done - 1)
    return steps


def stack(bands: Sequence[Sequence[int]], width: int) -> list[list[int]]:
    """For each column, the height of the top of each band, at the column's fullest step."""
    steps = [list(itertools.accumulate(step)) for step in zip(*bands, strict=True)]
    edges = [column * STEPS // width for column in range(width + 1)]
    return [
        max(steps[left : max(right, left + 1)], key=lambda tops: tops[-1])
        for left, right in itertools.pairwise(edges)
    ]


def draw(columns: Sequence[Sequence[int]], top: int, height: int) -> list[Text]:
    """A cell has the colour of the band at the middle of its filled part."""
    rows = []
    for row in reversed(range(height)):
        cells = []
        for tops in columns:
            filled = min(max(tops[-1] * height / top - row, 0), 1)
            band = bisect.bisect_left(tops, (row + filled / 2) * top / height) if filled else 0
            cells.append((COLOURS[min(band, len(COLOURS) - 1)], _EIGHTHS[math.ceil(filled * 8)]))
        runs = itertools.groupby(cells, lambda cell: cell[0])
        rows.append(Text.assemble(*(("".join(c for _, c in run), style) for style, run in runs)))
    return rows
