"""Runs inside an image, before a source is built: asks its build backend what else it needs.

The argument is a JSON file with the source's folder, its [build-system] and the config settings.
The answer, which replaces that file, also names the unset variables that the source looked for.
"""

import importlib
import inspect
import json
import os
import sys
from pathlib import Path

_PASS_LOOKUPS_ON = ("os", "collections.abc", "_collections_abc")


def _watch_variables(source: Path) -> set[str]:
    """Return a set that gains each unset variable which the source's own code looks up."""
    missed, look_up = set(), type(os.environ).__getitem__

    def watched(environ: "os._Environ[str]", name: str) -> str:
        try:
            return str(look_up(environ, name))
        except KeyError:
            here = inspect.currentframe()
            frame = here.f_back if here else None
            while frame and frame.f_globals.get("__name__") in _PASS_LOOKUPS_ON:
                frame = frame.f_back
            file = frame and frame.f_globals.get("__file__")
            if isinstance(name, str) and file and Path(file).absolute().is_relative_to(source):
                missed.add(name)
            raise

    type(os.environ).__getitem__ = watched  # type: ignore[method-assign]
    return missed


def _main(file: Path) -> None:
    question = json.loads(file.read_bytes())
    source = Path(question["source"])
    os.chdir(source)
    sys.path[:0] = [str(source / name) for name in question["backend-path"]]
    missed = _watch_variables(source)
    module, _, inside = question["build-backend"].partition(":")
    backend = importlib.import_module(module)
    for name in filter(None, inside.split(".")):
        backend = getattr(backend, name)
    hook = getattr(backend, "get_requires_for_build_wheel", None)
    requires = list(hook(question["config-settings"] or None)) if hook else []
    file.write_text(json.dumps({"requires": requires, "unset": sorted(missed)}))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
