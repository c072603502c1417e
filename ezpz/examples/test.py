"""Trains a classifier on handwritten digits, and fails unless it learns and the ranks agree.

The data is E. Alpaydin and C. Kaynak's (UCI, 1998), as scikit-learn ships it; see data/README.md.
"""

import argparse
import hashlib
import math
import sys

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import (
    ExampleParser,
    autocast,
    non_negative_float,
    positive_int,
    positive_ints,
)
from ezpz.examples.common.images import add_image_flags, load_images
from ezpz.models.minimal import SequentialLinearNet

logger = ezpz.get_logger(__name__)


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("test", __doc__)
    add_image_flags(parser)
    parser.add("--train-iters", type=positive_int, default=200)
    parser.add("--batch-size", type=positive_int, default=128, help="per rank")
    parser.add("--lr", type=float, default=3e-3)
    parser.add("--layer-sizes", type=positive_ints, default="512,256,128")
    parser.add_model_size_flag(
        "layer_sizes",
        debug=("128,64",),
        s=("512,256,128",),
        m=("1024,512,256",),
        l=("2048,1024,512",),
        xl=("4096,2048,1024",),
        xxl=("8192,4096,2048",),
        xxxl=("16384,8192,4096",),
    )
    parser.add(
        "--required-accuracy", type=non_negative_float, help="default: 0.95 on digits, else 0.9"
    )
    for kind in ("tensor", "pipeline", "context"):
        parser.add(
            f"--{kind[0]}p", type=positive_int, default=1, help=f"check {kind} parallel groups"
        )
    parser.add("--warmup", type=int, default=5, help="steps left out of the plots")
    parser.add("--log-freq", type=positive_int, default=1)
    parser.add("--print-freq", type=positive_int, default=10)
    parser.add("--save-datasets", action=argparse.BooleanOptionalAction, default=True)
    parser.add("--no-distributed-history", action="store_true")
    parser.add_dtype_flag()
    parser.add_compile_and_profile_flags()
    return parser.parse()


def check_parallel_groups(args: argparse.Namespace) -> None:
    """Create the TP, PP, CP and DP process groups, and exit if an all-reduce in one is wrong."""
    ezpz.initialize_tensor_parallel(args.tp, args.pp, args.cp)
    mesh = ezpz.get_device_mesh()
    for name in ("tp", "pp", "cp", "dp"):
        group = mesh.get_group(name)
        members = dist.get_process_group_ranks(group)
        total = torch.tensor(ezpz.get_rank(), device=mesh.device_type)
        dist.all_reduce(total, group=group)
        if total != sum(members):
            sys.exit(f"FAILED: in the {name} group, the ranks {members} add up to {total.item()}")
        logger.info("The %s group of ranks %s works.", name, members)


def ranks_with_diverged_weights(model: torch.nn.Module) -> list[int]:
    """Return the ranks whose weights differ from rank 0's."""
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    digests = [""] * ezpz.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(ezpz.grab_tensor(weights)).hexdigest())
    return [rank for rank, digest in enumerate(digests) if digest != digests[0]]


def main() -> None:
    """Train the classifier, and fail unless it learns and all ranks agree."""
    args = parse_arguments()
    # Each rank gets its own seed, and so its own batches.
    rank = ezpz.setup_torch(seed=1)
    device = ezpz.get_torch_device_type()
    data = load_images(args)
    pixels = math.prod(data.shape)

    model: torch.nn.Module = SequentialLinearNet(pixels, data.classes, args.layer_sizes).to(device)
    flops = ezpz.try_estimate(model, (args.batch_size, pixels))
    # With DDP each rank has all the weights, so there is something to compare.
    model = ezpz.wrap_model(model, use_fsdp=False)
    if args.compile:
        model.compile(mode=args.compile_mode)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.train_iters)
    if args.tp * args.pp * args.cp > 1:
        check_parallel_groups(args)

    statistics = False if args.no_distributed_history else None
    history, outdir = training.make_history(
        "test", args.outdir, vars(args), distributed_history=statistics
    )
    with ezpz.profiling_context_from_args(args, outdir) as profiler:
        for step in range(args.train_iters):
            drawn = torch.randint(len(data.train), (args.batch_size,)).tolist()
            images, labels = (t.to(device) for t in default_collate([data.train[n] for n in drawn]))
            noisy = (images + 0.2 * torch.randn_like(images)).flatten(1)
            started = training.synchronized_time()
            with autocast(args.dtype):
                logits = model(noisy)
                loss = cross_entropy(logits, labels)
            forward_done = training.synchronized_time()
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            done = training.synchronized_time()
            if step % args.log_freq == 0:
                metrics = {
                    "iter": step,
                    "loss": loss,
                    "accuracy": training.is_top1_correct(logits, labels).float().mean(),
                    "dtf": forward_done - started,
                    "dtb": done - forward_done,
                }
                summary = history.update(metrics | training.speed_metrics(flops, done - started))
                if step % args.print_freq == 0:
                    logger.info(summary)
            if profiler:
                profiler.step()

    accuracy = training.evaluate(
        lambda images: model(images.flatten(1)),
        data.held_out,
        training.is_top1_correct,
        args.batch_size,
        "fp32",
    )
    different = ranks_with_diverged_weights(model)
    result = {"held_out_accuracy": accuracy, "ranks_agree": not different}
    history.finalize(
        outdir, warmup=args.warmup, save=args.save_datasets, env_info={"Result": result}
    )
    size = ezpz.get_world_size()
    ezpz.cleanup()

    if rank != 0:
        return
    if different:
        sys.exit(f"FAILED: the weights of ranks {different} differ from those of rank 0")
    kind, usual = ("digits", 0.95) if args.dataset == "digits" else ("images", 0.9)
    required = usual if args.required_accuracy is None else args.required_accuracy
    score = f"{accuracy:.1%} on {len(data.held_out)} held-out {kind}"
    if accuracy < required:
        sys.exit(f"FAILED: {score}, and {required:.0%} is required")
    logger.info("PASSED: %s, with the same weights on all ranks (%d)", score, size)


if __name__ == "__main__":
    training.run_example(main)
