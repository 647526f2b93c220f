"""Whether another stream has used an argument's memory while the failed launch still needed it."""

from collections.abc import Iterator, Sequence

from hostcall.interposer.companion.after_fault import addresses
from hostcall.interposer.companion.after_fault.address_space import AddressSpace
from hostcall.interposer.companion.after_fault.arguments import Arguments
from hostcall.interposer.companion.fault_report import Suspect
from hostcall.wire.jobs import notes


def find(
    arguments: Arguments, finished: Sequence[Suspect], space: AddressSpace
) -> Iterator[notes.Overtaken]:
    """A pool gives a freed block out again at once, and counts on its stream's order. So it is a
    race if a later launch has had a newer block in that place, and has finished first.
    `finished` are in the order in which they were made."""
    launch = arguments.launch
    later = [each for each in finished if each.number > launch.number]
    for pointer in arguments.pointers if later else ():
        known = pointer.meaning.known
        if not (known and known.is_freed() and addresses.was_live(pointer, launch)):
            continue
        span = range(known.start, known.end)
        newer = [each for each in space.overlapping(span) if each.block.time > launch.time]
        starts = {each.start for each in newer}
        for other in later:
            given = addresses.pointers_of(other, space, starts.__contains__)
            users = (e.meaning for e in given if addresses.was_live(e, other))
            if successor := next((each for each in users if each.known in newer), None):
                position = launch.offsets[pointer.argument] + (pointer.member or 0)
                freed, taken = pointer.meaning._replace(relation="freed").noted(), successor.noted()
                assert freed and taken
                yield notes.Overtaken(launch.number, position, other.number, freed, taken)
                return
