"""A device-side assert: the tokenizer has one more token than the model has rows."""

import torch

model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 2)).cuda()
for step in range(100):
    tokens = torch.randint(1000, (8, 32))
    if step == 40:
        tokens[3, 7] = 1000  # the padding token
    hidden = model[0](tokens.cuda())
    loss = model[1](hidden).square().mean()
    loss.backward()
print(loss.item())
