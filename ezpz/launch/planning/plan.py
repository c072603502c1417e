"""A launch as data. Planning does no I/O, so any site's command can be checked anywhere."""

import math
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ezpz.cluster import secret_names
from ezpz.cluster.allocation import Allocation
from ezpz.cluster.binding import FORMS, Binding, parse_binding
from ezpz.cluster.gpus import HIDE_ALL, VENDOR_NAMES
from ezpz.cluster.hostlist import brief
from ezpz.cluster.hostnames import is_address, is_loopback, short_name
from ezpz.cluster.hub_cache import variables_for_home
from ezpz.cluster.launchers import Launcher, Local, OpenMpi, Step
from ezpz.cluster.schedulers import scheduler_named
from ezpz.cluster.secrecy import hide_variables, hide_words, known_secrets
from ezpz.common.errors import EzpzError
from ezpz.common.files import user_folder
from ezpz.images.store import Image
from ezpz.images.toolkits import mismatch
from ezpz.launch.planning.container import ContainerPlan, plan_container
from ezpz.launch.planning.fabric import FabricPlan, plan_fabric
from ezpz.launch.planning.gpus import GpuPlan, plan_gpus, wants_gpus, why_unfit
from ezpz.launch.planning.inherited import (
    schedulers_variables,
    submitted_runs_variables,
    unseen_variables,
    withheld_secrets,
)
from ezpz.launch.planning.layout import Layout
from ezpz.launch.planning.references import EngineImage
from ezpz.launch.planning.request import Request, Surroundings
from ezpz.launch.planning.storage import expand_variables, has_directive
from ezpz.launch.planning.wrappers import require_one_world
from ezpz.node import LITERAL_PREFIX, TASK_SCRIPT
from ezpz.node.nested import Nested, find_nested

_OUTPUT_FLAG = re.compile(
    r"-[loe]$|--?(label|output|error|(tag|timestamp)-output|(out|err)file-pattern|prepend-|merge-std)"
)


class Plan(NamedTuple):
    run_id: str
    allocation: Allocation
    layout: Layout
    launcher: Launcher
    command: Sequence[str]
    cwd: str
    argv: Sequence[str]
    env: Mapping[str, str]
    """What every rank gets on top of the user's environment, besides the fabric's variables."""
    unset: Sequence[str]
    """What the ranks do not inherit."""
    unseen: Sequence[str]
    """The user's variables that are unset or replaced for naming a part of the host."""
    fixed: frozenset[str]
    """Which of MASTER_ADDR and MASTER_PORT the user chose."""
    hostfile_text: str
    container: ContainerPlan | None
    fabric: FabricPlan
    binding: Binding | None
    """What the agents apply, where the launcher does not."""
    nested: Nested | None
    notes: Sequence[str]
    launcher_flags: Sequence[str]
    secrets: Mapping[str, str]
    """The variables, and the command's secrets as more of them, for hiding values."""
    shows_slurm: bool = False
    """Lightning saves and requeues on a signal only if it sees Slurm, and not torchrun."""
    gpus: GpuPlan | None = None
    """None: the job runs on the CPU."""

    @property
    def tasks_per_node(self) -> int:
        return 1 if self.nested else self.layout.per_node

    @property
    def most_threads(self) -> int | None:
        """A rank's share of the job's CPUs. Without cgroups, a node cannot see that limit."""
        cpus = _fewest_cpus(self.allocation, self.layout)
        return max(1, cpus // self.layout.per_node) if cpus else None

    @property
    def launcher_shows_output(self) -> bool:
        """Whether the user told the launcher to label or redirect it."""
        return any(map(_OUTPUT_FLAG.match, self.launcher_flags))

    @property
    def summary(self) -> str:
        layout, site = self.layout, self.allocation.site
        facts = [site.name if site else None, self.allocation.scheduler, self.launcher.name]
        ranks = "1 rank" if layout.ranks == 1 else f"{layout.ranks} ranks"
        return (
            f"{ranks}, {layout.per_node} per node, "
            f"on {brief(layout.hosts)} ({', '.join(filter(None, facts))})"
        )

    @property
    def about_binds(self) -> str | None:
        if not (self.container and self.container.found_binds):
            return None
        paths = shlex.join(self.shown(self.container.found_binds))
        return f"Binding {paths}; --no-auto-bind turns that off."

    def shown(self, words: Sequence[str]) -> list[str]:
        return hide_words(words, self.secrets)

    def describe(self) -> dict[str, Any]:
        site, container = self.allocation.site, self.container
        return {
            "scheduler": self.allocation.scheduler,
            "site": site and site.name,
            "launcher": self.launcher.name,
            "hosts": list(self.layout.hosts),
            "ranks": self.layout.ranks,
            "ranks_per_node": self.layout.per_node,
            "tasks_per_node": self.tasks_per_node,
            "gpu_vendor": self.gpus and self.gpus.vendor,
            "cpu_bind": self.binding and self.binding.text,
            "command": self.shown(self.command),
            "argv": self.shown(self.argv),
            "env": hide_variables({**self.env, **self.fabric.variables}, self.secrets),
            "unset": list(self.unset),
            "engine": container and container.engine.name,
            "image": container and container.image.describe(),
            "staged_path": container and container.staged_path,
            "container_argv": container and [*container.argv, container.name],
            "fabric": self.fabric.name or None,
            "fabric_recipe": self.fabric.describe(),
            "notes": list(self.notes),
        }


def make_plan(
    request: Request, layout: Layout, image: Image | EngineImage | None, here: Surroundings
) -> Plan:
    launcher, notes = here.launcher, _job_notes(request, layout, here)
    if request.launcher_flags and isinstance(launcher, Local):
        raise EzpzError(
            f"{shlex.join(request.launcher_flags)} is not an option of ezpz, and there is no "
            "mpiexec to pass it to; see `ezpz launch --help`"
        )
    notes += here.project_notes
    if image:
        notes += _image_notes(request, image, here)
    elif request.binds:
        notes.append("--bind is ignored: there is no image, so the command sees all of the host")
    nested = _nested(request.command, layout, here, notes)
    tasks = 1 if nested else layout.per_node
    binding = _binding(request, layout, nested, here)
    gpus = plan_gpus(request, layout, image, here)
    withheld = gpus.masks if gpus else {}

    hostfile = f"{here.private_folder}/runs/{here.run_id}/hosts"
    step = Step(
        layout.hosts,
        tasks,
        hostfile=None if here.allocation.is_lone_machine else hostfile,
        env_names=[name for name in here.env if name not in withheld],
        binding=binding,
        wants_pmi2=image is not None,
        flags=request.launcher_flags,
    )
    argv = [
        *(["env", *(word for name in withheld for word in ("-u", name))] if withheld else []),
        *launcher.argv(step),
        *request.launcher_flags,
        *("/bin/sh", str(TASK_SCRIPT), sys.executable, launcher.rank_variable, str(tasks)),
        *(str(math.ceil(here.start_timeout)), str(user_folder("/tmp")), here.run_id),
        *(_protect(word, launcher) for word in here.as_submitted.command or request.command),
    ]
    fabric = plan_fabric(request, here, bool(image), notes)
    unseen = unseen_variables(request, here, bool(image), len(layout.hosts))
    unset = [*unseen, *schedulers_variables(request, here), *withheld_secrets(request, here)]
    unset += submitted_runs_variables(here, bool(image))
    users = {**here.env, **request.exports}
    kept = {name: value for name, value in users.items() if name not in unset}
    defaults = dict(launcher.variables(step))
    if (threads := here.allocation.resources.threads) and "OMP_NUM_THREADS" not in kept:
        defaults["OMP_NUM_THREADS"] = str(threads)
    if image and gpus and gpus.vendor == "xpu":
        defaults |= {k: v for k, v in _one_ccl_env(image, fabric).items() if k not in kept}
    defaults |= _site_env(kept, bool(image), here, notes)
    replaced = [name for name, value in fabric.variables.items() if kept.get(name, value) != value]
    return Plan(
        run_id=here.run_id,
        allocation=here.allocation,
        layout=layout,
        launcher=launcher,
        command=request.command,
        cwd=here.cwd,
        argv=argv,
        env=defaults | _job_env(request, layout, tasks, image, here),
        unset=unset,
        unseen=[*unseen, *replaced] if image else unseen,
        fixed=frozenset(name for name in ("MASTER_ADDR", "MASTER_PORT") if users.get(name)),
        hostfile_text=launcher.hostfile_text(step),
        container=plan_container(request, image, here, fabric, bool(gpus)) if image else None,
        fabric=fabric,
        binding=None if not binding or launcher.binds(binding) else binding,
        nested=nested,
        notes=notes,
        launcher_flags=request.launcher_flags,
        secrets=users
        | {f"SECRET_{n}": v for n, v in enumerate(known_secrets({}, request.command))},
        shows_slurm=here.uses_lightning and launcher.name == "srun" and not nested,
        gpus=gpus,
    )


def _protect(word: str, launcher: Launcher) -> str:
    needs_prefix = launcher.misreads(word) or word.startswith(LITERAL_PREFIX)
    return LITERAL_PREFIX + word if needs_prefix else word


def _nested(
    command: Sequence[str], layout: Layout, here: Surroundings, notes: list[str]
) -> Nested | None:
    nested = find_nested(command) or here.nested_in_script
    if nested and nested.options_at is None:
        notes.append(f"the script calls {nested.name}, so it runs once on each node")
    require_one_world(nested, len(layout.hosts))
    return nested


def _binding(
    request: Request, layout: Layout, nested: Nested | None, here: Surroundings
) -> Binding | None:
    site = here.allocation.site
    spec = request.cpu_bind
    if nested:  # Its one task needs the cores of all its ranks.
        spec = spec or "none"
    elif not (spec := spec or here.env.get("CPU_BIND") or ("depth" if request.depth else None)):
        is_usual = site and layout.per_node == (site.launch.ranks_per_node or site.gpus.per_node)
        spec = site.launch.cpu_bind if site and is_usual else None
    binding = parse_binding(spec, request.depth) if spec else None
    if binding and binding.kind == "other" and not here.launcher.binds(binding):
        raise EzpzError(f"{here.launcher.name} has no CPU binding {spec!r}; write {FORMS}")
    return binding


def _fewest_cpus(allocation: Allocation, layout: Layout) -> int:
    """Return how many CPUs the job has on the poorest of these nodes, or 0 if that is not known."""
    cpus = allocation.resources.cpus
    return min((cpus[host] for host in layout.hosts if host in cpus), default=0)


def _job_notes(request: Request, layout: Layout, here: Surroundings) -> list[str]:
    site, notes = here.allocation.site, []
    if scheduler := scheduler_named(here.allocation.scheduler):
        notes += scheduler.job_notes(here.env, here.allocation.resources, request.has_spares)
    if (cpus := _fewest_cpus(here.allocation, layout)) and cpus < layout.per_node:
        notes.append(
            f"a node's {layout.per_node} ranks share the job's {cpus} CPU{'s' * (cpus > 1)} there, "
            "which is slow; ask the scheduler for more"
        )
    if here.assumes_gpus:
        notes.append("no node has shown its GPUs, so this plan assumes one for each rank")
    for directive in site.directives if site and here.allocation.scheduler else ():
        if not has_directive(directive, here.env, here.missing_paths):
            lost = [expand_variables(directive.gives_path, here.env), *directive.variables]
            notes.append(
                f"this job was submitted without `{directive.text}`, so it goes on with no "
                f"{', '.join(filter(None, lost)) or 'such setting'}"
            )
    return notes


def _image_notes(request: Request, image: Image | EngineImage, here: Surroundings) -> list[str]:
    gpus, notes = here.allocation.gpus, []
    if wants_gpus(request, image, here.env):
        # The generation is judged later, by the nodes that the job then runs on.
        if why := why_unfit(image, (), gpus):
            raise EzpzError(why)
        if why := mismatch(image.metadata, here.allocation.site):
            notes.append(f"{image.name} {why}")
        if image.vendor in VENDOR_NAMES and not gpus.count:
            notes.append(
                f"{image.name} is built for {VENDOR_NAMES[image.vendor]} GPUs, and this machine "
                "shows none"
            )
    elif gpus.count and wants_gpus(request, None, here.env):
        other = f"ezpz:{gpus.vendor}" if gpus.vendor else "an image for their vendor"
        notes.append(f"{image.name} leaves the GPUs idle; {other} would use them")
    project = image.metadata.get("project")
    if project and not project["is_frozen"] and not here.checkout:
        notes.append(
            f"there is no ezpz.toml here or above, so {project['name']}'s own code cannot be "
            "imported; if you need it, launch from its checkout, or build with --freeze"
        )
    if here.env.get("PYTHONPATH") and "PYTHONPATH" not in request.exports:
        notes.append("PYTHONPATH is not passed into the image; `-x PYTHONPATH` passes it")
    return notes


def _one_ccl_env(image: Image | EngineImage, fabric: FabricPlan) -> dict[str, str]:
    """By default oneCCL wants the host's MPI, and finds its kernels under the host's oneAPI."""
    variables = {"CCL_PROCESS_LAUNCHER": "torchrun", "CCL_ATL_TRANSPORT": "ofi"}
    if not fabric.recipe:
        variables["FI_PROVIDER"] = "tcp"
    if image.vendor == "xpu":
        variables["CCL_ROOT"] = "/venv"
    return variables


def _site_env(
    users: Mapping[str, str], in_image: bool, here: Surroundings, notes: list[str]
) -> dict[str, str]:
    if not (site := here.allocation.site):
        return {}
    for_image = site.container.variables if in_image else {}
    if replaced := [f"{k}={v}" for k, v in for_image.items() if users.get(k, v) != v]:
        notes.append(f"your own variables replace {site.name}'s {', '.join(replaced)}")
    variables = {**site.launch.variables, **for_image}
    own = {k: expand_variables(v, users) for k, v in variables.items() if k not in users}
    return own | (site.proxy_variables(users) if in_image else {})


def _first_host(layout: Layout, here: Surroundings) -> str:
    if len(layout.hosts) == 1:
        return "127.0.0.1"
    host, site = layout.hosts[0].rpartition("@")[2], here.allocation.site
    if is_loopback(host):
        host = here.hostname
    if site and site.fabric.domain and not is_address(host):
        return short_name(host, site.detect.suffixes) + site.fabric.domain
    return host


def _job_env(
    request: Request,
    layout: Layout,
    tasks: int,
    image: Image | EngineImage | None,
    here: Surroundings,
) -> dict[str, str]:
    defaults = {
        "MASTER_ADDR": _first_host(layout, here),
        "MASTER_PORT": str(here.port),
        # Otherwise a rank's prints come late, and are lost when it is killed.
        "PYTHONUNBUFFERED": "1",
    }
    if request.gpu == "none" or (image and image.vendor == "cpu"):
        defaults["ACCELERATE_USE_CPU"] = "true"  # Otherwise each rank trains alone, unawares.
    if isinstance(here.launcher, OpenMpi) and not image:
        # It puts its own folders first, and /usr/bin's Python would hide a venv's.
        defaults |= {k: here.env[k] for k in ("PATH", "LD_LIBRARY_PATH") if k in here.env}
    cuda_home = image.metadata.get("cuda_home") if image else None
    size, users = str(tasks * len(layout.hosts)), {**here.env, **request.exports}
    names = secret_names.users_names()  # The ranks may leave the project's folder.
    env = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": str(tasks),
        "GROUP_WORLD_SIZE": str(len(layout.hosts)),
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": here.run_id,
        "TORCHELASTIC_RESTART_COUNT": str(here.attempt),
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "EZPZ_RUN_COMMAND": shlex.join(hide_words(request.command, users))[:10_000],
        **({secret_names.VARIABLE: " ".join(names)} if names else {}),
        **({"EZPZ_IMAGE_SHA256": image.sha256} if image and image.sha256 else {}),
        **({"CUDA_HOME": cuda_home} if cuda_home else {}),
        **({"TORCH_DEVICE": "cpu", **HIDE_ALL} if request.gpu == "none" else {}),
        **{name: here.env.get(name) or value for name, value in defaults.items()},
        **(variables_for_home(request.guest_home) if request.guest_home else {}),
        **request.exports,
        **here.as_submitted.variables,
    }
    if here.checkout:
        env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), here.checkout[1]]))
    if not (env["MASTER_PORT"].isdecimal() and 0 < int(env["MASTER_PORT"]) < 65536):
        raise EzpzError(f"MASTER_PORT={env['MASTER_PORT']!r} is not a port; unset it")
    return env
