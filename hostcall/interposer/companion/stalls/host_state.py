"""What the interposer keeps of a process for explaining a hang. host_state_layout.h defines it."""

import array
import os
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import msgspec

from hostcall.facts.driver_calls import RawStack
from hostcall.facts.stacks import Frame, users_frames
from hostcall.facts.stalls import Collective, Collectives, Ending, kind_of
from hostcall.wire.layouts import texts
from hostcall.wire.layouts.headers import fields_of, struct_of
from hostcall.wording.text import decode

Naming = Callable[[Iterable[tuple[bytes, bytes, int, bool]]], list[Frame]]

_FIELDS = fields_of("HostState")
_TEXT = _FIELDS["text"]
BYTES = _TEXT.offset + _TEXT.size
_MOST_LINES = 4  # of the user's, for a collective


class Head(NamedTuple):
    """Its first fields."""

    python: bytes
    python_runtime: int
    collectives: int
    gloo_begun: int
    gloo_finished: int
    gloo_failed_at: int
    python_ended_at: int
    is_aborted_by_thread: int
    text_end: int


_HEAD = struct_of("HostState", Head._fields, until="kernels")


class _Uncaught(msgspec.Struct):
    """As adapters/boot/_hostcall_failures.py gives it."""

    about: Literal["timeout", "interrupt", "peer", "other"]
    stack: RawStack


class HostState:
    """`named` looks up a stack's native frames."""

    def __init__(self, descriptor: int, named: Naming) -> None:
        self._descriptor = descriptor
        self._named = named
        self._calls: dict[tuple[int, int], Collective] = {}  # by the positions of their texts

    def head(self) -> Head:
        return Head._make(_HEAD.unpack(os.pread(self._descriptor, _HEAD.size, 0)))

    def collectives(self) -> Collectives:
        head = self.head()
        rings = [array.array("I", self._read(name)) for name in ("kernels", "stacks")]
        numbers = range(head.collectives)[1 - len(rings[0]) :]  # the next may be half written
        recent = [(rings[0][n % len(rings[0])], rings[1][n % len(rings[1])]) for n in numbers]
        if new := set(recent) - self._calls.keys():
            written = texts.Texts(memoryview(self._read("text")), head.text_end, _TEXT.size)
            for kernel, stack in new:
                frames = self._named(written.stack(stack))
                kind = kind_of(frames, decode(written.name(kernel)))
                self._calls[kernel, stack] = Collective(kind, users_frames(frames)[:_MOST_LINES])
        places = {key: place for place, key in enumerate(dict.fromkeys(recent))}
        return Collectives(
            head.collectives,
            [self._calls[key] for key in places],
            [places[key] for key in recent],
            # A version of torch may begin them by the function that we know, and not end them so.
            is_waiting=0 < head.gloo_finished < head.gloo_begun,
        )

    def ending(self, now: float) -> Ending:
        head = self.head()
        ending = Ending(
            time=head.python_ended_at / 1e9 or now,
            is_aborted_by_thread=bool(head.is_aborted_by_thread),
            gloo_failed_at=head.gloo_failed_at / 1e9 or None,
            collectives=self.collectives(),
        )
        if head.python_ended_at and (said := self._read("exception").rstrip(b"\0")):
            uncaught = msgspec.json.decode(said, type=_Uncaught)
            ending.exception, ending.stack = uncaught.about, self._named(uncaught.stack)
        return ending

    def _read(self, name: str) -> bytes:
        return os.pread(self._descriptor, _FIELDS[name].size, _FIELDS[name].offset)
