"""Wrote format-1/, on 2 ranks of commit a88d832. Later releases only read that folder.

On commit 97480c2 it wrote the checkpoint in format-2/.

ezpz launch -np 2 -- python3 write_format_1.py format-1
"""

import hashlib
import shutil
import sys
from pathlib import Path

import torch

import ezpz
from ezpz.yeet.sources import ImageSource

folder = Path(sys.argv[1])
rank = ezpz.setup_torch()

model = torch.nn.Linear(2, 4)
with torch.no_grad():
    model.weight.copy_(torch.arange(8.0).reshape(4, 2))
    model.bias.zero_()
model = ezpz.wrap_model(model, dtype="fp32")
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
model(torch.ones(1, 2)).sum().backward()
optimizer.step()
schedule.step()
torch.manual_seed(100 + rank)
ezpz.save_checkpoint(folder / "checkpoints", model, optimizer, step=1, schedule=schedule)

history = ezpz.History(jsonl_path=folder / "metrics.jsonl", report_enabled=False)
for step in range(3):
    history.update({"loss": 8 / 2**step + rank, "note": "text", "shape": [step, 1]}, step=step)

if rank == 0:
    shutil.copy(folder / "metrics.jsonl", folder / "kept.jsonl")
    history.finalize("scratch", plot=False)
    (folder / "kept.jsonl").replace(folder / "metrics.jsonl")
    shutil.copy("scratch/dataset_dataset.h5", folder)

    data = bytes(range(256)) * 600
    Path("scratch/image").write_bytes(data)
    ImageSource(Path("scratch/image"), hashlib.sha256(data).hexdigest(), folder).manifest()
    shutil.rmtree("scratch")
ezpz.cleanup()
