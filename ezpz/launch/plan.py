"""The one line that names the variables which stay outside the image."""

import math
import os
import re
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.cluster.allocation import Allocation, choose_stage_dir, site_storage_paths
from ezpz.cluster.cpu_binding import CPU_BINDING_FORMS, CpuBinding, parse_cpu_binding
from ezpz.cluster.gpus import GPU_MASK_VARIABLES, HIDE_ALL_GPUS, VENDOR_NAMES, is_uuid_mask
from ezpz.cluster.hosts import abbreviate_hosts, is_ip_address, is_loopback, short_hostname
from ezpz.cluster.launchers import Launcher, LauncherStep, LocalLauncher, OpenMpiLauncher
from ezpz.cluster.schedulers import scheduler_named
from ezpz.cluster.sites import expand_variables, job_has_directive
from ezpz.common import secrets as secret_names
from ezpz.common.errors import EzpzError
from ezpz.common.files import user_folder
from ezpz.common.secrets import (
    collect_secret_values,
    may_be_secret_variable,
    redact_command,
    redact_variables,
)
from ezpz.control.messages import OpenContainer
from ezpz.engines.base import Bind, ContainerSpec, Engine
from ezpz.fabric.default_recipes import VERBS_DEVICES
from ezpz.fabric.plan import FabricPlan, plan_fabric
from ezpz.images.toolkits import describe_toolkit_mismatch
from ezpz.launch.request import EngineImage, LaunchContext, LaunchRequest
from ezpz.launch.resources import GpuPlan, RankLayout, explain_image_gpu_mismatch, wants_gpus
from ezpz.node import FABRIC_FOLDER, LITERAL_PREFIX, TASK_SCRIPT
from ezpz.node.binds import SYSTEM_PATH, is_user_path_variable
from ezpz.node.container_env import selects_host_library
from ezpz.node.hf_cache import cache_variables_for_home
from ezpz.node.hook import snapshot
from ezpz.node.nested import NestedLauncher, find_nested_launcher
from ezpz.store import RUN_FOLDER_VARIABLE, SifImage, Store
from ezpz.yeet.destination import staged_path

# MERGED ezpz.launch.planning.container
# The container's part of a plan.

# The host's would hide the image's.
IMAGE_SYSTEM_FOLDERS = frozenset(
    ("/", "/bin", "/etc", "/lib", "/opt", "/usr", "/usr/bin", "/var", "/venv")
)


class ContainerPlan(NamedTuple):
    image: SifImage | EngineImage
    engine: Engine
    stage_dir: str
    argv: Sequence[str]
    """The engine's words before the image's name."""
    name: str
    """What the engine calls the image: its staged path, or its name in the engine's store."""
    found_binds: Sequence[str] = ()
    """Those that nobody asked for. A node that lacks one goes without."""
    shown: Sequence[str] | None = None
    """The paths that it sees or must not write to. None forbids the nodes to add any."""

    @property
    def staged_path(self) -> str | None:
        is_file = isinstance(self.image, SifImage)
        return str(staged_path(self.stage_dir, self.image.sha256)) if is_file else None

    def kernel_stem(self, store: Store) -> Path:
        """Return how the paths of its packs of kernels begin. They are code, so none is shared."""
        return store.cache / "kernels" / f"{self.image.sha256}-{os.getuid()}-"

    def order(self) -> OpenContainer:
        return OpenContainer(
            engine=self.engine.name,
            program=self.engine.program,
            argv=list(self.argv),
            name=self.name,
            scratch=self.stage_dir,
            cache_name=self.image.sha256[:12] or "other",
            checks_torch=self.image.vendor is None,
            optional_binds=list(self.found_binds),
            shown=None if self.shown is None else list(self.shown),
        )


def plan_container(
    request: LaunchRequest,
    image: SifImage | EngineImage,
    here: LaunchContext,
    fabric: FabricPlan,
    uses_gpus: bool,
) -> ContainerPlan:
    assert here.engine
    engine, site, env = here.engine, here.allocation.site, here.env
    stage_dir = choose_stage_dir(here.allocation, env, here.cwd, here.missing_paths)
    home = request.untrusted_home or env.get("HOME", "/")
    sites_folders = [] if request.untrusted_home else site_storage_paths(here.allocation, env)
    folders = dict.fromkeys([*sites_folders, stage_dir])
    binds = [Bind(path) for path in here.found_binds]  # First, so that they cover no other.
    binds += [Bind(path) for path in folders if path not in {"/tmp", *here.missing_paths}]
    binds += [
        Bind(file, f"{FABRIC_FOLDER}/{name}", "ro")
        for name, file in sorted(fabric.libraries.items())
    ]
    binds += fabric.binds
    binds += [Bind(str(Path(home).parent))] if request.untrusted_home else []
    binds += [Bind(here.checkout[0])] if here.checkout else []
    if fabric.name and (plugin := request.exports.get("NCCL_NET_PLUGIN", "")).startswith("/"):
        binds.append(Bind(plugin, plugin, "ro"))
    users = Bind.parse_all(request.binds)
    binds += [bind._replace(source=os.path.normpath(Path(here.cwd, bind.source))) for bind in users]
    binds += here.as_submitted.binds
    usual = list(dict.fromkeys(["/tmp", "/var/tmp", home, here.cwd]))

    sites = site.container if site and site.container.engine in ("", engine.name) else None
    wants_gpu_flags = uses_gpus and (not sites or sites.gpu_flags)
    if isinstance(image, EngineImage):
        name = image.name
    elif engine.has_store:
        name = engine.stored_name(image.sha256)
    else:
        name = str(staged_path(stage_dir, image.sha256))
    usual = [
        p for p in usual if p not in IMAGE_SYSTEM_FOLDERS | here.missing_paths and p.startswith("/")
    ]
    spec = ContainerSpec(
        binds=binds,
        usual_folders=usual,
        gpu_vendor=here.allocation.gpus.vendor if wants_gpu_flags else None,
        devices=list(dict.fromkeys([VERBS_DEVICES, *fabric.devices])),
        flags=[*(sites.flags if sites else ()), *fabric.engine_flags],
        home=home if home in usual else None,
        hides_home=bool(request.untrusted_home),
    )
    shown = None
    if request.auto_bind and not request.untrusted_home:
        shown = [*usual, *(bind.seen_at(here.cwd) for bind in binds)]
        shown += [bind.source for bind in binds if "ro" in bind.options and bind.source != "/"]
    argv = engine.argv(spec)
    return ContainerPlan(image, engine, stage_dir, argv, name, here.found_binds, shown)


# MERGED ezpz.launch.planning.inherited
# The variables that choose a part of the host, which the ranks in an image cannot have.
#
# Those that name a path or a program are found on a node, by `node/wall.py`.

_JOBS_OWN = re.compile(r"(PMIX?|PALS|OMPI|HYDRA|I_MPI|FI|UCX|NCCL|CCL|EZPZ)_")


def unseen_variables(
    request: LaunchRequest, here: LaunchContext, in_image: bool, nodes: int
) -> list[str]:
    env = here.env
    names = []
    if in_image:
        names += [name for name, value in env.items() if selects_host_library(name, value)]
    if "WANDB_SERVICE" in env and (in_image or nodes > 1 or not here.allocation.local_host):
        names.append("WANDB_SERVICE")  # A socket of this machine's own wandb.
    return sorted(name for name in names if name not in request.exports)


def schedulers_variables(request: LaunchRequest, here: LaunchContext) -> list[str]:
    """Return those that the scheduler set for the job's shell, and not for a rank."""
    scheduler = scheduler_named(here.allocation.scheduler)
    names = scheduler.variables_to_drop(here.env) if scheduler else []
    return [name for name in names if name not in request.exports]


def submitted_runs_variables(here: LaunchContext, in_image: bool) -> list[str]:
    """Return those that lead into the store, which a container sees only if the launch binds it."""
    names = (RUN_FOLDER_VARIABLE, snapshot.FOLDER_VARIABLE, snapshot.TIMELINE_VARIABLE)
    return [name for name in names if in_image and name in here.env]


def withheld_secrets(request: LaunchRequest, here: LaunchContext) -> list[str]:
    """A guest's ranks keep only those with which they reach each other."""
    if not request.untrusted_home:
        return []
    secrets = (
        k for k, v in here.env.items() if may_be_secret_variable(k, v) or k == "SSH_AUTH_SOCK"
    )
    return sorted(
        name for name in secrets if name not in request.exports and not _JOBS_OWN.match(name)
    )


# MERGED ezpz.launch.planning.plan
# A launch as data. Planning does no I/O, so any site's command can be checked anywhere.

_OUTPUT_FLAG = re.compile(
    r"-[loe]$|--?(label|output|error|(tag|timestamp)-output|(out|err)file-pattern|prepend-|merge-std)"
)


class LaunchPlan(NamedTuple):
    run_id: str
    allocation: Allocation
    layout: RankLayout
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
    binding: CpuBinding | None
    """What the agents apply, where the launcher does not."""
    nested: NestedLauncher | None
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
    def max_threads(self) -> int | None:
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
            f"on {abbreviate_hosts(layout.hosts)} ({', '.join(filter(None, facts))})"
        )

    @property
    def auto_bind_message(self) -> str | None:
        if not (self.container and self.container.found_binds):
            return None
        paths = shlex.join(self.shown(self.container.found_binds))
        return f"Binding {paths}; --no-auto-bind turns that off."

    def shown(self, words: Sequence[str]) -> list[str]:
        return redact_command(words, self.secrets)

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
            "env": redact_variables({**self.env, **self.fabric.variables}, self.secrets),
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
    request: LaunchRequest,
    layout: RankLayout,
    image: SifImage | EngineImage | None,
    here: LaunchContext,
) -> LaunchPlan:
    launcher, notes = here.launcher, _job_notes(request, layout, here)
    if request.launcher_flags and isinstance(launcher, LocalLauncher):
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
    step = LauncherStep(
        layout.hosts,
        tasks,
        hostfile=None if here.allocation.is_standalone_machine else hostfile,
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
    return LaunchPlan(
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
        | {f"SECRET_{n}": v for n, v in enumerate(collect_secret_values({}, request.command))},
        shows_slurm=here.uses_lightning and launcher.name == "srun" and not nested,
        gpus=gpus,
    )


def _protect(word: str, launcher: Launcher) -> str:
    needs_prefix = launcher.intercepts_argument(word) or word.startswith(LITERAL_PREFIX)
    return LITERAL_PREFIX + word if needs_prefix else word


def _nested(
    command: Sequence[str], layout: RankLayout, here: LaunchContext, notes: list[str]
) -> NestedLauncher | None:
    nested = find_nested_launcher(command) or here.nested_in_script
    if nested and nested.options_at is None:
        notes.append(f"the script calls {nested.name}, so it runs once on each node")
    require_one_world(nested, len(layout.hosts))
    return nested


def _binding(
    request: LaunchRequest, layout: RankLayout, nested: NestedLauncher | None, here: LaunchContext
) -> CpuBinding | None:
    site = here.allocation.site
    spec = request.cpu_bind
    if nested:  # Its one task needs the cores of all its ranks.
        spec = spec or "none"
    elif not (spec := spec or here.env.get("CPU_BIND") or ("depth" if request.depth else None)):
        is_usual = site and layout.per_node == (site.launch.ranks_per_node or site.gpus.per_node)
        spec = site.launch.cpu_bind if site and is_usual else None
    binding = parse_cpu_binding(spec, request.depth) if spec else None
    if binding and binding.kind == "other" and not here.launcher.binds(binding):
        raise EzpzError(
            f"{here.launcher.name} has no CPU binding {spec!r}; write {CPU_BINDING_FORMS}"
        )
    return binding


def _fewest_cpus(allocation: Allocation, layout: RankLayout) -> int:
    """Return how many CPUs the job has on the poorest of these nodes, or 0 if that is not known."""
    cpus = allocation.resources.cpus
    return min((cpus[host] for host in layout.hosts if host in cpus), default=0)


def _job_notes(request: LaunchRequest, layout: RankLayout, here: LaunchContext) -> list[str]:
    site, notes = here.allocation.site, []
    if scheduler := scheduler_named(here.allocation.scheduler):
        notes += scheduler.job_warnings(here.env, here.allocation.resources, request.has_spares)
    if (cpus := _fewest_cpus(here.allocation, layout)) and cpus < layout.per_node:
        notes.append(
            f"a node's {layout.per_node} ranks share the job's {cpus} CPU{'s' * (cpus > 1)} there, "
            "which is slow; ask the scheduler for more"
        )
    if here.assumes_gpus:
        notes.append("no node has shown its GPUs, so this plan assumes one for each rank")
    for directive in site.directives if site and here.allocation.scheduler else ():
        if not job_has_directive(directive, here.env, here.missing_paths):
            lost = [expand_variables(directive.gives_path, here.env), *directive.variables]
            notes.append(
                f"this job was submitted without `{directive.text}`, so it goes on with no "
                f"{', '.join(filter(None, lost)) or 'such setting'}"
            )
    return notes


def _image_notes(
    request: LaunchRequest, image: SifImage | EngineImage, here: LaunchContext
) -> list[str]:
    gpus, notes = here.allocation.gpus, []
    if wants_gpus(request, image, here.env):
        # The generation is judged later, by the nodes that the job then runs on.
        if why := explain_image_gpu_mismatch(image, (), gpus):
            raise EzpzError(why)
        if why := describe_toolkit_mismatch(image.metadata, here.allocation.site):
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


def _one_ccl_env(image: SifImage | EngineImage, fabric: FabricPlan) -> dict[str, str]:
    """By default oneCCL wants the host's MPI, and finds its kernels under the host's oneAPI."""
    variables = {"CCL_PROCESS_LAUNCHER": "torchrun", "CCL_ATL_TRANSPORT": "ofi"}
    if not fabric.recipe:
        variables["FI_PROVIDER"] = "tcp"
    if image.vendor == "xpu":
        variables["CCL_ROOT"] = "/venv"
    return variables


def _site_env(
    users: Mapping[str, str], in_image: bool, here: LaunchContext, notes: list[str]
) -> dict[str, str]:
    if not (site := here.allocation.site):
        return {}
    for_image = site.container.variables if in_image else {}
    if replaced := [f"{k}={v}" for k, v in for_image.items() if users.get(k, v) != v]:
        notes.append(f"your own variables replace {site.name}'s {', '.join(replaced)}")
    variables = {**site.launch.variables, **for_image}
    own = {k: expand_variables(v, users) for k, v in variables.items() if k not in users}
    return own | (site.proxy_variables(users) if in_image else {})


def _first_host(layout: RankLayout, here: LaunchContext) -> str:
    if len(layout.hosts) == 1:
        return "127.0.0.1"
    host, site = layout.hosts[0].rpartition("@")[2], here.allocation.site
    if is_loopback(host):
        host = here.hostname
    if site and site.fabric.domain and not is_ip_address(host):
        return short_hostname(host, site.detect.suffixes) + site.fabric.domain
    return host


def _job_env(
    request: LaunchRequest,
    layout: RankLayout,
    tasks: int,
    image: SifImage | EngineImage | None,
    here: LaunchContext,
) -> dict[str, str]:
    defaults = {
        "MASTER_ADDR": _first_host(layout, here),
        "MASTER_PORT": str(here.port),
        # Otherwise a rank's prints come late, and are lost when it is killed.
        "PYTHONUNBUFFERED": "1",
    }
    if request.gpu == "none" or (image and image.vendor == "cpu"):
        defaults["ACCELERATE_USE_CPU"] = "true"  # Otherwise each rank trains alone, unawares.
    if isinstance(here.launcher, OpenMpiLauncher) and not image:
        # It puts its own folders first, and /usr/bin's Python would hide a venv's.
        defaults |= {k: here.env[k] for k in ("PATH", "LD_LIBRARY_PATH") if k in here.env}
    cuda_home = image.metadata.get("cuda_home") if image else None
    size, users = str(tasks * len(layout.hosts)), {**here.env, **request.exports}
    names = secret_names.declared_secret_names()  # The ranks may leave the project's folder.
    env = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": str(tasks),
        "GROUP_WORLD_SIZE": str(len(layout.hosts)),
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": here.run_id,
        "TORCHELASTIC_RESTART_COUNT": str(here.attempt),
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "EZPZ_RUN_COMMAND": shlex.join(redact_command(request.command, users))[:10_000],
        **({secret_names.VARIABLE: " ".join(names)} if names else {}),
        **({"EZPZ_IMAGE_SHA256": image.sha256} if image and image.sha256 else {}),
        **({"CUDA_HOME": cuda_home} if cuda_home else {}),
        **({"TORCH_DEVICE": "cpu", **HIDE_ALL_GPUS} if request.gpu == "none" else {}),
        **{name: here.env.get(name) or value for name, value in defaults.items()},
        **(cache_variables_for_home(request.untrusted_home) if request.untrusted_home else {}),
        **request.exports,
        **here.as_submitted.variables,
    }
    if here.checkout:
        env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), here.checkout[1]]))
    if not (env["MASTER_PORT"].isdecimal() and 0 < int(env["MASTER_PORT"]) < 65536):
        raise EzpzError(f"MASTER_PORT={env['MASTER_PORT']!r} is not a port; unset it")
    return env


# MERGED ezpz.launch.output.unseen
# The one line that names the variables which stay outside the image.

DROPPED_VARIABLES_PREFIX = "Dropped or replaced, since the ranks cannot see what they name: "

_MOST_NAMES = 12


def dropped_variables_message(
    choosers: Sequence[str], hidden: Collection[str], env: Mapping[str, str]
) -> tuple[str, str]:
    """Return the line and its level. `hidden` name paths or programs, and `env` is the user's.

    A site's modules set a hundred paths that no program misses. A path to data is always named.
    """
    compilers = [name for name in ("CC", "CXX") if name in hidden]
    data = [
        name
        for name in sorted(hidden)
        if name not in compilers and name in env and _is_missed(name, env[name])
    ]
    first = list(dict.fromkeys([*data, *compilers, *choosers]))
    names = list(dict.fromkeys([*first, *sorted(hidden)]))
    most = max(_MOST_NAMES, len(first))
    listed = ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
    text = f"{DROPPED_VARIABLES_PREFIX}{listed}. `--bind PATH` shows a path, and `-x NAME` passes a variable."
    if data:
        return text, "W"
    return text, "I" if first else "D"


def _is_missed(name: str, value: str) -> bool:
    return is_user_path_variable(name) or not SYSTEM_PATH.match(value)


# MERGED from ezpz.launch.planning.gpus


def plan_gpus(
    request: LaunchRequest,
    layout: RankLayout,
    image: SifImage | EngineImage | None,
    here: LaunchContext,
) -> GpuPlan | None:
    """Return None for a job on the CPU."""
    allocation, gpus = here.allocation, here.allocation.gpus
    if not (wants_gpus(request, image, here.env) and gpus.count):
        return None
    if request.gpu or not gpus.vendor:
        needed = 0
    else:
        needed = 1 if here.env.get("NGPU_PER_HOST") else min(layout.per_node, gpus.count)
    masks = {}
    if layout.hosts != (allocation.local_host,):
        names = {
            name for own in GPU_MASK_VARIABLES.values() for name in own
        } - request.exports.keys()
        masks = {
            name: here.env[name]
            for name in sorted(names & here.env.keys())
            if allocation.scheduler or is_uuid_mask(here.env[name])
        }
    return GpuPlan(gpus.vendor, needed, masks, request.claimed_gpus)


# MERGED from ezpz.launch.planning.wrappers


def require_one_world(nested: NestedLauncher | None, nodes: int) -> None:
    """Refuse a command whose launcher would start a training of its own on each node."""
    if not nested or nodes == 1:
        return
    if nested.name == "deepspeed":
        raise EzpzError(
            "deepspeed would start a job of its own on each node; launch `python3 SCRIPT`, "
            "which DeepSpeed joins through torchrun's variables"
        )
    if nested.confined_by:
        raise EzpzError(f"{nested.warning}, or add -nh 1")
