"""Unwinding a blocked thread of x86-64 from the two registers that Linux shows without stopping it:
the stack pointer and the next instruction."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from hostcall._native import CONSTANTS
from hostcall.interposer.companion.stalls.libraries import STACK_POINTER, Library, Rule
from hostcall.interposer.companion.stalls.memory import Memory, word_in
from hostcall.wire.layouts.texts import RawFrame, RawStack

_LARGEST_FRAME = 16 << 10  # that is searched for its end
_MOST_FUNCTION_BYTES = 1 << 16
_CALL, _CALL_BY_TABLE = b"\xe8", b"\xff\x15"  # each has a 32-bit distance after it
_STUB = re.compile(rb"(\xf3\x0f\x1e\xfa)?\xf2?\xff\x25(....)", re.DOTALL)  # of the linker's
_JUMP = re.compile(rb"(?=\xe9(....))", re.DOTALL)
_CALL_BY_REGISTER = re.compile(
    rb"\xff([\xd0-\xd7\x10-\x17]|[\x50-\x57]..?|[\x90-\x97].{4,5})$", re.S
)


class _Step(NamedTuple):
    address: int  # in the instruction that it waits in
    library: Library
    rule: Rule


class Unwinder:
    """For the threads of one process."""

    def __init__(self) -> None:
        self._libraries: dict[tuple[bytes, int], Library] = {}

    def stack(self, memory: Memory, pointer: int, instruction: int, until: bytes) -> RawStack:
        """As far as it can be read, and not into the file `until`."""
        frames = []
        with contextlib.suppress(Exception):  # pyelftools raises many kinds
            for address, library, rule in self._steps(memory, pointer, instruction, None):
                if library.path == until:
                    break
                name = library.name_of(rule.function)
                frames.append(RawFrame(library.path, name, address - library.bias, True))
        return tuple(frames)

    def _steps(
        self, memory: Memory, pointer: int, instruction: int, frame_pointer: int | None
    ) -> Iterator[_Step]:
        for _ in range(CONSTANTS["most_frames"]):
            yield (step := self._step_at(memory, instruction - 1))
            if (rule := step.rule).is_outermost:
                return
            if rule.register != STACK_POINTER and frame_pointer is None:
                frame_pointer = self._find_frame_pointer(memory, pointer, rule)
            pointer = (
                pointer if rule.register == STACK_POINTER else frame_pointer or 0
            ) + rule.offset
            if rule.saved_frame_pointer is not None:
                frame_pointer = memory.word(pointer + rule.saved_frame_pointer)
            instruction = memory.word(pointer - 8)

    def _step_at(self, memory: Memory, address: int) -> _Step:
        if not (file := memory.file_at(address)):
            raise ValueError("no code is there")
        if file not in self._libraries:
            self._libraries[file] = Library(memory, *file)
        return _Step(address, self._libraries[file], self._libraries[file].rule(memory, address))

    def _find_frame_pointer(self, memory: Memory, pointer: int, rule: Rule) -> int:
        """No function has saved the register so far, and Linux does not show it. It points just
        below the return address, but the frame can hold those of earlier calls too. So the right
        one must follow a call of this very function, and lead on to the thread's first frame."""
        stack = memory.read_up_to(pointer, _LARGEST_FRAME)
        for offset in range(0, len(stack) - 15, 8):
            saved, back = word_in(stack, offset), word_in(stack, offset + 8)
            with contextlib.suppress(Exception):
                if memory.is_code(back) and self._may_call(memory, back, rule.function):
                    *_, last = self._steps(memory, pointer + offset + 16, back, saved)
                    if last.rule.is_outermost:
                        return pointer + offset
        raise ValueError("the frame has no end")

    def _may_call(self, memory: Memory, back: int, function: range) -> bool:
        """Whether the instruction before the return address `back` can have led to that."""
        code = memory.read(back - 7, 7)
        target = back + _distance(code[-4:])
        if code[-6:-4] == _CALL_BY_TABLE:
            target = memory.word(target)
        elif code[-5:-4] != _CALL:
            return bool(_CALL_BY_REGISTER.search(code))
        target = _past_stub(memory, target)
        if target == function.start:
            return True
        called = self._step_at(memory, target).rule.function  # which may end in a jump to it
        jumps = _JUMP.finditer(memory.read(called.start, min(len(called), _MOST_FUNCTION_BYTES)))
        targets = (called.start + each.start() + 5 + _distance(each[1]) for each in jumps)
        outward = itertools.filterfalse(called.__contains__, filter(memory.is_code, targets))
        return any(_past_stub(memory, each) == function.start for each in outward)


def _past_stub(memory: Memory, address: int) -> int:
    stub = _STUB.match(memory.read(address, 11))
    return memory.word(address + stub.end() + _distance(stub[2])) if stub else address


def _distance(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
