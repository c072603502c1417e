"""The parts of an example's training loop: its batches, evaluation, metrics and report."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ezpz
from ezpz.examples.common.flags import autocast


class StepBatchSampler:
    """Gives this rank its batch for each step, in an order that depends only on the seed.

    A resumed run therefore goes on in the same order.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        seed: int,
        tensor_parallel_size: int = 1,
        workers: int = 0,
    ) -> None:
        self._dataset, self._batch_size = dataset, batch_size
        self._seed, self._workers = seed, workers
        # The ranks that share one copy of the model get the same batch.
        self._share = ezpz.get_rank() // tensor_parallel_size
        self._shares = ezpz.get_world_size() // tensor_parallel_size
        self._samples = len(dataset)  # type: ignore[arg-type]
        self.per_epoch = -(-self._samples // (batch_size * self._shares))

    def iter_steps(self, start: int, stop: int) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """Yield each step from `start` to `stop`, with this rank's batch for it on the device."""
        indices = itertools.islice(self._indices_from(start), max(0, stop - start))
        loader = DataLoader(self._dataset, batch_sampler=indices, num_workers=self._workers)
        device = ezpz.get_torch_device_type()
        for step, batch in enumerate(loader, start):
            yield step, [tensor.to(device) for tensor in batch]

    def _indices_from(self, step: int) -> Iterator[list[int]]:
        first_epoch, skipped = divmod(step, self.per_epoch)
        for epoch in itertools.count(first_epoch):
            generator = torch.Generator().manual_seed(self._seed + epoch)
            order = torch.randperm(self._samples, generator=generator)
            # The last batch is filled up from the first, so that every step has the same FLOPs.
            places = torch.arange(self.per_epoch * self._shares * self._batch_size) % self._samples
            table = order[places].view(self.per_epoch, self._shares, self._batch_size)
            yield from (row.tolist() for row in table[skipped:, self._share])
            skipped = 0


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


logger = ezpz.get_logger(__name__)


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


def report_and_cleanup(
    history: ezpz.History, outdir: Path, result: Mapping[str, Any], warmup: float = 0
) -> None:
    """Write an example's training report, with `result` in it, and destroy the process group."""
    history.finalize(outdir, warmup=warmup, env_info={"Result": result})
    if result:
        logger.info("Result: %s", ezpz.format_compact_summary(dict(result)))
    ezpz.cleanup()
