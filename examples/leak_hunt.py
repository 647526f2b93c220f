"""Finds a slow leak from inside a job. It runs with or without a GPU."""

import numpy as np

import hostcall

SOURCE = r"""
struct Node { Node* next; int value; };

extern "C" __global__ void step(Node** lists, int round) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  Node* old = lists[i];
  lists[i] = new Node{nullptr, round};
  if (i % 8) delete old;
  if (i == 0) printf("round %d\n", round);
}
"""

with hostcall.attach("leak-hunt") as job:
    step = job.compile(SOURCE, filename="step.cu")["step"]
    lists = job.xp.zeros(256, np.uint64)
    for round in range(4):
        step((2,), (128,), (lists, round))
    for leak in job.leaks():
        print(f"{leak.file}:{leak.line} holds {leak.blocks} blocks, and is {leak.trend}")
