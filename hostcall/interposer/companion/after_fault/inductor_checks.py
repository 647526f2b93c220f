"""Which argument an assert of torch.compile has checked, from the source of its Triton kernel.

The index must be a loaded value that nothing has changed, except to wrap a negative one around, to
put zero for a label that is ignored, or to convert or broadcast it. Any other has no check.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hostcall.facts.contents import Bounds, Role

_CONDITION = re.compile(r"index out of bounds: 0 <= (.+) < (\w+)")
_ASSIGNMENT = re.compile(r"\s+(tmp\d+) = (.+)")
_UNCHANGED = re.compile(r"(tmp\d+)\.to\(tl\.int(?:32|64)\)|tl\.broadcast_to\((tmp\d+), .*\)")
_LOAD = re.compile(r"tl\.load\((in_ptr\d+) \+ .*")
_WHERE = re.compile(r"tl\.where\((tmp\d+), (tmp\d+), (tmp\d+)\)")
_CONSTANT = re.compile(r"tl\.full\(\[[^\]]*\], (-?\d+), tl\.int\d+\)")


class Loaded(NamedTuple):
    """An argument whose elements have been checked."""

    name: str
    bounds: Bounds


def check(lines: Sequence[str], condition: str, scalars: Mapping[str, object]) -> Loaded | None:
    """`lines` are those before the assert. `scalars` has the launch's arguments by name."""
    if not (found := _CONDITION.fullmatch(condition)):
        return None
    size = int(found[2]) if found[2].isdigit() else scalars.get(found[2])
    if not isinstance(size, int):
        return None
    matches = filter(None, map(_ASSIGNMENT.fullmatch, lines))
    assigned = {each[1]: each[2] for each in matches}

    def source(expression: str) -> str:
        for _ in range(len(assigned)):
            unchanged = _UNCHANGED.fullmatch(expression)
            name = (unchanged[1] or unchanged[2]) if unchanged else expression
            if (expression := assigned.get(name, name)) == name:
                break
        return expression

    def constant(name: str) -> int | None:
        full = _CONSTANT.fullmatch(source(name))
        return int(full[1]) if full else None

    expression, least, ignored = source(found[1]), 0, None
    if (where := _WHERE.fullmatch(expression)) and source(where[1]) == f"{where[3]} < 0":
        if not source(where[2]).startswith(f"{where[3]} + "):
            return None
        expression, least = source(where[3]), -size
    if where := _WHERE.fullmatch(expression):
        value, _, other = source(where[1]).partition(" != ")
        if value != where[2] or constant(where[3]) != 0 or (ignored := constant(other)) is None:
            return None
        expression = source(value)
    load = _LOAD.fullmatch(expression)
    role: Role = "index" if ignored is None else "label"
    return Loaded(load[1], Bounds(role, least, size - 1, ignored)) if load else None
