"""Triton kernels whose first configuration fits no GPU."""

import triton
import triton.language as tl

TOO_MUCH_SHARED_MEMORY = triton.Config({"TILE": 128, "STEP": 128}, num_warps=8, num_stages=6)
TOO_MANY_THREADS = triton.Config({}, num_warps=64)


@triton.autotune([TOO_MUCH_SHARED_MEMORY, triton.Config({"TILE": 32, "STEP": 32})], key=[])
@triton.jit
def multiply(a, b, product, side, TILE: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, side, STEP):
        inner = start + tl.arange(0, STEP)
        left = tl.load(a + rows * side + inner[None, :])
        total += tl.dot(left, tl.load(b + inner[:, None] * side + columns))
    tl.store(product + rows * side + columns, total)


@triton.autotune([TOO_MANY_THREADS, triton.Config({}, num_warps=4)], key=[])
@triton.jit
def double(given, doubled, COUNT: tl.constexpr):
    at = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(doubled + at, 2 * tl.load(given + at))
