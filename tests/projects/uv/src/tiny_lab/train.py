from importlib.metadata import version

import einops
import torch

import ezpz


def main():
    rank, ranks = ezpz.setup_torch(seed=0), ezpz.get_world_size()
    images = torch.randn(16, 4, 4, generator=torch.Generator().manual_seed(1)).chunk(ranks)[rank]
    model = ezpz.wrap_model(torch.nn.Linear(16, 1), dtype="fp32")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        loss = (model(einops.rearrange(images, "b h w -> b (h w)")) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss = ezpz.all_reduce(loss.item(), "mean")
    if rank == 0:
        print("RESULT", ranks, loss, version("tiny-lab"), version("einops"))
