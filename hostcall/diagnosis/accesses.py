"""Words for a fault's address and for a failed launch's arguments, which several rules share."""

import struct
from collections.abc import Iterator, Sequence

from hostcall.diagnosis import contents
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.accesses import PAGE_BYTES, Address, Argument, PointedBlock
from hostcall.facts.failures import KernelFailure
from hostcall.facts.run import JobFacts
from hostcall.facts.stacks import origin
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import counted, listed, place, size

_MOST_POINTERS, _MOST_SCALARS = 5, 8
_LONGEST_TYPE = 40
_VERBS = {
    "read": "read",
    "write": "wrote",
    "atomic": "made an atomic access",
    None: "accessed memory",
}
_WITH_NO_BLOCK = {
    "host": "in host memory",
    "freed": "in a block that has been freed",
    "null": "near null",
}


def add_arguments(finding: Finding, failure: KernelFailure) -> None:
    """They are private. The suspicious ones come first."""
    finding.private.arguments = failure.arguments
    pointers = [each for each in failure.arguments if each.relation]
    lines = [*map(_pointer, pointers[:_MOST_POINTERS])]
    scalars = [each for each in failure.arguments if not each.relation and each.value is not None]
    if scalars:
        lines.append("; ".join(f"{named(e)} is {_number(e)}" for e in scalars[:_MOST_SCALARS]))
    if more := len(pointers[_MOST_POINTERS:]) + len(scalars[_MOST_SCALARS:]):
        lines.append(f"and {counted(more, 'more argument')}, which --json lists")
    for each in failure.inputs:
        source = f", in {_block(each.block)}" if each.block else ""
        lines.insert(0, f"that line has read {contents.described(each.contents)}{source}")
    finding.private.evidence += lines


def add_address(finding: Finding, fault: KernelFailure) -> None:
    """Where the access went, or else why that is not known."""
    finding.private.address = fault.address
    if address := fault.address:
        at = f"{'at' if address.exact else 'in the page at'} {address.value:#x}"
        if address.space == "shared":
            at = f"at byte {address.value:,} of shared memory"
        elif address.space == "local":  # where the stack lies in that tells a user nothing
            at = "outside the thread's stack"
        block = address.block
        where = f", {_position(address, block)} a block of {size(block.bytes)}" if block else ""
        lines = [f"it {did(address)} {at}{where}, and CUDA reported {fault.message}"]
        lines += (
            f"that is {'also ' * bool(n)}{_position(address, each)} {_block(each)}"
            for n, each in enumerate(address.candidates)
        )
        finding.private.evidence[:0] = lines
    elif fault.report and not fault.report.is_read:
        finding.evidence.append(
            "the address is not known: hostcall could not read this driver's report of the fault"
        )


def add_lines_of(finding: Finding, job: JobFacts, block: PointedBlock | None) -> None:
    """Those that made the block that the verdict is about, freed it, and have its place now."""
    if block:
        for stack, role in (
            (block.stack, "the block was allocated at"),
            (block.freed_stack, "it was freed at"),
            (block.reused_stack, "its memory now belongs to a block from"),
        ):
            shown = {(each.file, each.line) for each in finding.places}
            places = place_in(stack, role, job)
            finding.places += places[:1]
            finding.places += (e for e in places[1:2] if (e.file, e.line) not in shown)


def did(address: Address) -> str:
    return _VERBS[address.access]


def named(argument: Argument, with_type: bool = False) -> str:
    """Such as ``argument 2 (`idx`)``. A long type would drown the rest."""
    known = [f"`{argument.name}`"] if argument.name else []
    if with_type and argument.type and len(argument.type) <= _LONGEST_TYPE:
        known.append(argument.type)
    whole = f"argument {argument.index}" + (f" ({', '.join(known)})" if known else "")
    return whole if argument.member is None else f"the pointer at byte {argument.member} of {whole}"


def either(arguments: Sequence[Argument]) -> str:
    return listed([*map(named, arguments)]).replace(" and ", " or ")


def _pointer(argument: Argument) -> str:
    subject = named(argument, with_type=True)
    value = argument.address
    if not value:
        return f"{subject} is null"
    if block := argument.block:
        where = f"{_within(argument.offset or 0)} {_block(block)}"
    else:
        where = _WITH_NO_BLOCK.get(argument.relation or "", "in no block that hostcall knows of")
    if argument.flaw == "misaligned":
        where += f"; it is aligned to only {counted(value & -value, 'byte')}"
    elif argument.flaw == "other_gpu" and block:
        where += f"; that is on GPU {block.device}"
    if argument.contents:
        where += f"; it holds {contents.described(argument.contents)}"
    return f"{subject} is {value:#x}, {where}"


def _position(address: Address, block: PointedBlock) -> str:
    offset = address.value - block.address
    extent = 1 if address.exact else PAGE_BYTES
    about = "" if address.exact else "at least "
    if offset >= block.bytes:
        gap = offset - block.bytes
        where = f"{about}{size(gap)} past the end of" if gap else "just past the end of"
    elif offset + extent <= 0:
        gap = -offset - extent + address.exact
        where = f"{about}{size(gap)} before the start of" if gap else "just before the start of"
    else:
        where = _within(offset) if address.exact else "in"
    return where


def _within(offset: int) -> str:
    return f"{counted(offset, 'byte')} into" if offset else "the start of"


def _block(block: PointedBlock) -> str:
    made = f"from {origin(block.stack)}"
    if block.memory == "heap":
        made = f"from {short_name(block.kernel)} at {place(block.file, block.line)}"
    elif block.owner:
        made = f"of {block.owner}"
    elif block.allocator in ("pinned", "managed"):
        made = f"of {block.allocator} memory {made}"
    where = f" at {origin(block.freed_stack)}" if block.freed_stack else ""
    return f"a block of {size(block.bytes)} {made}{f', freed{where}' * bool(block.freed)}"


def _number(argument: Argument) -> str:
    """Four bytes of no known type may as well be a float."""
    value = argument.value
    if not argument.type and isinstance(value, int) and 1 << 28 <= abs(value) < 1 << 31:
        [real] = struct.unpack("<f", struct.pack("<i", value))
        if 1e-12 < abs(real) < 1e12:
            return f"{value} ({real:.6g} as a float)"
    return str(value)


def flawed(fault: KernelFailure, *flaws: str) -> Iterator[Argument]:
    """The arguments with such a flaw that the fault's address bears out. With no address, all."""
    is_located = bool(fault.address)
    return (e for e in fault.arguments if e.flaw in flaws and (e.accessed or not is_located))
