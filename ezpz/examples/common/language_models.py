"""The flags and the tokenised data of the examples that train language models."""

import argparse
import array
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import TensorDataset

from ezpz.common.errors import EzpzError
from ezpz.examples.common.flags import ExampleParser, positive_int
from ezpz.examples.common.pretrained import DEFAULT_MODEL, load_tokenizer
from ezpz.examples.common.text import OPTICKS, add_text_flags, documents_from_flags, read_documents
from ezpz.models.llama import Llama

_HELD_OUT_FRACTION = 0.1


class ByteTokenizer:
    """A tokenizer with one token for each byte, which needs no download."""

    eos_token_id = ord("\n")

    def __len__(self) -> int:
        return 256

    def encode(self, text: str, **_: bool) -> list[int]:
        """Return the text's UTF-8 bytes as tokens."""
        return list(text.encode())


def token_sequences(
    documents: Iterable[str], tokenizer: Any, length: int, limit: int | None = None
) -> torch.Tensor:
    """Tokenise and join documents, and cut them into at most `limit` rows of `length` tokens."""
    tokens = array.array("q")
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for document in documents:
        tokens.extend(tokenizer.encode(document, add_special_tokens=False, verbose=False) + end)
        if limit and len(tokens) >= limit * length:
            break
    rows = len(tokens) // length
    if rows < min(2, limit or 2):
        raise EzpzError(
            f"the text has only {len(tokens)} tokens, for sequences of {length}; "
            "shorten those, or give more text"
        )
    return torch.frombuffer(tokens, dtype=torch.int64)[: rows * length].view(rows, length)[:limit]


def split_held_out(rows: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Split rows into training and validation rows: the last tenth, but no more than `most`."""
    held_out = min(most, max(1, int(len(rows) * _HELD_OUT_FRACTION)))
    return rows[:-held_out], rows[-held_out:]


def next_token_pairs(rows: torch.Tensor) -> TensorDataset:
    """Return a data set of inputs and targets, where the targets are one token ahead."""
    return TensorDataset(rows[:, :-1], rows[:, 1:])


_MOST_HELD_OUT = 256


def add_llama_flags(parser: ExampleParser) -> None:
    """Add the command-line flags for a Llama model's size, tokenizer and training text."""
    add_text_flags(parser)
    parser.add("--tokenizer-name", help="a Hugging Face tokenizer; default: a token per byte")
    parser.add("--seq-len", type=positive_int, default=1024)
    parser.add("--dim", type=positive_int, default=256)
    parser.add("--n-layers", type=positive_int, default=32)
    parser.add("--n-heads", type=positive_int, default=32)
    parser.add("--n-kv-heads", type=positive_int, default=4)
    parser.add_model_size_flag(
        *("seq_len", "dim", "n_layers", "n_heads", "n_kv_heads"),
        debug=(128, 64, 2, 4, 2),
        s=(256, 128, 4, 4, 4),
        m=(1024, 512, 8, 8, 4),
        l=(2048, 1024, 16, 16, 8),
        xl=(2048, 2048, 24, 32, 8),
        xxl=(4096, 3072, 28, 24, 8),
        xxxl=(4096, 4096, 32, 32, 8),
    )


def load_text_datasets(args: argparse.Namespace) -> tuple[TensorDataset, TensorDataset, int]:
    """Load the text that `args` names as training and validation sets, with the vocabulary size."""
    tokenizer = load_tokenizer(args.tokenizer_name) if args.tokenizer_name else ByteTokenizer()
    if args.dataset != "random":
        rows = token_sequences(documents_from_flags(args), tokenizer, args.seq_len + 1)
    elif args.dataset_config or args.text_column:
        raise EzpzError("--dataset random has no subsets or columns; leave those flags out")
    else:
        generator = torch.Generator().manual_seed(args.seed)
        rows = torch.randint(len(tokenizer), (1024, args.seq_len + 1), generator=generator)
    train, held_out = split_held_out(rows, _MOST_HELD_OUT)
    return next_token_pairs(train), next_token_pairs(held_out), len(tokenizer)


def make_llama(args: argparse.Namespace, vocabulary: int) -> Llama:
    """Return a new Llama model of the size that the flags give."""
    if args.dim % (2 * args.n_heads) or args.n_heads % args.n_kv_heads:
        raise EzpzError(
            f"{args.n_heads} heads do not fit --dim {args.dim} and --n-kv-heads {args.n_kv_heads}; "
            "make --dim a multiple of twice --n-heads, and that a multiple of --n-kv-heads"
        )
    torch.manual_seed(args.seed)
    return Llama(vocabulary, args.dim, args.n_layers, args.n_heads, args.n_kv_heads)


def add_finetuning_flags(add: Callable[..., Any]) -> None:
    """Add the fine-tuning examples' flags for model and data, under Hugging Face's names."""
    add("--model_name_or_path", default=DEFAULT_MODEL, help="a causal language model")
    add("--tokenizer_name", help="default: the model's")
    add("--train_file", help="a text, .jsonl, .json or .csv file; default: bundled text")
    add("--validation_file", help="default: the end of the training text")
    add("--dataset_name", help="a Hugging Face data set")
    add("--dataset_config_name", help="its subset")
    add("--text_column", "--text-column", help="default: text")
    add("--streaming", action="store_true", help="read only as much as --max_steps needs")
    add("--block_size", type=positive_int, default=128, help="tokens in a sequence")
    add("--max_train_samples", type=positive_int, help="sequences to train on")
    add("--max_eval_samples", type=positive_int, default=256, help="sequences to hold out, at most")


def load_token_data(
    args: argparse.Namespace, tokenizer: Any, needed: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the token sequences to fine-tune on and to evaluate on.

    A streamed data set is cut off at `needed` sequences, the number that `--max_steps` takes.
    """
    if args.train_file and args.dataset_name:
        raise EzpzError("--train_file and --dataset_name exclude each other; give one")
    limit = args.max_train_samples or (needed if args.streaming else None)
    if args.streaming and not limit:
        raise EzpzError("--streaming must know when to stop; add --max_steps")
    source = args.dataset_name or args.train_file or str(OPTICKS)
    documents = read_documents(source, args.dataset_config_name, args.text_column, args.streaming)
    rows = token_sequences(
        documents, tokenizer, args.block_size, limit and limit + args.max_eval_samples
    )
    if args.validation_file:
        documents = read_documents(args.validation_file, None, args.text_column)
        return rows[:limit], token_sequences(
            documents, tokenizer, args.block_size, args.max_eval_samples
        )
    train, held_out = split_held_out(rows, args.max_eval_samples)
    return train[:limit], held_out
