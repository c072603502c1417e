"""Checks that launch the probe: in an image here, or on every node."""

import collections
import dataclasses
import json
import os
import re
import statistics
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.sites import is_built_in_site, user_sites_folder
from ezpz.cluster.sites.schema import ANY_PROVIDER, FabricRecipe, SiteDetection, SiteFabric
from ezpz.cluster.sites.to_toml import fabric_lines, table_lines
from ezpz.common.errors import EzpzError
from ezpz.common.output import print_log_line
from ezpz.doctor import DoctorCheck
from ezpz.fabric.choice import TCP, FabricProof
from ezpz.launch.attempt import run_attempt
from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import FabricLibrariesMissing
from ezpz.launch.fabric_trial import FabricChooser
from ezpz.launch.plan import DROPPED_VARIABLES_PREFIX, LaunchPlan
from ezpz.launch.prepare import PreparedLaunch, prepare_launch
from ezpz.launch.request import LaunchRequest, RankCounts, RunOptions

# MERGED ezpz.doctor.recipes
# Holds the fabric's trial afresh, and writes down its winner as a site file.

REMEDY = "correct [fabric] in a site file of your own; see `ezpz site show`"
SITE_FILE = "site_file"


def try_recipes(prepared: PreparedLaunch) -> Generator[DoctorCheck, None, PreparedLaunch]:
    """Return `prepared` with the winner chosen."""
    chooser = FabricChooser(prepared, print_log_line)
    result = chooser.hold_trial(prepared.plan(), from_the_top=True)
    choice, offer = chooser.choice_of(result), prepared.here.fabric
    for reason in result.reasons:
        yield DoctorCheck("recipe", "warning", reason)
    if not result.recipe:
        yield DoctorCheck("fabric", "warning", "untried, since the image has no torch")
        return prepared
    if not result.proof:
        yield DoctorCheck("fabric", "error", "not even TCP passed the trial", "see the lines above")
    elif result.recipe == TCP:
        message = f"jobs will use TCP, not {offer.name or 'a fast network'}: {result.proof}"
        yield DoctorCheck("fabric", "warning", message, REMEDY)
    else:
        network = offer.name or "no fast network that ezpz knows"
        yield DoctorCheck("fabric", "ok", f"{network}, recipe {result.recipe}: {result.proof}")
    proof = result.proof if choice.candidate else None
    yield DoctorCheck(SITE_FILE, "ok", site_file(prepared, result.recipe, proof))
    return prepared.with_fabric_choice(choice)


def site_file(prepared: PreparedLaunch, winner: str, proof: FabricProof | None) -> str:
    """Return the recipes as they were tried, with the winner first."""
    site, offer = prepared.here.allocation.site, prepared.here.fabric
    recipes: list[FabricRecipe] = []
    for recipe in (candidate.recipe for candidate in offer.candidates):
        if proof and recipe.name == winner:
            source = f"{recipe.source.rstrip('.')}. Passed `ezpz doctor`: {proof}".lstrip(". ")
            is_open = recipe.provider in ("", ANY_PROVIDER)
            is_fast = proof.provider not in (TCP, "unknown")
            provider = proof.provider if is_open and is_fast else recipe.provider
            proved = dataclasses.replace(recipe, source=source, has_run=True, provider=provider)
            recipes.insert(0, proved)
        else:
            recipes.append(recipe)
    fabric = dataclasses.replace(
        site.fabric if site else SiteFabric(), name=offer.name, recipes=recipes
    )

    if site and not is_built_in_site(site):
        lines = [f"# In {site.files[-1]}, in place of its [fabric] tables"]
    elif site:
        lines = [f"# Save as {user_sites_folder(os.environ) / site.key}.toml"]
    else:
        first = prepared.layout.hosts[0]
        hosts = r"\d+".join(map(re.escape, re.split(r"\d+", first))) + "$"
        lines = [f"# Save as {user_sites_folder(os.environ) / 'cluster.toml'}"]
        lines += table_lines("[detect]", SiteDetection(host=hosts))
    return "\n".join([*lines, *fabric_lines(fabric)])


# MERGED ezpz.doctor.trial
# Checks that launch the probe: in an image here, or on every node.

_SILENCE_SECONDS = 180
_SLOW_SHARE = 1 / 3
_LEAVE_OUT = "leave it out with --hostfile, and send this report to the site"

Reports = Mapping[str, Mapping[str, Any]]
"""What the probe said, by host."""


def check_by_launching(request: LaunchRequest, on_nodes: bool) -> Iterator[DoctorCheck]:
    name = "nodes" if on_nodes else "image"
    streams: dict[int, list[str]] = collections.defaultdict(list)
    try:
        prepared = _prepare_probe(request, on_nodes)
        if prepared.has_fabric_to_choose and len(prepared.layout.hosts) > 1:
            prepared = yield from try_recipes(prepared)
        voice = LaunchLog(capture=lambda sink, text: streams[sink].append(text))
        while True:
            plan = _plan_probe(prepared)
            voice.say(f"Trying {plan.summary}")
            try:
                outcome = run_attempt(plan, RunOptions(timeout=_SILENCE_SECONDS), voice)
                break
            except FabricLibrariesMissing as error:
                yield DoctorCheck(
                    "fabric", "warning", f"recipe {plan.fabric.recipe}: {error}", REMEDY
                )
                prepared = prepared.without_recipe(plan.fabric.recipe, str(error))
    except EzpzError as error:
        yield DoctorCheck.of(name, " ".join([*"".join(streams[2]).split()[-60:], str(error)]))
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
    yield from _contents(plan, reports, name)
    yield from _fabric(plan, reports, [note for note in notes if "--fabric" in note])
    for note in notes:
        if note.startswith(DROPPED_VARIABLES_PREFIX):
            yield DoctorCheck("variables", "ok", note)
        elif "--fabric" not in note:
            yield DoctorCheck.of(name, note, "warning")
    if outcome.status:
        remedy = (
            _LEAVE_OUT if outcome.blamed and on_nodes else "run `ezpz test` for the whole error"
        )
        yield DoctorCheck("all_reduce" if on_nodes else name, "error", str(outcome.failure), remedy)
    elif on_nodes and any("bandwidth" in report for report in reports.values()):
        yield _all_reduce(plan, reports)
    if on_nodes and reports:
        yield from find_outlier_nodes(reports)


def _prepare_probe(request: LaunchRequest, on_nodes: bool) -> PreparedLaunch:
    python = "python3" if request.image else sys.executable
    command = [python, "-c", Path(__file__).with_name("probe.py").read_text()]
    if on_nodes:
        command.append("--connect")
    request = request._replace(
        command=command,
        always_sets_up_fabric=True,
        counts=RankCounts() if on_nodes else RankCounts(1),
        engine=request.engine if request.image else None,
        ignores_job=not on_nodes,
    )
    return prepare_launch(request)


def _plan_probe(prepared: PreparedLaunch) -> LaunchPlan:
    command = [*prepared.request.command, *prepared.plan().fabric.needed]
    return prepared._replace(request=prepared.request._replace(command=command)).plan()


def _contents(plan: LaunchPlan, reports: Reports, name: str) -> Iterator[DoctorCheck]:
    what = plan.container.image.name if plan.container else "the host's Python"
    for report in list(reports.values())[:1]:
        if "no_torch" in report:
            message = f"{what} cannot import torch ({report['no_torch']})"
            yield DoctorCheck(name, "error", message, "use an image with torch, such as ezpz's")
            return
        facts = ", ".join(f"{key} {value}" for key, value in report["facts"].items())
        if plan.gpus and report["facts"]["GPUs"] == "none":
            remedy = "use a torch that is built for these GPUs and this driver"
            yield DoctorCheck(name, "error", f"{what} sees no GPU: {facts}", remedy)
        else:
            yield DoctorCheck(
                name, "ok", f"{what} runs on {abbreviate_hosts(list(reports))}: {facts}"
            )


def _fabric(plan: LaunchPlan, reports: Reports, warnings: Sequence[str]) -> Iterator[DoctorCheck]:
    errors = {
        f"{name} does not load ({error})": None
        for report in reports.values()
        for name, error in report.get("libraries", {}).items()
        if error
    }
    if warnings:
        yield DoctorCheck("fabric", "warning", warnings[0].partition(" `--fabric")[0], REMEDY)
    elif errors:
        yield DoctorCheck("fabric", "error", "; ".join(errors), REMEDY)
    elif plan.fabric.needed and reports and not plan.fabric.proof:
        loaded = f"{', '.join(plan.fabric.needed)} load, and only --nodes shows that they work"
        yield DoctorCheck("fabric", "ok", f"recipe {plan.fabric.recipe}: {loaded}")


def _all_reduce(plan: LaunchPlan, reports: Reports) -> DoctorCheck:
    if wrong := [host for host, report in reports.items() if not report["is_right"]]:
        return DoctorCheck(
            "all_reduce", "error", f"the sum was wrong on {abbreviate_hosts(wrong)}", _LEAVE_OUT
        )
    first = next(iter(reports.values()))
    message = f"{plan.layout.ranks} ranks, {_rate(first['bandwidth'])}, {first['transport']}"
    is_meant_to_be_fast = plan.fabric.name and plan.gpus and not plan.fabric.proof
    if is_meant_to_be_fast and first["transport"].endswith("TCP"):
        remedy = "run with --fabric require and NCCL_DEBUG=INFO or CCL_LOG_LEVEL=info to see why"
        return DoctorCheck("all_reduce", "warning", f"{message}, not {plan.fabric.name}", remedy)
    return DoctorCheck("all_reduce", "ok", message)


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.3g} GB/s"


def find_outlier_nodes(reports: Reports) -> Iterator[DoctorCheck]:
    findings = []
    hosts_by_fact: dict[str, dict[object, list[str]]] = collections.defaultdict(dict)
    for host, report in reports.items():
        facts = report.get("facts", {"torch": "none"})
        for key, value in (facts | {k: report[k] for k in {"transport"} & report.keys()}).items():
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
        if slow := [host for host, rate in links.items() if rate < _SLOW_SHARE * typical]:
            rate = min(links.values())
            findings.append(
                f"{abbreviate_hosts(slow)}: {_rate(rate)}, where the others have {_rate(typical)}"
            )
    for finding in findings:
        yield DoctorCheck("odd_node", "warning", finding, _LEAVE_OUT)
    if not findings and len(reports) > 1:
        yield DoctorCheck("odd_node", "ok", f"all {len(reports)} nodes are alike")
