"""Refuses, at submission, a launch that would otherwise fail after hours in the queue."""

from collections.abc import Mapping, Sequence
from typing import Any

from ezpz.cluster.allocation import LAUNCHER_NAMES, Allocation
from ezpz.cluster.cpu_binding import parse_cpu_binding
from ezpz.cluster.gpus import VENDOR_NAMES
from ezpz.common.arguments import means_project_image
from ezpz.common.errors import UsageError, did_you_mean
from ezpz.engines import engine_class, engine_names
from ezpz.fabric.choice import check_recipe_name
from ezpz.fabric.default_recipes import DEFAULT_RECIPE_NAMES, USER_RECIPE
from ezpz.launch.plan import refuse_per_node_training
from ezpz.launch.prepare import find_launcher_in_script
from ezpz.launch.request import LaunchRequest, RankCounts
from ezpz.launch.resources import choose_layout
from ezpz.store import Store
from ezpz.submit.submission import Submission


def check_submitted_launch(
    job: Submission, given: Mapping[str, Any], counts: RankCounts, launcher_flags: Sequence[str]
) -> None:
    """Raise if a job's launch cannot work. `given` has the parsed options of `ezpz launch`."""
    site, nodes, command = job.site, job.effective_request.nodes, job.command
    if given["launcher"] in (None, job.scheduler.launcher_name):
        job.scheduler.check_launcher_flags(launcher_flags)
    recipes = [recipe.name for recipe in site.fabric.recipes] if site else []
    check_recipe_name(given["fabric"], [USER_RECIPE, *(recipes or DEFAULT_RECIPE_NAMES)])
    parse_cpu_binding(given["cpu_bind"] or "none")
    known = {"launcher": LAUNCHER_NAMES, "engine": engine_names(), "gpu": (*VENDOR_NAMES, "none")}
    for name, choices in known.items():
        if (value := given[name]) and value not in choices:
            raise UsageError(f"unknown --{name} {value}; {did_you_mean(value, choices)}")
    is_layout_known = counts.per_node or counts.nodes or not counts.fills_nodes
    if nodes and is_layout_known and not given["hostfile"]:
        hosts = {f"node{number + 1}": 1 for number in range(min(nodes, 100_000))}
        layout = choose_layout(Allocation(hosts, "any"), counts, {})
        request = LaunchRequest(command, once_per_node=given["once_per_node"])
        nested = request.nested_launcher(find_launcher_in_script(command))
        refuse_per_node_training(None if given["independent"] else nested, len(layout.hosts))
    image = given["image"]
    if image and image != "ezpz" and not means_project_image(image):
        engine = given["engine"] or job.env.get("EZPZ_ENGINE") or (site and site.container.engine)
        may_be_pulled = "://" in image or (engine and engine_class(engine).has_store)
        if not may_be_pulled or image.startswith("ezpz:") or image.endswith(".sif"):
            Store().resolve(image)
    if job.max_jobs and given["claim"]:
        raise UsageError("--claim is for launches that share a job; drop it")
