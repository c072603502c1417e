"""A job's set-up: the user's `--env`, or `ezpz_setup_env`, which the original ezpz has too."""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from shlex import join, quote
from typing import Any, NamedTuple
from urllib.parse import unquote

from ezpz.cluster.allocation import discover_allocation
from ezpz.cluster.modules import DEFINE_MODULE_COMMAND
from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.common.text import get_nested, read_json
from ezpz.project.code import import_roots
from ezpz.store import Store

# MERGED ezpz.launch.submit.python
# The Python of a job that has no image: the environment that was meant at submission.

_EZPZS_ROOT = Path(__file__).resolve().parents[2]


def active_environment() -> Path | None:
    """Of a virtual environment and a conda one, it is the one that comes first on PATH."""
    prefixes = [Path(os.environ[k]) for k in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(k)]
    folders = list(map(Path, os.environ.get("PATH", "").split(":")))
    usable = [prefix for prefix in prefixes if (prefix / "bin/python3").exists()]
    on_path = sorted((folders.index(p / "bin"), p) for p in usable if p / "bin" in folders)
    return on_path[0][1] if on_path else next(iter(usable), None)


def default_environment() -> Path | None:
    """Return the one that `ezpz_setup_python` would activate here."""
    prefixes = (Path.cwd() / ".venv", Path.cwd() / "venv", Path(sys.prefix))
    return next((prefix for prefix in prefixes if (prefix / "bin/activate").is_file()), None)


def activation(prefix: Path) -> str:
    """Return the lines that put an active environment first again, after a login shell's profile.

    Its variables, and what conda's own scripts have set, come with the job.
    """
    python = quote(str(prefix / "bin/python3"))
    complaint = quote(f"ezpz: error: {prefix}, which the run was submitted in, has no Python")
    return (
        f"[ -x {python} ] || {{ echo {complaint} >&2; exit 1; }}\n"
        f'export PATH={quote(str(prefix / "bin"))}:"$PATH"'
    )


def import_folders(prefix: Path | None, words: Sequence[str], has_image: bool) -> list[Path]:
    """Return the user's own folders on PYTHONPATH, and those of editable installs in `prefix`.

    `words` may set PYTHONPATH too, as `-x` does.
    """
    inherits = not has_image or "PYTHONPATH" in words
    paths = [os.environ.get("PYTHONPATH", "")] if inherits else []
    paths += [word.partition("=")[2] for word in words if word.startswith("PYTHONPATH=")]
    folders = [Path(entry) for path in paths for entry in path.split(":") if entry]
    for file in prefix.glob("lib/python*/site-packages/*/direct_url.json") if prefix else ():
        with contextlib.suppress(EzpzError, KeyError):
            if get_nested(origin := read_json(file), "dir_info", "editable"):
                folders += import_roots(Path(unquote(origin["url"].removeprefix("file://"))))
    # A site's software does not change, and ezpz's own code is no part of the run.
    own = (folder.resolve() for folder in folders if os.access(folder, os.W_OK))
    return [one for one in own if "site-packages" not in one.parts and one != _EZPZS_ROOT]


def describe_python(prefix: Path) -> dict[str, Any]:
    return {"prefix": str(prefix), "packages": _packages(prefix)}


def _packages(prefix: Path) -> list[str]:
    found = prefix.glob("lib/python*/site-packages/*.dist-info")
    return sorted({folder.stem for folder in found})


def missing_packages_warning(then: dict[str, Any] | None) -> str | None:
    """Return a warning if packages have gone from the environment, of which there is no copy."""
    if not (then and (gone := sorted({*then["packages"]} - {*_packages(Path(then["prefix"]))}))):
        return None
    return (
        f"{then['prefix']} no longer has {list_briefly(gone)}, as it had at the submission; only an "
        "image keeps packages as they were."
    )


# MERGED ezpz.launch.submit.job_setup
# A job's set-up: the user's `--env`, or `ezpz_setup_env`, which the original ezpz has too.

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


class JobSetup(NamedTuple):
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
    def choose(cls, chosen: str | None, has_image: bool) -> "JobSetup":
        """`chosen` is the value of --env."""
        active = None if has_image else active_environment()
        setup = cls(python=active, is_active=bool(active))
        if not (chosen := chosen or os.environ.get("EZPZ_SETUP_ENV")):
            prefix = None if has_image else active or default_environment()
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
        lines = [activation(self.python)] if self.python and self.is_active else []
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


def shell_functions() -> str:
    site = discover_allocation(os.environ).site
    proxy = site.proxy_variables(os.environ) if site else {}
    modules = []
    if site and site.python.modules:
        modules = [f"module use {quote(path)}" for path in site.python.module_paths]
        load = f"module load {join(site.python.modules)}"
        warning = quote(f"ezpz: warning: `{load}` failed, so a virtual environment must do")
        modules = [DEFINE_MODULE_COMMAND, *modules, f"{load} || echo {warning} >&2"]
    return _FUNCTIONS.format(
        proxy="; ".join(_exports(proxy)) or ":",
        modules="; ".join(modules) or ":",
        own_venv=quote(sys.prefix),
        ezpz=EZPZ_COMMAND,
        machine=quote(site.name.lower()) if site else '"$(uname -n)"',
    )


def job_shell_exports() -> str:
    allocation = discover_allocation(os.environ)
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
