"""Judges one fabric recipe's trial, from the output of the probe and the collective library."""

import collections
import json
import re
from typing import NamedTuple

from ezpz.cluster.sites.schema import ANY_PROVIDER
from ezpz.fabric.choice import TCP, FabricReport

_NCCL_NETWORK = re.compile(r"NCCL INFO Using network (.*\S)")
_PLUGINS_PROVIDER = re.compile(r"NET/OFI Selected provider is ([\w;]+)", re.IGNORECASE)
_ONE_CCL_PROVIDER = re.compile(r"(?:\|CCL_INFO\||MPI startup\(\): libfabric) provider: ([\w;]+)")
_COMPLAINT = re.compile(
    r"(?:NCCL WARN |\|CCL_ERROR\| (?:\S+:\d+ )?)(.+)|(OFI \w+\(\) failed.*)"
    r"|(PMI\w* ?\w* (?:returned|failed).*)|(Failed to open libibverbs\S*)|(ERROR: ld\.so: .+)"
)
_WHY_SOCKETS = re.compile(
    r"NCCL INFO (NET/IB : No device found|Failed to initialize NET plugin (?!IB).*"
    r"|NET/Plugin ?: .*(?:load|open).*)"
)
_WATCHDOG = re.compile(r"^(\[rank\d+\]: ?)?Timeout \(\d+:\d\d:[\d.]+\)!", re.MULTILINE)
# NCCL's own, and the plugins of HPC-X and of Google.
_ON_VERBS = ("IB", "SPCX", "gIB")
_LONGEST_COMPLAINT = 160


class FabricProbeRun(NamedTuple):
    """The output and outcome of one run of the script that tests collectives across nodes."""

    output: str
    failure: str
    """How the probe crashed. Empty if it did not."""
    was_killed: bool
    ranks: int
    nodes: int
    seconds: float
    date: str


class ProbeVerdict(NamedTuple):
    """The result of testing one network configuration: its measurements, or why it failed."""

    proof: FabricReport | None = None
    reason: str = ""
    gave_wrong_data: bool = False
    is_chance: bool = False
    """Whether it failed before it touched the fabric, so that another job may fare better."""


def judge_probe_run(run: FabricProbeRun, expected: str) -> ProbeVerdict:
    """Check in a network test's output that collectives were right, on the provider `expected`."""
    reported = collections.defaultdict(list)
    for text in re.findall(r"^ezpz-trial (\{.*\})$", run.output, re.MULTILINE):
        for key, value in json.loads(text).items():
            reported[key].append(value)
    steps, rates = reported["step"], reported["bandwidth"]
    if wrong := reported["wrong"]:
        return ProbeVerdict(reason=f"it gave wrong data in {wrong[0]}", gave_wrong_data=True)
    if run.was_killed or _WATCHDOG.search(run.output):
        where = f"in {steps[-1]}" if steps else "while torch was loading"
        reason = f"it hung {where}, and was ended after {run.seconds:.0f} s"
        return ProbeVerdict(reason=reason, is_chance=not steps)
    if run.failure:
        where = f" in {steps[-1]}" if steps else ""
        cause = f"{run.failure}{_complaint(run.output, run.failure)}"
        return ProbeVerdict(reason=f"it crashed{where}: {cause}")
    if len(rates) != run.ranks:
        return ProbeVerdict(reason=f"only {len(rates)} of its {run.ranks} ranks came to the end")

    library = reported["library"][0]
    transports = _transports(library, run.output)
    if unwanted := sorted({p for p, _ in transports if not _is_as_expected(p, expected)}):
        wanted = f", not {expected}" if expected else ""
        why = " (torch sees no GPU)" if library == "gloo" else _complaint(run.output)
        return ProbeVerdict(reason=f"{library} used {' and '.join(unwanted)}{wanted}{why}")
    if not transports and expected not in (TCP, ANY_PROVIDER):
        return ProbeVerdict(reason=f"the log of {library} does not show what it used")
    provider, network = min(transports, default=(TCP if expected == TCP else "unknown", ""))
    return ProbeVerdict(FabricReport(library, provider, network, min(rates), run.nodes, run.date))


def _transports(library: str, output: str) -> set[tuple[str, str]]:
    """Return every provider that some rank used between nodes, each with NCCL's network."""
    if library == "gloo":  # It logs nothing, and torch's builds of it have nothing else.
        return {(TCP, "")}
    of_ccl = _ONE_CCL_PROVIDER.findall(output)
    transports = {(_main_provider(name), "") for name in of_ccl if name != "shm"}
    selected = {_main_provider(name) for name in _PLUGINS_PROVIDER.findall(output)}
    # A plugin that has selected a provider may still be passed over.
    for network in _NCCL_NETWORK.findall(output):
        if network == "Socket":
            transports.add((TCP, network))
        elif network.startswith(_ON_VERBS):
            transports.add(("verbs", network))
        elif selected:
            transports |= {(provider, network) for provider in selected}
        else:
            transports.add((network.lower(), network))
    return transports


def _main_provider(provider: str) -> str:
    """Return the provider that carries the data, which in "tcp;ofi_rxm" is the first."""
    name = provider.partition(";")[0].lower()
    return TCP if name in ("sockets", "net", "udp") else name


def _is_as_expected(provider: str, expected: str) -> bool:
    if expected == ANY_PROVIDER:
        return True
    if expected:
        return provider == _main_provider(expected)
    return provider != TCP and "libfabric" not in provider and provider != "ofi"


def _complaint(output: str, already_said: str = "") -> str:
    found = _COMPLAINT.search(output) or _WHY_SOCKETS.search(output)
    text = next(filter(None, found.groups())).strip()[:_LONGEST_COMPLAINT] if found else ""
    return f" ({text})" if text not in already_said else ""
