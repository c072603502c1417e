"""A training step through wrap_model, beside FSDP2 and DDP applied by hand."""

import os
import statistics
import sys
from collections.abc import Callable

import torch
from measure import finish, samples, verdict
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import ezpz

if "RANK" not in os.environ:
    os.environ["EZPZ_LOG_LEVEL"] = "WARNING"
    os.execvp("ezpz", ["ezpz", "launch", "-np", "2", sys.executable, __file__])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 64)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(64, 4, 256, 0, batch_first=True) for _ in range(4)
        )
        self.head = nn.Linear(64, 256, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def by_hand(model: Transformer) -> nn.Module:
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in (*model.blocks, model):
        fully_shard(part, mp_policy=policy, reshard_after_forward=part is not model)
    return model


def stepper(model: nn.Module) -> Callable[[], None]:
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(256, (2, 16))

    def step() -> None:
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


rank = ezpz.setup_torch(seed=1)
pairs = {
    "A small transformer's step through `wrap_model`": (
        ezpz.wrap_model(Transformer()),
        by_hand(Transformer()),
    ),
    "- With DDP": (
        ezpz.wrap_model(Transformer(), use_fsdp=False),
        DistributedDataParallel(Transformer()),
    ),
}
for what, (wrapped, plain) in pairs.items():
    ours, theirs = samples({"ezpz": stepper(wrapped), "by hand": stepper(plain)}, 300).values()
    if rank == 0:
        ms = [statistics.median(seconds) * 1e3 for seconds in (ours, theirs)]
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        verdict(what, "{:.0f} ms; by hand {:.0f} ms".format(*ms), ratio, 1.02, "x")
ezpz.cleanup()
finish()
