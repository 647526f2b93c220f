"""Core dumps in the driver's format, around real cubins, for the fake driver to give."""

import io
import struct
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from fake_driver.paths import IMAGES

ENTRY = 0x7F00_0000_0000
STORE, BARRIER = 0x986, 0xB1D  # opcodes
ILLEGAL_ADDRESS, ASSERT = 14, 12
CURRENT = int.from_bytes(b"context?", "little")  # for the handle that the fake driver fills in


class Warp(NamedTuple):
    block: int
    thread: int
    address: int
    exception: int = 0
    trapped: bool = False
    device: int = 0


def loaded(name="nvcc13-lines.cubin"):
    """The cubin as the driver has it once `first` is loaded, and that kernel's code."""
    data = bytearray((IMAGES / name).read_bytes())
    file = ELFFile(io.BytesIO(bytes(data)))
    symbols = file.get_section_by_name(".symtab")
    [index] = [at for at, symbol in enumerate(symbols.iter_symbols()) if symbol.name == "first"]
    struct.pack_into("<Q", data, symbols["sh_offset"] + 24 * index + 8, ENTRY)
    header = file["e_shoff"] + 64 * file.get_section_index(".text.first")
    struct.pack_into("<Q", data, header + 16, ENTRY)
    if lines := file.get_section_by_name(".debug_line"):
        for relocation in file.get_section_by_name(".rela.debug_line").iter_relocations():
            struct.pack_into("<Q", data, lines["sh_offset"] + relocation["r_offset"], ENTRY)
    return bytes(data), file.get_section_by_name(".text.first").data()


def address_of(opcode):
    codes = [word & 0xFFF for [word] in struct.iter_unpack("<H14x", loaded()[1])]
    return ENTRY + 16 * codes.index(opcode)


def dump_of(
    *warps,
    ended_at=None,
    image="nvcc13-lines.cubin",
    blocks=4,
    threads=128,
    contexts=(CURRENT,),
):
    """`ended_at` is the address of a stray store whose warp has ended. Each device has one of
    the `contexts`, whose grid has the same id, and one more block than the one before."""
    headers, content = [bytes(64)], bytearray(64)

    def add(kind, rows, size, link=0, info=0):
        data = b"".join(row.ljust(size, b"\0") for row in rows)
        fields = (0, 0x80000000 + kind, 0, 0, len(content), len(data), link, info, 0, size)
        headers.append(struct.pack("<IIQQQQIIQQ", *fields))
        content.extend(data)
        return len(headers) - 1

    devices, tables = add(9, [b""] * len(contexts), 88), []
    for device, context in enumerate(contexts):
        its = add(10, [struct.pack("<Q", context)], 40, devices, device)
        add(7, [loaded(image)[0]], 0, add(16, [b""], 8, its))
        grid = struct.pack("<2Q8xQ40x6I", 9, context, ENTRY, blocks + device, 1, 1, threads, 1, 1)
        own = [warp for warp in warps if warp.device == device]
        add(12, [grid] * bool(own), 136, devices, device)
        ended = struct.pack("<8xIIQ", ILLEGAL_ADDRESS, 1, ended_at) if ended_at else b""
        sms = add(11, [ended], 48, devices, device)
        table = add(13, [struct.pack("<Q3I", 9, warp.block, 0, 0) for warp in own], 56, sms)
        tables += [(table, row, warp) for row, warp in enumerate(own)]
    for table, row, warp in tables:
        lane, failed = warp.thread % 32, bool(warp.exception)
        state = struct.pack("<Q8xIII", warp.address * failed, 1 << lane, warp.trapped, failed)
        past = warp.address + 16 * (failed or warp.trapped)
        thread = struct.pack("<Q8x5I", past, lane, warp.thread, 0, 0, warp.exception)
        add(15, [thread], 56, add(14, [state], 64, table, row))
    start = (b"\x7fELF\2\1\1", 4, 190, len(content), 64, len(headers), 0)
    struct.pack_into("<16sHH20xQ10xHHH", content, 0, *start)
    return bytes(content) + b"".join(headers)
