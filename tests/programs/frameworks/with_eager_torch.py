"""Eager torch, with an id past the table (`embedding`) or a label past the classes (`label`)."""

import sys

import torch

table = torch.nn.Embedding(1000, 64).cuda()
head = torch.nn.Linear(64, 8).cuda()
for step in range(3):
    ids, labels = torch.randint(1000, (128,)), torch.randint(8, (128,))
    if step == 2:
        (ids if sys.argv[1] == "embedding" else labels)[5] = 1003
    hidden = table(ids.cuda())
    loss = torch.nn.functional.cross_entropy(head(hidden), labels.cuda())
    loss.backward()
    print(step, loss.item() > 0)
