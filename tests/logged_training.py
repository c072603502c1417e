"""A training with `ezpz.steps` that logs each step of each rank: `FOLDER KIND STEPS SECONDS`."""

import hashlib
import json
import os
import socket
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ezpz


class Augmented(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index, torch.full([16], index / 40) + torch.randn(16) / 10


class Ledger:
    """The samples that have gone into the weights."""

    def __init__(self):
        self.samples = []

    def state_dict(self):
        return {"samples": json.dumps(self.samples)}

    def load_state_dict(self, state):
        self.samples = json.loads(state["samples"])


def main(folder, kind, total, seconds):
    rank = ezpz.setup_torch(seed=1)
    model = nn.Sequential(nn.Linear(16, 256), nn.Dropout(0.1), nn.Linear(256, 256), nn.Tanh())
    model = ezpz.wrap_model(model, use_fsdp=kind == "fsdp", dtype="fp32")
    optimizer = torch.optim.AdamW(model.parameters())
    objects = {"schedule": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)}
    objects["ledger"] = ledger = Ledger()
    sampler = DistributedSampler(Augmented(), ezpz.get_world_size(), rank)
    loader = DataLoader(Augmented(), 3, sampler=sampler, num_workers=int(kind == "ddp"))
    facts = {"rank": rank, "pid": os.getpid(), "host": socket.gethostname()}
    facts["memory"] = os.environ.get("EZPZ_MEMORY_DIR")
    folder.mkdir(exist_ok=True)
    loop = ezpz.steps(
        folder / "checkpoints", model, optimizer, loader, total=total, save_every=6, **objects
    )
    for step, (samples, inputs) in loop:
        with (folder / f"steps-{rank}").open("a") as log:
            log.write(json.dumps({**facts, "step": step, "samples": samples.tolist()}) + "\n")
        model(inputs).sub(0.5).square().mean().backward()
        time.sleep(seconds)
        optimizer.step()
        objects["schedule"].step()
        optimizer.zero_grad()
        ledger.samples.append(samples.tolist())
    weights = b"".join(ezpz.grab_tensor(p).tobytes() for p in model.parameters())
    result = {"weights": hashlib.sha256(weights).hexdigest(), "samples": ledger.samples}
    (folder / f"result-{rank}").write_text(json.dumps(result))
    ezpz.cleanup()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
