"""Draws malloc.svg from docs/reference/performance.md: python benchmarks/run.py plot"""

from __future__ import annotations

import math
import re
from pathlib import Path

from hostcall.wording.text import size

DOCS = Path(__file__).parents[2] / "docs" / "reference"
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 300, 64, 630, 44, 256
DECADES = range(-2, 5)  # of milliseconds
SERIES = (("CUDA's own", "#c2570c"), ("hostcall", "#1d6fd1"))


def main() -> None:
    sweep = (DOCS / "performance.md").read_text().partition("| Bytes | Blocks |")[2]
    cells = re.findall(r"^\| ([\d,]+) \| [\d,]+ \| ([\d,.]+) \| ([\d,.]+) \|", sweep, re.M)
    rows = [[float(cell.replace(",", "")) for cell in row] for row in cells]
    across = [LEFT + 20 + (RIGHT - LEFT - 30) * at / (len(rows) - 1) for at in range(len(rows))]

    def height(ms: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(ms) - DECADES[0]) / (len(DECADES) - 1)

    def label(x: float, y: float, text: str, anchor: str, colour: str = "#444") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    parts.append(
        label(LEFT, 22, "Kernel time of a burst of mallocs, in ms, by block size", "start")
    )
    for decade in DECADES:
        y = height(10**decade)
        parts.append(f'<path d="M{LEFT} {y:.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(label(LEFT - 8, y + 4, f"{10**decade:,g}", "end"))
    parts += (
        label(x, 280, size(int(row[0])), "middle") for x, row in zip(across, rows, strict=True)
    )
    for column, (name, colour) in enumerate(SERIES, 1):
        points = [(x, height(row[column])) for x, row in zip(across, rows, strict=True)]
        line = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += (f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3" fill="{colour}"/>' for x, y in points)
        parts.append(label(RIGHT + 4, points[-1][1] + 4, name, "start", colour))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"'
    font = 'font-family="sans-serif" font-size="13">'
    (DOCS / "malloc.svg").write_text("\n".join([f"{head} {font}", *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
