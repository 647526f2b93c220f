"""A kernel for Triton's autotuner."""

import triton
import triton.language as tl


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (4, 32, 8)], key=[])
@triton.jit
def double(pointer, WIDTH: tl.constexpr):
    places = pointer + tl.arange(0, WIDTH)
    tl.store(places, 2 * tl.load(places))
