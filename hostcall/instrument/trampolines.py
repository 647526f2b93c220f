"""Sending a precompiled cubin's printf, assert, malloc and free through *trampolines*.

The driver tells a cubin where those four are by relocations. We point each at a few instructions in
a new variable, which jump to CUDA's original by a new slot in the module's constant bank: the
driver crashes if asked to put that address in a variable. Every context gets its own copy of a
variable, so the image is good in all of them, and behaves as before until a job *connects* one
context's copy by writing other instructions there. Those call precompiled.cu, with two more
arguments: the return address, and the table that follows the trampolines.

The return address names the kernel. Each function ends in padding, whose last instruction never
runs and becomes a *tag* with the function's place in that table, where the job writes its site.
"""

import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from hostcall._native import CONSTANTS, ENUMS
from hostcall.instrument import capsule, elf
from hostcall.instrument.cubin import Cubin
from hostcall.instrument.elf import BadImage, Section, Symbol
from hostcall.wire.layouts.headers import struct_of

VARIABLE = "__hostcall_trampolines"
SERVICES = tuple(name.encode() for name in ENUMS["Trampoline"])
ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
STACK_BYTES = 736  # that precompiled.cu may use
TRAMPOLINE_BYTES = 128
TABLE_OFFSET = TRAMPOLINE_BYTES * len(SERVICES)

_DYNAMIC_PARALLELISM = re.compile(rb"(?i)cnp|cdp|cudaLaunchDevice")
_KEY_BYTES = 16
_SECTION_SYMBOL = 3
_GLOBAL_OBJECT = 0x10 | elf.OBJECT
_CODE, _CONSTANTS, _VARIABLES, _LINKS_A_SECTION = 4, 2, 3, 0x40  # flags of sections
_ADDRESS = 2  # R_CUDA_64
_BANK, _BANK_BYTES = b".nv.constant4", 1 << 15  # as far as an instruction reaches

# These instructions are the same in all of ARCHITECTURES. Each lets the next wait until it is done.
_INSTRUCTION = struct.Struct("<HBBIQ")
_NOP = _INSTRUCTION.pack(0x7918, 0, 0, 0, 0x000FC00000000000)
# CALL.ABS.NOINC leaves the return address alone. R14 and R15 are scratch, and hold no argument.
_CALL_FLAGS = 0x000FEA0003C00000
_TAG = struct_of("Tag", ("magic", "place", "control"))
_NOP_CONTROL = _TAG.unpack(_NOP)[-1]


def _set(register: int, value: int) -> bytes:
    return _INSTRUCTION.pack(0x7802, register, 0, value, 0x000FDE0000000F00)  # MOV R, value


def _copy(register: int, source: int) -> bytes:
    return _INSTRUCTION.pack(0x7202, register, 0, source, 0x000FDE0000000F00)  # MOV R, R


def _set_pair(register: int, value: int) -> bytes:
    return _set(register, value & 0xFFFFFFFF) + _set(register + 1, value >> 32)


def _jump_by_slot(offset: int) -> bytes:
    load = _INSTRUCTION.pack(0x7B82, 14, 0xFF, 1 << 24 | offset << 6, 0x000E240000000A00)
    after_the_load = 1 << 52
    # LDC.64 R14, c[4][offset], and a call of R14
    return load + _INSTRUCTION.pack(0x7343, 0, 14, 0, _CALL_FLAGS | after_the_load)


def _jump(address: int, architecture: int) -> bytes:
    words = address >> 2
    operand = (words & 0xFF) << 16 | words >> 8 << 34 if architecture >= 90 else words << 34
    return (0x7943 | operand | _CALL_FLAGS << 64).to_bytes(len(_NOP), "little")


@dataclass(frozen=True)
class Patched:
    """What a job must know of an image that has trampolines."""

    key: bytes  # which tells it from other images, and ends each trampoline
    architecture: int
    services: frozenset[bytes]  # that it imports
    places: Mapping[bytes, int]  # in the table, by kernel. Functions of their own are at zero.

    @property
    def allocates(self) -> bool:
        return bool(self.services - {b"vprintf", b"__assertfail"})

    def require_fit(self, gpu: int) -> None:
        """Code for another GPU of its family may need the capsule, which it has lost."""
        if self.architecture >= capsule.FIRST_ARCHITECTURE and self.architecture != gpu:
            raise BadImage(f"its code is for sm_{self.architecture}, and the GPU is sm_{gpu}")


class FreeTrampoline(NamedTuple):
    """The trampoline of free, for the preloaded library to connect where no job can."""

    code: bytes
    offset: int  # in the variable
    table: int  # likewise
    low: int  # where in the code each half of the table's address goes
    high: int


def require(architecture: int) -> None:
    if architecture not in ARCHITECTURES:
        raise BadImage(f"precompiled code for sm_{architecture} cannot be instrumented")


def key_of(variable: bytes) -> bytes:
    return variable[TRAMPOLINE_BYTES - _KEY_BYTES : TRAMPOLINE_BYTES]


def add(code: bytes) -> tuple[bytes, Patched] | None:
    """The cubin with trampolines, or None if it needs none. Raises BadImage."""
    try:
        return _add(Cubin(capsule.removed(code)), xxhash.xxh3_128_digest(code))
    except (LookupError, ValueError, struct.error):
        raise BadImage("it is damaged") from None


def connected(
    entries: tuple[int, ...], variable: int, patched: Patched, unknown_site: int
) -> bytes:
    """What a job writes at `variable`. `entries` are the addresses of precompiled.cu's
    functions."""
    trampolines = (
        _trampoline(entry, variable + TABLE_OFFSET, patched.architecture) for entry in entries
    )
    return _variable(trampolines, patched.key, unknown_site, len(patched.places))


def free_trampoline(entries: tuple[int, ...], architecture: int) -> FreeTrampoline:
    index = SERVICES.index(b"free")
    code = _trampoline(entries[index], int.from_bytes(b"low_high", "little"), architecture)
    return FreeTrampoline(
        code, TRAMPOLINE_BYTES * index, TABLE_OFFSET, code.find(b"low_"), code.find(b"high")
    )


def _trampoline(entry: int, table: int, architecture: int) -> bytes:
    return _copy(12, 20) + _copy(13, 21) + _set_pair(14, table) + _jump(entry, architecture)


def _variable(trampolines: Iterable[bytes], key: bytes, site: int, kernels: int) -> bytes:
    code = b"".join(
        (trampoline + _NOP * 8)[: TRAMPOLINE_BYTES - _KEY_BYTES] + key for trampoline in trampolines
    )
    return code + site.to_bytes(2, "little") * (kernels + 1)


def _add(image: Cubin, key: bytes) -> tuple[bytes, Patched] | None:
    imported = {
        index: image.name_of(symbol)
        for index, symbol in enumerate(image.symbols)
        if not symbol.section and symbol.is_function
    }
    services = {index: name for index, name in imported.items() if name in SERVICES}
    if not services:
        return None
    require(image.architecture)
    if any(map(_DYNAMIC_PARALLELISM.search, imported.values())):
        raise BadImage("it launches kernels from the device")

    places = _tag_functions(image)
    _enlarge_stacks(image)
    bank, first_slot = _add_slots(image)
    slots = {name: first_slot + 8 * at for at, name in enumerate(SERVICES)}
    unconnected = map(_jump_by_slot, slots.values())
    variables = _add_variable(image, _variable(unconnected, key, 0, len(places)))
    _redirect(
        image, {index: SERVICES.index(name) * TRAMPOLINE_BYTES for index, name in services.items()}
    )
    _relocate(image, bank, [(slots[name], _ADDRESS, index, 0) for index, name in services.items()])
    patched = Patched(key, image.architecture, frozenset(services.values()), places)
    return image.finish(variables), patched


def _tag_functions(image: Cubin) -> dict[bytes, int]:
    kernels = {symbol.section: symbol for symbol in image.symbols if symbol.is_kernel}
    places: dict[bytes, int] = {}
    for section in image.sections:
        if not section.flags & _CODE or not section.size:
            continue
        last = section.offset + section.size - len(_NOP)
        ending = image.data[last : last + len(_NOP)]
        if section.size % 128 or section.alignment % 128 or not _is_padding(bytes(ending)):
            raise BadImage("a function of it does not end as hostcall expects")
        place = 0
        if kernel := kernels.get(section.number):
            place = places.setdefault(image.name_of(kernel), len(places) + 1)
        _TAG.pack_into(image.data, last, CONSTANTS["tag_magic"], place, _NOP_CONTROL)
    return places


def _is_padding(instruction: bytes) -> bool:
    """A NOP, or the branch to itself that follows a function's last exit before sm_80."""
    return instruction == _NOP or instruction[:8] == struct.pack("<Ii", 0x7947, -16)


def _enlarge_stacks(image: Cubin) -> None:
    if not image.named(b".nv.info", elf.INFO):
        raise BadImage("it does not describe its kernels")
    for position in image.attributes(elf.STACK_SIZE):
        [size] = struct.unpack_from("<I", image.data, position + 4)
        if size < 2**31:  # else it is unknown, and the kernel has the context's whole stack
            struct.pack_into("<I", image.data, position + 4, size + STACK_BYTES)


def _add_slots(image: Cubin) -> tuple[int, int]:
    """One for each service. Returns their section, and the offset of the first."""
    if not (bank := image.named(_BANK)):
        bank = image.add_section(_BANK, Section(0, elf.PROGBITS, _CONSTANTS, 0, 0, 0, 0, 0, 8, 0))
        image.add_symbol(_BANK, Symbol(0, _SECTION_SYMBOL, 0, bank.number, 0, 0))
    first = image.append(bank, bytes(8 * len(SERVICES)), 8)
    if bank.size > _BANK_BYTES:
        raise BadImage("its constant bank is full")
    return bank.number, first


def _add_variable(image: Cubin, content: bytes) -> Section:
    """As the last symbol. Returns the section that holds it."""
    empty = Section(0, elf.PROGBITS, _VARIABLES, 0, 0, 0, 0, 0, 1, 0)
    section = image.named(b".nv.global.init") or image.add_section(b".nv.global.init", empty)
    start = image.append(section, content, TRAMPOLINE_BYTES)
    symbol = Symbol(0, _GLOBAL_OBJECT, 0, section.number, start, len(content))
    image.add_symbol(VARIABLE.encode(), symbol)
    return section


def _redirect(image: Cubin, trampolines: Mapping[int, int]) -> None:
    """`trampolines` has the offset in the variable for each service's symbol."""
    ours = len(image.symbols) - 1
    for section in list(image.sections):
        if not (form := elf.RELOCATIONS.get(section.type)):
            continue
        records = [*form.iter_unpack(image.content(section))]
        if moved := [fields for fields in records if fields[2] in trampolines]:
            kept = b"".join(
                form.pack(*fields) for fields in records if fields[2] not in trampolines
            )
            image.data[section.offset : section.offset + len(kept)] = kept
            section.size = len(kept)
            _relocate(
                image, section.info, [(at, k, ours, trampolines[s]) for at, k, s, *_ in moved]
            )


def _relocate(image: Cubin, target: int, records: list[tuple[int, int, int, int]]) -> None:
    """Adds relocations to a section: an offset, a kind, a symbol and what to add to it."""
    form = elf.RELOCATIONS[elf.RELA]
    table = next((s for s in image.sections if s.type == elf.RELA and s.info == target), None)
    if table is None:
        symbols = image.symbol_table.number
        table = Section(0, elf.RELA, _LINKS_A_SECTION, 0, 0, 0, symbols, target, 8, form.size)
        image.add_section(b".rela" + image.string(image.names, image[target].name), table)
    image.append(table, b"".join(form.pack(*fields) for fields in records))
