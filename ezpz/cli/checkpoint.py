"""The commands `ezpz checkpoint list` and `ezpz checkpoint export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.checkpoint_io import folders
from ezpz.cli.options import Json
from ezpz.common.errors import EzpzError, UsageError, missing_extra_error
from ezpz.common.output import print_json, print_result

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_DTYPES = ("bf16", "bfloat16", "fp16", "float16", "fp32", "float32")

_Directory = Annotated[
    Path, Argument(metavar="DIR", help="What save_checkpoint was given, or one step-N in it.")
]

app = typer.Typer(
    help="List a run's checkpoints, or export their weights.",
    epilog="Example: ezpz checkpoint list checkpoints",
    no_args_is_help=True,
)


@app.command("list", epilog="Example: ezpz checkpoint list checkpoints")
def list_checkpoint_steps(
    directory: _Directory,
    quick: Annotated[
        bool, Option("--quick", help="Check the files' sizes, but do not read their data.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Verify each step, and show its state, size, ranks and parts."""
    rows = folders.checkpoint_statuses(directory, reads_data=not quick)
    if as_json:
        print_json(rows)
        return
    if not rows:
        raise EzpzError(f"{directory} has no checkpoint; name a folder that has a step-N")
    print_result(f"{'STEP':>9}  {'STATE':10}  {'SIZE':>13}  {'SAVED':19}  {'RANKS':>5}  PARTS")
    for row in rows:
        size, detail = row["bytes"] / 1e6, row.get("problem") or ", ".join(row.get("parts", ()))
        parent = Path(row["path"]).parent.name
        detail += f" (in {parent})" if parent.startswith("abandoned-") else ""
        line = f"{row['step']:9}  {row['state']:10}  {size:10,.1f} MB  {row['saved']}  "
        print_result(f"{line}{row.get('ranks', ''):5}  {detail}".rstrip())


@app.command(epilog="Example: ezpz checkpoint export checkpoints model.safetensors")
def export(
    directory: _Directory,
    output: Annotated[Path, Argument(metavar="FILE", help="A .safetensors or .pt file to write.")],
    step: Annotated[
        int | None, Option(min=0, metavar="N", help="Default: the newest undamaged one.")
    ] = None,
    part: Annotated[str, Option(metavar="NAME", help="Which of the saved models.")] = "model",
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="bf16, fp16 or fp32. Default: as saved.")
    ] = None,
    rank: Annotated[
        int | None, Option(min=0, metavar="N", help="Whose weights, if they differ by rank.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write a model's weights as one file, which plain PyTorch or safetensors loads.

    Where this Python has no torch: ezpz launch --image ezpz:cpu -np 1 -- ezpz checkpoint export ...
    """
    if output.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"{output} names no format; end it in .safetensors or .pt")
    if dtype and dtype.lower() not in _DTYPES:
        raise UsageError(f"--dtype {dtype} is no type; use bf16, fp16 or fp32")
    if output.exists() and not force:
        raise EzpzError(f"{output} exists; name another file, or add --force")
    folders.require_checkpoints(directory, step)  # Before torch, which takes seconds to import.
    try:
        from ezpz.checkpoint.export import export_weights
    except ImportError as error:
        raise missing_extra_error(error, "runtime") from None
    folder, count = export_weights(directory, output, step, part, dtype, rank)
    megabytes = output.stat().st_size / 1e6
    print_result(f"Wrote {count} tensors of {folder} to {output} ({megabytes:,.1f} MB).")


def register_commands(root: typer.Typer) -> None:
    """Add the `checkpoint` commands to the CLI."""
    root.add_typer(app, name="checkpoint")
