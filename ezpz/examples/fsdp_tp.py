"""Trains a Llama-style language model with tensor parallelism x FSDP2, and resumes it."""

import argparse
import warnings

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import ExampleParser, autocast, non_negative_float, positive_int
from ezpz.examples.common.language_models import add_llama_flags, load_text_datasets, make_llama
from ezpz.models.llama import Llama
from ezpz.models.lora import add_lora_adapters, zero_init_lora

logger = ezpz.get_logger(__name__)

ADAPTED_LAYERS = ("query", "key", "value")


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("fsdp_tp", __doc__)
    add_llama_flags(parser)
    parser.add(
        "--tp", type=positive_int, help="ranks that split each layer; default: 2, if that divides"
    )
    parser.add("--dp-replicate", type=positive_int, default=1, help="copies of the sharded model")
    parser.add("--dp-shard", type=int, default=-1, help="ranks to shard over; -1: the rest")
    parser.add("--batch-size", type=positive_int, default=1, help="per data parallel rank")
    parser.add("--epochs", type=positive_int, help="default: 5")
    parser.add("--train-iters", type=positive_int, help="steps, instead of epochs")
    parser.add("--lr", type=non_negative_float, default=1e-3)
    parser.add("--seed", type=int, default=0)
    parser.add("--ac", action="store_true", help="recompute activations, to save memory")
    parser.add("--init-from", help="start from these weights: a checkpoint or a file")
    parser.add(
        "--lora-rank", type=positive_int, help="freeze the model and train adapters of this rank"
    )
    parser.add_checkpoint_flags()
    parser.add_dtype_flag()
    parser.add_compile_and_profile_flags()
    args = parser.parse()
    if args.epochs and args.train_iters:
        parser.error("--epochs and --train-iters exclude each other; give one")
    return args


def make_mesh(args: argparse.Namespace) -> DeviceMesh:
    """Return the device mesh with the data- and tensor-parallel sizes that the flags give."""
    ranks = ezpz.get_world_size()
    tp = args.tp or (1 if ranks % (2 * args.dp_replicate * abs(args.dp_shard or 1)) else 2)
    shard = max(1, ranks // (tp * args.dp_replicate)) if args.dp_shard == -1 else args.dp_shard
    if args.dp_replicate * shard * tp != ranks:
        raise ezpz.EzpzError(
            f"--dp-replicate x --dp-shard x --tp is {args.dp_replicate} x {shard} x {tp}, "
            f"but there are {ranks} ranks; change one of them"
        )
    if args.n_kv_heads % tp:
        raise ezpz.EzpzError(
            f"--tp {tp} does not divide --n-kv-heads {args.n_kv_heads}; change one"
        )
    # Neighbouring ranks share a node, so the last dimension gets the fastest links.
    shape, names = (args.dp_replicate, shard, tp), ("replicate", "shard", "tp")
    return ezpz.init_device_mesh_safe(ezpz.get_torch_device_type(), shape, mesh_dim_names=names)


def apply_tensor_parallelism(model: Llama, mesh: DeviceMesh, has_adapters: bool) -> None:
    """Apply tensor parallelism, so that each rank computes its own heads and hidden units."""
    # Not the embedding: a compiled block mishandles an input whose all-reduce is still pending.
    plan: dict[str, ParallelStyle] = {
        "blocks.*.attention.out": RowwiseParallel(),
        "blocks.*.gate": ColwiseParallel(),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    for name in ADAPTED_LAYERS:
        for part in (".base", ".widen") if has_adapters else ("",):
            plan[f"blocks.*.attention.{name}{part}"] = ColwiseParallel()
    parallelize_module(model, mesh, plan)
    # The gathered logits are a view, which is safe since nothing changes them in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")


def compile_blocks(model: Llama, mode: str | None) -> None:
    """Compile the model's blocks one by one, so that they share one compilation."""
    for block in model.blocks:
        block.compile(mode=mode, dynamic=False)  # A short last batch gets its own graph.
    # Without gradients, CUDA graphs would take each block for a new step, and overwrite the last
    # block's output.
    model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())


def main() -> None:
    """Train the model, resuming from a checkpoint if there is one."""
    args = parse_arguments()
    ezpz.setup_torch()
    device = ezpz.get_torch_device_type()
    mesh = make_mesh(args)
    tp = mesh["tp"].size()
    train, held_out, vocabulary = load_text_datasets(args)
    loader = training.make_loader(train, args.batch_size, args.seed, tp)
    steps = args.train_iters or (args.epochs or 5) * len(loader)

    with torch.device("meta"):  # No rank ever holds the whole model.
        llama = make_llama(args, vocabulary)
        if args.lora_rank:
            add_lora_adapters(llama, ADAPTED_LAYERS, args.lora_rank)
    if args.ac:
        llama.recompute_activations()
    if tp > 1:
        apply_tensor_parallelism(llama, mesh["tp"], bool(args.lora_rank))
    model = ezpz.wrap_model(
        llama,
        dtype=args.dtype,
        device_mesh=mesh["replicate", "shard"] if args.dp_replicate > 1 else mesh["shard"],
        weights=args.init_from,
        strict=not args.lora_rank,
        init=zero_init_lora,
    )
    flops_per_sequence = ezpz.try_estimate(model, (1, args.seq_len))
    if args.compile:
        compile_blocks(llama, args.compile_mode)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(  # Up for 10 steps, then down to a tenth.
        optimizer, lambda step: min((step + 1) / 10, 1 - 0.9 * step / steps)
    )

    options = {"schedule": schedule, **training.loop_options(args, loader)}
    loop = ezpz.steps(args.ckpt_dir, model, optimizer, loader, total=steps, **options)
    history, outdir = training.make_history("fsdp_tp", args.outdir, vars(args))
    with ezpz.profiling_context_from_args(args, outdir) as profiler:
        for step, batch in loop:
            tokens, targets = (tensor.to(device) for tensor in batch)
            started = training.synchronized_time()
            with autocast(args.dtype):
                loss = training.token_loss(model(tokens), targets).mean()
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            speed = training.speed_since(started, len(tokens) * flops_per_sequence)
            # With step=, trackers see a step that is repeated after a resume.
            line = history.update({"iter": step, "loss": loss, **speed}, step=step)
            if step % 10 == 0:
                logger.info(line)
            if profiler:
                profiler.step()

    held_out_loss = training.evaluate(
        model, held_out, training.token_loss, args.batch_size, args.dtype, tp
    )
    result = {"steps": max(steps, loop.start), "held_out_loss": held_out_loss}
    training.report_and_cleanup(history, outdir, result)


if __name__ == "__main__":
    training.run_example(main)
