"""The container's part of a plan."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.adapters import VERBS_DEVICES
from ezpz.control.messages import HoldContainer
from ezpz.engines.base import Bind, ContainerSpec, Engine
from ezpz.images.store import Image, Store
from ezpz.launch.planning.fabric import FabricPlan
from ezpz.launch.planning.references import EngineImage
from ezpz.launch.planning.request import Request, Surroundings
from ezpz.launch.planning.storage import choose_stage_dir, site_paths
from ezpz.node import FABRIC_FOLDER
from ezpz.yeet.destination import staged_path

# The host's would hide the image's.
IMAGES_OWN = frozenset(("/", "/bin", "/etc", "/lib", "/opt", "/usr", "/usr/bin", "/var", "/venv"))


class ContainerPlan(NamedTuple):
    image: Image | EngineImage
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
        is_file = isinstance(self.image, Image)
        return str(staged_path(self.stage_dir, self.image.sha256)) if is_file else None

    def kernel_stem(self, store: Store) -> Path:
        """Return how the paths of its packs of kernels begin. They are code, so none is shared."""
        return store.cache / "kernels" / f"{self.image.sha256}-{os.getuid()}-"

    def order(self) -> HoldContainer:
        return HoldContainer(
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
    request: Request,
    image: Image | EngineImage,
    here: Surroundings,
    fabric: FabricPlan,
    uses_gpus: bool,
) -> ContainerPlan:
    assert here.engine
    engine, site, env = here.engine, here.allocation.site, here.env
    stage_dir = choose_stage_dir(here.allocation, env, here.cwd, here.missing_paths)
    home = request.guest_home or env.get("HOME", "/")
    sites_folders = [] if request.guest_home else site_paths(here.allocation, env)
    folders = dict.fromkeys([*sites_folders, stage_dir])
    binds = [Bind(path) for path in here.found_binds]  # First, so that they cover no other.
    binds += [Bind(path) for path in folders if path not in {"/tmp", *here.missing_paths}]
    binds += [
        Bind(file, f"{FABRIC_FOLDER}/{name}", "ro")
        for name, file in sorted(fabric.libraries.items())
    ]
    binds += fabric.binds
    binds += [Bind(str(Path(home).parent))] if request.guest_home else []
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
    usual = [p for p in usual if p not in IMAGES_OWN | here.missing_paths and p.startswith("/")]
    spec = ContainerSpec(
        binds=binds,
        usual_folders=usual,
        gpu_vendor=here.allocation.gpus.vendor if wants_gpu_flags else None,
        devices=list(dict.fromkeys([VERBS_DEVICES, *fabric.devices])),
        flags=[*(sites.flags if sites else ()), *fabric.engine_flags],
        home=home if home in usual else None,
        hides_home=bool(request.guest_home),
    )
    shown = None
    if request.finds_binds and not request.guest_home:
        shown = [*usual, *(bind.seen_at(here.cwd) for bind in binds)]
        shown += [bind.source for bind in binds if "ro" in bind.options and bind.source != "/"]
    argv = engine.argv(spec)
    return ContainerPlan(image, engine, stage_dir, argv, name, here.found_binds, shown)
