"""The PTX pass's counterpart for the CPU backend, over the host compiler's assembly."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hostcall.instrument.sites import SiteTable, unescape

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


def functions(assembly: str) -> set[str]:
    return set(re.findall(r"^\s+\.type\s+(\w+),\s*[@%]function", assembly, re.M))


def variables(assembly: str) -> dict[str, int]:
    """Their sizes."""
    return {
        name: int(size)
        for name, size in re.findall(r"^\s+\.size\s+(\w+),\s*(\d+)$", assembly, re.M)
    }


def kernels(assembly: str) -> list[str]:
    """What a kernel defines inside itself, whose symbol begins _ZZ, has its visibility too."""
    defined = functions(assembly)
    protected = re.findall(r"^\s+\.protected\s+(?!_ZZ)(\w+)", assembly, re.M)
    return [symbol for symbol in protected if symbol in defined]


def instrument(assembly: str, symbols: Sequence[str]) -> tuple[str, str, SiteTable]:
    """Gives each call a function of its own. Returns the assembly, the source of those functions,
    and the table, in which each site has an entry for each of the kernels in `symbols`."""
    table, stubs, lines = SiteTable(), {}, []
    files: dict[str, str] = {}
    place: tuple[str | None, int | None] = (None, None)
    for line in assembly.split("\n"):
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
                    site = table.add(service or macro, symbols or [None], *place)
                    stubs[site] = f"{macro}({service and service + ', '}{site})\n"
                    line = f"{found[1]}__hostcall_site_{site}"
        lines.append(line)
    return "\n".join(lines), '#include "hostcall/cpu/sites.h"\n' + "".join(stubs.values()), table
