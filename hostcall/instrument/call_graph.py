"""Which kernels may run each function of the host compiler's assembly.

A set of kernels is an integer, with a bit for each.
"""

import collections
import re
from collections.abc import Sequence

_SYMBOL = re.compile(r"(?:\.L(?=[\w.]+\$local))?([\w.]+)")  # Clang gives functions a second label
_LABEL = re.compile(r"([\w.$]+):")
_ALIAS = re.compile(r"\s*(?:\.set\s+([\w.$]+)\s*,|([\w.$]+)\s*=)(.*)")
_FUNCTION = re.compile(r"\s+\.type\s+([\w.$]+),\s*[@%]function")
_SECTIONS = (".section", ".text", ".data", ".bss")
_ADDRESSES = (".quad", ".xword")
_CALLS = ("call", "callq", "bl")
_POINTER = "*"  # the callee of every call through a pointer
_KERNEL_TABLE = "__hostcall_kernels"  # only launches go through it


class CallGraph:
    """Which functions call or take the address of which. It is given the assembly line by line."""

    def __init__(self) -> None:
        self.function = ""  # the one that the last line belongs to
        self._label = ""
        self._in_debug_section = False  # which has the address of every kernel
        self._mentions: dict[str, set[str]] = collections.defaultdict(set)
        self._address_taken: set[str] = set()

    def add(self, line: str) -> None:
        word, *rest = line.split(None, 1) or ["#"]
        operands = "".join(rest)
        if word in _SECTIONS:
            self._in_debug_section = operands.startswith(".debug")
        if self._in_debug_section or word == ".loc" or word.startswith(("#", "/")):
            return
        if found := _LABEL.match(line):
            self._label = found[1]
        elif word in _ADDRESSES:
            if self._label != _KERNEL_TABLE:
                self._takes_addresses(self._label, operands)
        elif found := _FUNCTION.match(line):
            self.function = found[1]
        elif found := _ALIAS.match(line):
            self._mentions[found[1] or found[2]].update(_SYMBOL.findall(found[3]))
        elif word == "blr" or (word in _CALLS and operands.startswith("*")):
            self._mentions[self.function].update([_POINTER, *_SYMBOL.findall(operands)])
        elif word in _CALLS:
            self._mentions[self.function].update(_SYMBOL.findall(operands))
        elif not word.startswith("."):
            self._takes_addresses(self.function, operands)

    def kernels_of(self, kernels: Sequence[str], *, any_pointer: bool) -> dict[str, int]:
        """By function, the kernels that call it or take its address, directly or not. With
        `any_pointer`, also those that could be handed its address, as in another's object."""
        edges = dict(self._mentions)
        edges[_POINTER] = self._address_taken if any_pointer else set()
        edges = {name: {each for each in named if each in edges} for name, named in edges.items()}
        order = _callers_first(edges, kernels)
        reach = dict.fromkeys(order, 0) | {name: 1 << bit for bit, name in enumerate(kernels)}
        growing = True
        while growing:  # a further round is needed only for recursion
            growing = False
            for name in order:
                for callee in edges.get(name, ()):
                    if reach[name] & ~reach[callee]:
                        reach[callee] |= reach[name]
                        growing = True
        return reach

    def _takes_addresses(self, owner: str, operands: str) -> None:
        symbols = _SYMBOL.findall(operands)
        self._mentions[owner].update(symbols)
        self._address_taken.update(symbols)


def members(kernels: int) -> list[int]:
    """The indices in a set of kernels, in order."""
    found = []
    while kernels:
        found.append(kernels.bit_length() - 1)
        kernels ^= 1 << found[-1]
    return found[::-1]


def _callers_first(edges: dict[str, set[str]], roots: Sequence[str]) -> list[str]:
    """What the roots reach, in reverse postorder."""
    order = []
    seen = set()
    path = [("", iter(roots))]
    while path:
        name = next((name for name in path[-1][1] if name not in seen), None)
        if name is None:
            order.append(path.pop()[0])
        else:
            seen.add(name)
            path.append((name, iter(edges.get(name, ()))))
    return order[-2::-1]
