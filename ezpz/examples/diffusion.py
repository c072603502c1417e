"""Trains a diffusion model on text, and prints its samples.

Noise hides each word, with a chance that grows with the level. Sampling starts with all hidden.
"""

import argparse
import collections
import itertools
import math
from collections.abc import Iterable

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import ExampleParser, autocast, non_negative_float, positive_int
from ezpz.examples.common.text import OPTICKS, add_text_flags, documents_from_flags
from ezpz.models.encoders import TextDenoiser

logger = ezpz.get_logger(__name__)

HIDDEN, PADDING, RARE = range(3)
MOST_WORDS = 10_000


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("diffusion", __doc__)
    add_text_flags(parser, "--hf-dataset")
    parser.add("--train-steps", type=positive_int, default=400, variable="TRAIN_STEPS")
    parser.add(
        "--timesteps", type=positive_int, default=64, variable="TIMESTEPS", help="noise levels"
    )
    parser.add(
        "--seq-len", type=positive_int, default=12, variable="SEQ_LEN", help="words per document"
    )
    parser.add("--batch-size", type=positive_int, default=8, variable="BATCH_SIZE", help="per rank")
    parser.add("--samples", type=positive_int, default=3, variable="SAMPLES")
    parser.add("--lr", type=non_negative_float, default=3e-3, variable="LR")
    parser.add("--seed", type=int, default=0)
    parser.add(
        "--hidden", type=positive_int, default=128, variable="HIDDEN", help="the model's width"
    )
    parser.add("--n-layers", type=positive_int, default=2)
    parser.add("--n-heads", type=positive_int, default=4)
    parser.add_model_size_flag(
        *("hidden", "n_layers", "n_heads"),
        debug=(64, 2, 2),
        s=(128, 2, 4),
        m=(256, 4, 4),
        l=(512, 8, 8),
        xl=(1024, 16, 16),
        xxl=(2048, 24, 16),
        xxxl=(4096, 32, 32),
    )
    parser.add("--fsdp", action="store_true", help="shard the model, instead of using DDP")
    parser.add_checkpoint_flags()
    parser.add_dtype_flag()
    parser.add_compile_and_profile_flags()
    args = parser.parse()
    if args.hidden % args.n_heads:
        parser.error(f"--n-heads {args.n_heads} does not divide --hidden {args.hidden}; change one")
    return args


def tokenize_words(documents: Iterable[str], length: int) -> tuple[torch.Tensor, list[str]]:
    """Return the token ids of each document's first `length` words, and the vocabulary."""
    rows = [document.lower().split()[:length] for document in documents]
    if not rows:
        raise ezpz.EzpzError("the data set has no text; give another --dataset")
    common = collections.Counter(itertools.chain(*rows)).most_common(MOST_WORDS)
    vocabulary = ["<hidden>", "", "<rare>", *(word for word, _ in common)]
    numbers = {word: number for number, word in enumerate(vocabulary)}
    table = [[numbers.get(w, RARE) for w in row] + [PADDING] * (length - len(row)) for row in rows]
    return torch.tensor(table), vocabulary


def denoising_loss(model: torch.nn.Module, words: torch.Tensor, timesteps: int) -> torch.Tensor:
    """Mask a random share of the words, and return the model's cross entropy on those."""
    level = torch.randint(1, timesteps + 1, (len(words),), device=words.device)
    hidden = torch.rand(words.shape, device=words.device) < level[:, None] / timesteps
    logits = model(words.masked_fill(hidden, HIDDEN), level)
    losses = cross_entropy(logits.mT.float(), words, reduction="none")
    return (losses * hidden).sum() / hidden.sum().clamp(min=1)


@torch.no_grad()
def generate_text(model: torch.nn.Module, args: argparse.Namespace) -> torch.Tensor:
    """Generate text with a masked diffusion model, unmasking words one noise level at a time."""
    device = ezpz.get_torch_device_type()
    words = torch.full((args.samples, args.seq_len), HIDDEN, device=device)
    for level in range(args.timesteps, 0, -1):
        logits = model(words, torch.full((args.samples,), level, device=device)).float()
        logits[..., HIDDEN] = -torch.inf
        guesses = torch.distributions.Categorical(logits=logits).sample()
        revealed = (words == HIDDEN) & (torch.rand(words.shape, device=device) < 1 / level)
        words = torch.where(revealed, guesses, words)
    return words


def main() -> None:
    """Train the denoiser, and print its samples."""
    args = parse_arguments()
    rank = ezpz.setup_torch()
    ezpz.seed_everything(args.seed + rank)  # Each rank draws its own noise.
    device = ezpz.get_torch_device_type()
    documents = documents_from_flags(args, default=OPTICKS.with_name("sentences.txt"))
    table, vocabulary = tokenize_words(documents, args.seq_len)
    loader = training.make_loader(TensorDataset(table), args.batch_size, args.seed, drop_last=True)

    model: torch.nn.Module = TextDenoiser(
        len(vocabulary), args.seq_len, args.timesteps, args.hidden, args.n_layers, args.n_heads
    ).to(device)
    # try_estimate knows only models with one input, so count a real pass.
    with ezpz.FlopCounter() as counter:
        denoising_loss(model, table[:1].to(device), args.timesteps).backward()
    model.zero_grad()
    model = ezpz.wrap_model(model, use_fsdp=args.fsdp, dtype=args.dtype)
    if args.compile:
        model.compile(mode=args.compile_mode)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    steps = args.train_steps
    # CosineAnnealingLR would load the checkpoint's length, even if --train-steps has been raised.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2
    )

    options = {"schedule": schedule, **training.loop_options(args, loader)}
    loop = ezpz.steps(args.ckpt_dir, model, optimizer, loader, total=steps, **options)
    history, outdir = training.make_history("diffusion", args.outdir, vars(args))
    with ezpz.profiling_context_from_args(args, outdir) as profiler:
        for step, (words,) in loop:
            started = training.synchronized_time()
            with autocast(args.dtype):
                loss = denoising_loss(model, words.to(device), args.timesteps)
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            speed = training.speed_since(started, len(words) * counter.total)
            line = history.update({"iter": step, "loss": loss, **speed}, step=step)
            if step % 20 == 0:
                logger.info(line)
            if profiler:
                profiler.step()

    # On every rank, since each holds a part of a sharded model.
    with torch.no_grad(), autocast(args.dtype):
        loss = denoising_loss(model, table[: args.batch_size].to(device), args.timesteps)
        for row in generate_text(model, args).tolist():
            logger.info("sample: %s", " ".join(vocabulary[word] for word in row if word != PADDING))
    result = {"final_loss": ezpz.all_reduce(loss.item(), "mean")}
    training.report_and_cleanup(history, outdir, result)


if __name__ == "__main__":
    training.run_example(main)
