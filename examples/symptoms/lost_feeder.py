"""Training stands still with an idle GPU. The thread that reads the batches has died of a bad one,
and its future keeps the exception to itself."""

import queue
from concurrent.futures import ThreadPoolExecutor

import torch

batches: queue.Queue[torch.Tensor] = queue.Queue(2)


def read_batches() -> None:
    for rows in (32, 32, 32, -1, 32):
        batches.put(torch.rand(rows, 128))


ThreadPoolExecutor().submit(read_batches)
layer = torch.nn.Linear(128, 10, device="cuda")
for _ in range(5):
    batch = batches.get(timeout=8)
    layer(batch.cuda()).sum().backward()
