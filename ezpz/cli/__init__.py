"""Where you type `ezpz`: the command, which parses, calls and prints."""

import gc
import importlib
import os
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from ezpz.common.errors import EzpzError
from ezpz.common.output import escape_controls, make_output_lenient

if TYPE_CHECKING:
    import typer

# Each command's file, in the order of `ezpz --help`. A file's `add_to` adds its commands.
_FILES = {
    **{name: name for name in ("launch", "test", "smoke", "submit", "shell", "doctor", "kill")},
    **dict.fromkeys(("init", "add", "lock"), "project"),
    **{name: name for name in ("yeet", "runs", "rerun", "report", "benchmark", "image", "site")},
    "checkpoint": "checkpoint",
    "shell-init": "shell",
    "completion": "shell",
    "tar-env": "yeet",
}


def make_app(files: Collection[str]) -> "typer.Typer":
    from ezpz.cli.options import make_root_app

    app = make_root_app()
    for file in dict.fromkeys(files):
        importlib.import_module(f"ezpz.cli.{file}").add_to(app)
    return app


def make_full_app() -> "typer.Typer":
    return make_app(_FILES.values())


def main() -> None:
    # A closed stream's number would go to the next pipe that ezpz opens.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    make_output_lenient()
    # Start-up is half of a short launch: load one command, and collect no garbage meanwhile.
    gc.disable()
    if sys.argv[1:2] == ["yeet-env"]:  # The original's other name for it.
        sys.argv[1] = "yeet"
    chosen = _FILES.get("".join(sys.argv[1:2]))
    app = make_app([chosen]) if chosen else make_full_app()
    gc.freeze()
    gc.enable()
    try:
        app(prog_name="ezpz")
    except EzpzError as error:
        print(escape_controls(f"ezpz: error: {error}"), file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"ezpz: error: {error}; check that path and its disk", file=sys.stderr)
        sys.exit(1)
    except UnicodeEncodeError as error:  # In a path, an argument or a variable.
        if error.encoding == "utf-8":
            raise
        letters = error.object[error.start : error.end][:20]
        print(
            f"ezpz: error: this locale cannot hold {letters!r}; set PYTHONUTF8=1", file=sys.stderr
        )
        sys.exit(1)


def launch_main() -> None:
    """`ezpz-launch`, and `python -m ezpz.launch`."""
    sys.argv.insert(1, "launch")
    main()


def test_main() -> None:
    """`ezpz-test`."""
    sys.argv.insert(1, "test")
    main()
