"""Turns a prepared launch into plain data: its command lines, variables and warnings.

Planning does no I/O, so the plan for any site can be checked on any machine.
"""

import math
import os
import re
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.cluster.allocation import Allocation, image_stage_dir, site_storage_paths
from ezpz.cluster.cpu_binding import CPU_BINDING_FORMS, CpuBinding, parse_cpu_binding
from ezpz.cluster.gpus import HIDE_ALL_GPUS, VENDOR_NAMES
from ezpz.cluster.hosts import abbreviate_hosts, is_ip_address, is_loopback, short_hostname
from ezpz.cluster.launchers import Launcher, LauncherStep, LocalLauncher, OpenMpiLauncher
from ezpz.cluster.schedulers import scheduler_named
from ezpz.cluster.sites import expand_env_vars, job_has_directive
from ezpz.common import secrets
from ezpz.common.errors import EzpzError
from ezpz.common.files import usual_user_folder
from ezpz.control.messages import OpenContainer
from ezpz.engines.base import Bind, ContainerSpec, Engine
from ezpz.fabric.choice import TCP, FabricContext
from ezpz.fabric.default_recipes import VERBS_DEVICES
from ezpz.fabric.plan import FabricPlan, plan_fabric
from ezpz.images.toolkits import describe_toolkit_mismatch
from ezpz.launch import resources
from ezpz.launch.request import AnyImage, EngineImage, LaunchContext, LaunchRequest
from ezpz.launch.resources import GpuPlan, RankLayout, wants_gpus
from ezpz.node import FABRIC_FOLDER, LITERAL_PREFIX, TASK_SCRIPT
from ezpz.node.binds import SYSTEM_PATH, is_data_path_variable
from ezpz.node.container_env import selects_host_net_plugin
from ezpz.node.hf_cache import home_and_hf_cache_env
from ezpz.node.hook import snapshot
from ezpz.node.nested import NestedLauncher
from ezpz.store import RUN_FOLDER_VARIABLE, SifImage, Store
from ezpz.yeet.destination import staged_path

# Binding the host's copy of one of these would hide the image's.
IMAGE_SYSTEM_FOLDERS = {"/", "/bin", "/etc", "/lib", "/opt", "/usr", "/usr/bin", "/var", "/venv"}
DROPPED_VARIABLES_PREFIX = "Dropped or replaced, since the ranks cannot see what they name: "

_MAX_DROPPED_NAMES = 12
# The ranks need these to reach each other, even if they look like secrets.
_COMMUNICATION_VARIABLE = re.compile(r"(PMIX?|PALS|OMPI|HYDRA|I_MPI|FI|UCX|NCCL|CCL|EZPZ)_")
_LAUNCHER_OUTPUT_FLAG = re.compile(
    r"-[loe]$|--?(label|output|error|(tag|timestamp)-output|(out|err)file-pattern|prepend-|merge-std)"
)


class ContainerPlan(NamedTuple):
    """The container that each node opens for its ranks: the image, engine and command line."""

    image: AnyImage
    engine: Engine
    stage_dir: str
    argv: Sequence[str]
    """The engine's command line, up to the image's name."""
    name: str
    """What the engine calls the image: its staged path, or its name in the engine's store."""
    found_binds: Sequence[str] = ()
    """The binds that ezpz added unasked. A node that lacks one goes without."""
    settled_paths: list[str] | None = None
    """The paths that are bound or read-only already. None forbids the nodes to add binds."""

    @property
    def staged_path(self) -> str | None:
        """The path of the image's copy on each node, or None if the image is not a SIF file."""
        is_file = isinstance(self.image, SifImage)
        return str(staged_path(self.stage_dir, self.image.sha256)) if is_file else None

    def kernel_archive_prefix(self, store: Store) -> Path:
        """Return the path prefix of this image's Triton and Inductor caches in ezpz's store."""
        # Kernels are code, so users do not share them.
        return store.cache / "kernels" / f"{self.image.sha256}-{os.getuid()}-"

    def as_agent_message(self) -> OpenContainer:
        """Return the message that tells a node's agent to open this container."""
        return OpenContainer(
            engine=self.engine.name,
            program=self.engine.program,
            argv=list(self.argv),
            name=self.name,
            scratch=self.stage_dir,
            cache_name=self.image.sha256[:12] or "other",
            checks_torch=self.image.vendor is None,
            optional_binds=list(self.found_binds),
            shown=self.settled_paths,
        )


class LaunchPlan(NamedTuple):
    """Everything that one attempt of a launch will run, where, and with which variables."""

    run_id: str
    allocation: Allocation
    layout: RankLayout
    tasks_per_node: int
    """The number of processes that the launcher starts on a node. For torchrun it is 1."""
    launcher: Launcher
    command: Sequence[str]
    cwd: str
    argv: Sequence[str]
    user_env: Mapping[str, str]
    """The user's whole environment, with `-x` and, as more variables, the command's secrets."""
    env: Mapping[str, str]
    """What every rank gets on top of the user's environment, besides the fabric's variables."""
    unset: Sequence[str]
    """The variables that the ranks do not inherit."""
    host_only_variables: Sequence[str]
    """The user's variables that are unset or replaced because they name a part of the host."""
    hostfile_text: str
    container: ContainerPlan | None
    fabric: FabricPlan
    binding: CpuBinding | None
    """The CPU binding that the agents apply, if the launcher does not."""
    nested: NestedLauncher | None
    notes: Sequence[str]
    launcher_shows_output: bool
    """Whether the user told srun or mpiexec to label or redirect the ranks' output."""
    max_threads: int | None
    """A rank's share of the job's CPUs. Without cgroups, a node cannot see that limit."""
    start_timeout: float
    is_independent: bool
    shows_slurm: bool
    """Whether ranks see Slurm, and not torchrun. Only then does Lightning save and requeue."""
    gpus: GpuPlan | None

    @property
    def summary(self) -> str:
        """The launch in one line, as in `8 ranks, 4 per node, on n[1-2] (slurm, srun)`."""
        layout, site = self.layout, self.allocation.site
        facts = [site.name if site else None, self.allocation.scheduler, self.launcher.name]
        ranks = "1 rank" if layout.ranks == 1 else f"{layout.ranks} ranks"
        where = f"{abbreviate_hosts(layout.hosts)} ({', '.join(filter(None, facts))})"
        return f"{ranks}, {layout.per_node} per node, on {where}"

    @property
    def auto_bind_message(self) -> str | None:
        """The line that tells the user which paths were bound automatically, if any were."""
        if not (self.container and self.container.found_binds):
            return None
        paths = shlex.join(self.redact_words(self.container.found_binds))
        return f"Binding {paths}; --no-auto-bind turns that off."

    def redact_words(self, words: Sequence[str]) -> list[str]:
        """Return a command's arguments with the user's secrets hidden, so they can be printed."""
        return secrets.redact_command(words, self.user_env)

    def as_json_dict(self) -> dict[str, Any]:
        """Return the plan as `--dry-run --json` prints it, with secrets hidden."""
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
            "command": self.redact_words(self.command),
            "argv": self.redact_words(self.argv),
            "env": secrets.redact_variables({**self.env, **self.fabric.variables}, self.user_env),
            "unset": list(self.unset),
            "engine": container and container.engine.name,
            "image": container and container.image.inspect_facts(),
            "staged_path": container and container.staged_path,
            "container_argv": container and [*container.argv, container.name],
            "fabric": self.fabric.name or None,
            "fabric_recipe": self.fabric.json_fields() if self.fabric.recipe else None,
            "notes": list(self.notes),
        }


def make_plan(
    request: LaunchRequest, layout: RankLayout, image: AnyImage | None, context: LaunchContext
) -> LaunchPlan:
    """Work out the launcher's and the container's command lines, and the ranks' variables."""
    return _Planner(request, layout, image, context).plan()


def fabric_inputs(
    request: LaunchRequest, layout: RankLayout, image: AnyImage | None, context: LaunchContext
) -> FabricContext:
    """Return the facts about a launch that decide its fast-network setup, as plain data."""
    nested = request.nested_launcher(context.nested_in_script)
    return FabricContext(
        mode=request.fabric,
        allocation=context.allocation,
        env=context.env,
        exports=request.exports,
        missing_paths=context.missing_paths,
        command=request.command,
        nested_launcher=nested.name if nested else "",
        ranks_per_node=layout.per_node,
        launcher=context.launcher.name,
        engine=context.engine.name if context.engine else "",
        image_name=image.name if image else "",
        image_sha256=image.sha256 if image else "",
        image_metadata=image.metadata if image else {},
        offer=context.fabric,
    )


class _Planner:
    def __init__(
        self,
        request: LaunchRequest,
        layout: RankLayout,
        image: AnyImage | None,
        context: LaunchContext,
    ) -> None:
        self.request, self.layout, self.image, self.context = request, layout, image, context
        self.allocation, self.site = context.allocation, context.allocation.site
        self.user_env = {**context.env, **request.exports}
        self.notes: list[str] = []

    def plan(self) -> LaunchPlan:
        request, layout, image, context = self.request, self.layout, self.image, self.context
        launcher = context.launcher
        if request.launcher_flags and isinstance(launcher, LocalLauncher):
            raise EzpzError(
                f"{shlex.join(request.launcher_flags)} is not an option of ezpz, and there is no "
                "mpiexec to pass it to; see `ezpz launch --help`"
            )
        cpus = self.allocation.resources.cpus
        fewest_cpus = min((cpus[host] for host in layout.hosts if host in cpus), default=0)
        self._check_job(fewest_cpus)
        self._check_image()
        nested = request.nested_launcher(context.nested_in_script)
        if nested and nested.options_at is None and not request.once_per_node:
            self.notes.append(f"the script calls {nested.name}, so it runs once on each node")
        is_independent = request.independent or self.user_env.get("EZPZ_INDEPENDENT_RANKS") == "1"
        if not is_independent:
            refuse_per_node_training(nested, len(layout.hosts))
        tasks = 1 if nested else layout.per_node
        binding = self._cpu_binding(nested)
        uses_gpus = wants_gpus(request, image, context.env) and self.allocation.gpus.count > 0
        gpus = resources.plan_gpus(request, layout, context) if uses_gpus else None
        masks = gpus.masks if gpus else {}

        hostfile = f"{context.private_folder}/runs/{context.run_id}/hosts"
        chosen = set(layout.hosts)
        step = LauncherStep(
            layout.hosts,
            tasks,
            hostfile=None if self.allocation.is_standalone_machine else hostfile,
            env_names=[name for name in context.env if name not in masks],
            binding=binding,
            wants_pmi2=image is not None,
            flags=request.launcher_flags,
            is_reordered=[*layout.hosts] != [one for one in self.allocation.hosts if one in chosen],
        )
        argv = self._launcher_argv(step, tasks, masks)
        fabric = FabricPlan()
        if context.fabric.name or context.fabric.candidates or request.fabric == TCP:
            facts = fabric_inputs(request, layout, image, context)
            fabric = plan_fabric(facts, context.choice, context.is_trial, self.notes)
        host_only = self._host_only_variables()
        unset = [*host_only, *self._other_unset_variables()]
        kept = {name: value for name, value in self.user_env.items() if name not in unset}
        if image:
            host_only += [k for k, v in fabric.variables.items() if kept.get(k, v) != v]
        env = {**launcher.extra_rank_env(step), **self._default_env(kept, gpus, fabric)}
        typed_secrets = enumerate(secrets.collect_secret_values({}, request.command))
        return LaunchPlan(
            run_id=context.run_id,
            allocation=self.allocation,
            layout=layout,
            tasks_per_node=tasks,
            launcher=launcher,
            command=request.command,
            cwd=context.cwd,
            argv=argv,
            user_env=self.user_env | {f"SECRET_{n}": value for n, value in typed_secrets},
            env=env | self._rank_env(tasks),
            unset=unset,
            host_only_variables=host_only,
            hostfile_text=launcher.hostfile_text(step),
            container=self._container(image, fabric, uses_gpus) if image else None,
            fabric=fabric,
            binding=None if not binding or launcher.applies_cpu_binding(binding) else binding,
            nested=nested,
            notes=self.notes,
            launcher_shows_output=any(map(_LAUNCHER_OUTPUT_FLAG.match, request.launcher_flags)),
            max_threads=max(1, fewest_cpus // layout.per_node) if fewest_cpus else None,
            start_timeout=context.start_timeout,
            is_independent=is_independent,
            shows_slurm=context.uses_lightning and launcher.name == "srun" and not nested,
            gpus=gpus,
        )

    def _check_job(self, cpus: int) -> None:
        allocation, context, per_node = self.allocation, self.context, self.layout.per_node
        if scheduler := scheduler_named(allocation.scheduler):
            has_spares = self.request.has_spares
            self.notes += scheduler.running_job_warnings(
                context.env, allocation.resources, has_spares
            )
        if 0 < cpus < per_node:
            self.notes.append(
                f"a node's {per_node} ranks share the job's {cpus} CPU{'s' * (cpus > 1)} there, "
                "which is slow; ask the scheduler for more"
            )
        if context.assumes_gpus:
            self.notes.append("no node has shown its GPUs, so this plan assumes one for each rank")
        for directive in self.site.directives if self.site and allocation.scheduler else ():
            if not job_has_directive(directive, context.env, context.missing_paths):
                lost = [expand_env_vars(directive.gives_path, context.env), *directive.variables]
                self.notes.append(
                    f"this job was submitted without `{directive.text}`, so it goes on with no "
                    f"{', '.join(filter(None, lost)) or 'such setting'}"
                )
        self.notes += context.project_notes

    def _check_image(self) -> None:
        request, image, env = self.request, self.image, self.context.env
        gpus, note = self.allocation.gpus, self.notes.append
        if not image:
            if request.binds:
                note("--bind is ignored: there is no image, so the command sees all of the host")
            return
        if wants_gpus(request, image, env):
            # The GPUs' architecture is checked later, against the nodes' own reports.
            if why := resources.explain_image_gpu_mismatch(image, (), gpus):
                raise EzpzError(why)
            if why := describe_toolkit_mismatch(image.metadata, self.site):
                note(f"{image.name} {why}")
            if image.vendor in VENDOR_NAMES and not gpus.count:
                vendor = VENDOR_NAMES[image.vendor]
                note(f"{image.name} is built for {vendor} GPUs, and this machine shows none")
        elif gpus.count and wants_gpus(request, None, env):
            other = f"ezpz:{gpus.vendor}" if gpus.vendor else "an image for their vendor"
            note(f"{image.name} leaves the GPUs idle; {other} would use them")
        project = image.metadata.get("project")
        if project and not project["is_frozen"] and not self.context.checkout:
            note(
                f"there is no ezpz.toml here or above, so {project['name']}'s own code cannot be "
                "imported; if you need it, launch from its checkout, or build with --freeze"
            )
        if env.get("PYTHONPATH") and "PYTHONPATH" not in request.exports:
            note("PYTHONPATH is not passed into the image; `-x PYTHONPATH` passes it")

    def _cpu_binding(self, nested: NestedLauncher | None) -> CpuBinding | None:
        site, launcher, depth = self.site, self.context.launcher, self.request.depth
        # A nested launcher's one task needs the cores of all its ranks.
        spec = self.request.cpu_bind or ("none" if nested else self.context.env.get("CPU_BIND"))
        if not spec and depth:
            spec = "depth"
        if not spec and site:
            is_usual = self.layout.per_node == (site.launch.ranks_per_node or site.gpus.per_node)
            spec = site.launch.cpu_bind if is_usual else None
        binding = parse_cpu_binding(spec, depth) if spec else None
        if binding and binding.kind == "other" and not launcher.applies_cpu_binding(binding):
            remedy = f"write {CPU_BINDING_FORMS}"
            raise EzpzError(f"{launcher.name} has no CPU binding {spec!r}; {remedy}")
        return binding

    def _launcher_argv(self, step: LauncherStep, tasks: int, masks: Collection[str]) -> list[str]:
        context, launcher = self.context, self.context.launcher
        argv = ["env"] if masks else []
        for name in masks:
            argv += ["-u", name]
        argv += [*launcher.argv(step), *self.request.launcher_flags]
        argv += ["/bin/sh", str(TASK_SCRIPT), sys.executable, launcher.rank_variable, str(tasks)]
        argv += [str(math.ceil(context.start_timeout)), str(usual_user_folder("/tmp"))]
        argv.append(context.run_id)
        for word in context.as_submitted.command or self.request.command:
            needs_escape = launcher.intercepts_argument(word) or word.startswith(LITERAL_PREFIX)
            argv.append(LITERAL_PREFIX + word if needs_escape else word)
        return argv

    def _host_only_variables(self) -> list[str]:
        """Return the variables that select a part of the host. The nodes find those with paths."""
        env = self.context.env
        names = [k for k, v in env.items() if self.image and selects_host_net_plugin(k, v)]
        is_elsewhere = self.image or len(self.layout.hosts) > 1 or not self.allocation.local_host
        if "WANDB_SERVICE" in env and is_elsewhere:
            names.append("WANDB_SERVICE")  # It names a socket of this machine's own wandb.
        return sorted(name for name in names if name not in self.request.exports)

    def _other_unset_variables(self) -> list[str]:
        env, scheduler = self.context.env, scheduler_named(self.allocation.scheduler)
        names = list(scheduler.env_vars_to_unset(env)) if scheduler else []
        if self.request.untrusted_home:
            for name, value in sorted(env.items()):
                is_secret = secrets.may_be_secret_variable(name, value) or name == "SSH_AUTH_SOCK"
                if is_secret and not _COMMUNICATION_VARIABLE.match(name):
                    names.append(name)
        names = [name for name in names if name not in self.request.exports]
        # These lead into the store, which a container sees only if the launch binds it.
        of_submit = (RUN_FOLDER_VARIABLE, snapshot.FOLDER_VARIABLE, snapshot.TIMELINE_VARIABLE)
        return names + [name for name in of_submit if self.image and name in env]

    def _default_env(
        self, kept: Mapping[str, str], gpus: GpuPlan | None, fabric: FabricPlan
    ) -> dict[str, str]:
        """Return the job's and the site's variables, except those that the user has in `kept`."""
        site, image, env = self.site, self.image, {}
        if threads := self.allocation.resources.threads:
            env["OMP_NUM_THREADS"] = str(threads)
        if image and gpus and gpus.vendor == "xpu":
            # By default oneCCL wants the host's MPI, and finds its kernels under the host's oneAPI.
            env |= {"CCL_PROCESS_LAUNCHER": "torchrun", "CCL_ATL_TRANSPORT": "ofi"}
            if not fabric.recipe:
                env["FI_PROVIDER"] = "tcp"
            if image.vendor == "xpu":
                env["CCL_ROOT"] = "/venv"
        if site:
            for_image = site.container.variables if image else {}
            if replaced := [f"{k}={v}" for k, v in for_image.items() if kept.get(k, v) != v]:
                self.notes.append(f"your own variables replace {site.name}'s {', '.join(replaced)}")
            for name, value in {**site.launch.variables, **for_image}.items():
                env[name] = expand_env_vars(value, kept)
        proxy = site.proxy_variables(kept) if site and image else {}
        return {name: value for name, value in env.items() if name not in kept} | proxy

    def _rank_env(self, tasks: int) -> dict[str, str]:
        """Return torchrun's variables and ezpz's own, with the user's exports on top."""
        request, image, context = self.request, self.image, self.context
        nodes, command = len(self.layout.hosts), request.command
        env = {
            "WORLD_SIZE": str(tasks * nodes),
            "LOCAL_WORLD_SIZE": str(tasks),
            "GROUP_WORLD_SIZE": str(nodes),
            "ROLE_WORLD_SIZE": str(tasks * nodes),
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": context.run_id,
            "TORCHELASTIC_RESTART_COUNT": str(context.attempt),
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "EZPZ_RUN_COMMAND": shlex.join(secrets.redact_command(command, self.user_env))[:10_000],
        }
        if names := secrets.declared_secret_names():  # The ranks may leave the project's folder.
            env[secrets.SECRET_NAMES_VARIABLE] = " ".join(names)
        if image and image.sha256:
            env["EZPZ_IMAGE_SHA256"] = image.sha256
        if image and image.metadata.get("cuda_home"):
            env["CUDA_HOME"] = image.metadata["cuda_home"]
        if request.gpu == "none":
            env |= {"TORCH_DEVICE": "cpu", **HIDE_ALL_GPUS}

        defaults = {"MASTER_ADDR": self._master_address(), "MASTER_PORT": str(context.port)}
        defaults["PYTHONUNBUFFERED"] = "1"  # Otherwise a killed rank loses its last prints.
        if request.gpu == "none" or (image and image.vendor == "cpu"):
            defaults["ACCELERATE_USE_CPU"] = "true"  # Otherwise each rank trains alone, unawares.
        env |= {name: context.env.get(name) or value for name, value in defaults.items()}
        if isinstance(context.launcher, OpenMpiLauncher) and not image:
            # Open MPI puts its own folders first, and /usr/bin's Python would hide a venv's.
            env |= {k: context.env[k] for k in ("PATH", "LD_LIBRARY_PATH") if k in context.env}
        if request.untrusted_home:
            env |= home_and_hf_cache_env(request.untrusted_home)
        env |= {**request.exports, **context.as_submitted.variables}
        if context.checkout:
            folders = [env.get("PYTHONPATH"), *context.import_roots]
            env["PYTHONPATH"] = ":".join(filter(None, folders))
        if not (env["MASTER_PORT"].isdecimal() and 0 < int(env["MASTER_PORT"]) < 65536):
            raise EzpzError(f"MASTER_PORT={env['MASTER_PORT']!r} is not a port; unset it")
        return env

    def _master_address(self) -> str:
        if len(self.layout.hosts) == 1:
            return "127.0.0.1"
        host, site = self.layout.hosts[0].rpartition("@")[2], self.site
        if is_loopback(host):
            host = self.context.hostname
        if site and site.fabric.domain and not is_ip_address(host):
            return short_hostname(host, site.detect.suffixes) + site.fabric.domain
        return host

    def _container(self, image: AnyImage, fabric: FabricPlan, uses_gpus: bool) -> ContainerPlan:
        request, context, site, engine = self.request, self.context, self.site, self.context.engine
        assert engine
        cwd, missing = context.cwd, context.missing_paths
        stage_dir = image_stage_dir(self.allocation, context.env, cwd, missing)
        binds = self._binds(stage_dir, fabric)
        home = request.untrusted_home or context.env.get("HOME", "/")
        folders, barred = ["/tmp", "/var/tmp", home, cwd], IMAGE_SYSTEM_FOLDERS | missing
        usual = [one for one in dict.fromkeys(folders) if one.startswith("/") and one not in barred]
        settings = site.container if site and site.container.engine in ("", engine.name) else None
        wants_gpu_flags = uses_gpus and (not settings or settings.gpu_flags)
        spec = ContainerSpec(
            binds=binds,
            usual_folders=usual,
            gpu_vendor=self.allocation.gpus.vendor if wants_gpu_flags else None,
            devices=list(dict.fromkeys([VERBS_DEVICES, *fabric.devices])),
            flags=[*(settings.flags if settings else ()), *fabric.engine_flags],
            home=home if home in usual else None,
            hides_home=bool(request.untrusted_home),
        )
        if isinstance(image, EngineImage):
            name = image.name
        elif engine.has_store:
            name = engine.local_image_name(image.sha256)
        else:
            name = str(staged_path(stage_dir, image.sha256))
        settled = None
        if request.auto_bind and not request.untrusted_home:
            settled = [*usual, *(bind.container_path(cwd) for bind in binds)]
            settled += [one.source for one in binds if "ro" in one.options and one.source != "/"]
        argv = engine.argv(spec)
        return ContainerPlan(image, engine, stage_dir, argv, name, context.found_binds, settled)

    def _binds(self, stage_dir: str, fabric: FabricPlan) -> list[Bind]:
        request, context = self.request, self.context
        binds = [Bind(path) for path in context.found_binds]  # First, so that they cover no other.
        storage = [] if request.untrusted_home else site_storage_paths(self.allocation, context.env)
        for folder in dict.fromkeys([*storage, stage_dir]):
            if folder != "/tmp" and folder not in context.missing_paths:
                binds.append(Bind(folder))
        for name, file in sorted(fabric.libraries.items()):
            binds.append(Bind(file, f"{FABRIC_FOLDER}/{name}", "ro"))
        binds += fabric.binds
        if request.untrusted_home:
            binds.append(Bind(str(Path(request.untrusted_home).parent)))
        if context.checkout:
            binds.append(Bind(context.checkout))
        plugin = request.exports.get("NCCL_NET_PLUGIN", "")
        if fabric.name and plugin.startswith("/"):
            binds.append(Bind(plugin, plugin, "ro"))
        for bind in Bind.parse_all(request.binds):
            binds.append(bind._replace(source=os.path.normpath(Path(context.cwd, bind.source))))
        return [*binds, *context.as_submitted.binds]


def refuse_per_node_training(nested: NestedLauncher | None, nodes: int) -> None:
    """Refuse a torchrun, Accelerate or DeepSpeed that would train separately on each node."""
    if not nested or nodes == 1:
        return
    if nested.name == "deepspeed":
        raise EzpzError(
            "deepspeed would start a job of its own on each node; launch `python3 SCRIPT`, "
            "which DeepSpeed joins through torchrun's variables"
        )
    if nested.confined_by:
        raise EzpzError(f"{nested.one_node_warning}, or add -nh 1 or --independent")


def dropped_variables_message(
    host_only: Sequence[str], dangling: Collection[str], env: Mapping[str, str]
) -> tuple[str, str]:
    """Return the log line, and its level, that lists the variables kept out of a container.

    `dangling` name paths or programs that the container lacks. A site's modules set a hundred that
    no program misses, so the list is cut short, but a variable that names data is always in it.
    """
    compilers = [name for name in ("CC", "CXX") if name in dangling]
    others = sorted(name for name in dangling if name in env and name not in compilers)
    data = [k for k in others if is_data_path_variable(k) or not SYSTEM_PATH.match(env[k])]
    important = list(dict.fromkeys([*data, *compilers, *host_only]))
    names = [*important, *sorted({*dangling} - {*important})]
    most = max(_MAX_DROPPED_NAMES, len(important))
    listed = ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
    advice = "`--bind PATH` shows a path, and `-x NAME` passes a variable."
    level = "I" if important else "D"
    return f"{DROPPED_VARIABLES_PREFIX}{listed}. {advice}", "W" if data else level
