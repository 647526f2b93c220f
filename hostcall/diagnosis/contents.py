"""Words for what a failed launch's memory held, which several rules share. They are private."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hostcall.facts.accesses import PAGE_BYTES, Address, Argument
from hostcall.facts.contents import ITEM_BYTES, Contents, Indices, Number

_EXTENTS = {"elements": "", "block": " up to the end of its block", "start": " at its start"}
_LONGEST_ROW = 64 << 10  # bytes. A longer one could cover the address by chance.


class Element(NamedTuple):
    """An element of one argument that leads to a fault's address."""

    holder: Argument
    value: int
    at: Indices
    tables: list[Argument]  # that it can be an index into. With none, it is itself the address.


def described(contents: Contents) -> str:
    """Such as `int64[8, 64]: the least is 0 at [0, 5], and the greatest 1234 at [3, 17]`."""
    parts = [
        f"{count:,} {name}, the first at {at}" if count > 1 else f"{name} at {at}"
        for name, count, at in (
            ("NaN", contents.nan, contents.nan_at),
            ("Inf", contents.inf, contents.inf_at),
        )
        if count
    ]
    if contents.min is not None and contents.min == contents.max:
        parts.append(f"{'the others' if parts else 'all'} are {contents.min}")
    elif contents.min is not None:
        least, greatest = (
            f"{value} at {at}"
            for value, at in ((contents.min, contents.min_at), (contents.max, contents.max_at))
        )
        parts.append(f"the least is {least}, and the greatest {greatest}")
    if contents.count == 1:
        parts = [
            str(next(e for e in (contents.min, "NaN" * contents.nan or "Inf") if e is not None))
        ]
    return f"{typed(contents)}: {', '.join(parts)}"


def typed(contents: Contents) -> str:
    """Such as `int64[8, 64]`, or `512 x int64` if the shape is not known."""
    if contents.shape is None:
        what = f"{contents.count:,} x {contents.dtype}{_EXTENTS[contents.extent]}"
    else:
        what = f"{contents.dtype}{contents.shape}"
        what += f", of which {contents.count:,} were read" * (contents.extent == "start")
    return f"{what} (a guess)" if contents.is_guess else what


def number(value: Number) -> str:
    return {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}.get(str(value), str(value))


def explaining(address: Address, arguments: Sequence[Argument]) -> Element | None:
    """The least or the greatest integer of an argument, if just one of those leads there."""
    span = range(address.value, address.value + (1 if address.exact else PAGE_BYTES))
    found = [*_leading_to(span, arguments)]
    holders = {(each.holder.position, each.value) for each in found}
    return found[0] if len(holders) == 1 else None


def _leading_to(span: range, arguments: Sequence[Argument]) -> Iterator[Element]:
    """An index counts elements, or rows whose length is one of the arguments."""
    numbers = (each.value for each in arguments if not each.relation)
    lengths = {1, *(each for each in numbers if isinstance(each, int) and each > 1)}
    for holder in arguments:
        if not (held := holder.contents) or ITEM_BYTES.get(held.dtype, 0) < 2:  # such as a mask
            continue
        for value, at in ((held.min, held.min_at), (held.max, held.max_at)):
            if not isinstance(value, int) or at is None:
                continue
            if value in span and value:
                yield Element(holder, value, at, [])
            tables = [
                each
                for each in arguments
                if each is not holder and any(_meets(span, each, value, n) for n in lengths)
            ]
            if tables:
                yield Element(holder, value, at, tables)


def _meets(span: range, table: Argument, index: int, row_length: int) -> bool:
    """Not just past the table, where a plain overrun comes too, and an index may be its size."""
    if not (table.block and table.contents):
        return False
    if table.contents.is_guess and table.contents.shape is None:  # from its bytes alone
        return False
    size = row_length * ITEM_BYTES.get(table.contents.dtype, 0)
    start = table.address + index * size
    is_far = not 0 <= start - table.block.address < table.block.bytes + PAGE_BYTES
    return is_far and size <= _LONGEST_ROW and start < span.stop and span.start < start + size
