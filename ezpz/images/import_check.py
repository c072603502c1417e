"""Runs inside a new image: imports the packages named in the arguments, and lists the failures."""

import importlib
import json
import re
import sys
from importlib import metadata
from pathlib import Path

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


def _main(packages: list[str]) -> None:
    failures = {}
    for module in ["torch", *(name for package in packages for name in _modules(package))]:
        print(f"Importing {module}", flush=True)
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the host judges it)
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            failures[module] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    Path("/mnt/imports.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    _main(sys.argv[1:])
