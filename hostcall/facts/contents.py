"""What a failed launch's memory held. It is a summary with a few values, and never the data."""

from typing import Annotated, Literal

import msgspec

MOST_DIMENSIONS = 25
# The types that can be read.
ITEM_BYTES = {
    "bool": 1,
    "bfloat16": 2,
    **{f"float{8 * size}": size for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
}

Number = int | float | Literal["nan", "inf", "-inf"]  # JSON has no number for those three
# One number for each dimension. A place among elements with no shape has just one.
Indices = Annotated[list[int], msgspec.Meta(max_length=MOST_DIMENSIONS)]
# What the elements are to a kernel that checks them.
Role = Literal["index", "label", "probability", "target"]
# What was read: just the elements, all from the pointer to the end of its block, which can be more
# than the kernel was meant to use, or only the start of either.
Extent = Literal["elements", "block", "start"]


class Bounds(msgspec.Struct, frozen=True):
    """The values that a kernel's assert allows."""

    role: Role
    least: int
    greatest: int
    ignored: int | None = None  # which it also allows


class Outliers(msgspec.Struct):
    """The elements that are outside a kernel's bounds."""

    bounds: Bounds
    count: int
    value: Number  # of the first
    at: Indices
    others: tuple[Number, Number] | None = None  # the least and the greatest within the bounds


class Contents(msgspec.Struct, kw_only=True):
    """Of the memory that one pointer leads to, as the failure left it."""

    dtype: Annotated[str, msgspec.Meta(max_length=16)]
    shape: Indices | None = None
    min: Number | None = None  # of the finite ones
    max: Number | None = None
    nan: int = 0
    inf: int = 0
    count: int = 0  # of the elements that were read
    min_at: Indices | None = None  # each of these is the first
    max_at: Indices | None = None
    nan_at: Indices | None = None
    inf_at: Indices | None = None
    extent: Extent = "elements"
    is_guess: bool = False  # the type and the shape are not sure
    outliers: Outliers | None = None
