"""Recognises a Lightning program, which has its own way to outlive a Slurm job."""

import contextlib
import itertools
import os
import random
import re
import secrets
import shlex
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.allocation import (
    Allocation,
    discover_allocation,
    find_launcher,
    find_missing_site_paths,
)
from ezpz.cluster.hosts import HostnameMatcher
from ezpz.cluster.launchers import LocalLauncher, start_timeout
from ezpz.cluster.rank_env import rank_info_from_launcher, started_by_srun
from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.sites import find_scratch_dir
from ezpz.cluster.sites.schema import FABRIC_MODES
from ezpz.common.arguments import SHELL_PATTERN
from ezpz.common.errors import EzpzError
from ezpz.common.files import unclaimed_user_folder
from ezpz.common.text import read_toml
from ezpz.engines import find_site_engine
from ezpz.engines.base import Bind, Engine, RegistryTransfer
from ezpz.fabric.choice import FabricChoice
from ezpz.images.steps import no_progress
from ezpz.launch.plan import LaunchPlan, make_plan
from ezpz.launch.request import EngineImage, LaunchContext, LaunchRequest
from ezpz.launch.resources import RankLayout, choose_layout, find_gpus, wants_gpus
from ezpz.node.nested import NestedLauncher, find_nested_launcher
from ezpz.project.code import PROJECT_FILE, find_project_root, import_roots
from ezpz.store import REGISTRY_URI, SifImage, Store, record_registry_source, tag_for_registry_image

# MERGED ezpz.launch.planning.prepare
# Looks at this machine and checks the user's input, so that bad input starts nothing.

# Below the ports that the kernel hands to outgoing connections.
_RENDEZVOUS_PORTS = range(20000, 32000)


class PreparedLaunch(NamedTuple):
    """Everything that a plan is made from, so that a retry can plan again on other hosts."""

    request: LaunchRequest
    layout: RankLayout
    image: SifImage | EngineImage | None
    here: LaunchContext

    def plan(
        self, hosts: Sequence[str] | None = None, attempt: int = 0, run_id: str = ""
    ) -> LaunchPlan:
        layout = RankLayout(tuple(hosts), self.layout.per_node) if hosts else self.layout
        env = dict(self.here.env)
        if layout.hosts[0] != self.layout.hosts[0]:
            first = HostnameMatcher(self.layout.hosts[:1], self.here.allocation.suffixes)
            if first.find(env.get("MASTER_ADDR", "")):
                del env["MASTER_ADDR"]  # The job script's choice has been replaced.
        here = self.here._replace(
            env=env,
            run_id=run_id or secrets.token_hex(6),
            port=random.choice(_RENDEZVOUS_PORTS),
            attempt=attempt,
        )
        return make_plan(self.request, layout, self.image, here)

    @property
    def has_fabric_to_choose(self) -> bool:
        return self.image is not None and bool(self.here.fabric.candidates or self.here.fabric.name)

    def without_recipe(self, name: str, cause: str) -> "PreparedLaunch":
        candidates = [
            one._replace(obstacle=cause) if one.recipe.name == name else one
            for one in self.here.fabric.candidates
        ]
        offer = self.here.fabric._replace(candidates=candidates)
        return self._replace(here=self.here._replace(fabric=offer, choice=None))

    def with_fabric_choice(self, choice: FabricChoice) -> "PreparedLaunch":
        return self._replace(here=self.here._replace(choice=choice))


def prepare_launch(request: LaunchRequest) -> PreparedLaunch:
    patience = start_timeout()
    no_job = {"EZPZ_SCHEDULER": "none", "HOSTFILE": ""} if request.ignores_job else {}
    job_env = {**os.environ, **no_job}
    if scheduler := active_scheduler(job_env):
        request = request._replace(exports={**scheduler.user_gpu_masks(job_env), **request.exports})
    allocation = discover_allocation(job_env, request.hostfile, request.site, request.gpu)
    if not (request.ignores_job or request.hostfile):
        _refuse_to_run_in_every_task(os.environ)
    image, allocation, has_seen_gpus = _image_and_gpus(request, allocation, job_env)
    engine = (
        find_site_engine(allocation.site, request.engine, allocation.gpus.vendor) if image else None
    )
    env = dict(os.environ)

    uses_gpus = wants_gpus(request, image, env)
    layout = choose_layout(allocation, request.counts, env, uses_gpus)
    gpus = allocation.gpus
    assumes_gpus = uses_gpus and bool(gpus.vendor) and not (has_seen_gpus or gpus.count)
    if assumes_gpus:
        allocation = allocation._replace(gpus=replace(gpus, count=layout.per_node))
    if request.claimed_hosts:
        layout = RankLayout(tuple(request.claimed_hosts), layout.per_node)
    nested_in_script = find_launcher_in_script(request.command)
    tasks = 1 if nested_in_script or find_nested_launcher(request.command) else layout.per_node
    launcher_name = request.launcher
    if allocation.is_standalone_machine and tasks == 1 and not request.launcher_flags:
        launcher_name = launcher_name or LocalLauncher.name
    launcher = find_launcher(allocation, layout.hosts, launcher_name, image is not None)

    _check_binds(request.binds, on_compute_node=allocation.local_host is not None)
    try:
        cwd = str(Path.cwd())
    except FileNotFoundError:
        raise EzpzError("the working directory has been deleted; cd to another") from None

    here = LaunchContext(
        allocation,
        launcher,
        env,
        cwd,
        run_id="",
        port=0,
        engine=engine,
        missing_paths=find_missing_site_paths(allocation, env),
        hostname=socket.gethostname(),
        nested_in_script=nested_in_script,
        private_folder=str(unclaimed_user_folder("/tmp")),
        start_timeout=patience,
        assumes_gpus=assumes_gpus,
    )
    spans_gpus = uses_gpus and allocation.gpus.count > 0 and len(layout.hosts) > 1
    is_wanted = spans_gpus or request.always_sets_up_fabric or request.fabric not in FABRIC_MODES
    if is_wanted and request.fabric != "tcp":
        from ezpz.fabric.candidates import find_fabric_offer

        here = here._replace(
            fabric=find_fabric_offer(request, here, image.metadata if image else None)
        )
    root = find_project_root(Path(cwd))
    if (
        root
        and request.untrusted_home
        and not root.is_relative_to(Path(request.untrusted_home).parent)
    ):
        root = None  # The guest's folder lies in a project of the user's.
    here = here._replace(uses_lightning=uses_lightning(request.command, root, env))
    if root and image:
        request, here = _in_project(request, here, image, root)
    elif root and "EZPZ_IMAGE_SHA256" not in env:
        here = here._replace(project_notes=[_about_host(root)])
    request = request._replace(binds=make_binds_absolute(request.binds, Path(cwd)))
    if image:
        from ezpz.launch.binds import find_automatic_binds, resolve_symlinked_binds

        request = request._replace(binds=resolve_symlinked_binds(request, image, here))
        if request.auto_bind:
            here = here._replace(found_binds=find_automatic_binds(request, image, here, root))
    return PreparedLaunch(request, layout, image, here)


def _refuse_to_run_in_every_task(env: Mapping[str, str]) -> None:
    """Under `srun -n2 ezpz launch`, each task would run the whole job."""
    if env.get("EZPZ_SCHEDULER") == "none":
        return
    place = rank_info_from_launcher(env)
    # A script of the first task may have made sure that only it launches.
    is_the_task = started_by_srun(env) and env.get("SLURM_TASK_PID") == str(os.getpid())
    if place.rank or (is_the_task and (place.size or 1) > 1):
        starter = "srun" if started_by_srun(env) else "mpiexec"
        raise EzpzError(
            f"{starter} started ezpz in several tasks, and each would run the whole job; "
            f"drop `{starter}`, since `ezpz launch` starts the ranks itself"
        )


def _in_project(
    request: LaunchRequest, here: LaunchContext, image: SifImage | EngineImage, root: Path
) -> tuple[LaunchRequest, LaunchContext]:
    from ezpz.project.config import project_launch_settings
    from ezpz.project.lock import explain_stale_image

    data = {} if request.untrusted_home else read_toml(root / PROJECT_FILE)
    settings = project_launch_settings(root, data, here.env)
    taken = {bind.seen_at(here.cwd) for bind in Bind.parse_all(request.binds)}
    listed = Bind.parse_all(settings.binds)
    binds = [str(bind) for bind in listed if bind.seen_at(here.cwd) not in taken]
    request = request._replace(
        binds=[*binds, *request.binds], exports={**settings.variables, **request.exports}
    )
    notes = list(settings.notes)
    if image.vendor and (why := explain_stale_image(image.name, image.metadata)):
        notes.append(why)
    checkout = None
    if (project := image.metadata.get("project")) and not project["is_frozen"]:
        checkout = (str(root), ":".join(map(str, import_roots(root))))
    return request, here._replace(checkout=checkout, project_notes=notes)


def _about_host(root: Path) -> str:
    try:
        data = read_toml(root / PROJECT_FILE)
    except EzpzError:
        data = {}
    name = f"{data.get('name', root.name)}:{data.get('vendor', 'cpu')}"
    return f"this runs on the host; `--image .` would run it in the project's image, {name}"


def _image_and_gpus(
    request: LaunchRequest, allocation: Allocation, env: Mapping[str, str]
) -> tuple[SifImage | EngineImage | None, Allocation, bool]:
    """Return the image, the allocation with its nodes' GPUs, and whether a node has shown them."""
    if request.engine and not request.image:
        raise EzpzError(f"--engine {request.engine} has no image to run; add --image")
    # A named image gives the vendor, and `ezpz` alone takes it from the nodes.
    is_by_nodes = request.image == "ezpz"
    image = None if is_by_nodes else _requested_image(request, allocation)
    has_seen = False
    if wants_gpus(request, image, env) or (is_by_nodes and request.gpu != "none"):
        gpus, has_seen = find_gpus(allocation, request, image, env)
        allocation = allocation._replace(gpus=gpus)
    if is_by_nodes:
        if allocation.gpus.count and not allocation.gpus.vendor and wants_gpus(request, None, env):
            raise EzpzError(
                "this job has GPUs, and no node shows whose they are; "
                "name the image, such as ezpz:cuda or ezpz:cpu"
            )
        image = _requested_image(request, allocation)
    return image, allocation, has_seen


def _requested_image(
    request: LaunchRequest, allocation: Allocation
) -> SifImage | EngineImage | None:
    if not request.image:
        return None
    gpus, site = allocation.gpus, allocation.site
    env = {**os.environ, **(site.proxy_variables(os.environ) if site else {})}
    return find_image(
        request.image,
        gpus.vendor if gpus.count else None,
        lambda: find_site_engine(site, request.engine, gpus.vendor),
        find_scratch_dir(site),
        env,
    )


def make_binds_absolute(texts: Sequence[str], typed_in: Path) -> list[str]:
    """Make each source absolute, or relative to here where that avoids a separator."""
    anchored = []
    for bind in Bind.parse_all(texts):
        source = os.path.normpath(typed_in / bind.source)
        usable = [path for path in (source, os.path.relpath(source)) if not {",", ":"} & {*path}]
        if not usable:
            raise EzpzError(f"--bind {source}: a comma or colon would split it; bind a link to it")
        anchored.append(str(bind._replace(source=usable[0])))
    return anchored


def _check_binds(binds: Sequence[str], on_compute_node: bool) -> None:
    for bind in Bind.parse_all(binds):
        if on_compute_node and not Path(bind.source).exists():
            raise EzpzError(f"--bind {bind.source}: no such file or folder; check the path")
        if bind.inside and not bind.inside.startswith("/"):
            raise EzpzError(f"--bind {bind}: the path inside is relative; start it with /")


# MERGED ezpz.launch.planning.references
# Turns what follows `--image` into an image: the store's, a file, or someone else's.

_OCI_NAME = re.compile(r"[A-Za-z0-9][\w./:@-]*", re.ASCII)


def find_image(
    reference: str,
    gpu_vendor: str | None,
    engine: Callable[[], Engine],
    scratch: Path,
    env: Mapping[str, str],
) -> SifImage | EngineImage:
    """`engine` is called only for an image that is not in the store. The rest is for a download."""
    store = Store()
    if reference == "ezpz":
        reference = f"ezpz:{gpu_vendor or 'cpu'}"
    remote = REGISTRY_URI.fullmatch(reference)
    try:
        return store.resolve(reference)
    except EzpzError as error:
        name = remote[2] if remote else reference
        unpinned = reference.partition("@sha256:")[0]
        is_ours = unpinned.partition(":")[0] == "ezpz" or unpinned.endswith(".sif")
        is_ours |= unpinned.startswith("sha256:") or unpinned in store.tags()
        if (is_ours and not remote) or not _OCI_NAME.fullmatch(name) or os.path.lexists(reference):
            raise
        if (found := engine()).has_store:
            return EngineImage(name)
        if not remote:
            raise EzpzError(
                f"{error}. For a registry's image, write docker://{name}; "
                "for one in Docker or Podman, add --engine"
            ) from None
    # Once, so that all nodes and later jobs get the same bytes.
    if image := store.find(tag := tag_for_registry_image(reference, store)):
        return image
    print(f"ezpz: fetching {reference} into the store as {tag}", file=sys.stderr, flush=True)
    image = found.pull(store, reference, tag, RegistryTransfer(scratch, env, no_progress))
    record_registry_source(reference, tag, store)
    return image


# MERGED ezpz.launch.planning.wrappers
# Finds a torchrun or Accelerate that a shell script is sure to call, and checks its world.

_MAX_SCRIPT_BYTES = 1 << 20
# Such a call gives each task a place of its own, as a node of torchrun's.
_USES_ITS_RANK = r"\$\{?(LOCAL_)?RANK\b"
_IS_CONDITIONAL = r"(\s|\[|(if|elif|else|for|while|until|case|test)\b)"


def find_launcher_in_script(command: Sequence[str]) -> NestedLauncher | None:
    """Calls that are indented or follow a test are left alone, since a rank may skip them."""
    for line in _script_text(command).replace("\\\n", " ").splitlines():
        if re.match(_IS_CONDITIONAL, line) or re.search(_USES_ITS_RANK, line):
            continue
        for words in _commands(line):
            if (nested := find_nested_launcher(words)) and nested.name != "deepspeed":
                return nested._replace(options_at=None)
    return None


def _script_text(command: Sequence[str]) -> str:
    if re.fullmatch(SHELL_PATTERN, Path(command[0]).name):
        options = list(itertools.takewhile(lambda word: word.startswith("-"), command[1:]))
        operand = "".join(command[1 + len(options) :][:1])
        is_inline = any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in options)
        return operand if is_inline else _read(operand)
    text = _read(command[0]) if "/" in command[0] else ""
    return text if re.match(rf"#!.*[/ ]{SHELL_PATTERN}\b", text) else ""


def _read(name: str) -> str:
    try:
        if not Path(name).is_file() or Path(name).stat().st_size > _MAX_SCRIPT_BYTES:
            return ""
        return Path(name).read_text(errors="replace")
    except OSError:  # It may be in the image.
        return ""


def _commands(line: str) -> Iterator[list[str]]:
    if not re.search("torchrun|accelerate|torch.distributed", line):
        return
    lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    try:
        tokens = [*lexer, ";"]
    except ValueError:  # A quotation that goes on in the next line.
        return
    words: list[str] = []
    for token in tokens:
        if token.strip(";&|"):
            words.append(token)
        elif words and re.match(_IS_CONDITIONAL, words[0]):
            return
        else:
            yield words
            words = []


# MERGED ezpz.launch.planning.lightning
# Recognises a Lightning program, which has its own way to outlive a Slurm job.

_IMPORT = re.compile(rb"^\s*(import|from) (pytorch_)?lightning\b", re.MULTILINE)
_LOCKED = re.compile(rb"^(pytorch-)?lightning==", re.MULTILINE)
_MOST_BYTES = 4 << 20


def uses_lightning(command: Sequence[str], project: Path | None, env: Mapping[str, str]) -> bool:
    # By these names Lightning knows an interactive job, where it ignores Slurm.
    if env.get("ENVIRONMENT") != "BATCH" or env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return False
    files = [(Path(word), _IMPORT) for word in command[:20] if word.endswith(".py")]
    for file, pattern in [*files, *([(project / "ezpz.lock", _LOCKED)] if project else [])]:
        with contextlib.suppress(OSError), file.open("rb") as stream:
            if pattern.search(stream.read(_MOST_BYTES)):
                return True
    return False
