"""Memory over time, as SVG. Only the curves stretch with the page, so labels keep their size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hostcall.facts.memory import HeapHistory
from hostcall.views.cells import holder_text, memory_text
from hostcall.wording import text
from hostcall.wording.job_names import JobNames
from hostcall_client.export.markup import Markup, tag
from hostcall_client.export.shared import shortened

COLOURS = 8  # as in page.css
_MARGIN = 0.04  # of the time axis, at each end
_LEAST_SECONDS = 1e-3


@dataclass
class _Axis:
    """The range of an axis, and the step between its ticks."""

    low: float
    high: float
    step: float

    def percent(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low) * 100, 3)

    def ticks(self) -> list[float]:
        first = math.ceil(self.low / self.step)
        last = math.floor(self.high / self.step)
        return [number * self.step for number in range(first, last + 1)]


def figure(histories: Sequence[HeapHistory], start: float, name_of: JobNames) -> Markup:
    """Times are shown as seconds after `start`."""
    shown = sorted(histories, key=_peak, reverse=True)[:COLOURS]
    x = _time_axis([time - start for history in shown for time, _, _ in history.points])
    y = _size_axis(_peak(shown[0]))
    curves = [
        tag("path", d=_steps(history, start, x, y), class_=f"series-{number}")
        for number, history in enumerate(shown)
    ]
    drawing = tag(
        "svg",
        *_axes(x, y),
        tag("svg", *curves[::-1], viewBox="0 0 100 100", preserveAspectRatio="none"),
        role="img",
        aria_label="Live bytes of each site over time",
    )
    legend = [
        tag("li", _label(history, name_of), class_=f"series-{number}")
        for number, history in enumerate(shown)
    ]
    caption = "Live bytes, by the kernel or the line that allocated them."
    if left_out := len(histories) - len(shown):
        caption += f" Not drawn: {left_out:,} more, with lower peaks."
    return tag(
        "figure",
        tag("figcaption", caption),
        tag("div", drawing, class_="plot"),
        tag("ul", *legend, class_="legend"),
    )


def _peak(history: HeapHistory) -> int:
    return max(peak for _, _, peak in history.points)


def _label(history: HeapHistory, name_of: JobNames) -> str:
    job = f" in {name_of(history)}" if name_of.are_several else ""
    sizes = f"peak {text.size(_peak(history))}, last {text.size(history.points[-1][1])}"
    kind = "" if history.memory == "heap" else f"{memory_text(history)}, "
    return f"{shortened(holder_text(history), 200)}{job} ({kind}{sizes})"


def _time_axis(times: Sequence[float]) -> _Axis:
    """It spans the heap's changes, which may be a moment in a long run."""
    span = max(max(times) - min(times), _LEAST_SECONDS)
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5.001 >= span)
    return _Axis(min(times) - span * _MARGIN, min(times) + span * (1 + _MARGIN), step)


def _size_axis(peak: int) -> _Axis:
    step = 1 << (peak // 6).bit_length()
    return _Axis(0, (peak // step + 1) * step, step)


def _axes(x: _Axis, y: _Axis) -> Iterator[Markup]:
    for size in y.ticks():
        at = f"{100 - y.percent(size):g}%"
        yield tag("line", x1=0, x2="100%", y1=at, y2=at, class_="" if size else "axis")
        yield tag("text", text.size(int(size)), x=-8, y=at, dy=4, text_anchor="end")
    decimals = max(-math.floor(math.log10(x.step) + 1e-9), 0)
    for time in x.ticks():
        at = f"{x.percent(time):g}%"
        yield tag("line", x1=at, x2=at, y1=0, y2="100%")
        yield tag("text", f"{time:,.{decimals}f}", x=at, y="100%", dy=18, text_anchor="middle")
    yield tag("line", x1=0, x2=0, y1=0, y2="100%", class_="axis")
    yield tag("text", "seconds since the run began", x="50%", y="100%", dy=38, text_anchor="middle")


def _steps(history: HeapHistory, start: float, x: _Axis, y: _Axis) -> str:
    moves = [f"M{x.percent(history.points[0][0] - start):g} 100"]
    for time, live, peak in history.points:
        moves.append(f"H{x.percent(time - start):g}")
        moves += (f"V{100 - y.percent(size):g}" for size in dict.fromkeys((peak, live)))
    return "".join(moves) + "H100"
