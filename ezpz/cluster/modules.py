"""Loads environment modules (Lmod or Tcl), which only a shell can do."""

import os
import subprocess
from collections.abc import Mapping

from ezpz.cluster.sites.schema import EnvModules
from ezpz.common.errors import EzpzError

DEFINE_MODULE_COMMAND = (
    'type module >/dev/null 2>&1 || . "${MODULESHOME:-}/init/bash" 2>/dev/null || . /etc/profile'
)
_SCRIPT = f"""
{{ {DEFINE_MODULE_COMMAND}; }} >&2
while [ "$1" != -- ]; do module use "$1" >&2; shift; done
shift
for name; do module load "$name" >&2 || exit; done
env -0
"""
_SECONDS = 120
_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD")


def load_env_modules(wanted: EnvModules, env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with what the modules add. A value of the user's is only ever extended."""
    argv = ["/bin/bash", "-c", _SCRIPT, "bash", *wanted.module_paths, "--", *wanted.modules]
    command = f"`module load {' '.join(wanted.modules)}`"
    try:
        result = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise EzpzError(f"{command} took over {_SECONDS} s; run it yourself first") from None
    if result.returncode:
        cause = " ".join(result.stderr.decode(errors="replace").split())[:200]
        raise EzpzError(
            f"{command} failed ({cause}); load what replaces it, or correct the site's file"
        )
    loaded = dict(entry.partition("=")[::2] for entry in os.fsdecode(result.stdout).split("\0"))
    return dict(env) | {
        name: value
        for name, value in loaded.items()
        if name
        and name not in _SHELLS_OWN
        and (name.endswith("PATH") or env.get(name, "") in value)
    }
