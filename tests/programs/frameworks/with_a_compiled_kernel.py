"""The user's own Triton kernel, which torch.compile copies, follows a bad index."""

import torch
import triton
import triton.language as tl


@triton.jit
def row_of(table, rows):
    tl.device_assert(rows < 100, "no such row")  # the check
    return tl.load(table + rows)  # the load


@triton.jit
def look_up(table, rows, out, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(out + at, row_of(table, tl.load(rows + at)))


@torch.compile(fullgraph=True)
def step(table, rows):
    out = torch.empty(64, device="cuda")
    look_up[(1,)](table, rows, out, 64)
    return out


rows = torch.arange(64, device="cuda")
rows[9] = 1 << 38
print(step(torch.ones(100, device="cuda"), rows).tolist())
