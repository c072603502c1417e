"""Loads Hugging Face's language models and tokenizers."""

import importlib.util
from typing import Any

import torch

from ezpz.common.errors import EzpzError


def require_packages(extra: str, *packages: str) -> None:
    """Raise if Python `packages` are not installed, naming them and the pip `extra` to add."""
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise EzpzError(
            f"this Python lacks {', '.join(missing)}; add that to `packages` in your ezpz.toml and "
            f"build its image, or install ezpz's `{extra}` extra"
        )


DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


def load_tokenizer(name: str) -> Any:
    """Load a Hugging Face tokenizer by its name or folder."""
    return _load("AutoTokenizer", name)


def load_language_model(name: str, dtype: torch.dtype = torch.float32) -> Any:
    """Load a Hugging Face causal language model by its name or folder."""
    # On a GPU, transformers would fetch kernels from the Hub: code that no lock pins, and that a
    # node without the internet cannot get.
    return _load("AutoModelForCausalLM", name, dtype=dtype, use_kernels=False)


def check_context_length(model: Any, length: int, flags: str) -> None:
    """Raise if `length` tokens exceed the model's context; the error says to lower `flags`."""
    if length > (longest := getattr(model.config, "max_position_embeddings", length)):
        raise EzpzError(f"the model takes {longest} tokens, not {length}; lower {flags}")


def _load(kind: str, name: str, **options: Any) -> Any:
    require_packages("hf", "transformers")
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise EzpzError(
            f"cannot load {name} ({cause}); on an offline node, run `hf download NAME` "
            "beforehand, or name a model's folder"
        ) from None
