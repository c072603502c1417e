"""Prepares the process from which `ranks.on_ranks` forks its ranks."""

import gc
import importlib

for name in (
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "xarray",
):
    importlib.import_module(name)

# Otherwise a full collection is due, and each rank would make it, copying every page that it reads.
gc.collect()
