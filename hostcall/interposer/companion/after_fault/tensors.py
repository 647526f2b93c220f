"""The type and the shape of what a pointer leads to, from the program's live tensors and arrays."""

import collections
import contextlib
import functools

import msgspec

from hostcall.driver import Driver
from hostcall.errors import HostcallError
from hostcall.facts.contents import ITEM_BYTES, MOST_DIMENSIONS
from hostcall.interposer.companion.after_fault.address_space import AddressSpace, Known
from hostcall.interposer.companion.after_fault.pending import Pending
from hostcall.postmortem.rerun.plan import Reading
from hostcall.postmortem.views import View

_LISTING_SECONDS = 0.6  # a thread that waits for its error can have the GIL
_MOST_LISTED_BYTES = 4 << 20


class Listing:
    """The program's answer, which is asked for at once, before it lets go of its tensors."""

    def __init__(self, driver: Driver) -> None:
        self._text = Pending(functools.partial(_ask, driver), _LISTING_SECONDS)

    def views(self) -> list[View]:
        """None if the answer is late."""
        with contextlib.suppress(HostcallError, msgspec.DecodeError):
            text = self._text.result(if_late=b"[]")
            return [*filter(_is_readable, msgspec.json.decode(text, type=list[View]))]
        return []


def _ask(driver: Driver) -> bytes:
    text = bytearray(_MOST_LISTED_BYTES)
    return bytes(text[: driver.invoke("hostcall_list_tensors", text, len(text))])


def _is_readable(view: View) -> bool:
    is_plain = len(view.shape) <= MOST_DIMENSIONS and min(view.strides, default=0) >= 0
    return is_plain and view.count > 0


class Tensors:
    """Chooses what to read for a pointer."""

    def __init__(self, views: list[View], space: AddressSpace) -> None:
        self._views = views
        self._space = space

    def reading(self, address: int, known: Known, dtype: str | None) -> Reading | None:
        """`known` is the pointer's block, and `dtype` what the kernel takes it for. None if nothing
        tells where its elements end, or if they are of a type that cannot be read."""
        views, is_guess = self._views_at(address, known)
        fitting = [each for each in views if dtype in (None, each.dtype)]
        if readable := [each for each in fitting if each.dtype in ITEM_BYTES]:
            widest = max(readable, key=lambda each: (len(each.span), *_plainness(each)))
            return Reading(widest, has_shape=True, is_guess=is_guess)
        around = [each for each in self._in_block(known) if each.address <= address]
        types = {each.dtype for each in around}
        dtype = dtype or (types.pop() if len(types) == 1 else None)
        if known.is_segment or (dtype and dtype not in ITEM_BYTES):
            return None
        count = (known.end - address) // (ITEM_BYTES[dtype] if dtype else 1)
        return Reading(View.flat(address, dtype, count), extent="block") if count else None

    def reading_of(self, checked: View, known: Known) -> Reading:
        """For the very elements that a kernel has checked, in the user's shape if that is known."""
        simple = checked.simplified()
        views, is_guess = self._views_at(checked.address, known)
        same = [each for each in views if each.dtype == simple.dtype]
        if same := [each for each in same if each.simplified() == simple]:
            return Reading(max(same, key=_plainness), has_shape=True, is_guess=is_guess)
        return Reading(simple)

    def _views_at(self, address: int, known: Known) -> tuple[list[View], bool]:
        """Those that begin there. For a block that has gone, they are those of live blocks with its
        size and its line, moved there. It also returns whether they are a guess, as they then are.
        So they are in a pool whose blocks are not known, which may have given that place out again.
        """
        if own := self._in_block(known):
            return [each for each in own if each.address == address], known.is_segment
        found = []
        for other, views in self._by_block.items() if address == known.start else ():
            if other.context is known.context and _origin(other) == _origin(known):
                starting = (each for each in views if each.address == other.start)
                found.append({msgspec.structs.replace(each, address=address) for each in starting})
        return [*set.intersection(*found)] if found else [], True

    def _in_block(self, known: Known) -> list[View]:
        return self._by_block.get(known, [])

    @functools.cached_property
    def _by_block(self) -> dict[Known, list[View]]:
        found = collections.defaultdict[Known, list[View]](list)
        self._space.look_up(each.address for each in self._views)
        for view in self._views:
            relation, known, _ = self._space.meaning(view.address)
            is_within = known and (view.dtype not in ITEM_BYTES or view.span.stop <= known.end)
            if known and relation == "inside" and is_within:
                found[known].append(view)
        return found


def _plainness(view: View) -> tuple[int, bool, int]:
    """Of views with the same elements, the user's own is seldom expanded, transposed or flat."""
    return -view.count, view.is_contiguous, sum(size > 1 for size in view.shape)


def _origin(known: Known) -> tuple[int, int]:
    return known.block.site, known.block.size
