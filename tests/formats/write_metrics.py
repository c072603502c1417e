"""Wrote metrics-a88d832/ and metrics-97480c2/, on those commits. Later releases only read them.

ezpz launch -np 2 -- python3 write_metrics.py first
ezpz launch -np 2 -- python3 write_metrics.py second

The first job saves after step 2 and ends after step 4. The second resumes at step 3, and its
rank 1 diverges at step 5.
"""

import math
import sys

import torch

import ezpz

is_first, rank = sys.argv[1] == "first", ezpz.setup_torch()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
start = ezpz.load_checkpoint("checkpoints", model, optimizer)
history = ezpz.History(jsonl_path="out/metrics.jsonl", report_enabled=False)
for step in range(start, 5 if is_first else 7):
    loss = math.nan if rank and step >= 5 else (10 if is_first else 20) - step + rank
    history.update({"step": step, "train/loss": float(loss), "dt": 0.5, "phase": sys.argv[1]})
    if step % 2 == 0:
        history.update({"step": step, "eval/scores": [step, rank]})
    if step == 2:
        ezpz.save_checkpoint("checkpoints", model, optimizer, step=3)
if not is_first:
    history.finalize("out", plot=False)
ezpz.cleanup()
