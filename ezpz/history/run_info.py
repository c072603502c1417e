"""What a report says about where a run ran."""

import os
import platform
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ezpz._version import __version__
from ezpz.common.secrets import redact_command
from ezpz.distributed import world
from ezpz.utils.conversion import to_config_dict


def collect_run_info(
    config: Any, timings: Mapping[str, Any] | None, extra: Mapping[str, Any] | None
) -> dict[str, dict[str, Any]]:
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
