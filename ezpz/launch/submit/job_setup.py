"""`ezpz_setup_env`, for job scripts that were written for the original ezpz."""

import hashlib
import os
import sys
from pathlib import Path
from shlex import join, quote

from ezpz.cluster.allocation import discover
from ezpz.cluster.modules import DEFINE_MODULE
from ezpz.images.store import Store

EZPZ_COMMAND = join([sys.executable, "-P", "-m", "ezpz"])
"""This very ezpz, whatever the job's PATH and working directory hold."""

_FUNCTIONS = """\
ezpz_setup_python() {{
  {proxy}
  [ -z "${{VIRTUAL_ENV:-}}${{CONDA_PREFIX:-}}" ] || return 0
  {modules}
  for ezpz_venv in "$PWD/.venv" "$PWD/venv" {own_venv}; do
    if [ -f "$ezpz_venv/bin/activate" ]; then
      . "$ezpz_venv/bin/activate"
      return
    fi
  done
  command -v python3 >/dev/null || {{ echo "ezpz: no python3; make a .venv here" >&2; return 1; }}
}}
ezpz_setup_job() {{
  ezpz_exports=$({ezpz} shell-init --job) || return 1
  eval "$ezpz_exports"
}}
ezpz_setup_env() {{
  ezpz_setup_python && ezpz_setup_job
}}
ezpz_get_machine_name() {{
  printf '%s\\n' {machine}
}}
ezpz_get_pbs_nodefile_from_hostname() {{
  if [ -f "${{PBS_NODEFILE:-}}" ]; then printf '%s\\n' "$PBS_NODEFILE" && return; fi
  ezpz_host=$(uname -n | cut -d. -f1)
  for ezpz_file in "${{PBS_HOME:-/var/spool/pbs}}"/aux/*; do
    [ -O "$ezpz_file" ] && cut -d. -f1 "$ezpz_file" | grep -qxF "$ezpz_host" || continue
    printf '%s\\n' "$ezpz_file" && return
  done
  echo "ezpz: no PBS job of yours has a nodefile here; use the job's first node" >&2
  return 1
}}
log_message() {{
  ezpz_level=$1 && shift
  ezpz_line=$(printf '[%s][%.1s] %s' "$(date '+%Y-%m-%d %H:%M:%S')" "$ezpz_level" "$*")
  case $ezpz_level in
    ERROR | FATAL) printf '%s\\n' "$ezpz_line" >&2 ;;
    DEBUG) [ "${{EZPZ_LOG_LEVEL:-}}" != DEBUG ] || printf '%s\\n' "$ezpz_line" ;;
    *) printf '%s\\n' "$ezpz_line" ;;
  esac
}}"""


def functions() -> str:
    site = discover(os.environ).site
    proxy = site.proxy_variables(os.environ) if site else {}
    modules = []
    if site and site.python.modules:
        modules = [f"module use {quote(path)}" for path in site.python.module_paths]
        load = f"module load {join(site.python.modules)}"
        warning = quote(f"ezpz: warning: `{load}` failed, so a virtual environment must do")
        modules = [DEFINE_MODULE, *modules, f"{load} || echo {warning} >&2"]
    return _FUNCTIONS.format(
        proxy="; ".join(_exports(proxy)) or ":",
        modules="; ".join(modules) or ":",
        own_venv=quote(sys.prefix),
        ezpz=EZPZ_COMMAND,
        machine=quote(site.name.lower()) if site else '"$(uname -n)"',
    )


def job_exports() -> str:
    allocation = discover(os.environ)
    hosts, gpus = allocation.hosts, allocation.gpus.count
    hostfile = allocation.hostfile or os.environ.get("PBS_NODEFILE")
    if not hostfile:
        text = "".join(f"{host}\n" * slots for host, slots in allocation.slots.items())
        hostfile = Store().cache / "hostfiles" / hashlib.sha256(text.encode()).hexdigest()[:16]
        with Store().write(hostfile) as partial:
            partial.write_text(text)
    variables = {
        "HOSTFILE": str(Path(hostfile).absolute()),
        "NHOSTS": str(len(hosts)),
        "NGPU_PER_HOST": str(gpus),
        "NGPUS": str(len(hosts) * gpus),
        "DIST_LAUNCH": f"{EZPZ_COMMAND} launch",
    }
    return "\n".join([*_exports(variables), f'launch() {{ {EZPZ_COMMAND} launch "$@"; }}'])


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={quote(value)}" for name, value in variables.items()]
