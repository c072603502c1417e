"""Collects, writes and reads `run_info.json`, which says where and how a run ran."""

import json
import os
import platform
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ezpz._version import __version__
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write
from ezpz.common.secrets import redact_command
from ezpz.common.text import InputError, read_json
from ezpz.distributed import world
from ezpz.utils.conversion import to_config_dict

_FILE_NAME = "run_info.json"
_FORMAT = 1


def collect_run_info(
    config: Any, timings: Mapping[str, Any] | None, extra: Mapping[str, Any] | None
) -> dict[str, dict[str, Any]]:
    """Return the facts about this job, its software and its configuration, by section."""
    own_command = redact_command(sys.orig_argv, os.environ)
    job = {
        "command": os.environ.get("EZPZ_RUN_COMMAND") or shlex.join(own_command),
        "directory": str(Path.cwd()),
        "machine": world.get_machine(),
        "job": world.get_active_jobid(),
        "ranks": world.get_world_size(),
        "ranks per node": world.ranks_per_node(),
        "image sha256": os.environ.get("EZPZ_IMAGE_SHA256"),
    }
    software = {"ezpz": __version__, "python": platform.python_version()}
    if torch := sys.modules.get("torch"):
        from ezpz.distributed.devices import get_device_properties, get_torch_backend

        software["torch"] = str(torch.__version__)
        job |= {"device": get_device_properties()["name"], "backend": get_torch_backend()}

    sections: dict[str, dict[str, Any]] = {
        "Job": {name: value for name, value in job.items() if value is not None},
        "Software": software,
    }
    given = {"Configuration": to_config_dict(config), "Timings": timings, **(extra or {})}
    for name, value in (to_config_dict(given) or {}).items():
        if isinstance(value, dict):
            sections.setdefault(name, {}).update(value)
        elif value is not None:
            sections.setdefault("Other", {})[name] = value
    return sections


def write_run_info(folder: Path, info: Mapping[str, Any]) -> None:
    """Write facts about the job, its software and its configuration to `run_info.json`."""
    with atomic_write(folder / _FILE_NAME, is_durable=False) as partial:
        partial.write_text(json.dumps({"format": _FORMAT, **info}, indent=2) + "\n")


def read_run_info(journal: Path) -> dict[str, Any]:
    """Return the sections of the `run_info.json` beside a metrics file; {} if there is none."""
    path = journal.with_name(_FILE_NAME)
    try:
        info = read_json(path) if path.exists() else {}
    except InputError as error:
        raise EzpzError(f"{str(error).rpartition(';')[0]}; delete it") from None
    if not isinstance(info, dict):
        raise EzpzError(f"{path} is not as History writes it; delete it")
    return {name: section for name, section in info.items() if type(section) is dict}
