"""Inspects the machine, the image and the command before a launch, so bad input starts nothing."""

import contextlib
import functools
import itertools
import os
import random
import re
import secrets
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster import allocation as allocations
from ezpz.cluster.allocation import Allocation, discover_allocation, find_launcher
from ezpz.cluster.hosts import HostnameMatcher
from ezpz.cluster.launchers import LocalLauncher, start_timeout
from ezpz.cluster.rank_env import rank_info_from_launcher, started_by_srun
from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.sites import find_scratch_dir
from ezpz.cluster.sites.schema import FABRIC_MODES
from ezpz.common.arguments import SHELL_PATTERN, means_project_image, split_shell_commands
from ezpz.common.errors import EzpzError
from ezpz.common.files import usable_user_folder
from ezpz.common.output import say
from ezpz.common.text import InputError, read_text, read_toml
from ezpz.control.node_survey import run_on_sample_nodes
from ezpz.engines import find_site_engine
from ezpz.engines.base import Bind, PushPullSettings
from ezpz.fabric.choice import FabricChoice
from ezpz.images.steps import hide_build_progress
from ezpz.launch.plan import LaunchPlan, fabric_inputs, make_plan
from ezpz.launch.request import AnyImage, EngineImage, LaunchContext, LaunchRequest
from ezpz.launch.resources import RankLayout, choose_layout, find_gpus, wants_gpus
from ezpz.node.nested import NestedLauncher, find_nested_launcher
from ezpz.project.code import PROJECT_FILE, find_project_root, import_roots
from ezpz.store import REGISTRY_URI, Store, record_registry_source, tag_for_registry_image

# Below the ports that the kernel hands to outgoing connections.
_MASTER_PORTS = range(20000, 32000)
_OCI_NAME = re.compile(r"[A-Za-z0-9][\w./:@-]*", re.ASCII)
_MAX_SCRIPT_BYTES, _MAX_SOURCE_BYTES = 1 << 20, 4 << 20
# Such a call of torchrun makes each task a node of its own, so the script must run on every rank.
_USES_ITS_RANK = r"\$\{?(LOCAL_)?RANK\b"
_IS_CONDITIONAL = r"(\s|\[|(if|elif|else|for|while|until|case|test)\b)"
_IMPORTS_LIGHTNING = re.compile(rb"^\s*(import|from) (pytorch_)?lightning\b", re.MULTILINE)
_LOCKS_LIGHTNING = re.compile(rb"^(pytorch-)?lightning==", re.MULTILINE)


class PreparedLaunch(NamedTuple):
    """All that a launch's plan is made from, kept so that a retry can plan again on other hosts."""

    request: LaunchRequest
    layout: RankLayout
    image: AnyImage | None
    context: LaunchContext

    def plan(
        self, hosts: Sequence[str] | None = None, attempt: int = 0, run_id: str = ""
    ) -> LaunchPlan:
        """Make the launch plan for one attempt, with a new MASTER_PORT and by default a run id."""
        layout = RankLayout(tuple(hosts), self.layout.per_node) if hosts else self.layout
        env = dict(self.context.env)
        if layout.hosts[0] != self.layout.hosts[0]:
            first = HostnameMatcher(self.layout.hosts[:1], self.context.allocation.host_suffixes)
            if first.find(env.get("MASTER_ADDR", "")):
                del env["MASTER_ADDR"]  # The node that the job script chose has been replaced.
        run_id, port = run_id or secrets.token_hex(6), random.choice(_MASTER_PORTS)
        context = self.context._replace(env=env, run_id=run_id, port=port, attempt=attempt)
        return make_plan(self.request, layout, self.image, context)

    @property
    def has_fabric_to_choose(self) -> bool:
        """Whether the launch runs in a container, for which a fast-network setup must be chosen."""
        offer = self.context.fabric
        return self.image is not None and bool(offer.candidates or offer.name)

    def without_fabric_recipe(self, name: str, cause: str) -> "PreparedLaunch":
        """Return a copy of this launch in which the named fast-network setup is ruled out."""
        candidates = [
            one._replace(obstacle=cause) if one.recipe.name == name else one
            for one in self.context.fabric.candidates
        ]
        offer = self.context.fabric._replace(candidates=candidates)
        return self._replace(context=self.context._replace(fabric=offer, choice=None))

    def with_fabric_choice(self, choice: FabricChoice) -> "PreparedLaunch":
        """Return a copy of this launch that uses the chosen fast-network setup."""
        return self._replace(context=self.context._replace(choice=choice))


def prepare_launch(request: LaunchRequest, env: Mapping[str, str]) -> PreparedLaunch:
    """Find the nodes, GPUs, image, launcher and binds for a request, or raise if it cannot work.

    `env` must be the process's live environment, to which a site's engine module may add.
    """
    if means_project_image(request.image):
        from ezpz.engines.building import ensure_project_image

        dry_run = not request.may_query_nodes
        name = ensure_project_image(request.engine, request.site, dry_run, env)
        request = request._replace(image=name)
    timeout = start_timeout(env)
    job_env = {**env, "EZPZ_SCHEDULER": "none", "HOSTFILE": ""} if request.ignores_job else {**env}
    if scheduler := active_scheduler(job_env):
        request = request._replace(exports={**scheduler.user_gpu_masks(job_env), **request.exports})
    allocation = discover_allocation(job_env, request.hostfile, request.site, request.gpu)
    if not (request.ignores_job or request.hostfile):
        _refuse_to_run_in_every_task(env)
    image, allocation, has_seen_gpus = _find_image_and_gpus(request, allocation, job_env)
    gpus = allocation.gpus
    engine = find_site_engine(allocation.site, request.engine, gpus.vendor) if image else None

    uses_gpus = wants_gpus(request, image, env)
    layout = choose_layout(allocation, request.counts, env, uses_gpus)
    assumes_gpus = uses_gpus and bool(gpus.vendor) and not (has_seen_gpus or gpus.count)
    if assumes_gpus:
        allocation = allocation._replace(gpus=replace(gpus, count=layout.per_node))
    if request.claimed_hosts:
        layout = RankLayout(tuple(request.claimed_hosts), layout.per_node)
    nested_in_script = find_launcher_in_script(request.command)
    tasks = 1 if request.nested_launcher(nested_in_script) else layout.per_node
    launcher_name = request.launcher
    if allocation.is_standalone_machine and tasks == 1 and not request.launcher_flags:
        launcher_name = launcher_name or LocalLauncher.name
    launcher = find_launcher(allocation, layout.hosts, launcher_name, image is not None)

    _check_binds(request.binds, on_compute_node=allocation.local_host is not None)
    try:
        cwd = Path.cwd()
    except FileNotFoundError:
        raise EzpzError("the working directory has been deleted; cd to another") from None
    root, home = find_project_root(cwd), request.untrusted_home
    if root and home and not root.is_relative_to(Path(home).parent):
        root = None  # The untrusted code merely lies inside a project of the user's.
    context = LaunchContext(
        allocation,
        launcher,
        dict(env),
        str(cwd),
        engine=engine,
        missing_paths=allocations.find_missing_site_paths(allocation, env),
        hostname=socket.gethostname(),
        assumes_gpus=assumes_gpus,
        uses_lightning=_uses_lightning(request.command, root, env),
        nested_in_script=nested_in_script,
        private_folder=str(usable_user_folder("/tmp")),
        start_timeout=timeout,
    )
    spans_gpus = uses_gpus and allocation.gpus.count > 0 and len(layout.hosts) > 1
    wants_fabric = spans_gpus or request.always_sets_up_fabric or request.fabric not in FABRIC_MODES
    if wants_fabric and request.fabric != "tcp":
        from ezpz.fabric.candidates import find_fabric_recipes

        hosts = request.claimed_hosts or allocation.hosts
        ask = functools.partial(run_on_sample_nodes, allocation, hosts, request.launcher)
        facts = fabric_inputs(request, layout, image, context)
        offer = find_fabric_recipes(facts, ask if request.may_query_nodes else None)
        context = context._replace(fabric=offer)
    if root and image:
        request, context = _apply_project_settings(request, context, image, root)
    elif root and "EZPZ_IMAGE_SHA256" not in env:
        context = context._replace(project_notes=[_runs_on_host_note(root)])
    request = request._replace(binds=make_binds_absolute(request.binds, cwd))
    if image:
        from ezpz.launch.binds import find_automatic_binds, resolve_symlinked_binds

        request = request._replace(binds=resolve_symlinked_binds(request, image, context))
        if request.auto_bind:
            found = find_automatic_binds(request, image, context, root)
            context = context._replace(found_binds=found)
    return PreparedLaunch(request, layout, image, context)


def _refuse_to_run_in_every_task(env: Mapping[str, str]) -> None:
    if env.get("EZPZ_SCHEDULER") == "none":
        return
    task = rank_info_from_launcher(env)
    # A script of the first task may have made sure that only it launches.
    is_the_task = started_by_srun(env) and env.get("SLURM_TASK_PID") == str(os.getpid())
    if task.rank or (is_the_task and (task.size or 1) > 1):
        starter = "srun" if started_by_srun(env) else "mpiexec"
        raise EzpzError(
            f"{starter} started ezpz in several tasks, and each would run the whole job; "
            f"drop `{starter}`, since `ezpz launch` starts the ranks itself"
        )


def _find_image_and_gpus(
    request: LaunchRequest, allocation: Allocation, env: Mapping[str, str]
) -> tuple[AnyImage | None, Allocation, bool]:
    """Return the image, the allocation with its nodes' GPUs, and whether a node has shown them."""
    if request.engine and not request.image:
        raise EzpzError(f"--engine {request.engine} has no image to run; add --image")
    # A named image gives the vendor, and `ezpz` alone takes it from the nodes.
    is_by_nodes, image, has_seen = request.image == "ezpz", None, False
    if request.image and not is_by_nodes:
        image = _find_image(request.image, request.engine, allocation, env)
    if wants_gpus(request, image, env) or (is_by_nodes and request.gpu != "none"):
        gpus, has_seen = find_gpus(allocation, request, image, env)
        allocation = allocation._replace(gpus=gpus)
    if is_by_nodes:
        vendor = allocation.gpus.vendor if allocation.gpus.count else "cpu"
        if not vendor and wants_gpus(request, None, env):
            raise EzpzError(
                "this job has GPUs, and no node shows whose they are; "
                "name the image, such as ezpz:cuda or ezpz:cpu"
            )
        image = _find_image(f"ezpz:{vendor or 'cpu'}", request.engine, allocation, env)
    return image, allocation, has_seen


def _find_image(
    reference: str, engine_name: str | None, allocation: Allocation, env: Mapping[str, str]
) -> AnyImage:
    """Resolve the value of `--image`: in the store, as a file, in the engine, or in a registry."""
    store, site, remote = Store(), allocation.site, REGISTRY_URI.fullmatch(reference)
    try:
        return store.resolve(reference)
    except EzpzError as error:
        name = remote[2] if remote else reference
        unpinned = reference.partition("@sha256:")[0]
        is_ours = unpinned.partition(":")[0] == "ezpz" or unpinned.endswith(".sif")
        is_ours |= unpinned.startswith("sha256:") or unpinned in store.tags()
        if (is_ours and not remote) or not _OCI_NAME.fullmatch(name) or os.path.lexists(reference):
            raise
        engine = find_site_engine(site, engine_name, allocation.gpus.vendor)
        if engine.has_store:
            return EngineImage(name)
        if not remote:
            raise EzpzError(
                f"{error}. For a registry's image, write docker://{name}; "
                "for one in Docker or Podman, add --engine"
            ) from None
    # It is pulled only once, so that all nodes and later jobs get the same bytes.
    tag = tag_for_registry_image(reference, store)
    if image := store.find(tag):
        return image
    say(f"fetching {reference} into the store as {tag}")
    proxy = site.proxy_variables(env) if site else {}
    transfer = PushPullSettings(find_scratch_dir(site, env), {**env, **proxy}, hide_build_progress)
    image = engine.pull(store, reference, tag, transfer)
    record_registry_source(reference, tag, store)
    return image


def _apply_project_settings(
    request: LaunchRequest, context: LaunchContext, image: AnyImage, root: Path
) -> tuple[LaunchRequest, LaunchContext]:
    """Add the binds and variables of ezpz.toml, and let the ranks import the project's code."""
    from ezpz.project.config import project_binds_and_env
    from ezpz.project.lock import stale_image_warning

    data = {} if request.untrusted_home else read_toml(root / PROJECT_FILE)
    settings = project_binds_and_env(root, data, context.env)
    taken = {bind.container_path(context.cwd) for bind in Bind.parse_all(request.binds)}
    listed = Bind.parse_all(settings.binds)
    binds = [str(bind) for bind in listed if bind.container_path(context.cwd) not in taken]
    exports = {**settings.variables, **request.exports}
    stale = stale_image_warning(image.name, image.metadata) if image.vendor else None
    context = context._replace(project_notes=[*settings.notes, stale] if stale else settings.notes)
    project = image.metadata.get("project")
    if project and not project["is_frozen"]:
        folders = [str(folder) for folder in import_roots(root)]
        context = context._replace(checkout=str(root), import_roots=folders)
    return request._replace(binds=[*binds, *request.binds], exports=exports), context


def _runs_on_host_note(root: Path) -> str:
    data = {}
    with contextlib.suppress(EzpzError):
        data = read_toml(root / PROJECT_FILE)
    name = f"{data.get('name', root.name)}:{data.get('vendor', 'cpu')}"
    return f"this runs on the host; `--image .` would run it in the project's image, {name}"


def make_binds_absolute(texts: Sequence[str], typed_in: Path) -> list[str]:
    """Make the source of each `--bind` absolute, or relative if that avoids a comma or colon."""
    binds = []
    for bind in Bind.parse_all(texts):
        source = os.path.normpath(typed_in / bind.source)
        usable = [path for path in (source, os.path.relpath(source)) if not {",", ":"} & {*path}]
        if not usable:
            raise EzpzError(f"--bind {source}: a comma or colon would split it; bind a link to it")
        binds.append(str(bind._replace(source=usable[0])))
    return binds


def _check_binds(binds: Sequence[str], on_compute_node: bool) -> None:
    for bind in Bind.parse_all(binds):
        if on_compute_node and not Path(bind.source).exists():
            raise EzpzError(f"--bind {bind.source}: no such file or folder; check the path")
        if bind.inside and not bind.inside.startswith("/"):
            raise EzpzError(f"--bind {bind}: the path inside is relative; start it with /")


def find_launcher_in_script(command: Sequence[str]) -> NestedLauncher | None:
    """Return the torchrun or Accelerate that a shell script is sure to call, if there is one.

    A call that is indented or follows a test does not count, since a rank may skip it.
    """
    for line in _script_text(command).replace("\\\n", " ").splitlines():
        if re.match(_IS_CONDITIONAL, line) or re.search(_USES_ITS_RANK, line):
            continue
        if not re.search("torchrun|accelerate|torch.distributed", line):  # Splitting is slow.
            continue
        for words in split_shell_commands(line, skip_unclosed=True):
            if words and re.match(_IS_CONDITIONAL, words[0]):
                break
            nested = find_nested_launcher(words)
            if nested and nested.name != "deepspeed":
                return nested._replace(options_at=None)
    return None


def _script_text(command: Sequence[str]) -> str:
    if re.fullmatch(SHELL_PATTERN, Path(command[0]).name):
        options = list(itertools.takewhile(lambda word: word.startswith("-"), command[1:]))
        operand = "".join(command[1 + len(options) :][:1])
        is_inline = any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in options)
        return operand if is_inline else _read_script(Path(operand))
    text = _read_script(Path(command[0])) if "/" in command[0] else ""
    return text if re.match(rf"#!.*[/ ]{SHELL_PATTERN}\b", text) else ""


def _read_script(file: Path) -> str:
    with contextlib.suppress(OSError, InputError):  # It may be a large program, or in the image.
        if file.is_file():
            return read_text(file, _MAX_SCRIPT_BYTES, errors="replace")
    return ""


def _uses_lightning(command: Sequence[str], project: Path | None, env: Mapping[str, str]) -> bool:
    """Return whether this is Lightning in a Slurm batch job, which Lightning requeues itself."""
    # By these names Lightning knows an interactive job, where it ignores Slurm.
    if env.get("ENVIRONMENT") != "BATCH" or env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return False
    searches = [(Path(word), _IMPORTS_LIGHTNING) for word in command[:20] if word.endswith(".py")]
    if project:
        searches.append((project / "ezpz.lock", _LOCKS_LIGHTNING))
    for file, pattern in searches:
        with contextlib.suppress(OSError), file.open("rb") as stream:
            if pattern.search(stream.read(_MAX_SOURCE_BYTES)):
                return True
    return False
