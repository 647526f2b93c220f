"""The user's own Triton kernel, which torch.compile copies, follows a bad index."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def row_of(table, rows, MOST: tl.constexpr):
    tl.device_assert(rows < MOST, "no such row")  # the check
    return tl.load(table + rows)  # the load


@triton.jit
def look_up(table, rows, out, MOST: tl.constexpr):
    at = tl.arange(0, 64)
    tl.store(out + at, row_of(table, tl.load(rows + at), MOST))


@torch.compile(fullgraph=True)
def step(table, rows, most):
    out = torch.empty(64, device="cuda")
    look_up[(1,)](table, rows, out, most)
    return out


rows = torch.arange(64, device="cuda")
rows[9] = 1 << 38
print(step(torch.ones(100, device="cuda"), rows, 100 if "check" in sys.argv else 1 << 40).tolist())
