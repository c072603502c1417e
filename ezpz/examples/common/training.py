"""The parts of an example's training loop: its loader, evaluation, metrics and report."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler

import ezpz
from ezpz.examples.common.flags import autocast

logger = ezpz.get_logger(__name__)


def make_loader(
    dataset: Dataset[Any], batch_size: int, seed: int, tensor_parallel_size: int = 1, **options: Any
) -> DataLoader[Any]:
    """Return this rank's loader. A small data set is repeated, to fill one batch on every rank."""
    # The ranks that split one copy of the model get the same batch.
    share, shares = (n // tensor_parallel_size for n in (ezpz.get_rank(), ezpz.get_world_size()))
    copies = math.ceil(batch_size * shares / len(dataset))  # type: ignore[arg-type]
    dataset = ConcatDataset([dataset] * copies)
    sampler: DistributedSampler[Any] = DistributedSampler(dataset, shares, share, seed=seed)
    return DataLoader(dataset, batch_size, sampler=sampler, **options)


def loop_options(args: argparse.Namespace, loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the keywords of `ezpz.steps` for the checkpoint flags and a loader."""
    copies = len(getattr(loader.dataset, "datasets", [None]))
    return {
        "save_every": args.save_interval,
        "resume": not args.no_resume,
        "data_version": f"{copies}-copies" if copies > 1 else None,
    }


Score = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def is_top1_correct(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return, for each sample, whether the highest logit is that of its label."""
    return logits.argmax(-1) == labels


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each sequence's mean cross entropy."""
    losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)


@torch.no_grad()
def evaluate(
    model: Callable[[torch.Tensor], torch.Tensor],
    dataset: Dataset[Any],
    score: Score,
    batch_size: int,
    dtype: str,
    tensor_parallel_size: int = 1,
) -> float:
    """Return a model's mean `score` on a data set split among the ranks. All must call it."""
    device = ezpz.get_torch_device_type()
    share, shares = (n // tensor_parallel_size for n in (ezpz.get_rank(), ezpz.get_world_size()))
    # FSDP needs as many batches on every rank, so the sampler repeats a few samples at the end.
    sampler: DistributedSampler[Any] = DistributedSampler(dataset, shares, share, shuffle=False)
    with autocast(dtype):
        scores = [
            score(model(inputs.to(device)), targets.to(device))
            for inputs, targets in DataLoader(dataset, batch_size, sampler=sampler)
        ]
    unrepeated = len(range(share, len(dataset), shares))  # type: ignore[arg-type]
    total = torch.cat(scores)[:unrepeated].float().sum().item()
    return float(ezpz.all_reduce(total) / ezpz.all_reduce(unrepeated))


def run_example(main: Callable[[], None]) -> None:
    """Call an example's `main`, and exit with one line instead of a traceback on bad input."""
    try:
        main()
    except ezpz.EzpzError as error:
        sys.exit(f"error: {error}")


def make_history(
    name: str, outdir: str | None, config: Mapping[str, Any], **options: Any
) -> tuple[ezpz.History, Path]:
    """Create an example's output folder and `History` of metrics. Every rank must call it."""
    folder = Path(outdir) if outdir else ezpz.get_example_outdir(f"ezpz.examples.{name}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ezpz.EzpzError(f"cannot create {folder}: {error.strerror}; choose another") from None
    journal = folder / "metrics.jsonl"
    return ezpz.History(jsonl_path=journal, outdir=folder, config=config, **options), folder


def synchronized_time() -> float:
    """Wait for the device to finish its work, and return the time."""
    ezpz.synchronize()
    return time.perf_counter()


def speed_metrics(flops: float, seconds: float) -> dict[str, float]:
    """Return the time, TFLOPS and MFU of a step in which this rank did `flops` operations."""
    return {
        "dt": seconds,
        "tflops": flops / seconds / 1e12,
        "mfu": ezpz.compute_mfu(flops, seconds),
    }


def speed_since(started: float, flops: float) -> dict[str, float]:
    """Return the `speed_metrics` of a step that began at the `synchronized_time` given."""
    return speed_metrics(flops, synchronized_time() - started)


def report_and_cleanup(
    history: ezpz.History, outdir: Path, result: Mapping[str, Any], warmup: float = 0
) -> None:
    """Write an example's training report, with `result` in it, and destroy the process group."""
    history.finalize(outdir, warmup=warmup, env_info={"Result": result})
    if result:
        logger.info("Result: %s", ezpz.format_compact_summary(dict(result)))
    ezpz.cleanup()
