"""From a fault's suspects to a plan for running them again, or to why one cannot be."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from hostcall import _native
from hostcall.errors import HostcallError
from hostcall.instrument.elf import BadImage
from hostcall.interposer.companion.after_fault import addresses
from hostcall.interposer.companion.after_fault.address_space import (
    NEAR_NULL,
    UNLIKE_A_COUNT,
    AddressSpace,
)
from hostcall.interposer.companion.after_fault.frozen_memory import OF_HOST, FrozenMemory
from hostcall.interposer.companion.fault_report import Suspect
from hostcall.postmortem.rerun import variables
from hostcall.postmortem.rerun.plan import Block, Candidate, Kernel, Plan
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import decode

_MOST_PRINTING_THREADS = 1 << 16  # a flood of CUDA's own printf can hold a GPU for minutes


class Planner:
    """Adds candidates to a plan."""

    def __init__(
        self,
        plan: Plan,
        space: AddressSpace,
        memory: FrozenMemory,
        image_of: Callable[[bytes, int | None], bytes],
        has_printed: bool,
    ) -> None:
        """`image_of` takes a kernel's symbol and the number of its image. `has_printed` says
        whether any kernel of the program has."""
        self._plan = plan
        self._space = space
        self._memory = memory
        self._image_of = image_of
        self._has_printed = has_printed
        self._image = functools.cache(self._add_image)

    def add(self, suspects: Sequence[Suspect], count: int) -> None:
        """A launch, or the `count` kernels of a graph. Raises HostcallError if it cannot be run
        again."""
        if len(suspects) != count or not all(each.setup for each in suspects):
            raise HostcallError("its arguments are not known")
        words = (word for each in suspects for *_, word in addresses.words_of(each.arguments or ()))
        self._space.look_up(word for word in words if word >= NEAR_NULL)
        blocks = {block.address: block for each in suspects for block in self._blocks(each)}
        kernels = [*map(self._kernel, suspects)]
        self._plan.candidates.append(Candidate(kernels, [*blocks.values()]))

    def _blocks(self, suspect: Suspect) -> Iterator[Block]:
        """A word that leads nowhere is passed over, as it will in the second process too."""
        for pointer in addresses.pointers_of(suspect, self._space, lambda word: word >= NEAR_NULL):
            relation, known, _ = pointer.meaning
            if block := self._memory.with_handle(pointer.value):
                yield block
            elif known:
                try:
                    yield from self._memory.blocks_of(known, range(known.start, known.end))
                except HostcallError:
                    if relation == "inside":
                        raise
            # A struct's padding has old addresses of the host.
            elif relation == "host" and pointer.member is None and pointer.value >= UNLIKE_A_COUNT:
                raise HostcallError(OF_HOST)

    def _kernel(self, suspect: Suspect) -> Kernel:
        assert suspect.setup
        image = self._image(suspect.symbol, suspect.image)
        is_large = math.prod(suspect.setup.grid + suspect.setup.block) > _MOST_PRINTING_THREADS
        if self._has_printed and is_large and b"vprintf" in self._plan.images[image]:
            raise HostcallError("it may print more than CUDA's own printf can take")
        return Kernel(image, suspect.symbol, suspect.setup, suspect.arguments or [])

    def _add_image(self, symbol: bytes, number: int | None) -> int:
        code, images = self._image_of(symbol, number), self._plan.images
        if code not in images:
            try:
                names = variables.changeable(code)
            except BadImage as error:
                raise HostcallError(f"the kernel's code cannot be read: {error}") from None
            if names:
                name = short_name(_native.demangle(decode(names[0])))
                raise HostcallError(
                    f"its module has a variable, `{name}`, which cannot be read after a fault"
                )
            images.append(code)
        return images.index(code)
