"""Whether another stream has used an argument's memory while the failed launch still needed it."""

from collections.abc import Iterator, Sequence

from hostcall.interposer.companion.after_fault import addresses, torch_checks
from hostcall.interposer.companion.after_fault.address_space import AddressSpace
from hostcall.interposer.companion.after_fault.addresses import Pointer
from hostcall.interposer.companion.after_fault.arguments import Arguments
from hostcall.interposer.companion.fault_report import Suspect
from hostcall.wire.jobs import notes


def find(
    arguments: Arguments,
    checks: Sequence[torch_checks.Check],
    finished: Sequence[Suspect],
    space: AddressSpace,
) -> Iterator[notes.Overtaken]:
    """A pool gives a freed block out again at once, and counts on its stream's order. So it is a
    race if a later launch has had a newer block in that place, and has finished first.
    `finished` are in the order in which they were made. `checks` are those of its assert, if any.

    A struct can have old pointers in its padding, so its words count only if more speaks for them.
    """
    launch = arguments.launch
    later = [each for each in finished if each.number > launch.number]
    sure = {*(each.position for each in checks), *torch_checks.operands(launch)}
    for pointer in arguments.pointers if later else ():
        known, position = pointer.meaning.known, addresses.position_of(pointer, launch)
        if pointer.member is not None and position not in sure:
            continue
        if not (known and known.is_freed() and addresses.was_live(pointer, launch)):
            continue
        span = range(known.start, known.end)
        newer = [each for each in space.overlapping(span) if each.block.time > launch.time]
        starts = {each.start for each in newer}
        for other in later:
            given = addresses.pointers_of(other, space, starts.__contains__)
            users = (each.meaning for each in given if _is_used(each, other))
            if successor := next((each for each in users if each.known in newer), None):
                freed, taken = pointer.meaning._replace(relation="freed").noted(), successor.noted()
                assert freed and taken
                yield notes.Overtaken(launch.number, position, other.number, freed, taken)
                return


def _is_used(pointer: Pointer, launch: Suspect) -> bool:
    if not (known := pointer.meaning.known) or not addresses.was_live(pointer, launch):
        return False
    is_operand = addresses.position_of(pointer, launch) in torch_checks.operands(launch)
    return pointer.member is None or is_operand or known.stack == launch.stack
