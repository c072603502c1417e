"""The checks of `ezpz doctor` that launch a probe: in an image here, or on every node."""

import collections
import dataclasses
import json
import re
import statistics
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.sites import is_built_in_site, user_sites_folder
from ezpz.cluster.sites.schema import ANY_PROVIDER, FabricRecipe, SiteDetection, SiteFabric
from ezpz.cluster.sites.to_toml import sections_to_toml
from ezpz.common.errors import EzpzError
from ezpz.common.output import print_log_line
from ezpz.doctor import DoctorCheck as Check
from ezpz.fabric.choice import TCP, FabricReport
from ezpz.fabric.trial import FabricRecipeSelector
from ezpz.launch.attempt import LaunchAttempt
from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import FabricLibrariesMissing
from ezpz.launch.fabric_trial import FabricTestNodes
from ezpz.launch.plan import DROPPED_VARIABLES_PREFIX, LaunchPlan, fabric_inputs
from ezpz.launch.prepare import PreparedLaunch, prepare_launch
from ezpz.launch.request import LaunchRequest, RankCounts, RunOptions

_MEND_FABRIC = "correct [fabric] in a site file of your own; see `ezpz site show`"
SITE_FILE = "site_file"
"""The name of the check whose message is a whole site file."""
_LEAVE_OUT = "leave it out with --hostfile, and send this report to the site"

_Reports = Mapping[str, Mapping[str, Any]]
"""What the probe said, by host."""


def check_with_test_launch(
    request: LaunchRequest, on_nodes: bool, env: Mapping[str, str]
) -> Iterator[Check]:
    """Launch a script that checks torch and GPUs in the image. `on_nodes` tests the network too."""
    name = "nodes" if on_nodes else "image"
    streams: dict[int, list[str]] = collections.defaultdict(list)
    python = "python3" if request.image else sys.executable
    command = [python, "-c", Path(__file__).with_name("probe.py").read_text()]
    request = request._replace(
        command=[*command, "--connect"] if on_nodes else command,
        always_sets_up_fabric=True,
        counts=RankCounts() if on_nodes else RankCounts(1),
        engine=request.engine if request.image else None,
        ignores_job=not on_nodes,
    )
    try:
        prepared = prepare_launch(request, env)
        if prepared.has_fabric_to_choose and len(prepared.layout.hosts) > 1:
            prepared = yield from _try_recipes(prepared)
        log = LaunchLog(capture=lambda sink, text: streams[sink].append(text))
        while True:
            command = [*request.command, *prepared.plan().fabric.needed]
            plan = prepared._replace(request=prepared.request._replace(command=command)).plan()
            log.say(f"Trying {plan.summary}")
            try:
                outcome = LaunchAttempt(plan, RunOptions(timeout=180), log, None).run()
                break
            except FabricLibrariesMissing as error:
                message = f"recipe {plan.fabric.recipe}: {error}"
                yield Check("fabric", "warning", message, _MEND_FABRIC)
                prepared = prepared.without_fabric_recipe(plan.fabric.recipe, str(error))
    except EzpzError as error:
        yield Check.from_error(name, " ".join([*"".join(streams[2]).split()[-60:], str(error)]))
        return
    if outcome.signal:
        raise SystemExit(128 + outcome.signal)

    reports: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for line in "".join(streams[1]).splitlines():
        if line.startswith("ezpz-doctor "):
            report = json.loads(line.partition(" ")[2])
            reports[plan.layout.hosts[report["node"]]] |= report
    reports = {host: reports[host] for host in plan.layout.hosts if host in reports}
    notes = [note.strip() for note in (*plan.notes, *streams[0])]
    if reports:
        yield _torch_and_gpus(plan, reports, name)
    yield from _fabric(plan, reports, [note for note in notes if "--fabric" in note])
    for note in notes:
        if note.startswith(DROPPED_VARIABLES_PREFIX):
            yield Check("variables", "ok", note)
        elif "--fabric" not in note:
            yield Check.from_error(name, note, "warning")
    if outcome.status:
        has_culprit = outcome.blamed and on_nodes
        remedy = _LEAVE_OUT if has_culprit else "run `ezpz test` for the whole error"
        yield Check("all_reduce" if on_nodes else name, "error", str(outcome.failure), remedy)
    elif on_nodes and any("bandwidth" in report for report in reports.values()):
        yield _all_reduce(plan, reports)
    if on_nodes and reports:
        yield from check_nodes_alike(reports)


def _try_recipes(prepared: PreparedLaunch) -> Generator[Check, None, PreparedLaunch]:
    """Run the fabric's trial afresh, and return `prepared` with the winner chosen."""
    selector = FabricRecipeSelector(fabric_inputs(*prepared), print_log_line)
    nodes = FabricTestNodes(prepared, prepared.plan(), print_log_line)
    result = selector.run_trial(nodes, afresh=True)
    choice, offer = selector.choice_from_trial(result), prepared.context.fabric
    for reason in result.reasons:
        yield Check("recipe", "warning", reason)
    if not result.recipe:
        yield Check("fabric", "warning", "untried, since the image has no torch")
        return prepared
    if not result.proof:
        yield Check("fabric", "error", "not even TCP passed the trial", "see the lines above")
    elif result.recipe == TCP:
        message = f"jobs will use TCP, not {offer.name or 'a fast network'}: {result.proof}"
        yield Check("fabric", "warning", message, _MEND_FABRIC)
    else:
        network = offer.name or "no fast network that ezpz knows"
        yield Check("fabric", "ok", f"{network}, recipe {result.recipe}: {result.proof}")
    proof = result.proof if choice.candidate else None
    yield Check(SITE_FILE, "ok", _site_file(prepared, result.recipe, proof))
    return prepared.with_fabric_choice(choice)


def _site_file(prepared: PreparedLaunch, winner: str, proof: FabricReport | None) -> str:
    """Return a site file with the recipes that were tried, the winner first."""
    site, offer = prepared.context.allocation.site, prepared.context.fabric
    recipes: list[FabricRecipe] = []
    for recipe in (candidate.recipe for candidate in offer.candidates):
        if proof and recipe.name == winner:
            source = f"{recipe.source.rstrip('.')}. Passed `ezpz doctor`: {proof}".lstrip(". ")
            is_open = recipe.provider in ("", ANY_PROVIDER)
            provider = proof.provider if is_open and proof.is_fast else recipe.provider
            proved = dataclasses.replace(recipe, source=source, has_run=True, provider=provider)
            recipes.insert(0, proved)
        else:
            recipes.append(recipe)
    described = site.fabric if site else SiteFabric()
    fabric = dataclasses.replace(described, name=offer.name, recipes=recipes)

    folder, detect = user_sites_folder(prepared.context.env), SiteDetection()
    heading = f"Save as {folder / (site.key if site else 'cluster')}.toml"
    if not site:
        detect.host = r"\d+".join(map(re.escape, re.split(r"\d+", prepared.layout.hosts[0]))) + "$"
    elif not is_built_in_site(site):
        heading = f"In {site.files[-1]}, in place of its [fabric] tables"
    return f"# {heading}\n\n{sections_to_toml(detect=detect, fabric=fabric)}"


def _torch_and_gpus(plan: LaunchPlan, reports: _Reports, name: str) -> Check:
    what = plan.container.image.name if plan.container else "the host's Python"
    report = next(iter(reports.values()))
    if "no_torch" in report:
        message = f"{what} cannot import torch ({report['no_torch']})"
        return Check(name, "error", message, "use an image with torch, such as ezpz's")
    facts = ", ".join(f"{key} {value}" for key, value in report["facts"].items())
    if plan.gpus and report["facts"]["GPUs"] == "none":
        remedy = "use a torch that is built for these GPUs and this driver"
        return Check(name, "error", f"{what} sees no GPU: {facts}", remedy)
    return Check(name, "ok", f"{what} runs on {abbreviate_hosts(list(reports))}: {facts}")


def _fabric(plan: LaunchPlan, reports: _Reports, warnings: Sequence[str]) -> Iterator[Check]:
    results = (pair for one in reports.values() for pair in one.get("libraries", {}).items())
    errors = dict.fromkeys(f"{name} does not load ({error})" for name, error in results if error)
    if warnings:
        yield Check("fabric", "warning", warnings[0].partition(" `--fabric")[0], _MEND_FABRIC)
    elif errors:
        yield Check("fabric", "error", "; ".join(errors), _MEND_FABRIC)
    elif plan.fabric.needed and reports and not plan.fabric.proof:
        loaded = f"{', '.join(plan.fabric.needed)} load, and only --nodes shows that they work"
        yield Check("fabric", "ok", f"recipe {plan.fabric.recipe}: {loaded}")


def _all_reduce(plan: LaunchPlan, reports: _Reports) -> Check:
    if wrong := [host for host, report in reports.items() if not report["is_right"]]:
        message = f"the sum was wrong on {abbreviate_hosts(wrong)}"
        return Check("all_reduce", "error", message, _LEAVE_OUT)
    first = next(iter(reports.values()))
    message = f"{plan.layout.ranks} ranks, {_rate(first['bandwidth'])}, {first['transport']}"
    is_meant_to_be_fast = plan.fabric.name and plan.gpus and not plan.fabric.proof
    if is_meant_to_be_fast and first["transport"].endswith("TCP"):
        remedy = "run with --fabric require and NCCL_DEBUG=INFO or CCL_LOG_LEVEL=info to see why"
        return Check("all_reduce", "warning", f"{message}, not {plan.fabric.name}", remedy)
    return Check("all_reduce", "ok", message)


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.3g} GB/s"


def check_nodes_alike(reports: _Reports) -> Iterator[Check]:
    """Warn of each node whose software, GPUs or link speed differs from most of the others'."""
    findings = []
    hosts_by_fact: dict[str, dict[object, list[str]]] = collections.defaultdict(dict)
    for host, report in reports.items():
        facts = dict(report.get("facts", {"torch": "none"}))
        if "transport" in report:
            facts["transport"] = report["transport"]
        for key, value in facts.items():
            hosts_by_fact[key].setdefault(value, []).append(host)
    for key, groups in hosts_by_fact.items():
        usual = max(groups, key=lambda value: len(groups[value]))
        findings += [
            f"{abbreviate_hosts(hosts)}: {key} {value}, where the others have {usual}"
            for value, hosts in groups.items()
            if value != usual
        ]
    if links := {host: report["link"] for host, report in reports.items() if "link" in report}:
        typical = statistics.median(links.values())
        if slow := [host for host, rate in links.items() if rate < typical / 3]:
            rates = f"{_rate(min(links.values()))}, where the others have {_rate(typical)}"
            findings.append(f"{abbreviate_hosts(slow)}: {rates}")
    for finding in findings:
        yield Check("odd_node", "warning", finding, _LEAVE_OUT)
    if not findings and len(reports) > 1:
        yield Check("odd_node", "ok", f"all {len(reports)} nodes are alike")
