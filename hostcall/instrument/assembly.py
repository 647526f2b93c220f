"""The PTX pass's counterpart for the CPU backend, over the host compiler's assembly."""

from __future__ import annotations

import collections
import functools
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from hostcall.instrument import call_graph
from hostcall.instrument.sites import SiteTable, unescape
from hostcall.wire.jobs.notes import MAX_SITES

# A library function, and the macro of cpu/sites.h that stands in for it.
_MACROS = {
    "printf": "HOSTCALL_PRINTF",
    "__hostcall_printf_alone": "HOSTCALL_PRINTF_ALONE",
    "__assert_fail": "HOSTCALL_ASSERT",
    r"malloc|_Zn[wa]m(?:RKSt9nothrow_t)?": "HOSTCALL_MALLOC",
    r"_Zn[wa]mSt11align_val_t\w*": "HOSTCALL_ALIGNED_MALLOC",
    r"free|_Zd[la]Pv\w*": "HOSTCALL_FREE",
    r"__hc_\w+": "HOSTCALL_SERVICE",
}
_CALL = re.compile(r"(\s+(?:callq?|bl)\s+)(\w+)(?:@PLT)?\s*(?:#.*|//.*)?")
_FILE = re.compile(r'\s+\.file\s+(\d+)\s+(?:"(?:[^"\\]|\\.)*"\s+)?"((?:[^"\\]|\\.)*)"')
_INLINED = re.compile(r"/include/hostcall/|^/usr/(include|lib)/")  # the caller's line comes before
_ANNOUNCED = re.compile(r"\s*/\* hostcall line (\d+) \*/")  # see hc/services.h
_LOC = re.compile(r"\s+\.loc\s+(\d+)\s+(\d+)")


class _Call(NamedTuple):
    """A call in the source, of which the assembly may have many copies."""

    macro: str
    service: str
    file: str | None
    line: int | None


def functions(assembly: str) -> set[str]:
    return set(re.findall(r"^\s+\.type\s+(\w+),\s*[@%]function", assembly, re.M))


def variables(assembly: str) -> dict[str, int]:
    """The size of each, by its symbol."""
    return {
        name: int(size)
        for name, size in re.findall(r"^\s+\.size\s+(\w+),\s*(\d+)$", assembly, re.M)
    }


def kernels(assembly: str) -> list[str]:
    """The kernels' symbols, found by the visibility that cpu/prelude.h gives `__global__`."""
    defined = functions(assembly)
    # What a kernel defines inside itself, whose symbol begins _ZZ, has its visibility too.
    protected = re.findall(r"^\s+\.protected\s+(?!_ZZ)(\w+)", assembly, re.M)
    return [symbol for symbol in protected if symbol in defined]


def instrument(assembly: str, symbols: Sequence[str]) -> tuple[str, str, SiteTable]:
    """Gives each call a function of its own. Returns the assembly, the source of those functions,
    and the table, in which each call has an entry for each kernel in `symbols` that may make it."""
    graph = call_graph.CallGraph()
    numbers: dict[_Call, int] = {}
    callers: dict[_Call, set[str]] = collections.defaultdict(set)
    files: dict[str, str] = {}
    place: tuple[str | None, int | None] = (None, None)
    lines = []
    for line in assembly.split("\n"):
        graph.add(line)
        if found := _FILE.match(line):
            files[found[1]] = unescape(found[2]).removeprefix("./")
        elif found := _LOC.match(line):
            if not _INLINED.search(files.get(found[1], "")):
                place = (files.get(found[1]), int(found[2]))
        elif found := _ANNOUNCED.match(line):
            place = (place[0], int(found[1]))
        elif found := _CALL.fullmatch(line):
            for pattern, macro in _MACROS.items():
                if re.fullmatch(pattern, found[2]):
                    service = found[2].removeprefix("__hc_") if found[2].startswith("__hc_") else ""
                    call = _Call(macro, service, *place)
                    callers[call].add(graph.function)
                    line = f"{found[1]}__hostcall_site_{numbers.setdefault(call, len(numbers))}"
        lines.append(line)
    stubs, table = _stubs(numbers, _owners(callers, graph, symbols), symbols)
    return "\n".join(lines), stubs, table


def _owners(
    callers: dict[_Call, set[str]], graph: call_graph.CallGraph, symbols: Sequence[str]
) -> dict[_Call, list[int | None]]:
    """For each call, the indices of the kernels that get an entry. A last None is for any other."""

    def kernels_of_calls(*, any_pointer: bool) -> dict[_Call, int]:
        reach = graph.kernels_of(symbols, any_pointer=any_pointer)
        return {
            call: functools.reduce(operator.or_, (reach.get(name, 0) for name in names))
            for call, names in callers.items()
        }

    possible = kernels_of_calls(any_pointer=True)
    if sum(kernels.bit_count() or 1 for kernels in possible.values()) <= MAX_SITES:
        return {call: [*call_graph.members(each)] or [None] for call, each in possible.items()}

    # The calls that the most kernels share go without names, and other modules keep some room.
    likely = kernels_of_calls(any_pointer=False)
    room = (MAX_SITES - len(callers)) // 2
    owners: dict[_Call, list[int | None]] = {}
    for call in sorted(callers, key=lambda call: likely[call].bit_count()):
        others = [None] if likely[call] != possible[call] or not likely[call] else []
        further = likely[call].bit_count() + len(others) - 1
        if further <= room:
            owners[call] = [*call_graph.members(likely[call]), *others]
            room -= further
        else:
            owners[call] = [None]
    return owners


def _stubs(
    numbers: dict[_Call, int], owners: dict[_Call, list[int | None]], symbols: Sequence[str]
) -> tuple[str, SiteTable]:
    table = SiteTable()
    stubs = ['#include "hostcall/cpu/sites.h"']
    indices: list[int] = []
    for call, number in numbers.items():
        names = [None if index is None else symbols[index] for index in owners[call]]
        first = table.add(call.service or call.macro, names, call.file, call.line)
        indices += (index or 0 for index in owners[call])
        site = first | (len(names) - 1) << 16  # see site_id in cpu/runtime.cpp
        stubs.append(f"{call.macro}({call.service and call.service + ', '}{number}, {site}u)")
    stubs.append(f"const unsigned hostcall::cpu::site_kernels[] = {{{str([*indices, 0])[1:-1]}}};")
    return "\n".join(stubs) + "\n", table
