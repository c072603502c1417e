"""Plans for machines that are not here."""

import os
from pathlib import Path

from ezpz.cluster.allocation import discover_allocation
from ezpz.cluster.launchers import PalsLauncher
from ezpz.cluster.network import detect_fast_network
from ezpz.cluster.schedulers.slurm import SrunLauncher
from ezpz.engines import engine_class
from ezpz.engines.apptainer import Apptainer
from ezpz.fabric.candidates import why_recipe_cannot_work
from ezpz.fabric.choice import FabricCandidate, FabricCandidateList
from ezpz.fabric.default_recipes import default_fabric_recipes
from ezpz.launch.plan import fabric_inputs, make_plan
from ezpz.launch.prepare import PreparedLaunch
from ezpz.launch.request import LaunchContext, LaunchRequest, RankCounts
from ezpz.launch.resources import choose_layout
from ezpz.store import SifImage

TRAIN = LaunchRequest(["python3", "train.py"])
APPTAINER = Apptainer("apptainer", as_root=False)
CACHE = f"ezpz-{os.getuid()}/images/abc.sif"
SLINGSHOT = {
    "libfabric.so.1": "/opt/cray/libfabric/1.22.0/lib64/libfabric.so.1",
    "libcxi.so.1": "/usr/lib64/libcxi.so.1",
    "libpmix.so.2": "/usr/lib64/libpmix.so.2",
}


def slurm(nodes, **more):
    return {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": nodes, **more}


FRONTIER = slurm("frontier[00001-00002]", SLURM_NETWORK="disable_rdzv_get")
# The job's hosts or variables, and the plugin that its nodes have.
SITES = {
    "aurora": ([f"x4117c4s{n}b0n0.hsn.cm.aurora.alcf.anl.gov" for n in (5, 6)], {}),
    "sunspot": ([f"x1921c0s{n}b0n0-hsn0.hsn.cm.sunspot.alcf.anl.gov" for n in (0, 1)], {}),
    "polaris": (
        [f"x3005c0s{n}b0n0.hsn.cm.polaris.alcf.anl.gov" for n in (1, 7)],
        {"libnccl-net.so": "/soft/libraries/aws-ofi-nccl/v1.9.1-aws/lib/libnccl-net.so"},
    ),
    "frontier": (FRONTIER, {"librccl-net.so": "/sw/frontier/plugin/lib/librccl-net.so"}),
    "perlmutter": (slurm("nid[001000-001001]", NERSC_HOST="perlmutter"), {}),
}


def prepared(job, request=TRAIN, *, launcher=None, engine=None, libraries=None, **more):
    """`more` has changes to the surroundings, and `metadata`, `gpus`, `counts` or `variables`.

    `libraries` are those that the nodes have.
    """
    if isinstance(job, list):
        Path("nodes").write_text("\n".join(job))
        job = {"PBS_JOBID": "1.pbs", "PBS_NODEFILE": "nodes"}
    env = {"USER": "me", "HOME": "/home/me", **job, **more.pop("variables", {})}
    allocation = discover_allocation(env, gpu=request.gpu)
    allocation = allocation._replace(gpus=more.pop("gpus", allocation.gpus))
    site, vendor = allocation.site, allocation.gpus.vendor or "cpu"
    launcher = launcher or (
        SrunLauncher("srun") if "SLURM_JOB_ID" in env else PalsLauncher("mpiexec")
    )
    if not engine and site and site.container.engine == "podman-hpc":
        engine = engine_class("podman-hpc")("podman-hpc", limits=["memlock=-1:-1"])
    metadata = more.pop("metadata", {"vendor": vendor})
    image = metadata and SifImage(
        f"ezpz:{metadata['vendor']}", Path("/store/abc.sif"), "abc", 1, metadata
    )
    layout = choose_layout(allocation, more.pop("counts", RankCounts()), env)
    here = LaunchContext(allocation, launcher, env, "/cwd", "ID", 29400, engine or APPTAINER)
    if allocation.gpus.count and len(layout.hosts) > 1 and not (image and image.vendor == "cpu"):
        fabric = site and site.fabric
        if not (fabric and (fabric.name or fabric.recipes)):
            fabric = default_fabric_recipes(vendor, *detect_fast_network(Path.cwd()))
        candidates, context = [], fabric_inputs(request, layout, image, here)
        for recipe in fabric.recipes:
            has = {k: v for k, v in (libraries or {}).items() if k in recipe.needed_libs}
            found = FabricCandidate(recipe, has)
            candidates.append(found._replace(obstacle=why_recipe_cannot_work(found, context)))
        here = here._replace(fabric=FabricCandidateList(fabric.name, candidates))
    return PreparedLaunch(request, layout, image, here._replace(**more))


def plan(job, request=TRAIN, **more):
    request, layout, image, here = prepared(job, request, **more)
    return make_plan(request, layout, image, here)


def at_site(name, request=TRAIN, **more):
    job, plugin = SITES[name]
    binds_slingshot = name in ("aurora", "sunspot", "polaris", "frontier")
    has = SLINGSHOT | plugin if binds_slingshot else plugin
    return prepared(job, request, **{"libraries": has, **more})


def site_plan(name, request=TRAIN, **more):
    return make_plan(*at_site(name, request, **more))
