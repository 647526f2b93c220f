"""A process's last stalls, from what is seen of it at each moment."""

import msgspec

from hostcall.facts.stacks import own_frames
from hostcall.facts.stalls import BRIEF_SECONDS, KEPT_STALLS, STALL_SECONDS, Stall


class History:
    """It keeps a stall that is over only if it was long."""

    def __init__(self) -> None:
        self._past: list[Stall] = []
        self._present: Stall | None = None

    @property
    def stalls(self) -> list[Stall]:
        return [*self._past, *filter(None, [self._present])]

    def add(self, look: Stall) -> None:
        """`look` is what has just been `seen` of a GPU that has not moved since the last."""
        if self._present and self._present.threads and not look.threads:
            return  # as when the process is dying
        if self._present and not _is_same_place(self._present, look):
            self.close(look.seen)
        past = self._past[-1] if self._past else None
        if not self._present and past and not past.has_moved and _is_same_place(past, look):
            self._present = self._past.pop()  # as a loop that polls does
        seen = self._present.seen if self._present else look.seen
        if self._present and _lacks_place(look) and not look.is_computing:
            look.threads = self._present.threads  # it happened to be awake
        self._present = msgspec.structs.replace(look, seen=seen)

    def close(self, until: float, is_last: bool = False) -> None:
        stall, self._present = self._present, None
        if not stall or until - stall.began < STALL_SECONDS:
            return
        # The last of a GPU's stall is kept whatever the host has done in it.
        is_only = not any(each.began == stall.began for each in self._past)
        if until - stall.seen >= BRIEF_SECONDS or (is_last and is_only):
            stall.until = until
            self._past = [*self._past, stall][-KEPT_STALLS:]

    def end_with_move(self, until: float) -> None:
        self.close(until, is_last=True)
        for stall in self._past:
            stall.has_moved = True


def _lacks_place(stall: Stall) -> bool:
    return not (stall.threads and stall.threads[0].stack)


def _is_same_place(stall: Stall, look: Stall) -> bool:
    if stall.is_computing or look.is_computing:
        return stall.is_computing == look.is_computing
    if _lacks_place(stall) or _lacks_place(look):
        return True
    return own_frames(stall.threads[0].stack) == own_frames(look.threads[0].stack)
