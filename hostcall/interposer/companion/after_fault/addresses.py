"""What lay at a fault's address, and which pointers and launches can have led there."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hostcall.facts.accesses import PAGE_BYTES, Relation
from hostcall.interposer.companion.after_fault.address_space import (
    NEAR_NULL,
    AddressSpace,
    Known,
    Meaning,
)
from hostcall.interposer.companion.fault_report import Access, Suspect

# How far from a block an overrun of it first meets an unmapped page. The driver maps 2 MiB at a
# time, a pool's segment can be larger, and a 32-bit index reaches the last.
_CLOSE, _IN_SEGMENT, _IN_REACH = 2 << 20, 32 << 20, 1 << 35
_NEAR_POINTER = 1 << 20  # for a pointer whose block is not known
_MOST_CANDIDATES = 4


class Pointer(NamedTuple):
    """A word among a launch's arguments that may be an address."""

    argument: int  # the place of its argument among those of the launch, from 0
    member: int | None  # its offset, if that is a struct, whose padding can hold any old address
    value: int
    meaning: Meaning


class Location(NamedTuple):
    """Where an address lies."""

    meaning: Meaning
    through: Sequence[Pointer] = ()  # the launch's pointers that can have led there
    candidates: Sequence[Meaning] = ()  # if several blocks fit


def words_of(arguments: Sequence[bytes]) -> Iterator[tuple[int, int | None, int]]:
    """The first three fields of each Pointer that there may be."""
    for place, data in enumerate(arguments):
        words = memoryview(data).cast("Q") if len(data) % 8 == 0 else ()
        yield from ((place, 8 * at if len(data) > 8 else None, w) for at, w in enumerate(words))


def pointers_of(
    launch: Suspect, space: AddressSpace, is_wanted: Callable[[int], bool]
) -> list[Pointer]:
    words = [word for word in words_of(launch.arguments or ()) if is_wanted(word[2])]
    space.look_up(value for *_, value in words)
    return [Pointer(*word, space.meaning(word[2], launch)) for word in words]


def locate(
    access: Access, pointers: Sequence[Pointer], space: AddressSpace, launch: Suspect | None
) -> Location:
    """`pointers` are those of the launch, if it is known."""
    span = _span(access)
    if access.violation == "misaligned":
        through = [each for each in pointers if shares_misalignment(each, access)]
        through = through or [
            each for each in _leading_into(span, pointers) if _has_own_block(each)
        ]
        meaning = through[0].meaning if through else space.meaning(span.start, launch)
        return Location(meaning, through)
    if through := _leading_into(span, pointers) or _beside(span, pointers, space):
        return _one_of([_when_unmapped(each.meaning) for each in through], through)
    is_host = bool(space.host_mapping(span.start))
    nulls = [each for each in pointers if each.meaning.relation == "null"]
    if not is_host and span.start < (1 << 32 if nulls else NEAR_NULL):
        return Location(Meaning("null"), nulls)

    given = [each for each in pointers if each.meaning.relation == "inside"]
    blocks = [*dict.fromkeys(each.meaning.known for each in given if each.meaning.known)]
    there = [Meaning("host")] if is_host else _what_was_in(span, space)
    fitting = (
        _around(span, blocks, lambda _: PAGE_BYTES)
        or [*there, *_around(span, blocks, lambda _: _CLOSE)]
        or _around(span, blocks, lambda each: max(_IN_SEGMENT, each.block.size))
        or _around(span, blocks, lambda _: _IN_REACH) + _neighbours(span, space, launch)
    )
    chosen = {each.known for each in fitting}
    return _one_of(fitting, [each for each in given if each.meaning.known in chosen])


def implicated(access: Access, suspects: Sequence[Suspect], space: AddressSpace) -> list[int]:
    """The suspects that can have made the access, or none if the address does not tell. It takes
    one whose own pointer explains the address. Any other that may have been able to reach it stays
    a suspect too."""
    span = _span(access)
    start, stop = span.start - _NEAR_POINTER, span.stop
    for each in space.overlapping(span):
        start, stop = min(start, each.start), max(stop, each.end)
    mapping = space.host_mapping(span.start) or range(0)
    sure, possible = False, set()
    for suspect in suspects:
        pointers = pointers_of(suspect, space, lambda w: start <= w < stop or w in mapping)
        if access.violation == "misaligned":
            sure |= any(shares_misalignment(each, access) for each in pointers)
            leading = _leading_into(span, pointers)
        else:
            leading = _leading_into(span, pointers) or _beside(span, pointers, space)
            sure |= any(
                each.member is None or was_live(each, suspect) or _is_host_in(span, each)
                for each in leading
            )
            leading += (
                each for each in pointers if not each.meaning.known and each.value in mapping
            )
        if leading:
            possible.add(suspect.number)
    if not sure and not access.violation:
        sure, possible = _overrunning(span, suspects, space)
    kept = [each.number for each in suspects if each.number in possible or each.arguments is None]
    return kept if sure and len(kept) < len(suspects) and span.start >= NEAR_NULL else []


def shares_misalignment(pointer: Pointer, access: Access) -> bool:
    """Whether the access is in its block, and is off by just as much as the pointer itself."""
    value, address = pointer.value, access.address or 0
    is_in_block = bool(_leading_into(_span(access), [pointer]))
    return access.is_exact and is_in_block and value & -value == address & -address


def position_of(pointer: Pointer, launch: Suspect) -> int:
    """In the bytes of all the arguments."""
    return launch.offsets[pointer.argument] + (pointer.member or 0)


def was_live(pointer: Pointer, launch: Suspect) -> bool:
    """Whether it pointed into a live block when it was given."""
    known = pointer.meaning.known
    return known is not None and not known.is_freed(launch.defined_at)


def _span(access: Access) -> range:
    start = access.address or 0
    return range(start, start + (1 if access.is_exact else PAGE_BYTES))


def _has_own_block(pointer: Pointer) -> bool:
    known = pointer.meaning.known
    return known is not None and not known.is_segment


def _is_host_in(span: range, pointer: Pointer) -> bool:
    return pointer.meaning.relation == "host" and pointer.value in span


def _leading_into(span: range, pointers: Sequence[Pointer]) -> list[Pointer]:
    return [each for each in pointers if each.meaning.known and each.meaning.known.overlaps(span)]


def _beside(span: range, pointers: Sequence[Pointer], space: AddressSpace) -> list[Pointer]:
    """Of those that have no block, the ones in that page, or else the nearest before it."""
    mapping = space.host_mapping(span.start) or range(0)
    before = [
        each
        for each in pointers
        if not each.meaning.known and NEAR_NULL <= each.value < span.stop
        if span.start - each.value < _NEAR_POINTER
        or (each.member is None and each.value in mapping)
    ]
    before = [each for each in before if each.member is None] or before
    nearest = min(max((each.value for each in before), default=0), span.start)
    return [each for each in before if each.value >= nearest]


def _when_unmapped(meaning: Meaning) -> Meaning:
    """The access has failed, so a block that the driver took back after the launch was made has
    gone too soon. A pool's free unmaps nothing."""
    known = meaning.known
    is_gone = known and known.is_freed() and known.kind != "pooled"
    return meaning._replace(relation="freed") if is_gone else meaning


def _what_was_in(span: range, space: AddressSpace) -> list[Meaning]:
    starts = {max(each.start, span.start) for each in space.overlapping(span)}
    space.look_up(starts)
    found = [*dict.fromkeys(map(space.meaning, sorted(starts)))]
    return [each for each in found if each.known and not each.known.is_segment] or found


def _neighbours(span: range, space: AddressSpace, launch: Suspect | None) -> list[Meaning]:
    """Blocks that the kernel may have found through a pointer in memory."""
    near = space.overlapping(range(span.start - _CLOSE, span.stop + _CLOSE))
    live = [each for each in near if not each.is_freed()]
    blocks = [each for each in live if not each.is_segment] or live
    blocks = [each for each in blocks if not launch or each.block.time <= launch.time]
    return _around(span, blocks, lambda _: PAGE_BYTES) or _around(span, blocks, lambda _: _CLOSE)


def _around(span: range, blocks: Sequence[Known], reach: Callable[[Known], int]) -> list[Meaning]:
    """Those that end or begin less than so far from it, nearest first."""
    gaps: list[tuple[int, Relation, Known]] = [
        (span.start - each.end, "past_end", each)
        if each.start < span.start
        else (each.start - span.stop, "before_start", each)
        for each in blocks
    ]
    gaps.sort(key=lambda each: each[0])
    return [Meaning(relation, known) for gap, relation, known in gaps if 0 <= gap < reach(known)]


def _one_of(meanings: Sequence[Meaning], through: Sequence[Pointer]) -> Location:
    distinct = [*dict.fromkeys(meanings)]
    if len(distinct) == 1:
        return Location(distinct[0], through)
    with_blocks = [each for each in distinct if each.known]
    leading = [each for each in through if each.meaning.relation != "inside"]
    return Location(Meaning("unknown"), leading, with_blocks[:_MOST_CANDIDATES])


def _overrunning(
    span: range, suspects: Sequence[Suspect], space: AddressSpace
) -> tuple[bool, set[int]]:
    """Whether a suspect's block ends right before the page, and who was given any memory from which
    an overrun would come there with no fault on its way."""
    near = space.overlapping(range(max(span.start - _IN_REACH, 0), span.stop + _IN_REACH))
    ending = [each for each in near if 0 <= span.start - each.end < PAGE_BYTES]
    start, stop = span.start, max((span.stop, *(each.end for each in near)))
    for each in sorted(near, key=lambda each: -each.end):
        if start - each.end < max(_IN_SEGMENT, each.block.size):
            start = min(start, each.start)
    sure, possible = False, set()
    for suspect in suspects if ending else ():
        for *_, word in words_of(suspect.arguments or ()):
            if start <= word < stop:
                possible.add(suspect.number)
            if any(each.start <= word < each.end for each in ending):
                sure |= space.meaning(word, suspect).known in ending
    return sure, possible
