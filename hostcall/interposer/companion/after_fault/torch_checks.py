"""What the asserts of torch's own kernels have checked, from their arguments.

The layouts are those of torch 2.11. A kernel whose name, condition, sizes or counts do not fit has
no check, and then gets the plain summary.
"""

import functools
import math
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hostcall import _native
from hostcall.facts.contents import ITEM_BYTES, MOST_DIMENSIONS, Bounds
from hostcall.interposer.companion.after_fault import signatures
from hostcall.interposer.companion.fault_report import Suspect
from hostcall.postmortem.views import View
from hostcall.source_files import declarations
from hostcall.wording.text import decode

_REDUCTION_TAIL = 64  # the bytes of a ReduceOp from its source on
_IGNORED_LABEL = -100  # by default. Such a kernel has not checked it.
# As adapters/inductor.py has it worded.
_COMPILED = re.compile(
    r"index out of bounds: 0 <= .+ < (\w+)(?:, or at .*)? \(the index is (-?\d+)\)"
)


class Check(NamedTuple):
    """Elements that an assert has compared with bounds."""

    position: int  # of the pointer to them, in the bytes of all the arguments
    view: View
    bounds: Bounds


class Reported(NamedTuple):
    """An index that an assert of torch.compile has given in its message."""

    value: int  # as it was loaded
    bounds: Bounds


@functools.cache
def _demangled(symbol: bytes) -> tuple[str, declarations.Declaration]:
    name = _native.demangle(decode(symbol))
    return name, declarations.of_symbol(name)


class _Launch:
    """Its arguments, counted from 0. Any method raises ValueError if they do not fit."""

    def __init__(self, suspect: Suspect, condition: str = "") -> None:
        self.name, declared = _demangled(suspect.symbol)
        self.kernel = declared.kernel
        self.types = [each.type or "" for each in declared.parameters or ()]
        self.data = suspect.arguments or []
        self.offsets = suspect.offsets
        self.grid = suspect.setup.grid if suspect.setup else (0, 0, 0)
        self.condition = condition

    def expect(self, count: int, condition: str) -> None:
        _require(len(self.data) == len(self.types) == count)
        _require(re.search(condition, self.condition))

    def number(self, at: int) -> int:
        value = signatures.scalar(self.types[at], self.data[at])
        if not isinstance(value, int):
            raise ValueError(at)
        return value

    def word(self, at: int, member: int = 0) -> int:
        return int(struct.unpack_from("<q", self.data[at], member)[0])

    def pointed(self, at: int, count: int, bounds: Bounds) -> Check:
        dtype = signatures.element_type(self.types[at])
        _require(dtype)
        return Check(self.offsets[at], View.flat(self.word(at), dtype, count), bounds)

    def tensor_info(self, at: int, bounds: Bounds) -> Check:
        """A TensorInfo has a pointer, the sizes, the strides, and how many of those are used."""
        element, index = _groups(r"TensorInfo<(.*), (.*)>$", self.types[at])
        form = struct.Struct(f"<Q{2 * MOST_DIMENSIONS}{'Q' if 'long' in index else 'I'}i4x")
        address, *numbers, used = form.unpack(self.data[at])
        sizes, strides = numbers[:MOST_DIMENSIONS][:used], numbers[MOST_DIMENSIONS:][:used]
        dtype = signatures.element_type(f"{element}*")
        _require(dtype and 0 < used <= MOST_DIMENSIONS)
        return Check(self.offsets[at], View(address, dtype, (*sizes,), (*strides,)), bounds)

    def iterated(self, count: int, member: int, dtype: str, bounds: Bounds) -> Check:
        """The last of `count` operands of a closure that begins with an OffsetCalculator. That has
        the number of dimensions, three words for each size, and each one's strides in bytes."""
        used, *numbers = _calculator(count).unpack_from(self.data[1])
        sizes = numbers[: 3 * MOST_DIMENSIONS : 3][:used]
        steps = numbers[3 * MOST_DIMENSIONS + count - 1 :: count][:used]
        _require(0 <= used <= MOST_DIMENSIONS and math.prod(sizes) == self.number(0))
        _require(not any(step % ITEM_BYTES[dtype] for step in steps))
        strides = (step // ITEM_BYTES[dtype] for step in steps)
        view = View(self.word(1, member), dtype, (*sizes,), (*strides,))
        return Check(self.offsets[1] + member, view, bounds)


def checks(suspect: Suspect, condition: str) -> list[Check]:
    """`condition` is the text of the assert that has failed."""
    launch = _Launch(suspect, condition)
    try:
        find = _FINDERS[launch.kernel]
        _require(launch.name.startswith("void at::native::"))
        return [each for each in find(launch) if each.view.count > 0]
    except (KeyError, ValueError, struct.error, ZeroDivisionError):
        return []


def of_compiled(message: str, scalars: Mapping[str, object]) -> Reported | None:
    """`scalars` has the launch's arguments by name. Its kernel adds the size to a negative index
    before it checks that."""
    if not (found := _COMPILED.fullmatch(message)):
        return None
    size, value = int(found[1]) if found[1].isdigit() else scalars.get(found[1]), int(found[2])
    if not isinstance(size, int):
        return None
    value -= size * (value < 0)
    ignored = _IGNORED_LABEL if value != _IGNORED_LABEL else None
    return Reported(value, Bounds("index", -size, size - 1, ignored))


def reduced(suspect: Suspect) -> tuple[int, str | None] | None:
    """The address and the type of what it has read, if it is a reduction."""
    launch = _Launch(suspect)
    found = re.search(r"^void at::native::reduce_kernel<.*?ReduceOp<([^,]+),", launch.name)
    if not found or len(launch.data) != 1 or len(launch.data[0]) <= _REDUCTION_TAIL:
        return None
    return launch.word(0, -_REDUCTION_TAIL), signatures.element_type(f"{found[1]}*")


def operands(suspect: Suspect) -> dict[int, int]:
    """The addresses of an elementwise kernel's result and inputs, by their positions. Other words
    of its arguments can be old pointers, in fields that it does not use."""
    launch = _Launch(suspect)
    return {
        offset + 8 * at: word
        for type, data, offset in zip(launch.types, launch.data, launch.offsets, strict=False)
        if type.startswith("std::array<char*, ")
        for at, word in enumerate(memoryview(data).cast("Q"))
    }


def _index(size: int, may_be_negative: bool = False) -> Bounds:
    _require(size >= 0)
    return Bounds("index", -size * may_be_negative, size - 1)


def _gather_rows(launch: _Launch) -> Iterator[Check]:
    launch.expect(9, "ind < ind_dim_size")
    _require(launch.number(3) == launch.grid[0])
    yield launch.pointed(2, launch.number(3), _index(launch.number(5), bool(launch.number(8))))


def _with_tensor_info(count: int, size: int) -> Callable[[_Launch], Iterator[Check]]:
    """index_select and index_add, which have so many arguments, with the bound at `size`."""

    def find(launch: _Launch) -> Iterator[Check]:
        launch.expect(count, r"Index < \w+DimSize")
        yield launch.tensor_info(2, _index(launch.number(size)))

    return find


def _scatter_or_gather(launch: _Launch) -> Iterator[Check]:
    """After the calculator, its closure has the pointer to the indices and their bound."""
    launch.expect(2, "idx_dim < index_size")
    kind, index = _groups(r"scatter_(fill|gather)_internal_kernel<.*?, (int|long)>::", launch.name)
    count = 2 if kind == "fill" else 3
    member = _calculator(count).size
    bounds = _index(launch.word(1, member + 8))
    yield launch.iterated(count, member, "int32" if index == "int" else "int64", bounds)


def _advanced_index(launch: _Launch) -> Iterator[Check]:
    """After the calculator, its closure has two pointers, the number of index tensors, and arrays
    of their pointers, of their bounds and of strides."""
    launch.expect(2, r"-sizes\[i\] <= index")
    pointers = _calculator(3).size + 24
    count = launch.word(1, pointers - 8)
    _require(0 < count <= MOST_DIMENSIONS)
    for member in range(pointers, pointers + 8 * count, 8):
        bounds = _index(launch.word(1, member + 8 * MOST_DIMENSIONS), may_be_negative=True)
        yield launch.iterated(3, member, "int64", bounds)


def _labels(
    count: int, labels: int, classes: int, how_many: Callable[[_Launch], int]
) -> Callable[[_Launch], Iterator[Check]]:
    """nll_loss, which has so many arguments. The last is the label that it ignores."""

    def find(launch: _Launch) -> Iterator[Check]:
        launch.expect(count, "< n_classes")
        bounds = Bounds("label", 0, launch.number(classes) - 1, launch.number(count - 1))
        yield launch.pointed(labels, how_many(launch), bounds)

    return find


def _binary_cross_entropy(launch: _Launch) -> Iterator[Check]:
    """Its last argument has the pointers to the result, the input and the target."""
    launch.expect(3, "(input|target)_val >= zero")
    [element] = _groups(r"binary_cross_entropy_out_cuda.*?\{lambda\(([\w:]+), ", launch.name)
    dtype = signatures.element_type(f"{element}*")
    _require(dtype and len(launch.data[2]) == 24)
    is_input = "input_val" in launch.condition
    member, bounds = (8, Bounds("probability", 0, 1)) if is_input else (16, Bounds("target", 0, 1))
    view = View.flat(launch.word(2, member), dtype, launch.number(0))
    yield Check(launch.offsets[2] + member, view, bounds)


_FINDERS: dict[str, Callable[[_Launch], Iterator[Check]]] = {
    "vectorized_gather_kernel": _gather_rows,
    "indexSelectSmallIndex": _with_tensor_info(7, size=6),
    "indexFuncSmallIndex": _with_tensor_info(10, size=6),
    "indexFuncLargeIndex": _with_tensor_info(11, size=7),
    "_scatter_gather_elementwise_kernel": _scatter_or_gather,
    "index_elementwise_kernel": _advanced_index,
    "nll_loss_forward_reduce_cuda_kernel_1d": _labels(8, 3, 6, lambda _: 1),
    "nll_loss_forward_reduce_cuda_kernel_2d": _labels(10, 3, 8, lambda it: it.number(6)),
    "nll_loss_forward_no_reduce_cuda_kernel": _labels(7, 2, 5, lambda it: it.number(0)),
    "nll_loss2d_forward_kernel": _labels(
        9, 3, 5, lambda it: it.number(6) * it.grid[0] // it.number(7)
    ),
    "vectorized_elementwise_kernel": _binary_cross_entropy,
}


def _calculator(count: int) -> struct.Struct:
    """For so many operands, with the padding after it."""
    return struct.Struct(f"@i{(3 + count) * MOST_DIMENSIONS}I0q")


def _groups(pattern: str, text: str) -> Sequence[str]:
    if not (found := re.search(pattern, text)):
        raise ValueError(pattern)
    return found.groups()


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("the arguments do not fit")
