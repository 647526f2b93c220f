"""Where the elements of a tensor or an array lie in a device's memory."""

import math

import msgspec

from hostcall.facts.contents import ITEM_BYTES


class View(msgspec.Struct, frozen=True, array_like=True):
    """With no `dtype`, it is of bytes whose type is not known."""

    address: int
    dtype: str | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, and never negative

    @classmethod
    def flat(cls, address: int, dtype: str | None, count: int) -> "View":
        return cls(address, dtype, (count,), (1,))

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype] if self.dtype else 1

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> range:
        """The addresses from its first element to the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return range(self.address, self.address + (last + 1) * self.item_bytes * bool(self.count))

    @property
    def is_contiguous(self) -> bool:
        dimensions = enumerate(zip(self.shape, self.strides, strict=True))
        return all(
            n == 1 or step == math.prod(self.shape[at + 1 :]) for at, (n, step) in dimensions
        )

    def simplified(self) -> "View":
        """The same elements, each once, in the order of their addresses and in the fewest
        dimensions. So it is equal for a tensor and for its transpose."""
        merged: list[tuple[int, int]] = []
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size == 1 or (size and not step):
                continue
            if merged and math.prod(merged[0]) == step:
                merged[0] = merged[0][0] * size, merged[0][1]
            else:
                merged.insert(0, (size, step))
        shape, strides = zip(*merged or [(1, 1)], strict=True)
        return View(self.address, self.dtype, shape, strides)
