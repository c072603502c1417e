"""Checks that launch the probe: in an image here, or on every node."""

import collections
import json
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.hostlist import brief
from ezpz.common.errors import EzpzError
from ezpz.doctor import Check
from ezpz.doctor.recipes import REMEDY, try_recipes
from ezpz.launch.options import RunOptions
from ezpz.launch.output.unseen import UNSEEN
from ezpz.launch.output.voice import Voice
from ezpz.launch.planning.layout import Counts
from ezpz.launch.planning.plan import Plan
from ezpz.launch.planning.prepare import Prepared, prepare
from ezpz.launch.planning.request import Request
from ezpz.launch.running.attempt import run_attempt
from ezpz.launch.running.start import FabricLacking

_SILENCE_SECONDS = 180
_SLOW_SHARE = 1 / 3
_LEAVE_OUT = "leave it out with --hostfile, and send this report to the site"

Reports = Mapping[str, Mapping[str, Any]]
"""What the probe said, by host."""


def run_trial(request: Request, on_nodes: bool) -> Iterator[Check]:
    name = "nodes" if on_nodes else "image"
    streams: dict[int, list[str]] = collections.defaultdict(list)
    try:
        prepared = _prepare_probe(request, on_nodes)
        if prepared.has_fabric_to_choose and len(prepared.layout.hosts) > 1:
            prepared = yield from try_recipes(prepared)
        voice = Voice(capture=lambda sink, text: streams[sink].append(text))
        while True:
            plan = _plan_probe(prepared)
            voice.say(f"Trying {plan.summary}")
            try:
                outcome = run_attempt(plan, RunOptions(timeout=_SILENCE_SECONDS), voice)
                break
            except FabricLacking as error:
                yield Check("fabric", "warning", f"recipe {plan.fabric.recipe}: {error}", REMEDY)
                prepared = prepared.without_recipe(plan.fabric.recipe, str(error))
    except EzpzError as error:
        yield Check.of(name, " ".join([*"".join(streams[2]).split()[-60:], str(error)]))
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
        if note.startswith(UNSEEN):
            yield Check("variables", "ok", note)
        elif "--fabric" not in note:
            yield Check.of(name, note, "warning")
    if outcome.status:
        remedy = (
            _LEAVE_OUT if outcome.blamed and on_nodes else "run `ezpz test` for the whole error"
        )
        yield Check("all_reduce" if on_nodes else name, "error", str(outcome.failure), remedy)
    elif on_nodes and any("bandwidth" in report for report in reports.values()):
        yield _all_reduce(plan, reports)
    if on_nodes and reports:
        yield from odd_nodes(reports)


def _prepare_probe(request: Request, on_nodes: bool) -> Prepared:
    python = "python3" if request.image else sys.executable
    command = [python, "-c", Path(__file__).with_name("probe.py").read_text()]
    if on_nodes:
        command.append("--connect")
    request = request._replace(
        command=command,
        checks_fabric=True,
        counts=Counts() if on_nodes else Counts(1),
        engine=request.engine if request.image else None,
        only_here=not on_nodes,
    )
    return prepare(request)


def _plan_probe(prepared: Prepared) -> Plan:
    command = [*prepared.request.command, *prepared.plan().fabric.needed]
    return prepared._replace(request=prepared.request._replace(command=command)).plan()


def _contents(plan: Plan, reports: Reports, name: str) -> Iterator[Check]:
    what = plan.container.image.name if plan.container else "the host's Python"
    for report in list(reports.values())[:1]:
        if "no_torch" in report:
            message = f"{what} cannot import torch ({report['no_torch']})"
            yield Check(name, "error", message, "use an image with torch, such as ezpz's")
            return
        facts = ", ".join(f"{key} {value}" for key, value in report["facts"].items())
        if plan.gpus and report["facts"]["GPUs"] == "none":
            remedy = "use a torch that is built for these GPUs and this driver"
            yield Check(name, "error", f"{what} sees no GPU: {facts}", remedy)
        else:
            yield Check(name, "ok", f"{what} runs on {brief(list(reports))}: {facts}")


def _fabric(plan: Plan, reports: Reports, warnings: Sequence[str]) -> Iterator[Check]:
    errors = {
        f"{name} does not load ({error})": None
        for report in reports.values()
        for name, error in report.get("libraries", {}).items()
        if error
    }
    if warnings:
        yield Check("fabric", "warning", warnings[0].partition(" `--fabric")[0], REMEDY)
    elif errors:
        yield Check("fabric", "error", "; ".join(errors), REMEDY)
    elif plan.fabric.needed and reports and not plan.fabric.proof:
        loaded = f"{', '.join(plan.fabric.needed)} load, and only --nodes shows that they work"
        yield Check("fabric", "ok", f"recipe {plan.fabric.recipe}: {loaded}")


def _all_reduce(plan: Plan, reports: Reports) -> Check:
    if wrong := [host for host, report in reports.items() if not report["is_right"]]:
        return Check("all_reduce", "error", f"the sum was wrong on {brief(wrong)}", _LEAVE_OUT)
    first = next(iter(reports.values()))
    message = f"{plan.layout.ranks} ranks, {_rate(first['bandwidth'])}, {first['transport']}"
    is_meant_to_be_fast = plan.fabric.name and plan.gpus and not plan.fabric.proof
    if is_meant_to_be_fast and first["transport"].endswith("TCP"):
        remedy = "run with --fabric require and NCCL_DEBUG=INFO or CCL_LOG_LEVEL=info to see why"
        return Check("all_reduce", "warning", f"{message}, not {plan.fabric.name}", remedy)
    return Check("all_reduce", "ok", message)


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.3g} GB/s"


def odd_nodes(reports: Reports) -> Iterator[Check]:
    findings = []
    hosts_by_fact: dict[str, dict[object, list[str]]] = collections.defaultdict(dict)
    for host, report in reports.items():
        facts = report.get("facts", {"torch": "none"})
        for key, value in (facts | {k: report[k] for k in {"transport"} & report.keys()}).items():
            hosts_by_fact[key].setdefault(value, []).append(host)
    for key, groups in hosts_by_fact.items():
        usual = max(groups, key=lambda value: len(groups[value]))
        findings += [
            f"{brief(hosts)}: {key} {value}, where the others have {usual}"
            for value, hosts in groups.items()
            if value != usual
        ]
    if links := {host: report["link"] for host, report in reports.items() if "link" in report}:
        typical = statistics.median(links.values())
        if slow := [host for host, rate in links.items() if rate < _SLOW_SHARE * typical]:
            rate = min(links.values())
            findings.append(f"{brief(slow)}: {_rate(rate)}, where the others have {_rate(typical)}")
    for finding in findings:
        yield Check("odd_node", "warning", finding, _LEAVE_OUT)
    if not findings and len(reports) > 1:
        yield Check("odd_node", "ok", f"all {len(reports)} nodes are alike")
