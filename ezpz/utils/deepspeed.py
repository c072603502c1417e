"""DeepSpeed's configuration file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ezpz.cluster.rank_env import get_rank

Section = bool | Mapping[str, Any] | None


def get_deepspeed_config_json(
    gradient_accumulation_steps: int | str = 1,
    gradient_clipping: float | str = "auto",
    steps_per_print: int = 10,
    train_batch_size: int | str = "auto",
    train_micro_batch_size_per_gpu: int | str = "auto",
    wall_clock_breakdown: bool = False,
    wandb: Section = True,
    bf16: Section = True,
    fp16: Section = None,
    flops_profiler: Section = None,
    optimizer: Mapping[str, Any] | None = None,
    scheduler: Mapping[str, Any] | None = None,
    zero_optimization: Mapping[str, Any] | None = None,
    stage: int = 0,
    save_config: bool = True,
    output_file: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    **zero_options: Any,
) -> dict[str, Any]:
    """Return a DeepSpeed configuration, which rank 0 also saves.

    `zero_options` have DeepSpeed's names, such as `overlap_comm`. "auto" is filled in by Hugging
    Face's Trainer; plain DeepSpeed needs numbers. Enabling `fp16` turns the default `bf16` off.
    """
    zero = {"stage": stage, **{k: v for k, v in zero_options.items() if v is not None}}
    zero |= zero_optimization or {}
    if zero["stage"] not in (0, 1, 2, 3):
        raise ValueError(f"ZeRO has the stages 0 to 3, not {zero['stage']!r}")
    for name in ("offload_optimizer", "offload_param"):
        if isinstance(zero.get(name), bool):
            zero[name] = {"device": "cpu" if zero[name] else "none"}
    half = _section(fp16)
    config = {
        "gradient_accumulation_steps": gradient_accumulation_steps,
        "gradient_clipping": gradient_clipping,
        "steps_per_print": steps_per_print,
        "train_batch_size": train_batch_size,
        "train_micro_batch_size_per_gpu": train_micro_batch_size_per_gpu,
        "wall_clock_breakdown": wall_clock_breakdown,
        "wandb": _section(wandb),
        "bf16": _section(False if bf16 is True and half["enabled"] is True else bf16),
        "fp16": half,
        "flops_profiler": _section(flops_profiler),
        "optimizer": dict(optimizer or _automatic("AdamW", "lr", "betas", "eps", "weight_decay")),
        "scheduler": dict(scheduler or _automatic("WarmupDecayLR", *_WARMUP_PARAMETERS)),
        "zero_optimization": zero,
    }
    if save_config and get_rank() == 0:
        path = Path(output_file or Path(output_dir or "ds_configs", "deepspeed_config.json"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(config, indent=2) + "\n")
    return config


_WARMUP_PARAMETERS = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")


def _section(value: Section) -> dict[str, Any]:
    return {"enabled": True, **value} if isinstance(value, Mapping) else {"enabled": value or False}


def _automatic(kind: str, *parameters: str) -> dict[str, Any]:
    return {"type": kind, "params": dict.fromkeys(parameters, "auto")}
