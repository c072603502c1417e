"""What a submitted job does before its command: the user's `--env`, or `ezpz_setup_env`.

With no image, that also gives the job the Python environment that was meant at submission. Job
scripts for the original ezpz call the same shell functions, which `ezpz shell-init` prints.
"""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import join, quote
from typing import Any, NamedTuple
from urllib.parse import unquote

from ezpz.cluster.allocation import discover_allocation
from ezpz.cluster.modules import DEFINE_MODULE_COMMAND
from ezpz.cluster.schedulers import job_nodefile
from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.common.text import get_nested, read_json
from ezpz.project.code import import_roots
from ezpz.store import Store

EZPZ_COMMAND = join([sys.executable, "-P", "-m", "ezpz"])
"""The shell words for this very ezpz, whatever the job's PATH and working directory hold."""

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


class JobSetup(NamedTuple):
    """The set-up of a submitted job: a file to source, a shell command, or `ezpz_setup_env`."""

    file: Path | None = None
    command: str | None = None
    is_default: bool = False  # Whether it is `ezpz_setup_env`.
    python: Path | None = None  # The virtual or conda environment of a job with no image.
    is_active: bool = False  # Whether that environment was active at submission.

    @classmethod
    def choose(cls, typed: str | None, has_image: bool, env: Mapping[str, str]) -> "JobSetup":
        """Return how a job sets up its environment, given the value of `ezpz submit --env`."""
        python = None if has_image else active_python_environment(env)
        setup = cls(python=python, is_active=bool(python))
        typed = typed or env.get("EZPZ_SETUP_ENV")
        if not typed:
            if not (has_image or python):  # `ezpz_setup_python` would choose the same.
                prefixes = (Path.cwd() / ".venv", Path.cwd() / "venv", Path(sys.prefix))
                python = next((p for p in prefixes if (p / "bin/activate").is_file()), None)
            return setup._replace(python=python, is_default=not has_image)
        if os.path.isfile(typed):  # noqa: PTH113 (a long command is no error)
            return setup._replace(file=Path(typed).parent.resolve() / Path(typed).name)
        if re.fullmatch(r"[\w./-]+\.(sh|bash|env)", typed):
            raise EzpzError(f"the set-up file {typed} does not exist; check its path")
        return setup._replace(command=typed)

    def shell_text(self, copy: str | None) -> str:
        """Return the job script's set-up lines. `copy` is the set-up file as it was submitted."""
        lines = []
        if self.python and self.is_active:
            # Its variables come with the job, but a login shell's profile may have reset PATH.
            error = f"ezpz: error: {self.python}, which the run was submitted in, has no Python"
            python = quote(f"{self.python}/bin/python3")
            lines.append(f"[ -x {python} ] || {{ echo {quote(error)} >&2; exit 1; }}")
            lines.append(f'export PATH={quote(f"{self.python}/bin")}:"$PATH"')
        if self.file and copy:
            # The file may look for others beside itself, so that is where the copy must run.
            beside = f'{quote(f"{self.file.parent}/.ezpz-")}"$(uname -n)-$$"'
            file, copy, folder = quote(str(self.file)), quote(copy), quote(str(self.file.parent))
            lines += [
                f"if [ ! -e {copy} ] || cmp -s {file} {copy}; then . {file} || exit; else",
                f'  ezpz_copy={beside} && mkdir -p {folder} && cp {copy} "$ezpz_copy" || exit',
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
            command = f"{{ {self.command}\n}}" if self.command else "ezpz_setup_env"
            lines.append(f"{command} || exit")
        return "\n".join(lines)


def active_python_environment(env: Mapping[str, str]) -> Path | None:
    """Return the active virtual or conda environment. Of both, it is the first on PATH."""
    prefixes = [Path(env[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if env.get(name)]
    usable = [prefix for prefix in prefixes if (prefix / "bin/python3").exists()]
    for folder in map(Path, env.get("PATH", "").split(":")):
        if folder.name == "bin" and folder.parent in usable:
            return folder.parent
    return next(iter(usable), None)


def find_import_folders(
    prefix: Path | None, words: Sequence[str], has_image: bool, env: Mapping[str, str]
) -> list[Path]:
    """Return the user's own folders on PYTHONPATH, and those of the editable installs in `prefix`.

    `words` may set PYTHONPATH too, as `-x` does.
    """
    paths = [env.get("PYTHONPATH", "")] if not has_image or "PYTHONPATH" in words else []
    paths += [word.partition("=")[2] for word in words if word.startswith("PYTHONPATH=")]
    folders = [Path(entry) for entry in ":".join(paths).split(":") if entry]
    for file in prefix.glob("lib/python*/site-packages/*/direct_url.json") if prefix else ():
        with contextlib.suppress(EzpzError, KeyError):
            origin = read_json(file)
            if get_nested(origin, "dir_info", "editable"):
                folders += import_roots(Path(unquote(origin["url"].removeprefix("file://"))))
    # A site's software does not change, and ezpz's own code is no part of the run.
    own = (folder.resolve() for folder in folders if os.access(folder, os.W_OK))
    ezpz_root = Path(__file__).resolve().parents[2]
    return [folder for folder in own if "site-packages" not in folder.parts and folder != ezpz_root]


def python_inventory(prefix: Path) -> dict[str, Any]:
    """Return a Python environment's folder and packages, to be stored with a submitted run."""
    found = prefix.glob("lib/python*/site-packages/*.dist-info")
    return {"prefix": str(prefix), "packages": sorted({folder.stem for folder in found})}


def missing_packages_warning(stored: dict[str, Any]) -> str | None:
    """Return a warning if a job's Python environment has lost packages since its submission."""
    gone = sorted({*stored["packages"]} - {*python_inventory(Path(stored["prefix"]))["packages"]})
    if not gone:
        return None
    return (
        f"{stored['prefix']} no longer has {list_briefly(gone)}, as it had at the submission; only "
        "an image keeps packages as they were."
    )


def ezpz_setup_env_script(env: Mapping[str, str]) -> str:
    """Return the shell functions of `ezpz shell-init`, with this site's modules and proxy."""
    site, modules = discover_allocation(env).site, []
    if site and site.python.modules:
        load = f"module load {join(site.python.modules)}"
        warning = quote(f"ezpz: warning: `{load}` failed, so a virtual environment must do")
        uses = (f"module use {quote(path)}" for path in site.python.module_paths)
        modules = [DEFINE_MODULE_COMMAND, *uses, f"{load} || echo {warning} >&2"]
    return _FUNCTIONS.format(
        proxy="; ".join(_exports(site.proxy_variables(env) if site else {})) or ":",
        modules="; ".join(modules) or ":",
        own_venv=quote(sys.prefix),
        ezpz=EZPZ_COMMAND,
        machine=quote(site.name.lower()) if site else '"$(uname -n)"',
    )


def job_shell_exports(env: Mapping[str, str]) -> str:
    """Return the shell lines with which `ezpz_setup_job` exports HOSTFILE, NGPUS and the like."""
    allocation = discover_allocation(env)
    hosts, gpus = allocation.hosts, allocation.gpus.count
    hostfile = allocation.hostfile or job_nodefile(env)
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
