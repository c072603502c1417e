"""Trains a convolutional classifier, sharded over the ranks with FSDP2."""

import argparse

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.functional import cross_entropy

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import ExampleParser, autocast, non_negative_float, positive_int
from ezpz.examples.common.images import add_image_flags, load_images
from ezpz.models.convnet import make_convnet

logger = ezpz.get_logger(__name__)


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("fsdp", __doc__)
    add_image_flags(parser)
    parser.add("--num-workers", type=positive_int, default=0, help="picture readers per rank")
    parser.add("--epochs", type=positive_int, default=10)
    parser.add("--batch-size", type=positive_int, default=64, help="per rank")
    parser.add("--lr", type=non_negative_float, default=1e-3)
    parser.add(
        "--gamma", type=non_negative_float, default=0.7, help="the rate's factor after each epoch"
    )
    parser.add("--seed", type=int, default=0)
    parser.add("--save-model", action="store_true", help="write the whole model as model.pt")
    parser.add("--channels", type=positive_int, default=32, help="of the first convolution")
    parser.add("--hidden", type=positive_int, default=512, help="the width of the classifier")
    parser.add_model_size_flag(
        *("channels", "hidden"),
        debug=(16, 128),
        s=(32, 512),
        m=(64, 1024),
        l=(128, 2048),
        xl=(256, 4096),
        xxl=(512, 8192),
        xxxl=(1024, 16384),
    )
    parser.add_checkpoint_flags()
    parser.add_dtype_flag()
    parser.add_compile_and_profile_flags()
    return parser.parse()


def main() -> None:
    """Train the classifier, and report its held-out accuracy."""
    args = parse_arguments()
    rank = ezpz.setup_torch(seed=args.seed)
    device = ezpz.get_torch_device_type()
    data = load_images(args)
    # Whole batches only: an epoch is a few steps, and a short one would be compiled anew.
    loader = training.make_loader(
        data.train, args.batch_size, args.seed, num_workers=args.num_workers, drop_last=True
    )

    model = make_convnet(data.shape[0], data.classes, args.channels, args.hidden).to(device)
    flops = ezpz.try_estimate(model, (args.batch_size, *data.shape))
    model = ezpz.wrap_model(model, dtype=args.dtype)
    if args.compile:
        model.compile(mode=args.compile_mode)
    # After wrapping, which replaces the parameters with shards.
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, args.gamma)

    def held_out_accuracy() -> float:
        score = training.is_top1_correct
        return training.evaluate(model, data.held_out, score, args.batch_size, args.dtype)

    steps = args.epochs * len(loader)
    options = {"schedule": schedule, **training.loop_options(args, loader)}
    loop = ezpz.steps(args.ckpt_dir, model, optimizer, loader, total=steps, **options)
    history, outdir = training.make_history("fsdp", args.outdir, vars(args))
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
            metrics = {"iter": step, "loss": loss, **speed}
            if ends_epoch := (step + 1) % len(loader) == 0:
                schedule.step()
                metrics["held_out_accuracy"] = held_out_accuracy()
            line = history.update(metrics, step=step)
            if ends_epoch or step % 10 == 0:
                logger.info(line)
            if profiler:
                profiler.step()

    if args.save_model:
        # Every rank takes part in gathering the shards.
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=whole)
        if rank == 0:
            torch.save(weights, outdir / "model.pt")
    training.report_and_cleanup(history, outdir, {"held_out_accuracy": held_out_accuracy()})


if __name__ == "__main__":
    training.run_example(main)
