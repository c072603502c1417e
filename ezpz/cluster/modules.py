"""Runs `module load` (Lmod or Tcl) in a shell, and takes over the variables that it sets."""

import os
import subprocess
from collections.abc import Mapping

from ezpz.cluster.sites.schema import EnvModules
from ezpz.common.commands import run_command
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
    """Return `env` as it is after `module load`, which may extend its values but not drop them."""
    argv = ["/bin/bash", "-c", _SCRIPT, "bash", *wanted.module_paths, "--", *wanted.modules]
    command = f"`module load {' '.join(wanted.modules)}`"
    try:
        result = run_command(argv, env=env, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise EzpzError(f"{command} took over {_SECONDS} s; run it yourself first") from None
    if result.returncode:
        cause = " ".join(result.stderr.split())[:200]
        raise EzpzError(
            f"{command} failed ({cause}); load what replaces it, or correct the site's file"
        )
    loaded = dict(env)
    for entry in os.fsdecode(result.stdout_bytes).split("\0"):
        name, _, value = entry.partition("=")
        keeps_users_value = name.endswith("PATH") or env.get(name, "") in value
        if name and name not in _SHELLS_OWN and keeps_users_value:
            loaded[name] = value
    return loaded
