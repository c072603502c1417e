"""Wrote format-N/training/ on 2 ranks: formats 1 to 3 at a88d832, 97480c2 and d832513, then 4.

ezpz launch -np 2 -- python3 write_checkpoints.py format-4/training
"""

import random
import sys

import numpy as np
import torch
from torch import nn

import ezpz


class Holder:
    def __init__(self):
        self.state = {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def build(use_fsdp):
    torch.manual_seed(0)
    model = nn.Linear(2, 4)
    model.register_buffer("count", torch.tensor(0))
    model = ezpz.wrap_model(model, use_fsdp, "fp32")
    optimizer = torch.optim.Adam(model.parameters())
    return model, optimizer, Holder()


def fill(model, optimizer, data, rank):
    """Give everything a value that the test knows."""
    with torch.no_grad():
        next(model.buffers()).fill_(2**40 + 1)
        for parameter in model.parameters():
            parameter.fill_(0.5)
            optimizer.state[parameter] = {
                "step": torch.tensor(7.0),
                "exp_avg": torch.full_like(parameter, 0.25),
                "exp_avg_sq": torch.full_like(parameter, 0.125),
                "visits": torch.full_like(parameter, 2**40 + 1, dtype=torch.int64),
                "restarts": 3,
            }
    optimizer.param_groups[0]["lr"] = 0.75
    data.state = {"position": 10 + rank, "large": torch.arange(2**14, dtype=torch.float32)}
    random.seed(100 + rank)
    np.random.seed(200 + rank)
    torch.manual_seed(300 + rank)


if __name__ == "__main__":
    rank = ezpz.setup_torch()
    model, optimizer, data = build(use_fsdp=True)
    fill(model, optimizer, data, rank)
    ezpz.save_checkpoint(sys.argv[1], model, optimizer, step=7, data=data)
    ezpz.cleanup()
