from importlib.metadata import version

import numpy as np
import torch
import torch.distributed as dist
from tqdm import trange

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
rows = torch.tensor(np.loadtxt("data/rows.csv", delimiter=","), dtype=torch.float32)
rows = rows.chunk(ranks)[rank]
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in trange(10, disable=True):
    loss = (model(rows[:, :1]) - rows[:, 1:]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.all_reduce(loss := loss.detach())
if rank == 0:
    print("RESULT", ranks, loss.item() / ranks, version("tqdm")[:4], version("einops"))
dist.destroy_process_group()
