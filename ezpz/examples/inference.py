"""Runs a Hugging Face language model over a data set, which the ranks divide.

generate continues each text, eval scores it, and benchmark continues random tokens at full length.
"""

import argparse
import itertools
import json
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

import ezpz
from ezpz.examples.common import training
from ezpz.examples.common.flags import ExampleParser, positive_int
from ezpz.examples.common.pretrained import (
    DEFAULT_MODEL,
    check_context_length,
    load_language_model,
    load_tokenizer,
)
from ezpz.examples.common.text import add_text_flags, documents_from_flags

logger = ezpz.get_logger(__name__)


class Prediction(NamedTuple):
    """The model's output for one batch of prompts."""

    tokens: torch.Tensor
    losses: torch.Tensor
    counts: torch.Tensor
    """Whether each token is real, and not padding."""


def parse_arguments() -> argparse.Namespace:
    """Parse this example's flags."""
    parser = ExampleParser("inference", __doc__)
    add_text_flags(parser)
    parser.add("--mode", choices=("generate", "eval", "benchmark"), default="generate")
    parser.add("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add("--max-samples", type=positive_int, default=128)
    parser.add("--batch-size", type=positive_int, default=4, help="per rank")
    parser.add("--max-input-tokens", type=positive_int, default=128, help="longer texts are cut")
    parser.add("--max-new-tokens", type=positive_int, help="default: 64")
    parser.add("--flops", action="store_true", help="count FLOPs, instead of estimating them")
    parser.add(
        "--flops-every-n-steps", type=positive_int, help="a counted batch runs twice; default: 1"
    )
    parser.add_dtype_flag()
    args = parser.parse()
    if args.flops_every_n_steps and not args.flops:
        parser.error("--flops-every-n-steps needs --flops; add it")
    if args.mode == "eval" and args.max_new_tokens:
        parser.error("--mode eval generates nothing; leave out --max-new-tokens")
    if args.mode == "benchmark" and (args.dataset or args.dataset_config or args.text_column):
        parser.error("--mode benchmark uses random tokens; leave out the data set's flags")
    args.max_new_tokens = 0 if args.mode == "eval" else args.max_new_tokens or 64
    return args


def load_prompts(args: argparse.Namespace, tokenizer: Any) -> list[list[int]]:
    """Return the tokens of the prompts that the flags ask for."""
    if args.mode == "benchmark":
        shape = (args.max_samples, args.max_input_tokens)
        return torch.randint(len(tokenizer), shape, generator=torch.manual_seed(0)).tolist()
    texts = itertools.islice(documents_from_flags(args), args.max_samples)
    prompts = [
        tokenizer.encode(t, truncation=True, max_length=args.max_input_tokens) for t in texts
    ]
    if not prompts:
        raise ezpz.EzpzError("the data set has no text; give another --dataset")
    return prompts


@torch.no_grad()
def predict(model: Any, batch: Any, args: argparse.Namespace) -> Prediction:
    """Run the model on one batch of prompts, to score them or to generate text."""
    if args.mode == "eval":
        logits, tokens = model(**batch).logits[:, :-1], batch.input_ids[:, 1:]
        counts = batch.attention_mask[:, 1:].bool()
    else:
        output = model.generate(
            **batch,
            do_sample=False,
            max_new_tokens=args.max_new_tokens,
            min_new_tokens=args.max_new_tokens if args.mode == "benchmark" else None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logits = torch.stack(output.logits, 1)
        tokens = output.sequences[:, batch.input_ids.shape[1] :]
        ends = model.generation_config.eos_token_id
        is_end = torch.isin(tokens, torch.tensor([] if ends is None else ends).to(tokens))
        counts = is_end.cumsum(1) - is_end.long() == 0
    losses = cross_entropy(logits.flatten(0, 1).float(), tokens.flatten(), reduction="none")
    return Prediction(tokens, losses.view_as(tokens) * counts, counts)


def main() -> None:
    """Run the model over this rank's share of the prompts, and report its speed."""
    args = parse_arguments()
    rank, ranks = ezpz.setup_torch(), ezpz.get_world_size()
    tokenizer = load_tokenizer(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right" if args.mode == "eval" else "left"
    prompts = load_prompts(args, tokenizer)
    model = load_language_model(args.model, ezpz.TORCH_DTYPES_MAP[args.dtype])
    model.to(ezpz.get_torch_device_type())
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    check_context_length(model, args.max_input_tokens + args.max_new_tokens, "--max-input-tokens")

    history, outdir = training.make_history("inference", args.outdir, vars(args))
    if (outdir / f"predictions-rank{ranks}.jsonl").exists():
        raise ezpz.EzpzError(f"{outdir} has predictions from more ranks; choose another --outdir")
    flops_per_token = 2.0 * model.num_parameters()
    total_loss, total_tokens = 0.0, 0
    with (outdir / f"predictions-rank{rank}.jsonl").open("w", encoding="utf-8") as predictions:
        # The ranks take whole batches in turn, so the padding is the same for any number of them.
        for step, first in enumerate(range(0, len(prompts), ranks * args.batch_size)):
            first += rank * args.batch_size
            if not (own := prompts[first : first + args.batch_size]):
                history.update({"iter": step})  # Every rank must make every update.
                continue
            batch = tokenizer.pad({"input_ids": own}, return_tensors="pt").to(model.device)
            started = training.synchronized_time()
            tokens, losses, counts = predict(model, batch, args)
            seconds = training.synchronized_time() - started

            processed = batch.input_ids.numel() + (
                tokens[:, 1:].numel() if args.max_new_tokens else 0
            )
            if args.flops and step % (args.flops_every_n_steps or 1) == 0:
                with (
                    ezpz.FlopCounter() as counter
                ):  # It is slow, so this pass is not the timed one.
                    predict(model, batch, args)
                flops_per_token = counter.total / processed
            loss, size = losses.sum().item(), int(counts.sum())
            total_loss, total_tokens = total_loss + loss, total_tokens + size
            metrics = {
                "iter": step,
                "loss": loss / max(1, size),
                "tokens_per_second": size / seconds,
            }
            logger.info(
                history.update(
                    metrics | training.speed_metrics(flops_per_token * processed, seconds)
                )
            )

            for row, prompt in enumerate(own):
                record = {"index": first + row, "prompt": tokenizer.decode(prompt)}
                record["loss"] = (losses[row].sum() / counts[row].sum().clamp(min=1)).item()
                if args.max_new_tokens:
                    record["completion"] = tokenizer.decode(tokens[row], skip_special_tokens=True)
                print(json.dumps(record), file=predictions, flush=True)

    mean_loss = ezpz.all_reduce(total_loss) / max(1, ezpz.all_reduce(total_tokens))
    training.report_and_cleanup(history, outdir, {"samples": len(prompts), "mean_loss": mean_loss})


if __name__ == "__main__":
    training.run_example(main)
