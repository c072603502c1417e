"""The smallest training loop: an MLP learns to rebuild its input."""

import argparse

import numpy as np
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import (
    ExampleParser,
    autocast,
    non_negative_float,
    positive_int,
    positive_ints,
)
from ezpz.models.minimal import SequentialLinearNet

logger = ezpz.get_logger(__name__)


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("minimal", __doc__)
    sizes = "256,512,1024,2048,1024,512,256,128"
    parser.add("--data-file", variable="DATA_FILE", help="a .npy table; default: random rows")
    parser.add("--train-iters", type=positive_int, default=500, variable="TRAIN_ITERS")
    parser.add(
        "--batch-size", type=positive_int, default=64, variable="BATCH_SIZE", help="per rank"
    )
    parser.add("--input-size", type=positive_int, variable="INPUT_SIZE", help="default: 128")
    parser.add(
        "--output-size", type=positive_int, variable="OUTPUT_SIZE", help="default: the input's"
    )
    parser.add("--layer-sizes", type=positive_ints, default=sizes, variable="LAYER_SIZES")
    parser.add("--lr", type=non_negative_float, default=1e-3)
    parser.add("--seed", type=int, default=0, variable="SEED")
    parser.add("--log-freq", type=positive_int, default=1, variable="LOG_FREQ")
    parser.add("--print-freq", type=positive_int, default=10, variable="PRINT_FREQ")
    parser.add(
        "--warmup",
        type=non_negative_float,
        default=10,
        variable="WARMUP_ITERS",
        help="rows not plotted",
    )
    parser.add("--project-name", variable="PROJECT_NAME", help="track the run under this name")
    parser.add_checkpoint_flags()
    parser.add_dtype_flag(variable="DTYPE")
    return parser.parse()


def load_training_data(file: str | None, width: int | None) -> torch.Tensor:
    """Return the training data from a file, or random rows if there is none."""
    if not file:
        # Mixtures of a few factors, so that there is something to find.
        return torch.randn(8192, 8) @ torch.randn(8, width or 128) / 8**0.5
    try:
        rows = torch.tensor(np.load(file), dtype=torch.float32)
    except (OSError, EOFError, TypeError, ValueError) as error:
        raise ezpz.EzpzError(f"cannot read {file} ({error}); name a .npy file of numbers") from None
    if rows.ndim != 2 or not rows.numel() or width not in (None, rows.shape[1]):
        raise ezpz.EzpzError(f"{file} is {tuple(rows.shape)}; make it (rows, {width or 'columns'})")
    return rows


def main() -> None:
    """Train the network to rebuild its input."""
    args = parse_arguments()
    ezpz.setup_torch()
    device = ezpz.get_torch_device_type()
    ezpz.seed_everything(args.seed)
    rows = load_training_data(args.data_file, args.input_size)
    loader = training.make_loader(TensorDataset(rows), args.batch_size, args.seed)
    width = rows.shape[1]
    columns = torch.arange(args.output_size or width, device=device) % width

    model: torch.nn.Module = SequentialLinearNet(width, len(columns), args.layer_sizes).to(device)
    flops_per_row = ezpz.try_estimate(model, (1, width))
    model = ezpz.wrap_model(model, use_fsdp=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)

    options = training.loop_options(args, loader)
    loop = ezpz.steps(args.ckpt_dir, model, optimizer, loader, total=args.train_iters, **options)
    history, outdir = training.make_history(
        "minimal", args.outdir, vars(args), project_name=args.project_name
    )
    for step, (batch,) in loop:
        batch = batch.to(device)
        started = training.synchronized_time()
        with autocast(args.dtype):
            loss = mse_loss(model(batch), batch[:, columns])
        forward_done = training.synchronized_time()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        done = training.synchronized_time()
        if step % args.log_freq == 0:
            times = {"dtf": forward_done - started, "dtb": done - forward_done}
            speed = training.speed_metrics(len(batch) * flops_per_row, done - started)
            line = history.update({"iter": step, "loss": loss, **times, **speed}, step=step)
            if step % args.print_freq == 0:
                logger.info(line)

    batch = rows[: args.batch_size].to(device)
    with torch.no_grad():
        final_loss = mse_loss(model(batch), batch[:, columns]).item()
    training.report_and_cleanup(history, outdir, {"final_loss": final_loss}, args.warmup)


if __name__ == "__main__":
    training.run_example(main)
