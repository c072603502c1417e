"""The flags that the examples have in common."""

import argparse
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

import ezpz
from ezpz.model_sizes import SIZE_NAMES, short_size_name

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def positive_int(text: str) -> int:
    """Parse a flag's value as a whole number from 1 up."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no count; give a whole number from 1 up")
    return int(text)


def positive_ints(text: str) -> list[int]:
    """Parse a flag's value as whole numbers from 1 up, separated by commas."""
    return [positive_int(part) for part in text.split(",")]


def non_negative_float(text: str) -> float:
    """Parse a flag's value as a finite number from 0 up."""
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is out of range; give a number from 0 up")
    return float(text)


def _dtype_name(text: str) -> str:
    if text not in ezpz.TORCH_DTYPES_MAP:
        raise argparse.ArgumentTypeError(f"{text!r} is unknown; use bf16, fp16 or fp32")
    return text


def default_dtype() -> str:
    """Return "bf16" on a GPU, and "fp32" on a CPU, since most CPUs only emulate bf16."""
    return "bf16" if ezpz.get_torch_device_type() in ("cuda", "xpu") else "fp32"


def autocast(dtype: str) -> torch.autocast:
    """Return torch's autocast context for a dtype's name. For fp32 it does nothing."""
    wanted = ezpz.TORCH_DTYPES_MAP[dtype]
    return torch.autocast(ezpz.get_torch_device_type(), wanted, enabled=wanted != torch.float32)


class ExampleParser(argparse.ArgumentParser):
    """An example's argument parser, with the flags that the examples share."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(f"ezpz.examples.{name}", description=description, allow_abbrev=False)
        self._sizes: Mapping[str, Mapping[str, Any]] = {}
        self.add("--outdir", help=f"default: outputs/{self.prog}/TIME")

    def add(self, *names: str, variable: str | None = None, help: str = "", **options: Any) -> None:
        """Add a flag spelt with `_` or `-`. The environment `variable` overrides its default."""
        if options.get("default") not in (None, False):
            help += " (default: %(default)s)"
        if variable:
            help += f" [{variable}]"
            options["default"] = os.environ.get(variable) or options.get("default")
        action = self.add_argument(*names, help=help, **options)
        # Known to the parser, but left out of --help.
        for name in filter(lambda name: name.startswith("--"), names):
            for separator in "-_":
                self._option_string_actions["--" + re.sub("[-_]", separator, name[2:])] = action

    def add_dtype_flag(self, variable: str | None = None) -> None:
        """Add the `--dtype` flag, which chooses bf16, fp16 or fp32."""
        help = "bf16 on a GPU, fp32 on a CPU, or fp16"
        self.add("--dtype", type=_dtype_name, default=default_dtype(), variable=variable, help=help)

    def add_model_size_flag(self, *flags: str, **sizes: tuple[Any, ...]) -> None:
        """Add `--model`, which picks one of the size presets in `sizes` as defaults for `flags`."""
        self._sizes = {name: dict(zip(flags, sizes[name], strict=True)) for name in SIZE_NAMES}
        help = f"sets {', '.join(flags)}, unless they are given".replace("_", "-")
        self.add("--model", type=short_size_name, choices=SIZE_NAMES, help=help)

    def add_checkpoint_flags(self) -> None:
        """Add `--ckpt-dir` and the flags that go with it."""
        help = "save checkpoints here, and resume from the latest"
        self.add("--ckpt-dir", type=lambda text: text or None, help=help)
        help = "steps between checkpoints; default: by the clock"
        self.add("--save-interval", type=positive_int, help=help)
        self.add("--no-resume", action="store_true", help="start again, whatever --ckpt-dir holds")

    def add_compile_and_profile_flags(self) -> None:
        """Add `--compile`, `--profile` and the flags that go with them."""
        self.add("--compile", action="store_true", help="use torch.compile")
        self.add("--compile-mode", choices=_COMPILE_MODES)
        self.add("-p", "--profile", action="store_true", help="write torch's traces")
        self.add("--pyinstrument-profiler", action="store_true", help="profile the Python code")
        self.add("--rank-zero-only", action="store_true", help="profile only rank 0")

    def parse(self) -> argparse.Namespace:
        """Parse the command line, with defaults from the size preset that `--model` names."""
        args = self.parse_args()
        if self._sizes and args.model:
            self.set_defaults(**self._sizes[args.model])
            args = self.parse_args()
        if "ckpt_dir" in args and (args.save_interval or args.no_resume) and not args.ckpt_dir:
            self.error("--save-interval and --no-resume need --ckpt-dir; add it")
        if "compile" in args:
            self._check_compiling_and_profiling(args)
        return args

    def _check_compiling_and_profiling(self, args: argparse.Namespace) -> None:
        samples = args.pyinstrument_profiler or os.environ.get("PYINSTRUMENT_PROFILER")
        if args.compile_mode and not args.compile:
            self.error("--compile-mode needs --compile; add it")
        if args.profile and args.pyinstrument_profiler:
            self.error("--profile and --pyinstrument-profiler exclude each other; give one")
        if args.rank_zero_only and not (args.profile or samples):
            self.error("--rank-zero-only needs a profiler; add --profile")
