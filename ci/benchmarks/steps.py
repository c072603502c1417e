"""What `ezpz.steps` takes from a training, and how often that lets it save to memory."""

import json
import subprocess
import sys

from measure import finish, verdict

# Each rank has a memory folder of its own, and so is the other's peer. A step sleeps, as a GPU's
# host does. The first two saves take the memory, once, and are left out.
TRAIN = """
import json, os, sys, time
from pathlib import Path
import torch, ezpz
from torch.utils.data import DataLoader, DistributedSampler
from ezpz.checkpoint.memory.store import MemoryCheckpoints

layers, width, seconds, total = map(json.loads, sys.argv[1:])
rank = ezpz.setup_torch(seed=1)
folder = Path(os.environ["EZPZ_MEMORY_DIR"], str(rank))
folder.mkdir()
os.environ["EZPZ_MEMORY_DIR"] = str(folder)
model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(width)).sum().backward()
optimizer.step()
optimizer.zero_grad()
loader = DataLoader(range(10_000), sampler=DistributedSampler(range(10_000)))
saves, save, in_loop = [], MemoryCheckpoints.save, 0.0
MemoryCheckpoints.save = lambda *a: saves.append(a[2]) or save(*a)
for step, _ in ezpz.steps(f"run-{layers}-{width}", model, optimizer, loader, total=total):
    now = time.perf_counter()
    if step <= total // 8 or len(saves) <= 2:
        began, first = now, step
    else:
        in_loop += now - left
    optimizer.step()
    time.sleep(seconds)
    torch.distributed.barrier()  # As the gradients' all-reduce does, this evens the ranks out.
    left = time.perf_counter()
if rank == 0:
    size = 12 * sum(p.numel() for p in model.parameters())
    later = sum(step > first for step in saves)
    Path("cost").write_text(json.dumps([in_loop / (now - began), (total - first) / later, size]))
ezpz.cleanup()
"""

for what, *sizes in (
    ("The loop's share of the time, with steps of 0.5 s", 4, 128, 0.5, 160),
    ("- With a larger state", 16, 1024, 0.5, 240),
    ("- With steps of 20 ms", 4, 64, 0.02, 4000),
):
    line = ["ezpz", "launch", "-np", "2", "--retries", "1", sys.executable, "-c", TRAIN]
    subprocess.run([*line, *map(str, sizes)], check=True, capture_output=True)
    with open("cost") as file:  # noqa: PTH123
        share, interval, size = json.load(file)
    detail = f"{size / 1e6:,.1f} MB a rank, saved to memory once in {interval:.1f} steps"
    verdict(what, detail, 100 * share, 3, "%")
finish()
