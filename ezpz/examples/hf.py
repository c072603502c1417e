"""Fine-tunes a Hugging Face language model with Accelerate, in a loop of its own."""

import argparse
import contextlib
import math
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler, TensorDataset

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import ExampleParser, non_negative_float, positive_int
from ezpz.examples.common.language_models import add_finetuning_flags, load_token_data
from ezpz.examples.common.pretrained import (
    check_context_length,
    load_language_model,
    load_tokenizer,
    require_packages,
)

logger = ezpz.get_logger(__name__)

PRECISIONS = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("hf", __doc__)
    add_finetuning_flags(parser.add)
    # The part of TrainingArguments that this loop follows.
    parser.add("--output_dir", dest="outdir", help="the same as --outdir")
    parser.add("--per_device_train_batch_size", type=positive_int, default=8)
    parser.add("--per_device_eval_batch_size", type=positive_int, default=8)
    parser.add("--gradient_accumulation_steps", type=positive_int, default=1)
    parser.add("--num_train_epochs", type=non_negative_float, help="default: 3")
    parser.add("--max_steps", type=positive_int, help="steps, instead of epochs")
    parser.add("--learning_rate", type=non_negative_float, default=5e-5)
    parser.add("--lr_scheduler_type", default="linear", choices=("linear", "cosine", "constant"))
    parser.add("--warmup_steps", type=positive_int)
    parser.add("--weight_decay", type=non_negative_float, default=0.0)
    parser.add("--max_grad_norm", type=non_negative_float, default=1.0, help="0: no clipping")
    parser.add("--gradient_checkpointing", action="store_true")
    parser.add("--logging_steps", type=positive_int, default=10, help="steps between printed lines")
    parser.add("--report_to", help="History's trackers, as wandb,csv")
    parser.add("--seed", type=int, default=42)
    parser.add_checkpoint_flags()
    parser.add_dtype_flag()
    parser.add("--bf16", dest="dtype", action="store_const", const="bf16", help="--dtype bf16")
    args = parser.parse()
    if args.num_train_epochs is not None and args.max_steps:
        parser.error("--num_train_epochs and --max_steps exclude each other; give one")
    return args


@torch.no_grad()
def held_out_loss(model: Any, loader: DataLoader[Any], accelerator: Any) -> float:
    """Return the model's mean loss on the held-out data of all ranks."""
    model.eval()
    losses = []
    for (tokens,) in loader:
        logits = model(input_ids=tokens).logits[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits.mT.float(), tokens[:, 1:], reduction="none")
        losses.append(accelerator.gather_for_metrics(loss.mean(1)))
    model.train()
    return torch.cat(losses).mean().item()


def main() -> None:
    """Fine-tune the model with Accelerate, and report its held-out loss."""
    args = parse_arguments()
    require_packages("hf", "accelerate", "transformers")
    from accelerate import Accelerator
    from transformers import get_scheduler

    ezpz.setup_torch(seed=args.seed)
    accumulated, batch_size = args.gradient_accumulation_steps, args.per_device_train_batch_size
    accelerator = Accelerator(
        cpu=ezpz.get_torch_device_type() == "cpu",  # Or each rank would train alone there.
        mixed_precision=PRECISIONS[ezpz.TORCH_DTYPES_MAP[args.dtype]],
    )
    tokenizer = load_tokenizer(args.tokenizer_name or args.model_name_or_path)
    per_step = batch_size * accumulated * accelerator.num_processes
    train, held_out = load_token_data(args, tokenizer, args.max_steps and args.max_steps * per_step)
    epochs = 3 if args.num_train_epochs is None else args.num_train_epochs
    steps = args.max_steps or math.ceil(epochs * len(train) / per_step)

    model = load_language_model(args.model_name_or_path).to(accelerator.device)
    check_context_length(model, args.block_size, "--block_size")
    model.config.use_cache = False
    flops_per_sequence = ezpz.try_estimate(model, (1, args.block_size))
    if args.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(
        model.parameters(), args.learning_rate, weight_decay=args.weight_decay
    )
    kind = args.lr_scheduler_type.replace("constant", "constant_with_warmup")
    schedule = get_scheduler(kind, optimizer, args.warmup_steps or 0, steps)
    model, optimizer, held_out_loader = accelerator.prepare(
        model, optimizer, DataLoader(TensorDataset(held_out), args.per_device_eval_batch_size)
    )
    # This loader is not Accelerate's, so that the run can resume at another world size.
    sampler: Sampler[int] = DistributedSampler(dataset := TensorDataset(train), seed=args.seed)
    loader = DataLoader(dataset, batch_size, sampler=sampler)
    # Before the resume, which replaces the pretrained weights.
    result = {"held_out_loss_before": held_out_loss(model, held_out_loader, accelerator)}

    options = training.loop_options(args, loader)
    options |= {"schedule": schedule, "scaler": accelerator.scaler}
    loop = ezpz.steps(
        args.ckpt_dir, model, optimizer, loader, total=steps, accumulate=accumulated, **options
    )
    history, outdir = training.make_history("hf", args.outdir, vars(args), backends=args.report_to)
    for step, batches in loop:
        parts = [tokens.to(accelerator.device) for (tokens,) in batches]
        started, loss, sequences = training.synchronized_time(), 0, sum(map(len, parts))
        for tokens in parts:
            with contextlib.nullcontext() if tokens is parts[-1] else accelerator.no_sync(model):
                part = model(input_ids=tokens, labels=tokens).loss * (len(tokens) / sequences)
                accelerator.backward(part)
            loss += part.detach()
        if args.max_grad_norm:
            accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        speed = training.speed_since(started, sequences * flops_per_sequence)
        line = history.update({"iter": step, "loss": loss, **speed}, step=step)
        if step % args.logging_steps == 0:
            logger.info(line)
    result["held_out_loss"] = held_out_loss(model, held_out_loader, accelerator)

    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        model = accelerator.unwrap_model(model)
        model.config.use_cache = True
        model.save_pretrained(outdir / "model", state_dict=weights)
        tokenizer.save_pretrained(outdir / "model")
    training.report_and_cleanup(history, outdir, result)


if __name__ == "__main__":
    training.run_example(main)
