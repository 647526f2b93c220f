"""Which names and types belong to a launch's arguments, and what a type says of their bytes."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from hostcall.source_files.declarations import Declaration, Parameter, unqualified

_POINTER_BYTES = 8
# By the code of `struct`, as C++ and Triton name them. `E` stands for bfloat16.
_SCALARS = {
    "?": "bool,i1,u1",
    "b": "char,signed char,int8_t,i8",
    "B": "unsigned char,uint8_t,u8",
    "h": "short,short int,int16_t,i16",
    "H": "unsigned short,uint16_t,u16",
    "i": "int,int32_t,i32",
    "I": "unsigned,unsigned int,uint32_t,u32",
    "q": "long,long int,long long,long long int,int64_t,ptrdiff_t,i64",
    "Q": "unsigned long,unsigned long long,unsigned long long int,uint64_t,size_t,u64",
    "e": "half,__half,c10::Half,fp16",
    "E": "__nv_bfloat16,c10::BFloat16,bf16",
    "f": "float,fp32",
    "d": "double,fp64",
}
_CODES = {name: code for code, names in _SCALARS.items() for name in names.split(",")}
# What a pointer to each leads to. A `char*` can point to anything.
_DTYPES = {"?": "bool", "e": "float16", "E": "bfloat16", "f": "float32", "d": "float64"} | {
    code: f"{'u' * code.isupper()}int{8 * struct.calcsize(code)}" for code in "bBhHiIqQ"
}
_VECTOR = re.compile(r"u?(char|short|int|long|longlong|float|double|(?:__)?half)([24])")
_ELEMENT_BYTES = {"char": 1, "short": 2, "half": 2, "__half": 2, "int": 4, "float": 4}
WIDEST_ACCESS = 16


@dataclass(frozen=True)
class Slot:
    """What is sure of one argument."""

    index: int
    name: str | None = None
    type: str | None = None
    is_pointer: bool = False


def slots(sizes: Sequence[int], symbol: Declaration, declared: Sequence[Declaration]) -> list[Slot]:
    """For arguments of those sizes, less any that the compiler has appended. `declared` has all the
    kernels that are called as this one, so it gives only what those that fit agree on."""
    typed = symbol.parameters if _fits(symbol, sizes) else None
    fitting = [each.parameters or [] for each in declared if _fits(each, sizes, typed)]
    if any(each.parameters is None for each in declared) or len({*map(len, fitting)}) != 1:
        fitting = []
    if not fitting and not typed:
        return [Slot(index) for index in range(1, len(sizes) + 1)]
    found = []
    for at, versions in enumerate(zip(*fitting or [typed or []], strict=True)):
        indices, names = {each.index for each in versions}, {each.name for each in versions}
        types = {typed[at].type} if typed else {each.type for each in versions}
        index = indices.pop() if len(indices) == 1 else at + 1
        name, type = (next(iter(each)) if len(each) == 1 else None for each in (names, types))
        found.append(Slot(index, name, type, all(map(_is_pointer, types))))
    return found


def scalar(type: str | None, data: bytes) -> bool | int | float | None:
    """None unless that is a type of number."""
    code = _CODES.get(unqualified(type or ""))
    if code == "?":
        return any(data)
    if code == "E":
        code, data = "f", bytes(2) + data
    if not code or struct.calcsize(code) != len(data):
        return None
    value: int | float = struct.unpack(code, data)[0]
    if code in "ef":  # the fewest digits that stand for it
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return next((each for each in shorter if _packs_to(code, each, data)), value)
    return value


def element_type(pointer_type: str | None) -> str | None:
    """As ITEM_BYTES of hostcall.facts.contents names it."""
    element = _element(pointer_type)
    is_known = _is_pointer(pointer_type) and element != "char"
    return _DTYPES.get(_CODES.get(element, "")) if is_known else None


def alignment(pointer_type: str | None) -> int:
    """That its elements need, as far as is known."""
    element = _element(pointer_type)
    if vector := _VECTOR.fullmatch(element):
        return min(_ELEMENT_BYTES.get(vector[1], 8) * int(vector[2]), WIDEST_ACCESS)
    return _size(element) or 1


def _element(pointer_type: str | None) -> str:
    return re.sub(r"^\*k?|\*$", "", unqualified(pointer_type or ""), count=1)


def _fits(
    declaration: Declaration, sizes: Sequence[int], typed: Sequence[Parameter] | None = None
) -> bool:
    """`typed` has the types from the kernel's symbol."""
    parameters = declaration.parameters
    if parameters is None or len(parameters) + declaration.appended != len(sizes):
        return False
    wanted = [*(_size(each.type) for each in parameters), *[_POINTER_BYTES] * declaration.appended]
    for own, true in zip(parameters, typed or (), strict=False):
        if _size(own.type) and _size(true.type) and _is_pointer(own.type) != _is_pointer(true.type):
            return False
    return all(size in (None, actual) for size, actual in zip(wanted, sizes, strict=True))


def _is_pointer(type: str | None) -> bool:
    plain = unqualified(type or "")
    return plain.startswith("*") or plain.endswith("*")


def _size(type: str | None) -> int | None:
    if _is_pointer(type):
        return _POINTER_BYTES
    code = _CODES.get(unqualified(type or ""), "?")
    return None if code == "?" else struct.calcsize(code.replace("E", "e"))


def _packs_to(code: str, value: float, data: bytes) -> bool:
    try:
        return struct.pack(code, value) == data
    except OverflowError:  # the largest number has been rounded up
        return False
