"""A job's set-up: the user's `--env`, or `ezpz_setup_env`, which the original ezpz has too."""

import hashlib
import os
import re
import sys
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple

from ezpz.cluster.allocation import discover
from ezpz.cluster.modules import DEFINE_MODULE
from ezpz.common.errors import EzpzError
from ezpz.images.store import Store
from ezpz.launch.submit import python

EZPZ_COMMAND = join([sys.executable, "-P", "-m", "ezpz"])
"""This very ezpz, whatever the job's PATH and working directory hold."""

_FUNCTIONS = """\
ezpz_setup_python() {{
  {proxy}
  ezpz_active=${{VIRTUAL_ENV:-${{CONDA_PREFIX:-}}}}
  if [ -n "$ezpz_active" ]; then
    # A job's login shell may have reset PATH.
    case :$PATH: in *:"$ezpz_active/bin":*) ;; *) export PATH="$ezpz_active/bin:$PATH" ;; esac
    return 0
  fi
  {modules}
  if [ -n "${{ezpz_submitted_venv+set}}" ]; then
    [ -z "$ezpz_submitted_venv" ] || . "$ezpz_submitted_venv/bin/activate"
    return
  fi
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


class Setup(NamedTuple):
    """What a submitted job does before its command."""

    file: Path | None = None
    command: str | None = None
    python: Path | None = None
    """The environment of a job with no image."""
    is_active: bool = False
    """Whether that was active at the submission."""
    is_default: bool = False
    """Whether the job runs `ezpz_setup_env`."""

    @classmethod
    def choose(cls, chosen: str | None, has_image: bool) -> "Setup":
        """`chosen` is the value of --env."""
        active = None if has_image else python.active_environment()
        setup = cls(python=active, is_active=bool(active))
        if not (chosen := chosen or os.environ.get("EZPZ_SETUP_ENV")):
            prefix = None if has_image else active or python.default_environment()
            return setup._replace(python=prefix, is_default=not has_image)
        if os.path.isfile(chosen):  # noqa: PTH113 (a long command is no error)
            return setup._replace(file=Path(chosen).parent.resolve() / Path(chosen).name)
        if re.fullmatch(r"[\w./-]+\.(sh|bash|env)", chosen):
            raise EzpzError(f"the set-up file {chosen} does not exist; check its path")
        return setup._replace(command=chosen)

    @property
    def is_users(self) -> bool:
        return bool(self.file or self.command)

    def lines(self, copy: Path | None) -> str:
        """`copy` is the snapshot's copy of the set-up file."""
        lines = [python.activation(self.python)] if self.python and self.is_active else []
        if self.file and copy:
            # It may look for files beside itself, so that is where a copy must be.
            beside = f'{quote(f"{self.file.parent}/.ezpz-")}"$(uname -n)-$$"'
            own, then = quote(str(self.file)), quote(str(copy))
            is_same = f"[ ! -e {then} ] || cmp -s {own} {then}"
            folder = quote(str(self.file.parent))
            lines += [
                f"if {is_same}; then . {own} || exit; else",
                f'  ezpz_copy={beside} && mkdir -p {folder} && cp {then} "$ezpz_copy" || exit',
                '  . "$ezpz_copy" || { rm -f "$ezpz_copy"; exit 1; }',
                '  rm -f "$ezpz_copy"',
                "fi",
            ]
        elif self.file:
            lines.append(f". {quote(str(self.file))} || exit")
        elif self.command or self.is_default:
            lines.append(f'eval "$({EZPZ_COMMAND} shell-init)"')
            if self.is_default and not self.is_active:
                lines.append(f"ezpz_submitted_venv={quote(str(self.python or ''))}")
            lines.append(
                f"{{ {self.command}\n}} || exit" if self.command else "ezpz_setup_env || exit"
            )
        return "\n".join(lines)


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
