"""with_bad_values.py KIND: one of torch's asserts fails on the value at [3, 17] of a tensor."""

import sys

import torch
import torch.nn.functional as F

torch.manual_seed(0)
table = torch.randn(1000, 64, device="cuda")
scores = torch.randn(8, 64, 1000, device="cuda")
wide = torch.randn(8, 1000, device="cuda")


def spoiled(value, dtype=torch.int64, high=1000):
    values = (torch.rand(8, 64) * high).to(dtype)
    values[3, 17] = value
    return values.cuda()


ids, labels = spoiled(1234), spoiled(1000)
labels[0, 0] = -100
few = torch.tensor([[1, 2], [-1, 3]], device="cuda")
chances, narrow = spoiled(1.5, torch.float32, 1), spoiled(1234, torch.int32)
halves = torch.full((8, 64), 0.5, device="cuda")


def sample():
    temperature = torch.ones(8, 1, device="cuda", dtype=torch.half)
    for step in range(40):
        temperature[5:6].fill_(1e-5 if step == 30 else 1)
        probabilities = (wide.half() / temperature).float().softmax(-1)  # the softmax
        chosen = torch.multinomial(probabilities, 1)
    return chosen.cpu()


KINDS = {
    "embedding": lambda: F.embedding(ids, table),
    "few": lambda: F.embedding(few, table),
    "temporary": lambda: F.embedding(ids + 1, table),
    "index": lambda: wide[:, ids],
    "second_index": lambda: scores[few[0, :1], few[0, 1:], ids],
    "index_put": lambda: table.index_put_((ids,), table[0].clone()),
    "index_select": lambda: wide.index_select(1, ids.view(-1)),
    "index_add": lambda: table.index_add_(0, ids.view(-1), torch.ones(512, 64, device="cuda")),
    "gather": lambda: wide.gather(1, narrow),
    "scatter": lambda: wide.scatter_add_(1, ids, halves),
    "scatter_fill": lambda: wide.scatter_(1, ids, 1.0),
    "cross_entropy": lambda: F.cross_entropy(scores.view(-1, 1000), labels.view(-1)),
    "no_reduction": lambda: F.nll_loss(scores.view(-1, 1000), labels.view(-1), reduction="none"),
    "pixels": lambda: F.cross_entropy(scores.transpose(1, 2), labels),
    "probability": lambda: F.binary_cross_entropy(chances, halves),
    "target": lambda: F.binary_cross_entropy(halves, chances),
    "sample": sample,
    "compiled": lambda: torch.compile(lambda ids: F.embedding(ids, table).sin())(ids),
}
print(KINDS[sys.argv[1]]().sum().item())
