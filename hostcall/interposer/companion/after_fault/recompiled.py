"""Line tables for kernels that were built with none. The program compiles those again."""

import contextlib
from collections.abc import Callable, Sequence

import msgspec

from hostcall.driver import Driver
from hostcall.errors import HostcallError
from hostcall.instrument.elf import BadImage
from hostcall.interposer.companion.after_fault.pending import Pending
from hostcall.interposer.companion.fault_report import Suspect
from hostcall.postmortem import line_tables, loaded_images
from hostcall.postmortem.loaded_images import LoadedImages
from hostcall.postmortem.rerun import plan
from hostcall.wire.jobs.recompiling import Request, Wanted, digest
from hostcall.wording.text import decode

_SECONDS = plan.SECONDS - 2
_MOST_KERNELS, _MOST_SEARCHED = 4, 64
_GROWTH, _LEAST_ROOM, _MOST_ROOM = 16, 1 << 20, 64 << 20  # a line table comes with the PTX


class Recompiled:
    """It must ask before the program begins its exit, when the guilty launch may not be known."""

    def __init__(
        self,
        driver: Driver,
        suspects: Sequence[Suspect],
        images: LoadedImages,
        wait_for_turn: Callable[[], object],
    ) -> None:
        """`wait_for_turn` returns when the program has answered what is more urgent."""
        self._driver = driver
        self._images = images
        self._kernels = [*dict.fromkeys((each.symbol, each.image) for each in suspects)]
        self._wait_for_turn = wait_for_turn
        driver.invoke("hostcall_expect_questions", 1)
        self._found = Pending(self._ask_last, plan.SECONDS)

    def cubins(self, symbol: bytes, number: int | None) -> list[bytes]:
        """As `LoadedImages.cubins`. Each has the very instructions that have run. It waits for the
        program."""
        with contextlib.suppress(HostcallError, BadImage, msgspec.DecodeError):
            found = self._found.result(if_late={}).get((symbol, number))
            return [found] if found else []
        return []

    def _ask_last(self) -> dict[tuple[bytes, int | None], bytes]:
        """Python's exit waits a moment for this."""
        try:
            self._wait_for_turn()
            return self._ask()
        finally:
            self._driver.invoke("hostcall_expect_questions", 0)

    def _ask(self) -> dict[tuple[bytes, int | None], bytes]:
        bare: dict[tuple[bytes, int | None], bytes] = {}
        for kernel in self._kernels[:_MOST_SEARCHED]:
            cubins = {*self._images.cubins(*kernel)} if len(bare) < _MOST_KERNELS else ()
            if len(cubins) == 1 and not line_tables.are_in(cubin := next(iter(cubins))):
                bare[kernel] = cubin
        if not bare:
            return {}
        wanted = [Wanted(decode(symbol), digest(cubin)) for (symbol, _), cubin in bare.items()]
        question = msgspec.json.encode(Request(wanted, _SECONDS)) + b"\0"
        room = bytearray(min(_LEAST_ROOM + _GROWTH * sum(map(len, bare.values())), _MOST_ROOM))
        size = self._driver.invoke("hostcall_recompile", question, room, len(room))
        answers = msgspec.msgpack.decode(room[:size], type=list[bytes])
        return {
            kernel: again
            for (kernel, first), again in zip(bare.items(), answers, strict=False)
            if len({loaded_images.instructions(each, kernel[0]) for each in (first, again)}) == 1
        }
