"""Looks at this machine and checks the user's input, so that bad input starts nothing."""

import os
import random
import secrets
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.allocation import Allocation, discover
from ezpz.cluster.hostnames import HostIndex
from ezpz.cluster.launchers import Local, find_launcher
from ezpz.cluster.modules import with_modules
from ezpz.cluster.placement import is_slurm_task, launchers_place
from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.sites.schema import FABRIC_MODES, Site
from ezpz.cluster.startup import start_timeout
from ezpz.common.errors import EzpzError
from ezpz.common.files import unclaimed_user_folder
from ezpz.common.text import read_toml
from ezpz.engines import find_engine
from ezpz.engines.base import Bind, Engine
from ezpz.images.checkout import FILE, find_root, import_roots
from ezpz.images.store import Image
from ezpz.launch.planning.gpu_survey import find_gpus
from ezpz.launch.planning.gpus import wants_gpus
from ezpz.launch.planning.layout import Layout, choose_layout
from ezpz.launch.planning.lightning import uses_lightning
from ezpz.launch.planning.plan import Plan, make_plan
from ezpz.launch.planning.references import EngineImage, find_image
from ezpz.launch.planning.request import Choice, Request, Surroundings
from ezpz.launch.planning.storage import find_scratch, missing_paths
from ezpz.launch.planning.wrappers import find_in_script
from ezpz.node.nested import find_nested

# Below the ports that the kernel hands to outgoing connections.
_RENDEZVOUS_PORTS = range(20000, 32000)


class Prepared(NamedTuple):
    """Everything that a plan is made from, so that a retry can plan again on other hosts."""

    request: Request
    layout: Layout
    image: Image | EngineImage | None
    here: Surroundings

    def plan(self, hosts: Sequence[str] | None = None, attempt: int = 0, run_id: str = "") -> Plan:
        layout = Layout(tuple(hosts), self.layout.per_node) if hosts else self.layout
        env = dict(self.here.env)
        if layout.hosts[0] != self.layout.hosts[0]:
            first = HostIndex(self.layout.hosts[:1], self.here.allocation.suffixes)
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

    def without_recipe(self, name: str, cause: str) -> "Prepared":
        candidates = [
            one._replace(obstacle=cause) if one.recipe.name == name else one
            for one in self.here.fabric.candidates
        ]
        offer = self.here.fabric._replace(candidates=candidates)
        return self._replace(here=self.here._replace(fabric=offer, choice=None))

    def choosing(self, choice: Choice) -> "Prepared":
        return self._replace(here=self.here._replace(choice=choice))


def prepare(request: Request) -> Prepared:
    patience = start_timeout()
    no_job = {"EZPZ_SCHEDULER": "none", "HOSTFILE": ""} if request.only_here else {}
    job_env = {**os.environ, **no_job}
    if scheduler := active_scheduler(job_env):
        request = request._replace(exports={**scheduler.users_masks(job_env), **request.exports})
    allocation = discover(job_env, request.hostfile, request.site, request.gpu)
    if not (request.only_here or request.hostfile):
        _refuse_to_run_in_every_task(os.environ)
    image, allocation, has_seen_gpus = _image_and_gpus(request, allocation, job_env)
    engine = site_engine(allocation.site, request.engine, allocation.gpus.vendor) if image else None
    env = dict(os.environ)

    uses_gpus = wants_gpus(request, image, env)
    layout = choose_layout(allocation, request.counts, env, uses_gpus)
    gpus = allocation.gpus
    assumes_gpus = uses_gpus and bool(gpus.vendor) and not (has_seen_gpus or gpus.count)
    if assumes_gpus:
        allocation = allocation._replace(gpus=replace(gpus, count=layout.per_node))
    if request.claimed_hosts:
        layout = Layout(tuple(request.claimed_hosts), layout.per_node)
    nested_in_script = find_in_script(request.command)
    tasks = 1 if nested_in_script or find_nested(request.command) else layout.per_node
    launcher_name = request.launcher
    if allocation.is_lone_machine and tasks == 1 and not request.launcher_flags:
        launcher_name = launcher_name or Local.name
    launcher = find_launcher(allocation, layout.hosts, launcher_name, image is not None)

    _check_binds(request.binds, on_compute_node=allocation.local_host is not None)
    try:
        cwd = str(Path.cwd())
    except FileNotFoundError:
        raise EzpzError("the working directory has been deleted; cd to another") from None

    here = Surroundings(
        allocation,
        launcher,
        env,
        cwd,
        run_id="",
        port=0,
        engine=engine,
        missing_paths=missing_paths(allocation, env),
        hostname=socket.gethostname(),
        nested_in_script=nested_in_script,
        private_folder=str(unclaimed_user_folder("/tmp")),
        start_timeout=patience,
        assumes_gpus=assumes_gpus,
    )
    spans_gpus = uses_gpus and allocation.gpus.count > 0 and len(layout.hosts) > 1
    is_wanted = spans_gpus or request.checks_fabric or request.fabric not in FABRIC_MODES
    if is_wanted and request.fabric != "tcp":
        from ezpz.launch.planning.recipes import find_offer

        here = here._replace(fabric=find_offer(request, here, image.metadata if image else None))
    root = find_root(Path(cwd))
    if root and request.guest_home and not root.is_relative_to(Path(request.guest_home).parent):
        root = None  # The guest's folder lies in a project of the user's.
    here = here._replace(uses_lightning=uses_lightning(request.command, root, env))
    if root and image:
        request, here = _in_project(request, here, image, root)
    elif root and "EZPZ_IMAGE_SHA256" not in env:
        here = here._replace(project_notes=[_about_host(root)])
    request = request._replace(binds=anchor_binds(request.binds, Path(cwd)))
    if image:
        from ezpz.launch.planning.visibility import find_binds, follow_links

        request = request._replace(binds=follow_links(request, image, here))
        if request.finds_binds:
            here = here._replace(found_binds=find_binds(request, image, here, root))
    return Prepared(request, layout, image, here)


def _refuse_to_run_in_every_task(env: Mapping[str, str]) -> None:
    """Under `srun -n2 ezpz launch`, each task would run the whole job."""
    if env.get("EZPZ_SCHEDULER") == "none":
        return
    place = launchers_place(env)
    # A script of the first task may have made sure that only it launches.
    is_the_task = is_slurm_task(env) and env.get("SLURM_TASK_PID") == str(os.getpid())
    if place.rank or (is_the_task and (place.size or 1) > 1):
        starter = "srun" if is_slurm_task(env) else "mpiexec"
        raise EzpzError(
            f"{starter} started ezpz in several tasks, and each would run the whole job; "
            f"drop `{starter}`, since `ezpz launch` starts the ranks itself"
        )


def _in_project(
    request: Request, here: Surroundings, image: Image | EngineImage, root: Path
) -> tuple[Request, Surroundings]:
    from ezpz.images.lock import why_stale
    from ezpz.images.project.settings import launch_settings

    data = {} if request.guest_home else read_toml(root / FILE)
    settings = launch_settings(root, data, here.env)
    taken = {bind.seen_at(here.cwd) for bind in Bind.parse_all(request.binds)}
    listed = Bind.parse_all(settings.binds)
    binds = [str(bind) for bind in listed if bind.seen_at(here.cwd) not in taken]
    request = request._replace(
        binds=[*binds, *request.binds], exports={**settings.variables, **request.exports}
    )
    notes = list(settings.notes)
    if image.vendor and (why := why_stale(image.name, image.metadata)):
        notes.append(why)
    checkout = None
    if (project := image.metadata.get("project")) and not project["is_frozen"]:
        checkout = (str(root), ":".join(map(str, import_roots(root))))
    return request, here._replace(checkout=checkout, project_notes=notes)


def _about_host(root: Path) -> str:
    try:
        data = read_toml(root / FILE)
    except EzpzError:
        data = {}
    name = f"{data.get('name', root.name)}:{data.get('vendor', 'cpu')}"
    return f"this runs on the host; `--image .` would run it in the project's image, {name}"


def site_engine(site: Site | None, wanted: str | None, gpu_vendor: str | None = None) -> Engine:
    """Find the engine, with the site's modules if it is not on PATH without them."""

    def load_modules() -> None:
        if site and site.container.modules:
            os.environ.update(with_modules(site.container, os.environ))

    wanted = wanted or os.environ.get("EZPZ_ENGINE") or (site.container.engine if site else None)
    return find_engine(wanted, gpu_vendor, load_modules)


def _image_and_gpus(
    request: Request, allocation: Allocation, env: Mapping[str, str]
) -> tuple[Image | EngineImage | None, Allocation, bool]:
    """Return the image, the allocation with its nodes' GPUs, and whether a node has shown them."""
    if request.engine and not request.image:
        raise EzpzError(f"--engine {request.engine} has no image to run; add --image")
    # A named image gives the vendor, and `ezpz` alone takes it from the nodes.
    is_by_nodes = request.image == "ezpz"
    image = None if is_by_nodes else _find_image(request, allocation)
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
        image = _find_image(request, allocation)
    return image, allocation, has_seen


def _find_image(request: Request, allocation: Allocation) -> Image | EngineImage | None:
    if not request.image:
        return None
    gpus, site = allocation.gpus, allocation.site
    env = {**os.environ, **(site.proxy_variables(os.environ) if site else {})}
    return find_image(
        request.image,
        gpus.vendor if gpus.count else None,
        lambda: site_engine(site, request.engine, gpus.vendor),
        find_scratch(site),
        env,
    )


def anchor_binds(texts: Sequence[str], typed_in: Path) -> list[str]:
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
