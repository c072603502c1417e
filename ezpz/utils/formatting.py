"""Formats metrics as text for a log."""

import functools
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

STATISTICS = ("mean", "max", "min", "std")
_COUNTER_WIDTHS = {"epoch": 7, "step": 9, "iter": 9, "batch": 9, "idx": 9}

_HYPERPARAMETERS = frozenset(
    {"lr", "learning_rate", "momentum", "weight_decay", "eps", "beta1", "beta2", "warmup_steps"}
)
_MEMORY = ("mem_alloc", "mem_peak_alloc", "mem_reserved", "mem_peak_reserved")


def normalize(name: str) -> str:
    """Turn any string into a lower-case slug: "My_Model v2" becomes "my-model-v2"."""
    return re.sub(r"[\W_]+", "-", name).strip("-").lower()


def is_step_counter(key: str) -> bool:
    """Return whether a metric's name is that of a counter, such as `step` or `train/epoch`."""
    return key.rpartition("/")[2] in _COUNTER_WIDTHS


def _format_value(value: Any, precision: int = 6) -> str:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float):
        return f"{value:.{precision}f}"
    if getattr(value, "ndim", 0):
        if math.prod(value.shape) > 8:
            return f"[{'x'.join(map(str, value.shape))} values]"
        return f"[{','.join(_format_value(item, precision) for item in value)}]"
    return str(value)


def format_pair(k: str, v: Any, precision: int = 6) -> str:
    """Return `k=v`, with `precision` decimals for a float."""
    return f"{k}={_format_value(v, precision)}"


def summarize_dict(
    d: Mapping[str, Any], precision: int = 6, keys_to_skip: Collection[str] | None = None
) -> str:
    """Return a dict as one line of `key=value` pairs."""
    skipped = keys_to_skip or ()
    return " ".join(format_pair(k, v, precision) for k, v in d.items() if k not in skipped)


def format_compact_summary(
    metrics: Mapping[str, Any], precision: int = 6, keys_to_skip: Collection[str] | None = None
) -> str:
    """Return metrics as one line, with `k/std` shown as `k=value(±std)`, and memory last."""
    tokens = []
    shown, memory = _summary_layout(tuple(metrics), tuple(keys_to_skip or ()))
    for key, std_key, width in shown:
        value = metrics[key]
        text = f"{value:.{precision}f}" if type(value) is float else _format_value(value, precision)
        if std_key and (std := metrics[std_key]):
            text += f"(±{_format_std(std)})"
        tokens.append(f"{key}={text}".ljust(width))
    if memory:
        tokens.append(_format_memory(*(metrics[key] for key in memory)))
    return " ".join(tokens).rstrip()


@functools.lru_cache(maxsize=256)
def _summary_layout(
    keys: tuple[str, ...], skipped: tuple[str, ...]
) -> tuple[list[tuple[str, str | None, int]], list[str]]:
    shown: list[tuple[str, str | None, int]] = []
    memory = {}
    present = set(keys)
    for key in keys:
        base, _, name = key.rpartition("/")
        if key in skipped or (name in STATISTICS and base in present):
            continue
        if name in _MEMORY:
            memory[name] = key
            continue
        varies = name not in _COUNTER_WIDTHS and name not in _HYPERPARAMETERS
        std_key = f"{key}/std" if varies and f"{key}/std" in present else None
        width = _COUNTER_WIDTHS[name] + len(key) - len(name) if name in _COUNTER_WIDTHS else 0
        shown.append((key, std_key, width))
    if not all(name in memory for name in _MEMORY[:2]):
        return shown + [(key, None, 0) for key in memory.values()], []
    return shown, [memory[name] for name in _MEMORY[:2]]


def _format_std(std: float) -> str:
    if std < 0.01 or std >= 99.5:
        mantissa, _, exponent = f"{std:.1e}".partition("e")
        return f"{mantissa}e{int(exponent)}" if exponent else mantissa
    return f"{std:#.2g}".rstrip(".")


def _format_memory(current: float, peak: float) -> str:
    from ezpz.utils.memory import total_memory_gib

    total = total_memory_gib()
    share = f", {current / total:.0%} of {total:.1f}GiB" if total else ""
    return f"memory={current:.2f}/{peak:.2f}GiB (cur/peak{share})"
