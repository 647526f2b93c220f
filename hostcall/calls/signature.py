"""The typed signature of a host function, such as "float64(int32, float32[])"."""

from __future__ import annotations

import re
from dataclasses import dataclass

from hostcall import _native

TYPES = tuple(name.rstrip("_") for name in _native.ENUMS["Type"])  # in the order of their codes
_SPAN, _CODE_BITS = _native.CONSTANTS["span_code"], _native.CONSTANTS["code_bits"]


@dataclass(frozen=True)
class Signature:
    """The types of a host function's result and arguments. The device has them as one `code`."""

    result: str
    arguments: tuple[str, ...]  # a span ends with []

    @classmethod
    def parse(cls, text: str) -> Signature:
        found = re.fullmatch(r"(\w+)\((.*)\)", "".join(text.lower().split()))
        if not found:
            raise ValueError(f"a signature looks like 'float64(int32, float32[])', not {text!r}")
        parsed = cls(found[1], tuple(found[2].split(",")) if found[2] else ())
        unknown = [name for name in parsed.arguments if name.removesuffix("[]") not in TYPES[1:]]
        if unknown or parsed.result not in TYPES:
            raise ValueError(f"{[*unknown, parsed.result][0]!r} is none of {', '.join(TYPES[1:])}")
        if len(parsed.arguments) > _native.MAX_ARGUMENTS:
            raise ValueError(f"a host function takes {_native.MAX_ARGUMENTS} arguments at most")
        return parsed

    @classmethod
    def from_code(cls, code: int) -> Signature:
        codes = [(code >> _CODE_BITS * i) % 2**_CODE_BITS for i in range(_native.MAX_ARGUMENTS + 1)]
        names = [TYPES[c % _SPAN % len(TYPES)] + "[]" * (c // _SPAN) for c in codes]
        return cls(names[0], tuple(name for name in names[1:] if name != "void"))

    @property
    def code(self) -> int:
        return sum(
            (TYPES.index(name.removesuffix("[]")) | _SPAN * name.endswith("[]")) << _CODE_BITS * i
            for i, name in enumerate((self.result, *self.arguments))
        )

    @property
    def has_spans(self) -> bool:
        return any(name.endswith("[]") for name in self.arguments)

    def __str__(self) -> str:
        return f"{self.result}({', '.join(self.arguments)})"


def name_hash(name: str) -> int:
    """By which kernels call that function."""
    if not 0 < len(name.encode()) < 64:
        raise ValueError(f"a host function's name has 1 to 63 bytes, and {name!r} does not")
    return _native.name_hash(name)
