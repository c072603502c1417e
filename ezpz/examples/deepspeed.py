"""Trains a Llama-style language model with DeepSpeed's ZeRO.

Give a copy of this file another name, or `import deepspeed` finds the copy.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import ExampleParser, non_negative_float, positive_int
from ezpz.examples.common.language_models import add_llama_flags, load_text_datasets, make_llama
from ezpz.examples.common.pretrained import require_packages

logger = ezpz.get_logger(__name__)


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("deepspeed", __doc__)
    add_llama_flags(parser)
    parser.add("--stage", type=int, choices=range(4), default=2, help="of ZeRO")
    parser.add("--batch-size", type=positive_int, default=1, help="per rank")
    parser.add("--epochs", type=positive_int, help="default: 5")
    parser.add("--train-iters", type=positive_int, help="steps, instead of epochs")
    parser.add("--lr", type=non_negative_float, default=1e-3)
    parser.add("--seed", type=int, default=0)
    parser.add_dtype_flag()
    args = parser.parse()
    if args.epochs and args.train_iters:
        parser.error("--epochs and --train-iters exclude each other; give one")
    return args


def make_ds_config(args: argparse.Namespace, steps: int, outdir: Path) -> dict[str, Any]:
    """Return a DeepSpeed config with real numbers, as only Hugging Face's Trainer fills "auto"."""
    dtype = ezpz.TORCH_DTYPES_MAP[args.dtype]
    rates = {"warmup_max_lr": args.lr, "warmup_num_steps": 10, "total_num_steps": max(steps, 11)}
    return ezpz.get_deepspeed_config_json(
        stage=args.stage,
        train_micro_batch_size_per_gpu=args.batch_size,
        train_batch_size=args.batch_size * ezpz.get_world_size(),
        gradient_clipping=1.0,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        # DeepSpeed's own Adam would need a compiler for the device.
        optimizer={"type": "AdamW", "params": {"lr": args.lr, "torch_adam": True}},
        scheduler={"type": "WarmupDecayLR", "params": rates},
        wandb=False,  # History does the tracking.
        steps_per_print=steps + 1,
        output_dir=outdir,
    )


def main() -> None:
    """Train the model with DeepSpeed, and report its held-out loss."""
    args = parse_arguments()
    require_packages("deepspeed", "deepspeed")
    import deepspeed

    # On a CPU it would first spend minutes on compiling this, which only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    ezpz.setup_torch()
    train, held_out, vocabulary = load_text_datasets(args)
    loader = training.make_loader(train, args.batch_size, args.seed)
    steps = args.train_iters or (args.epochs or 5) * len(loader)

    model = make_llama(args, vocabulary).to(ezpz.get_torch_device_type())
    flops_per_sequence = ezpz.try_estimate(model, (1, args.seq_len))
    history, outdir = training.make_history("deepspeed", args.outdir, vars(args))
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=make_ds_config(args, steps, outdir)
    )

    # Nothing is saved, since only DeepSpeed's own checkpoints have ZeRO's state.
    for step, batch in ezpz.steps(None, engine, loader=loader, total=steps):
        tokens, targets = (tensor.to(engine.device) for tensor in batch)
        started = training.synchronized_time()
        loss = training.token_loss(engine(tokens), targets).mean()
        engine.backward(loss)
        engine.step()
        speed = training.speed_since(started, len(tokens) * flops_per_sequence)
        line = history.update({"iter": step, "loss": loss, **speed})
        if step % 10 == 0:
            logger.info(line)

    engine.eval()
    # The engine has cast the weights, so it needs no autocast.
    held_out_loss = training.evaluate(
        engine, held_out, training.token_loss, args.batch_size, "fp32"
    )
    training.report_and_cleanup(history, outdir, {"held_out_loss": held_out_loss})


if __name__ == "__main__":
    training.run_example(main)
