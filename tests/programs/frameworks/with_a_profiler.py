"""A Triton kernel follows a bad index while torch's profiler records, if told to."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def look_up(table, rows, out):
    tl.store(out, tl.load(table + tl.load(rows)))  # the load


table, rows = torch.ones(100, device="cuda"), torch.tensor([1, 1 << 38], device="cuda")
with torch.profiler.profile() as first:
    look_up[(1,)](table, rows, table)
    torch.cuda.synchronize()
print("profiled:", any(each.name == "look_up" for each in first.events()), flush=True)
with torch.profiler.profile():
    look_up[(1,)](table, rows[1:] if "bad" in sys.argv else rows, table)
    torch.cuda.synchronize()
