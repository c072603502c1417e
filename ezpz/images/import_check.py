"""Runs inside a new image: imports the packages named in the arguments, and lists the failures."""

import importlib
import json
import os
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

_NOT_CODE = re.compile(r"_.*|tests?|testing|docs?|examples?|benchmarks?|scripts|tools|bin|setup")


def _modules(package: str) -> list[str]:
    try:
        files = [file.parts for file in metadata.files(package) or ()]
    except metadata.PackageNotFoundError:  # Its marker excludes Linux.
        return []
    tops = {parts[0] for parts in files if parts[1:] == ("__init__.py",)}
    tops |= {parts[0].partition(".")[0] for parts in files if parts[0].endswith((".py", ".so"))}
    names = sorted(name for name in tops if name.isidentifier() and not _NOT_CODE.fullmatch(name))
    return [name for name in names if name.lower() == package.replace("-", "_")] or names


def try_imports(modules: list[str]) -> dict[str, dict[str, str]]:
    """Import modules, and return each failure's error and the program that it missed, if any."""
    failures = {}
    lacking: list[str] = []

    def note_missing_program(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen" and not shutil.which(program := os.fsdecode(arguments[0])):
            lacking.append(program)

    sys.addaudithook(note_missing_program)
    for module in modules:
        print(f"Importing {module}", flush=True)
        lacking.clear()
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the host judges it)
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            text = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            # A package may try several programs and do without them, so the error must name it.
            named = [one for one in lacking if re.search(rf"\b{re.escape(Path(one).name)}\b", text)]
            failures[module] = {"error": text, "program": named[-1] if named else ""}
    return failures


if __name__ == "__main__":
    wanted = ["torch", *(name for package in sys.argv[1:] for name in _modules(package))]
    Path("/mnt/imports.json").write_text(json.dumps(try_imports(wanted)))
