"""The `ezpz` command. It parses arguments, calls the package that does the work, and prints.

Each command or group has a module of its name here, and `options.py` has what they share.
"""

import gc
import importlib
import os
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from ezpz.common.errors import EzpzError
from ezpz.common.output import print_to_stderr, tolerate_stdio_encoding_errors

if TYPE_CHECKING:
    import typer

# The module of each command, in the order of `ezpz --help`. Each has a `register_commands`.
_MODULES = {
    **{name: name for name in ("launch", "test", "smoke", "submit", "shell", "doctor", "kill")},
    **dict.fromkeys(("init", "add", "lock"), "project"),
    **{
        name: name
        for name in ("yeet", "runs", "top", "rerun", "report", "benchmark", "image", "site")
    },
    "checkpoint": "checkpoint",
    "shell-init": "shell",
    "completion": "shell",
    "tar-env": "yeet",
}


def make_app(modules: Collection[str]) -> "typer.Typer":
    """Return the Typer app with the commands that the named modules of `ezpz.cli` define."""
    from ezpz.cli.options import make_root_app

    app = make_root_app()
    for module in dict.fromkeys(modules):
        importlib.import_module(f"ezpz.cli.{module}").register_commands(app)
    return app


def make_full_app() -> "typer.Typer":
    """Return the Typer app with every command, as `ezpz --help` lists them."""
    return make_app(_MODULES.values())


def main() -> None:
    """Run the `ezpz` command, and report an expected error in one line."""
    # A closed stream's number would go to the next pipe that ezpz opens.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    tolerate_stdio_encoding_errors()
    # Start-up is half of a short launch: load one command, and collect no garbage meanwhile.
    gc.disable()
    if sys.argv[1:2] == ["yeet-env"]:  # The original's other name for it.
        sys.argv[1] = "yeet"
    chosen = _MODULES.get("".join(sys.argv[1:2]))
    app = make_app([chosen]) if chosen else make_full_app()
    gc.freeze()
    gc.enable()
    try:
        app(prog_name="ezpz")
    except EzpzError as error:
        _exit_with(str(error), error.exit_status)
    except OSError as error:
        _exit_with(f"{error}; check that path and its disk")
    except UnicodeEncodeError as error:  # In a path, an argument or a variable.
        if error.encoding == "utf-8":
            raise
        letters = error.object[error.start : error.end][:20]
        _exit_with(f"this locale cannot hold {letters!r}; set PYTHONUTF8=1")


def _exit_with(error: str, status: int = 1) -> None:
    print_to_stderr(f"ezpz: error: {error}")
    sys.exit(status)


def launch_main() -> None:
    """Run `ezpz-launch`, which is another name for `ezpz launch`."""
    sys.argv.insert(1, "launch")
    main()


def test_main() -> None:
    """Run `ezpz-test`, which is another name for `ezpz test`."""
    sys.argv.insert(1, "test")
    main()
