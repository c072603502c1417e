"""The command `ezpz benchmark`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ezpz.benchmark.runner import BenchmarkRequest, ExampleLauncher, run_benchmark
from ezpz.benchmark.suite import EXAMPLES
from ezpz.cli import options
from ezpz.common.errors import EzpzError, UsageError, did_you_mean
from ezpz.common.output import print_log_line
from ezpz.model_sizes import SIZE_NAMES, short_size_name

_DEFAULTS = [name for name, example in EXAMPLES.items() if example.is_default]


def benchmark(
    names: Annotated[
        str | None,
        Option(
            *("--run", "--examples"),
            metavar="A,B",
            help=f"Default: those of {', '.join(_DEFAULTS)} whose packages are installed. "
            f"Also: {', '.join(name for name in EXAMPLES if name not in _DEFAULTS)}.",
        ),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="SIZE", help=f"{', '.join(SIZE_NAMES)}. Default: s (small).")
    ] = None,
    hf_model: Annotated[
        str | None,
        Option(metavar="NAME", help="A model, or its folder, for the Hugging Face examples."),
    ] = None,
    outdir: Annotated[
        Path | None, Option(metavar="DIR", help="Default: outputs/ezpz-benchmarks/TIME.")
    ] = None,
    image: options.Image = None,
    ranks: options.Ranks = None,
    per_node: options.PerNode = None,
    nodes: options.Nodes = None,
    hostfile: options.Hostfile = None,
    exports: options.Exports = None,
    bind: options.Binds = None,
    site: options.Site = None,
    launcher: options.Launcher = None,
    engine: options.Engine = None,
    gpu: options.Gpu = None,
) -> None:
    """Run the examples one after another, and write one report with plots.

    It prints the report's path, and fails if any example does.
    """
    wanted = _DEFAULTS if names is None else [name.strip() for name in names.split(",")]
    for name in wanted:
        if name not in EXAMPLES:
            raise UsageError(f"there is no example {name!r}; {did_you_mean(name, list(EXAMPLES))}")
    examples = [EXAMPLES[name] for name in dict.fromkeys(wanted)]
    size = short_size_name(model or "small")
    if size not in SIZE_NAMES:
        raise UsageError(f"--model {model} is no size; choose from {', '.join(SIZE_NAMES)}")
    if model and not any(example.has_sizes for example in examples):
        raise UsageError(f"{names} has no sizes; leave out --model")
    if hf_model and not any(example.hf_model_flag for example in examples):
        raise UsageError(f"{names} loads no Hugging Face model; leave out --hf-model")

    folder = outdir or Path("outputs/ezpz-benchmarks", time.strftime("%Y-%m-%d-%H%M%S"))
    if (folder / "env.json").exists():
        raise EzpzError(f"{folder} holds an earlier benchmark; choose another --outdir")
    folder.mkdir(parents=True, exist_ok=True)
    is_hidden = image and not folder.resolve().is_relative_to(Path.cwd())
    counts = _words({"-np": ranks, "-ppn": per_node, "-nh": nodes})
    flags = _words({"--image": image, "--hostfile": hostfile, "--site": site, "--gpu": gpu})
    flags += _words({"--launcher": launcher, "--engine": engine})
    flags += [word for setting in exports or () for word in ("-x", setting)]
    flags += [f"--bind={path}" for path in [*(bind or ()), *([folder] if is_hidden else [])]]
    chosen = BenchmarkRequest(examples, not (names or hf_model), size, hf_model, folder.absolute())
    try:
        raise typer.Exit(run_benchmark(chosen, ExampleLauncher(counts, flags), print_log_line))
    finally:
        with contextlib.suppress(OSError):  # Only if a refusal has left it empty.
            folder.rmdir()


def _words(given: dict[str, object]) -> list[str]:
    return [str(word) for pair in given.items() if pair[1] is not None for word in pair]


def register_commands(app: typer.Typer) -> None:
    """Add the `ezpz benchmark` command to the Typer app."""
    example = "Example: ezpz benchmark --image ezpz:cpu -np 2 --run fsdp,fsdp_tp"
    app.command(epilog=example)(benchmark)
