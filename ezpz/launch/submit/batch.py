"""Job scripts for PBS and Slurm."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import join, quote

from ezpz.cluster.schedulers import SCHEDULERS, installed_scheduler
from ezpz.cluster.secrecy import hide_variables
from ezpz.cluster.sites.schema import Site
from ezpz.errors import EzpzError
from ezpz.launch.submit.asking import Asks
from ezpz.launch.submit.job_setup import EZPZ_COMMAND
from ezpz.launch.wall_time import to_seconds

SUBMITTERS = {scheduler.name: scheduler.submitter for scheduler in SCHEDULERS}

# They reach a directive, where no quoting is the same for both schedulers.
_PLAIN = re.compile(r"\w[\w.:,@+/-]*", re.ASCII)
_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_DEFAULT_TIME = "01:00:00"
_SETTINGS = re.compile(
    r"EZPZ_(HOME|SHARED_HOMES|BASE|SITE|SITE_PATH|ENGINE|STAGE_DIR|(START|NODE|FABRIC)_TIMEOUT)"
)
# The dot keeps a last newline from being stripped.
_DECODE = '{name}=$(printf %s "${name}" | base64 -d && echo .) && {name}=${{{name}%.}} || exit'


@dataclass(frozen=True)
class Resources:
    """None stands for what the user did not say."""

    nodes: int | None = None
    time: str | None = None
    queue: str | None = None
    account: str | None = None
    filesystems: str | None = None
    name: str | None = None

    def with_defaults(
        self, scheduler: str, site: Site | None, env: Mapping[str, str], command: Sequence[str]
    ) -> "Resources":
        account = env.get(f"{scheduler.upper()}_ACCOUNT") or env.get("PROJECT")
        defaults = Resources(
            *(1, _DEFAULT_TIME, (site and site.scheduler.queue) or "debug"),
            account if account and _PLAIN.fullmatch(account) else None,
            (site and site.scheduler.filesystems) or "home",
            _job_name(command),
        )
        return replace(defaults, **{k: v for k, v in vars(self).items() if v is not None})

    @property
    def seconds(self) -> int | None:
        """None if the time is left to the scheduler."""
        text = _DEFAULT_TIME if self.time is None else self.time
        return to_seconds(_walltime(text)) if text else None

    def options(
        self, scheduler: str, site: Site | None, is_placed: bool = False, chunk: str = ""
    ) -> list[str]:
        """Return them as the scheduler spells them. An empty value leaves its option out.

        `is_placed`: whether the script says how its chunks are placed. `chunk`: what each has.
        """
        for option, value in vars(self).items():
            if value and not _PLAIN.fullmatch(str(value)):
                flag = "job-name" if option == "name" else option
                raise EzpzError(
                    f"--{flag} {value!r} cannot go into a job script; use letters, digits and _.:-"
                )
        queue = (site and site.scheduler.queue_option) or "--partition"
        spellings = (
            ("-l select=", "-l walltime=", "-q ", "-A ", "-l filesystems=", "-N ")
            if scheduler == "pbs"
            else ("--nodes=", "--time=", f"{queue}=", "--account=", None, "--job-name=")
        )
        plain = replace(
            self,
            time=self.time and _walltime(self.time),
            filesystems=self.filesystems and self.filesystems.replace(",", ":"),
        )
        pairs = zip(spellings, vars(plain).values(), strict=True)
        options = [f"{spelling}{value}" for spelling, value in pairs if spelling and value]
        if scheduler == "pbs" and chunk:
            options = [one for one in options if not one.startswith("-l select=")]
            options.insert(0, f"-l select={self.nodes or 1}{chunk}")
        # Left to itself, PBS puts as many chunks on one node as fit there.
        if scheduler == "pbs" and (self.nodes or 1) > 1 and not is_placed:
            options.append("-l place=scatter")
        return options


def waiting_for(scheduler: str, job: str, kind: str = "afterok") -> list[str]:
    """Return the options of a job that starts after `job`, and is removed if it never can."""
    if scheduler == "pbs":
        return [f"-W depend={kind}:{job}"]
    return [f"--dependency={kind}:{job}", "--kill-on-invalid-dep=yes"]


def places_chunks(text: str) -> bool:
    return bool(re.search(r"^(#PBS\s.*)?-l\s*(\S*,)?place=", text, re.MULTILINE))


def _walltime(text: str) -> str:
    # A shorter form is minutes to Slurm and seconds to PBS.
    if not (match := _TIME.fullmatch(text)):
        if short := re.fullmatch(r"(\d+):([0-5]\d)", text):
            return f"{int(short[1]) // 60:02}:{int(short[1]) % 60:02}:{short[2]}"
        raise EzpzError(f"--time {text} is ambiguous or no time; write HH:MM:SS, as 01:30:00")
    return f"{int(match[1] or 0) * 24 + int(match[2]):02}:{match[3]}:{match[4]}"


def _job_name(command: Sequence[str]) -> str:
    words = [word for word in command if not re.fullmatch(r"(.*/)?python[\d.]*|-.*", word)]
    name = Path((words or ["ezpz"])[0]).name.removesuffix(".py")
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".-")[:60] or "ezpz"


def choose_scheduler(wanted: str | None, site: Site | None) -> str:
    wanted = (wanted or os.environ.get("EZPZ_SCHEDULER") or "").lower()
    if wanted not in ("", *SUBMITTERS):
        raise EzpzError(f"{wanted!r} is no scheduler to submit to; use --scheduler PBS or SLURM")
    installed = installed_scheduler()
    if not (name := wanted or (site and site.scheduler.name) or (installed and installed.name)):
        raise EzpzError("neither qsub nor sbatch is on PATH; use a login node, or `ezpz launch`")
    return name


def take_secrets(options: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return launch options with no secret's value in them, and the variables to send along."""
    kept: list[str] = []
    variables = {}
    for word in options:
        name, equals, value = word.partition("=")
        if kept[-1:] == ["-x"] and (
            hide_variables({name: value}, os.environ)[name] != value or not equals
        ):
            variables[name], word = value if equals else os.environ.get(name, ""), name
        kept.append(word)
    return kept, variables


def job_script(
    scheduler: str,
    site: Site | None,
    resources: Resources,
    setup: str | None,
    launch_options: Sequence[str] | None,
    command: Sequence[str],
    encoded: Collection[str] = (),
    asks: Asks = Asks(),  # noqa: B008 (frozen)
    first_lines: Sequence[str] = (),
) -> str:
    """`launch_options` of None runs the command once, with no launch.

    `encoded` are the variables that arrive in base64.
    """
    sites = []
    if site and site.scheduler.name in ("", scheduler):
        sites = [directive.text for directive in site.directives if directive.text]
    is_placed = places_chunks("\n".join([*sites, *asks.directives]))
    directives = resources.options(scheduler, site, is_placed, asks.chunk) + sites
    directives += asks.options(scheduler, sites)
    if scheduler == "pbs":
        directives.append("-j oe")
    elif "--auto-retry" in (launch_options or ()):
        directives.append("--no-kill")  # Or Slurm ends the job with its first lost node.
    launch = (
        "" if launch_options is None else f"{EZPZ_COMMAND} {join(['launch', *launch_options])} -- "
    )
    lines = [
        "#!/bin/bash -l",
        *(f"#{'PBS' if scheduler == 'pbs' else 'SBATCH'} {text}" for text in directives),
        f"cd {quote(str(Path.cwd()))} || exit",
        *(
            f"export {k}={quote(v)}"
            for k, v in sorted(os.environ.items())
            if _SETTINGS.fullmatch(k)
        ),
        *first_lines,
        *(_DECODE.format(name=name) for name in encoded),
        *([setup] if setup else []),
        # exec, so that the scheduler's signals to the script reach ezpz.
        f"exec {launch}{join(command)}",
    ]
    return "\n".join(lines) + "\n"


def setup_lines(chosen: str | None, has_image: bool) -> str | None:
    if chosen := chosen or os.environ.get("EZPZ_SETUP_ENV"):
        if os.path.isfile(chosen):  # noqa: PTH113 (a long command is no error)
            return f". {quote(str(Path(chosen).absolute()))} || exit"
        if re.fullmatch(r"[\w./-]+\.(sh|bash|env)", chosen):
            raise EzpzError(f"the set-up file {chosen} does not exist; check its path")
        return f'eval "$({EZPZ_COMMAND} shell-init)"\n{{ {chosen}\n}} || exit'
    if has_image:
        return None
    active = os.environ.get("VIRTUAL_ENV")
    activate = f". {quote(f'{active}/bin/activate')}\n" if active else ""
    return f'{activate}eval "$({EZPZ_COMMAND} shell-init)"\nezpz_setup_env || exit'
