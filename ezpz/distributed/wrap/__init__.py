"""`wrap_model`: data parallelism that trains a model as one process would on the joined batch.

Every collective goes through a `CollectiveSchedule`, so ranks may take different paths through the
model. What cannot be made to match one process, `ReplicaCheck` turns into an error.

- `wrappers` has the entry points. `initial_weights` and `weight_loading` give all ranks one start.
- `data_parallel` looks after a wrapped model, with `gradient_reducer`, `batch_norm`, `buffers`,
  `autograd_grad`, `precision` and `optimizer_hooks`. `ddp` is the wrapper of a replicated one.
- `fully_shard` shards a model. `fsdp` then looks after it, with `fsdp_units`, `fsdp_forward` and
  `fsdp_optimizers`. `fsdp1` is torch's older FSDP.
- `sharded_tensor`, `shard_origin` and `shard_registry` let a shard act as the whole tensor.
  `replaced_parameters`, `saving` and `hugging_face` keep old references and the ways to save right.
"""
