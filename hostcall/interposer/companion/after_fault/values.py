"""Which memory to read for a failed launch, and the note that each summary then makes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hostcall.facts.contents import Contents
from hostcall.facts.failures import KernelFailure
from hostcall.interposer.companion.after_fault import (
    addresses,
    signatures,
    torch_checks,
)
from hostcall.interposer.companion.after_fault.address_space import AddressSpace, Known
from hostcall.interposer.companion.after_fault.addresses import Pointer
from hostcall.interposer.companion.after_fault.arguments import Arguments
from hostcall.interposer.companion.after_fault.tensors import Tensors
from hostcall.interposer.companion.fault_report import Suspect
from hostcall.postmortem.rerun.plan import Reading
from hostcall.wire.jobs import notes

_MOST_ARGUMENTS = 8


class Wanted(NamedTuple):
    """Something to read, in that block."""

    reading: Reading
    known: Known
    note: Callable[[Contents], notes.Note]


def of_arguments(
    arguments: Arguments,
    failure: KernelFailure | None,
    checks: Sequence[torch_checks.Check],
    tensors: Tensors,
) -> list[Wanted]:
    """What an assert has checked comes first."""
    launch = arguments.launch
    pointers = {
        addresses.position_of(each, launch): (each, known)
        for each in arguments.pointers
        if (known := each.meaning.known) and not (known.is_freed() and known.kind != "pooled")
        if each.member is None or addresses.was_live(each, launch)
    }

    def plain(pointer: Pointer, known: Known) -> Reading | None:
        type = arguments.slots[pointer.argument].type if pointer.member is None else None
        return tensors.reading(pointer.value, known, signatures.element_type(type))

    readings: dict[int, Reading | None] = {}
    compiled = None
    if failure and failure.kind == "assert":
        for position, view, bounds in checks:
            if position in pointers and view.span.stop <= pointers[position][1].end:
                readings[position] = reading = tensors.reading_of(view, pointers[position][1])
                reading.bounds = bounds
        given = zip(arguments.slots, launch.arguments or (), strict=False)
        scalars = {slot.name or "": signatures.scalar(slot.type, data) for slot, data in given}
        compiled = torch_checks.of_compiled(failure.message, scalars)
    for position, (pointer, known) in pointers.items():
        if position not in readings and len(readings) < _MOST_ARGUMENTS:
            readings[position] = found = plain(pointer, known)
            is_input = (arguments.slots[pointer.argument].name or "").startswith("in_ptr")
            if compiled and found and is_input and found.view.dtype in ("int32", "int64"):
                found.bounds = compiled.bounds
    reported = compiled.value if compiled else None
    return [
        Wanted(reading, pointers[at][1], functools.partial(_held, launch.number, at, reported))
        for at, reading in readings.items()
        if reading
    ]


def of_line(
    launch: Suspect, before: Sequence[Suspect], space: AddressSpace, tensors: Tensors
) -> list[Wanted]:
    """What the launches of its line have read, back to the reduction that its flag has come from.
    A temporary of that line counts only if that has reduced it."""
    found: dict[Known, Wanted] = {}
    for earlier in itertools.takewhile(lambda each: each.stack == launch.stack, reversed(before)):
        reduced = torch_checks.reduced(earlier)
        _, *read = torch_checks.operands(earlier).values() or [0]
        for address, dtype in [reduced] if reduced else ((each, None) for each in read):
            meaning = space.meaning(address, earlier)
            known, block = meaning.known, meaning.noted()
            is_input = known and (reduced or known.stack != launch.stack)
            if known and block and is_input and (reading := tensors.reading(address, known, dtype)):
                note = functools.partial(notes.Input, block, bool(reduced))
                found[known] = Wanted(reading, known, note)
        if reduced:
            break
    return [*found.values()][-notes.MAX_INPUTS :]


def _held(launch: int, position: int, reported: int | None, contents: Contents) -> notes.Held:
    """If the assert has `reported` its index, only an argument with that has been checked."""
    if contents.outliers and reported not in (None, contents.outliers.value):
        contents.outliers = None
    return notes.Held(launch, position, contents)
