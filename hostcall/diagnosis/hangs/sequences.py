"""Comparing the collectives that ranks have begun, one by one."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from hostcall.diagnosis.hangs.positions import Position, lines_of
from hostcall.facts.stalls import Collective

_RECENT = 16  # collectives


@dataclass
class Parting:
    """The first collective that the ranks do not agree on."""

    number: int  # from 1
    calls: list[tuple[Collective, list[Position]]]  # what each group has called, the largest first
    is_recent: bool
    is_habit: bool = False  # they differ so again and again, as the stages of a pipeline do
    usual: Collective | None = None  # the one of those calls that has come next before
    odd: Sequence[Position] = ()  # if that can be told


def first_parting(ranks: Sequence[Position]) -> Parting | None:
    """None if they agree as far as all have come, or if that is not known."""
    known = [(each, seen) for each in ranks if (seen := each.collectives)]
    start = max((seen.count - len(seen.recent) for _, seen in known), default=0)
    end = min((seen.count for _, seen in known), default=0)
    # Each call becomes a character, and each rank's collectives from `start` a text.
    characters: dict[object, str] = {}
    calls: dict[str, Collective] = {}
    groups = collections.defaultdict[str, list[Position]](list)
    for position, seen in known:
        keys = ((call.kind, lines_of(call.stack)) for call in seen.calls)
        its = [characters.setdefault(key, chr(len(characters))) for key in keys]
        calls.update(zip(its, seen.calls, strict=True))
        recent = seen.recent[start - (seen.count - len(seen.recent)) :]
        groups["".join(map(its.__getitem__, recent))].append(position)

    def are_twins(at: int) -> bool:
        """Lines that stand for each other, as under `if rank == 0` and its `else`."""
        is_passed = at + 1 < end - start or all(text[at] in text[:at] for text in groups)
        is_shared = any(a[at] in b for a in groups for b in groups if a[at] != b[at])
        return is_passed and not is_shared and len({calls[t[at]].kind for t in groups}) == 1

    differing = (at for at in range(end - start) if len({text[at] for text in groups}) > 1)
    if (at := next((at for at in differing if not are_twins(at)), None)) is None:
        return None
    sides = collections.defaultdict[str, list[Position]](list)
    for text, positions in groups.items():
        sides[text[at]] += positions
    by_size = sorted(sides, key=lambda side: -len(sides[side]))
    found = Parting(
        number=start + at + 1,
        calls=[(calls[side], sides[side]) for side in by_size],
        is_recent=end - start - at <= _RECENT,
    )
    before = next(iter(groups))[:at]
    usual = _usual_next(before)
    found.usual = calls[usual] if usual in sides else None
    if len(sides[by_size[0]]) > len(sides[by_size[1]]):
        rule = by_size[0]
    elif usual in sides and all(side in before for side in sides):
        # A line that is new could as well be one that the others have left out.
        rule = usual
    else:
        rule = None
    steps = ((text, text[max(at - 1, 0) : at + 1]) for text in groups if text[at] != rule)
    found.is_habit = bool(start and not at) or all(t.count(step, at + 1) > 1 for t, step in steps)
    if rule is not None and not found.is_habit:
        found.odd = [each for side in by_size if side != rule for each in sides[side]]
    return found


def _usual_next(text: str) -> str:
    """What has followed the longest earlier stretch that is like the text's end."""
    for length in range(len(text) - 1, 0, -1):
        if (at := text.rfind(text[-length:], 0, -1)) >= 0:
            return text[at + length]
    return ""
