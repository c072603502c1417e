"""Trains a vision transformer, with DDP or any of FSDP2's ways to shard."""

import argparse

import torch
from torch.nn.functional import cross_entropy

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import ExampleParser, autocast, non_negative_float, positive_int
from ezpz.examples.common.images import add_image_flags, load_images
from ezpz.models.encoders import VisionTransformer

logger = ezpz.get_logger(__name__)


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("vit", __doc__)
    add_image_flags(parser)
    parser.add("--num-workers", type=positive_int, default=0, help="picture readers per rank")
    parser.add("--max-iters", type=positive_int, default=100)
    parser.add("--batch-size", type=positive_int, default=128, help="per rank")
    parser.add("--lr", type=non_negative_float, default=3e-4)
    parser.add(
        "--warmup",
        type=non_negative_float,
        default=0.1,
        help="steps not plotted: a count or fraction",
    )
    parser.add("--seed", type=int, default=0)
    parser.add("--patch-size", type=positive_int, help="default: 16, or less to get four patches")
    parser.add("--depth", type=positive_int, default=4)
    parser.add("--num-heads", type=positive_int, default=4)
    parser.add("--head-dim", type=positive_int, default=32)
    parser.add_model_size_flag(
        *("depth", "num_heads", "head_dim"),
        debug=(2, 2, 16),
        s=(4, 4, 32),
        m=(12, 6, 64),
        l=(12, 12, 64),
        xl=(24, 16, 64),
        xxl=(32, 16, 80),
        xxxl=(48, 16, 104),
    )
    parser.add("--attn-type", choices=("native", "sdpa"), default="native")
    parser.add("--fsdp", action="store_true", help="shard the model, instead of using DDP")
    strategies = ("full-shard", "shard-grad-op", "no-shard", "hybrid-shard")
    parser.add("--fsdp-sharding-strategy", choices=strategies, help="default: full-shard")
    parser.add_checkpoint_flags()
    parser.add_dtype_flag()
    parser.add_compile_and_profile_flags()
    args = parser.parse()
    if args.fsdp_sharding_strategy and not args.fsdp:
        parser.error("--fsdp-sharding-strategy needs --fsdp; add it")
    return args


def wrap_in_ddp_or_fsdp(model: torch.nn.Module, args: argparse.Namespace) -> torch.nn.Module:
    """Wrap the model in DDP or FSDP, as the flags ask."""
    strategy, mesh = args.fsdp_sharding_strategy, None
    if strategy in ("no-shard", "hybrid-shard"):
        # Each node holds a whole copy with hybrid-shard, and each rank with no-shard.
        ranks = ezpz.get_world_size()
        copies = (
            ranks if strategy == "no-shard" else ezpz.all_reduce(int(ezpz.get_local_rank() == 0))
        )
        mesh = ezpz.init_device_mesh_safe(
            ezpz.get_torch_device_type(),
            (copies, ranks // copies),
            mesh_dim_names=("copy", "shard"),
        )
    reshard = strategy != "shard-grad-op"
    return ezpz.wrap_model(model, args.fsdp, args.dtype, mesh, reshard_after_forward=reshard)


def main() -> None:
    """Train the vision transformer, and report its held-out accuracy."""
    args = parse_arguments()
    ezpz.setup_torch(seed=args.seed)
    device = ezpz.get_torch_device_type()
    data = load_images(args)
    # Whole batches only: an epoch is a few steps, and a short one would be compiled anew.
    loader = training.make_loader(
        data.train, args.batch_size, args.seed, num_workers=args.num_workers, drop_last=True
    )
    size = data.shape[-1]
    patch = args.patch_size or max(
        n for n in range(1, 17) if size % n == 0 and (n == 1 or n < size)
    )
    if size % patch:
        raise ezpz.EzpzError(f"--patch-size {patch} does not divide {size} pixels; change it")

    shape = (args.depth, args.num_heads, args.head_dim)
    model: torch.nn.Module = VisionTransformer(
        data.shape, data.classes, patch, *shape, fused_attention=args.attn_type == "sdpa"
    ).to(device)
    flops = ezpz.try_estimate(model, (args.batch_size, *data.shape))
    model = wrap_in_ddp_or_fsdp(model, args)
    if args.compile:
        model.compile(mode=args.compile_mode)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    options = training.loop_options(args, loader)
    loop = ezpz.steps(args.ckpt_dir, model, optimizer, loader, total=args.max_iters, **options)
    history, outdir = training.make_history("vit", args.outdir, vars(args))
    with ezpz.profiling_context_from_args(args, outdir) as profiler:
        for step, batch in loop:
            images, labels = (tensor.to(device) for tensor in batch)
            started = training.synchronized_time()
            with autocast(args.dtype):
                loss = cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            speed = training.speed_since(started, flops)
            line = history.update({"iter": step, "loss": loss, **speed}, step=step)
            if step % 10 == 0:
                logger.info(line)
            if profiler:
                profiler.step()

    accuracy = training.evaluate(
        model, data.held_out, training.is_top1_correct, args.batch_size, args.dtype
    )
    training.report_and_cleanup(history, outdir, {"held_out_accuracy": accuracy}, args.warmup)


if __name__ == "__main__":
    training.run_example(main)
