"""Runs a model that AOTInductor has compiled, and then with an index that is out of range."""

import sys

import torch


class Lookup(torch.nn.Module):
    def forward(self, table, ids):
        return table[ids] * 2


table = torch.arange(8.0, device="cuda")
ids = torch.tensor([1, 7], device="cuda")
exported = torch.export.export(Lookup(), (table, ids))
package = torch._inductor.aoti_compile_and_package(exported, package_path=sys.argv[1])
model = torch._inductor.aoti_load_package(package)
print(model(table, ids).tolist(), flush=True)
print(model(table, ids + 5).tolist())  # out of range
