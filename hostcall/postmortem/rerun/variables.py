"""An image's `__device__` and `__constant__` variables. They cannot be read after a fault, so a
kernel that is run again finds them as they were built."""

import re

from hostcall.instrument import elf
from hostcall.instrument.elf import Elf

_SECTIONS = (b".nv.global", b".nv.global.init", b".nv.constant3")
_IN_PTX = re.compile(rb"(?m)^\s*(?:\.\w+\s+)?\.(?:global|const)\s[^;=\[]*?([\w$]+)\s*[;=\[]")
# What compilers and CUDA's headers add, and nothing writes: strings, tables and empty tags.
_CONSTANT = re.compile(
    rb"^(\$|_?\$_|__|assert(Message|File|Func)_|printf(Format|Prefix)_|precalc_xorwow_|mrg32k3a)"
    rb"|6thrust|4cuda3std|3cub\d|4cute|3std6ignore|NumbaEnv|^_ZN\d+__nv_"
)


def changeable(code: bytes) -> list[bytes]:
    """The names of those that a program may have written, in a cubin or PTX. Raises BadImage."""
    if code.startswith(elf.MAGIC):
        file = Elf(code)
        sections = (file.named(n, type) for n in _SECTIONS for type in (elf.PROGBITS, elf.NOBITS))
        numbers = {each.number for each in sections if each}
        names = [file.name_of(s) for s in file.symbols if s.section in numbers and s.size]
    else:
        names = _IN_PTX.findall(code)
    return [name for name in names if not _CONSTANT.search(name)]
