"""From the bytes of a failed launch's memory to their Contents."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostcall.errors import HostcallError
from hostcall.facts.contents import ITEM_BYTES, Bounds, Contents, Number, Outliers
from hostcall.postmortem.rerun.plan import Reading
from hostcall.postmortem.views import View

# The program waits meanwhile. What an assert has checked is worth more.
_MOST_BYTES, _MOST_CHECKED_BYTES = 16 << 20, 256 << 20
_SAMPLE_BYTES = 4096
_USUAL_SHARE = 0.9
# The types to try in turn, with the sizes that their numbers usually have.
_GUESSES = {"int64": (0, 2.0**32), "int32": (0, 2.0**24), "float32": (1e-12, 1e12)}

Array = NDArray[Any]


def summarize(reading: Reading, read: Callable[[range], bytearray]) -> Contents:
    """`read` gives the bytes at some addresses. Raises HostcallError."""
    view, extent = reading.view, reading.extent
    if not view.dtype:
        dtype = _guess(read(view.span[:_SAMPLE_BYTES]))
        view = View.flat(view.address, dtype, len(view.span) // ITEM_BYTES[dtype])
    shape = view.shape
    most = _MOST_CHECKED_BYTES if reading.bounds else _MOST_BYTES
    if max(len(view.span), view.count * view.item_bytes) > most:
        if not view.is_contiguous:
            raise HostcallError("it is large and not contiguous")
        view, extent = View.flat(view.address, view.dtype, most // view.item_bytes), "start"
    values = _values(view, read(view.span))

    def place(flat: np.integer[Any]) -> list[int]:
        return [*map(int, np.unravel_index(flat, shape) if reading.has_shape else [flat])]

    found = Contents(
        dtype=view.dtype or "",
        shape=[*shape] if reading.has_shape else None,
        count=len(values),
        extent=extent,
        is_guess=reading.is_guess or not reading.view.dtype,
    )
    lows = highs = values
    if not (finite := np.isfinite(values)).all():
        nan, inf = np.isnan(values), np.isinf(values)
        found.nan, found.inf = int(nan.sum()), int(inf.sum())
        found.nan_at, found.inf_at = (place(e.argmax()) if e.any() else None for e in (nan, inf))
        lows, highs = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
    if finite.any():
        low, high = lows.argmin(), highs.argmax()
        found.min, found.min_at = _number(values[low]), place(low)
        found.max, found.max_at = _number(values[high]), place(high)
    if reading.bounds:
        found.outliers = _outliers(values, reading.bounds, place)
    return found


def _values(view: View, data: bytearray) -> Array:
    """In one dimension. numpy has no bfloat16, and is slow with float16."""
    stored = {"bfloat16": "uint16", "float16": "uint16", "bool": "uint8"}.get(view.dtype or "")
    strides = [step * view.item_bytes for step in view.strides]
    values: Array = np.ndarray(view.shape, stored or view.dtype, data, strides=strides).ravel()
    if view.dtype == "bfloat16":
        values = (values.astype("uint32") << 16).view("float32")
    if view.dtype == "float16":
        values = np.arange(1 << 16, dtype="uint16").view("float16").astype("float32").take(values)
    return values


def _outliers(
    values: Array, bounds: Bounds, place: Callable[[np.integer[Any]], list[int]]
) -> Outliers | None:
    within = (values >= bounds.least) & (values <= bounds.greatest)
    outside = ~within if bounds.ignored is None else ~within & (values != bounds.ignored)
    if not outside.any():
        return None
    first, others = outside.argmax(), values[within]
    ends = (_number(others.min()), _number(others.max())) if len(others) else None
    return Outliers(bounds, int(outside.sum()), _number(values[first]), place(first), ends)


def _number(value: Any) -> Number:
    """A float with the fewest digits that stand for it."""
    if not isinstance(value, np.floating):
        return int(value)
    if np.isfinite(value):
        return float(str(value))
    return "nan" if np.isnan(value) else "inf" if value > 0 else "-inf"


def _guess(sample: bytearray) -> str:
    for dtype, (least, greatest) in _GUESSES.items():
        values = np.frombuffer(sample, dtype, len(sample) // ITEM_BYTES[dtype])
        is_usual = ~np.isfinite(values) | (values == 0)
        is_usual |= (least <= abs(values)) & (abs(values) < greatest)
        if len(values) and is_usual.mean() >= _USUAL_SHARE:
            return dtype
    raise HostcallError("its type is not known")
