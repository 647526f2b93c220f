"""A pool's segments with their blocks, as SVG."""

import collections
from collections.abc import Sequence

from hostcall.facts.shortage import Segment
from hostcall.facts.stacks import Frame
from hostcall.wording.text import counted, size
from hostcall_client.export.markup import Markup, tag
from hostcall_client.export.plot import COLOURS
from hostcall_client.export.shared import shortened

_MOST_SHOWN = 40
_ROW, _BAR = 16, 12  # pixels


def figure(segments: Sequence[Segment], whose: str) -> Markup:
    """Of one job. The lines with the fewest bytes share the last colour."""
    shown = sorted(segments, key=lambda each: -each.bytes)[:_MOST_SHOWN]
    held = collections.Counter[Frame | None]()
    for piece in (piece for each in shown for piece in each.pieces):
        held[piece.line] += piece.bytes
    colours = {line: at for at, (line, _) in enumerate(held.most_common(COLOURS - 1))}
    marks = [
        mark
        for row, each in enumerate(shown)
        for mark in _bar(each, row * _ROW, max(shown[0].bytes, 1), colours)
    ]
    legend = [
        tag("li", _label(line, held[line]), class_=f"series-{n}") for line, n in colours.items()
    ]
    legend += [tag("li", "other lines", class_=f"series-{COLOURS - 1}")] * (
        len(held) > len(colours)
    )
    when = "when memory ran out" if shown[0].is_at_failure else "at the last look"
    caption = f"The pools' largest {counted(len(shown), 'segment')}{whose}, {when}. "
    caption += "What has no colour is cached but unused."
    drawing = tag("svg", *marks, height=len(shown) * _ROW, role="img", aria_label=caption)
    return tag(
        "figure",
        tag("figcaption", caption),
        tag("div", drawing, class_="segments"),
        tag("ul", *legend, class_="legend"),
    )


def _bar(segment: Segment, y: int, widest: int, colours: dict[Frame | None, int]) -> list[Markup]:
    def box(offset: int, count: int, title: str, class_: str) -> Markup:
        x, width = (f"{100 * each / widest:.3f}%" for each in (offset, max(count, widest / 1000)))
        return tag("rect", tag("title", title), x=x, y=y, width=width, height=_BAR, class_=class_)

    name = size(segment.bytes) + ", a graph's" * segment.is_graphs
    whole = f"{segment.pool}: {size(segment.used_bytes)} in use of {name}"
    pieces = (
        box(
            p.offset, p.bytes, _label(p.line, p.bytes), f"series-{colours.get(p.line, COLOURS - 1)}"
        )
        for p in segment.pieces
    )
    label = tag("text", name, x=-8, y=y + _BAR - 2, text_anchor="end")
    return [label, box(0, segment.bytes, whole, "unused"), *pieces]


def _label(line: Frame | None, count: int) -> str:
    return f"{shortened(str(line or 'an unknown line'), 200)} ({size(count)})"
