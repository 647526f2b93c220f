"""A launch's bytes as arguments: scalars by value, and pointers with their blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from hostcall.facts.accesses import MOST_CHARACTERS, Argument, Flaw
from hostcall.interposer.companion.after_fault import addresses, signatures
from hostcall.interposer.companion.after_fault.address_space import (
    NEAR_NULL,
    UNLIKE_A_COUNT,
    AddressSpace,
)
from hostcall.interposer.companion.after_fault.addresses import Location, Pointer
from hostcall.interposer.companion.after_fault.signatures import Slot
from hostcall.interposer.companion.fault_report import Access, Suspect
from hostcall.wire.jobs import notes
from hostcall.wording.kernel_names import short_name

_ADDRESSES = range(NEAR_NULL, 1 << 57)
_MOST_IN_STRUCT = 16
_FLAWS: dict[str, Flaw] = {"host": "host", "freed": "freed"}
_FLAWS_IF_ACCESSED: dict[str, Flaw] = {"null": "null", "unknown": "stray"}


class Arguments:
    """Of one launch."""

    def __init__(self, launch: Suspect, slots: Sequence[Slot], space: AddressSpace) -> None:
        self.launch = launch
        self.slots = slots
        self._space = space
        words = addresses.pointers_of(launch, space, lambda _: True)
        self.pointers = [each for each in words if self._may_be_pointer(each)]

    def noted(self, access: Access | None, location: Location | None) -> list[notes.Given]:
        """The suspicious ones come first, and the others in their order."""
        found = []
        given = zip(self.slots, self.launch.arguments or (), self.launch.offsets, strict=False)
        for place, (slot, data, position) in enumerate(given):
            type = slot.type and short_name(slot.type)[:MOST_CHARACTERS]
            name = slot.name if len(slot.name or "") <= MOST_CHARACTERS else None
            whole = Argument(index=slot.index, name=name, type=type, position=position)
            pointers = [*self._pointers_in(place, whole, access, location)]
            pointers.sort(key=_suspicion)
            whole.value = _value(slot, data)
            found += pointers[:_MOST_IN_STRUCT] or [notes.Given(self.launch.number, whole)]
        return sorted(found, key=_suspicion)[: notes.MAX_ARGUMENTS]

    def _may_be_pointer(self, word: Pointer) -> bool:
        if word.argument >= len(self.slots):
            return False
        slot = self.slots[word.argument]
        is_float = isinstance(signatures.scalar(slot.type, bytes(8)), float)
        return slot.is_pointer or (word.value in _ADDRESSES and not is_float)

    def _pointers_in(
        self, place: int, whole: Argument, access: Access | None, location: Location | None
    ) -> Iterator[notes.Given]:
        slot = self.slots[place]
        for each in (each for each in self.pointers if each.argument == place):
            is_accessed = bool(location and each in location.through)
            meaning, known = each.meaning, each.meaning.known
            if location and is_accessed and known and location.meaning.known == known:
                meaning = location.meaning if location.meaning.relation == "freed" else meaning
            was_live = addresses.was_live(each, self.launch)
            if is_accessed or was_live or _is_meant_as_pointer(each, slot):
                argument = msgspec.structs.replace(
                    whole,
                    value=each.value,
                    relation=meaning.relation,
                    offset=each.value - known.start if known else None,
                    flaw=self._flaw(each._replace(meaning=meaning), slot, access, is_accessed),
                    accessed=is_accessed,
                    member=each.member,
                    position=whole.position + (each.member or 0),
                )
                yield notes.Given(self.launch.number, argument, meaning.noted())

    def _flaw(
        self, pointer: Pointer, slot: Slot, access: Access | None, is_accessed: bool
    ) -> Flaw | None:
        relation, known, _ = pointer.meaning
        if access and access.violation == "misaligned":
            has_address = access.address is not None and access.is_exact
            is_odd = not has_address and known and pointer.value % signatures.WIDEST_ACCESS
            if is_odd or addresses.shares_misalignment(pointer, access):
                return "misaligned"
        if flaw := _FLAWS.get(relation) or (is_accessed and _FLAWS_IF_ACCESSED.get(relation)):
            return flaw
        if known and self._space.is_on_another_gpu(known):
            return "other_gpu"
        is_off = slot.is_pointer and known and pointer.value % signatures.alignment(slot.type)
        return "misaligned" if is_off else None


def _is_meant_as_pointer(word: Pointer, slot: Slot) -> bool:
    """A struct's padding and unused fields hold what was on the host's stack, old addresses too."""
    is_untyped = not slot.type and word.member is None
    is_mapped = word.meaning.relation != "unknown"
    return slot.is_pointer or (is_untyped and is_mapped and word.value >= UNLIKE_A_COUNT)


def _value(slot: Slot, data: bytes) -> Any:
    """With no type, a word is given as an integer. Nothing is given of a struct's bytes."""
    value = signatures.scalar(slot.type, data)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # which JSON has no number for
    if value is None and len(data) in (1, 2, 4, 8) and not slot.type:
        return int.from_bytes(data, "little", signed=True)
    return value


def _suspicion(given: notes.Given) -> tuple[bool, bool, bool]:
    argument = given.argument
    return not (argument.flaw and argument.accessed), not argument.flaw, not argument.accessed
