"""A fast loop of the same launches, one of which reads far away. With `graph`, they are replayed."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def fetch(values, places, out):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.load(values + tl.load(places + at)))


values, out = torch.rand(128, device="cuda"), torch.zeros(128, device="cuda")
places = torch.zeros(128, dtype=torch.int64, device="cuda")


def step():
    out.sin_()
    fetch[(1,)](values, places, out)  # the fetch
    out.cos_()


step()
if sys.argv[1] == "graph":
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        step()
    step = captured.replay
for turn in range(900):
    places.fill_((turn == 700) << 38)
    step()  # the step
torch.cuda.synchronize()
