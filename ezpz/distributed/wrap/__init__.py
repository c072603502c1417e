"""Data parallelism that trains a model as one plain process would on the joined batch.

`models` has the entry points. `ddp` and `reducer` replicate a model, and the `fsdp` files shard it.
Both run their collectives through a `CollectiveSchedule`, so ranks may take different paths through
the model. `batch_norm`, `buffers`, `precision`, `optimizers` and `saving` each keep one more part
of a program as it is in one process. What is left, `ReplicaCheck` turns into an error.
"""

from ezpz.distributed.wrap.wrappers import (
    wrap_model,
    wrap_model_for_ddp,
    wrap_model_for_fsdp,
    wrap_model_for_fsdp2,
)

__all__ = ["wrap_model", "wrap_model_for_ddp", "wrap_model_for_fsdp", "wrap_model_for_fsdp2"]
