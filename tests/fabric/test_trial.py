"""The judging and remembering of trials. tests/e2e/test_fabric.py holds real ones.

NCCL's lines are in the form of its own and aws-ofi-nccl's source; no NCCL has written them here.
"""

import os
from pathlib import Path

import pytest
from plans import SITES, SLINGSHOT, TRAIN, at_site, prepared, slurm

from ezpz.cluster.gpus import NodeGpus
from ezpz.common.errors import EzpzError
from ezpz.fabric import trial
from ezpz.fabric.choice import FabricReport
from ezpz.fabric.logs import FabricProbeRun, ProbeVerdict, judge_probe_run
from ezpz.launch.fabric_trial import FabricChooser, FabricTestNodes
from ezpz.launch.plan import fabric_inputs
from ezpz.launch.request import LaunchRequest

NCCL = "n1:7:9 [0] NCCL INFO "
CXI = f"{NCCL}NET/OFI Selected Provider is cxi (found 2 nics)\n"
PLUGIN = f"{NCCL}Using network AWS Libfabric\n"
SOCKET = f"{NCCL}Using network Socket\n"
CCL = "2026:12:29-02:48:08:27688:[0] |CCL_INFO| "


def judged(log, expected, library="nccl", failure="", ends=2):
    output = f'ezpz-trial {{"library": "{library}"}}\n{log}'
    output += 'ezpz-trial {"bandwidth": 18e9}\n' * ends
    return judge_probe_run(FabricProbeRun(output, failure, False, 2, 2, 31, "today"), expected)


@pytest.mark.parametrize(
    ("library", "log", "expected", "found"),
    [
        ("nccl", CXI + PLUGIN, "cxi", ("cxi", "AWS Libfabric")),
        ("nccl", f"{NCCL}Using network IB\n", "", ("verbs", "IB")),
        ("nccl", f"{NCCL}Using network IBext_v8\n", "verbs", ("verbs", "IBext_v8")),
        ("nccl", f"{NCCL}Using network SPCX\n", "verbs", ("verbs", "SPCX")),
        ("nccl", f"{NCCL}Using network UCX\n", "", ("ucx", "UCX")),
        ("nccl", SOCKET, "any", ("tcp", "Socket")),
        ("xccl", f"{CCL}provider: shm\n{CCL}provider: cxi\n", "cxi", ("cxi", "")),
        ("xccl", "[0] MPI startup(): libfabric provider: verbs;ofi_rxm\n", "verbs", ("verbs", "")),
    ],
)
def test_the_transport_is_read_from_the_librarys_log(library, log, expected, found):
    assert judged(log, expected, library).proof == FabricReport(library, *found, 18e9, 2, "today")


@pytest.mark.parametrize(
    ("log", "expected", "reason"),
    [
        (CXI.replace("cxi", "tcp") + PLUGIN, "cxi", "nccl used tcp, not cxi"),
        (CXI.replace("cxi", "tcp;ofi_rxm") + PLUGIN, "", "nccl used tcp"),
        (CXI + PLUGIN + SOCKET, "cxi", "nccl used tcp, not cxi"),
        (PLUGIN, "", "nccl used aws libfabric"),
        (f"{CCL}FI_PROVIDER: cxi\n", "cxi", "the log of nccl does not show what it used"),
        (
            f"{NCCL}Failed to open libibverbs.so[.1]\n{SOCKET}",
            "verbs",
            "nccl used tcp, not verbs (Failed to open libibverbs.so[.1])",
        ),
        (
            'ezpz-trial {"step": "a broadcast"}\nTimeout (0:00:30)!\n',
            "cxi",
            "it hung in a broadcast, and was ended after 31 s",
        ),
        (CXI + PLUGIN + 'ezpz-trial {"wrong": "a sum"}\n', "cxi", "it gave wrong data in a sum"),
    ],
)
def test_anything_else_is_a_reason(log, expected, reason):
    finding = judged(log, expected)
    assert (finding.proof, finding.reason) == (None, reason)


def test_a_crash_has_the_librarys_first_complaint_and_every_rank_must_end():
    log = "n1:7:9 [0] net.cc:1 NCCL WARN NET/OFI Couldn't open a fabric access domain\n"
    reason = judged(log, "cxi", failure="rank 0 on n1 exited with 1").reason
    assert reason == (
        "it crashed: rank 0 on n1 exited with 1 (NET/OFI Couldn't open a fabric access domain)"
    )
    assert "only 1 of its 2 ranks" in judged(CXI + PLUGIN, "cxi", ends=1).reason


class Machine:
    """Stands in for the attempts of a trial, on Aurora. `faults` are by recipe."""

    def __init__(self, monkeypatch):
        self.faults, self.tried, self.said, self.has_torch = {}, [], [], True
        self.left_out = "mpi-kvs"  # Two recipes are enough for most tests.
        self.libraries = {name: str(Path(name).absolute()) for name in SLINGSHOT}
        for name in SLINGSHOT:
            Path(name).write_text("version 1")
        monkeypatch.setattr(FabricTestNodes, "run_command_in_image", self._find_torch)
        monkeypatch.setattr(FabricTestNodes, "probe", lambda *arguments: self._try(*arguments))

    def _find_torch(self, *_):
        return "" if self.has_torch else "no-torch"

    def _try(self, held, candidate, *_):
        name = candidate.recipe.name if candidate else "tcp"
        self.tried.append(name)
        provider = "cxi" if candidate and name != "image" else "tcp"
        proof = FabricReport("xccl", provider, "", 2e10, len(held.hosts), "today")
        return self.faults.get(name) or ProbeVerdict(proof)

    def launch(self, nodes=2, job="1", request=TRAIN, variables=None, site="aurora", **metadata):
        """Return the recipe in use, and those that were tried for it."""
        hosts = [SITES["aurora"][0][0].replace("s5", f"s{number}") for number in range(nodes)]
        ready = prepared(
            hosts if site else slurm("a,b"),
            request,
            libraries=self.libraries,
            variables={"PBS_JOBID" if site else "SLURM_JOB_ID": job, **(variables or {})},
            metadata={"vendor": "xpu", "lock_sha256": "a", **metadata},
            gpus=NodeGpus("xpu", 12),
        )
        offer = ready.context.fabric
        kept = [one for one in offer.candidates if one.recipe.name != self.left_out]
        ready = ready._replace(
            context=ready.context._replace(fabric=offer._replace(candidates=kept))
        )
        self.tried, self.said = [], []
        chooser = FabricChooser(ready, lambda text, level: self.said.append(f"{level} {text}"))
        fabric = ready.with_fabric_choice(chooser.choose(ready.plan())).plan().fabric
        self.said.append(f"I {fabric.announcement}")
        return fabric.recipe, self.tried


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_a_winner_holds_until_something_that_it_depends_on_changes(machine):
    machine.faults["mpi"] = ProbeVerdict(reason="it crashed")
    assert machine.launch() == ("ofi", ["mpi", "ofi"])
    assert machine.said[1:] == [
        "W Recipe mpi is passed over: it crashed",
        "I Fabric: recipe ofi for Slingshot; xccl over cxi, 20 GB/s on 2 nodes (today).",
    ]
    beside_the_point = {"NCCL_DEBUG": "INFO", "MY_RATE": "0.1"}
    assert machine.launch(job="2", variables=beside_the_point, inputs="new code") == ("ofi", [])
    assert len(machine.said) == 1

    assert machine.launch(lock_sha256="b")[1]
    assert machine.launch(variables={"FI_CXI_RX_MATCH_MODE": "software"})[1]
    assert machine.launch(request=LaunchRequest(["true"], {"CCL_OP_SYNC": "0"}))[1]
    (folder := Path(os.environ["XDG_CONFIG_HOME"], "ezpz/sites")).mkdir(parents=True)
    (folder / "aurora.toml").write_text("[fabric.variables]\nCCL_OP_SYNC = 0")
    assert machine.launch(variables={"XDG_CONFIG_HOME": os.environ["XDG_CONFIG_HOME"]})[1]
    assert not machine.launch()[1]
    Path("libfabric.so.1").write_text("version 2.3")
    assert machine.launch()[1]


def test_a_change_of_nccls_file_of_settings_causes_a_trial(machine):
    (file := Path("nccl.conf").absolute()).write_text("NCCL_ALGO=Ring")
    named = {"NCCL_CONF_FILE": str(file)}
    assert machine.launch(variables=named)[1] and not machine.launch(variables=named)[1]
    file.write_text("NCCL_ALGO=Tree")
    assert machine.launch(variables=named)[1]


def test_a_winner_on_two_nodes_is_tried_again_on_more(machine):
    machine.faults["mpi"] = ProbeVerdict(reason="it crashed")
    machine.launch()
    assert machine.launch(nodes=7) == ("ofi", ["ofi"]) and "on 4 nodes" in machine.said[-1]
    assert machine.launch(nodes=3) == machine.launch(nodes=2) == ("ofi", [])


def test_a_fallback_holds_only_for_its_allocation_and_is_always_said(machine):
    machine.faults = dict.fromkeys(("mpi", "ofi"), ProbeVerdict(reason="it hung"))
    assert machine.launch() == ("tcp", ["mpi", "ofi", "tcp"])
    assert machine.launch() == ("tcp", [])
    assert "W The job will use TCP" in machine.said[0] and "ofi: it hung" in machine.said[0]
    with pytest.raises(EzpzError, match="cannot use Slingshot: mpi: it hung"):
        machine.launch(request=TRAIN._replace(fabric="require"))
    with pytest.raises(EzpzError, match="no recipe passed"):
        machine.launch(job="2", request=TRAIN._replace(fabric="require"))
    machine.faults.clear()
    assert machine.launch(job="3") == ("mpi", ["mpi"])


def test_a_launchers_flake_is_tried_again_and_decides_nothing_for_later_jobs(machine):
    machine.faults["mpi"] = ProbeVerdict(reason="it did not start", is_chance=True)
    assert machine.launch() == ("ofi", ["mpi", "mpi", "ofi"]) and not machine.launch()[1]
    machine.faults.clear()
    assert machine.launch(job="2") == ("mpi", ["mpi"])


def test_an_upgrade_of_what_the_engine_brings_causes_a_trial(machine):
    Path("lab.toml").write_text(f'[fabric]\nname = "Net"\nwatches = ["{Path.cwd()}/*.yaml"]')
    lab = {"EZPZ_SITE": "lab.toml"}
    assert machine.launch(variables=lab)[1] and not machine.launch(variables=lab)[1]
    Path("nccl.yaml").touch()
    assert machine.launch(variables=lab)[1]


def test_only_the_interpreter_that_lacks_torch_goes_without_a_trial(machine):
    machine.has_torch = False
    machine.launch(request=LaunchRequest(["python3.9", "x.py"]), vendor=None)
    with pytest.raises(EzpzError, match="cannot use a fast network"):
        machine.launch(site=None, request=TRAIN._replace(fabric="require"), vendor=None)
    machine.has_torch = True
    assert machine.launch(vendor=None) == ("mpi", ["mpi"])


def test_if_even_tcp_fails_the_job_goes_on_unless_the_data_were_wrong(machine):
    machine.faults = dict.fromkeys(("mpi", "ofi", "tcp"), ProbeVerdict(reason="it hung"))
    assert machine.launch()[0] == "tcp" and machine.said[-1] == "I Fabric: TCP; unproved."
    machine.faults["tcp"] = ProbeVerdict(reason="it gave wrong data", gave_wrong_data=True)
    with pytest.raises(EzpzError, match="even over TCP it gave wrong data"):
        machine.launch(job="2")


def test_a_named_recipe_and_an_image_without_torch_get_no_trial(machine):
    assert machine.launch(request=TRAIN._replace(fabric="ofi")) == ("ofi", [])
    machine.has_torch = False
    assert machine.launch() == ("mpi", [])
    assert machine.said == ["I Fabric: recipe mpi for Slingshot; untried: the image has no torch."]


def test_the_start_through_mpi_is_tried_first_and_never_taken_untried(machine):
    machine.left_out = None
    assert machine.launch() == ("mpi-kvs", ["mpi-kvs"])
    machine.has_torch = False
    assert machine.launch(vendor=None) == ("mpi", [])


def test_nodes_with_no_fast_network_get_one_trial_and_no_warning(machine):
    assert machine.launch(site=None) == ("image", ["image"])
    assert machine.said[-1].startswith("I Fabric: none that ezpz knows; xccl over tcp")
    with pytest.raises(EzpzError, match="cannot use a fast network"):
        machine.launch(site=None, request=TRAIN._replace(fabric="require"))


def test_a_damaged_memory_costs_only_a_trial(machine):
    machine.launch()
    (file,) = Path(os.environ["EZPZ_HOME"]).rglob("*.json")
    file.write_text('{"recipe": "mpi", "proof": {"other": 1}}')
    assert machine.launch() == ("mpi", ["mpi"])


@pytest.mark.parametrize("recipes", [1, 2, 5, 12])
def test_however_many_recipes_hang_the_trial_ends_in_its_time(recipes, monkeypatch):
    clock, given = [0.0], []

    class HangingNodes:
        hosts = ("a", "b")

        def run_command_in_image(self, command, timeout):
            return ""

        def probe(self, candidate, command, seconds):
            given.append(seconds)
            clock[0] += seconds + 2
            return ProbeVerdict(reason="it hung")

    monkeypatch.setattr(trial.time, "monotonic", lambda: clock[0])
    context = fabric_inputs(*at_site("aurora"))
    offer = context.offer._replace(candidates=context.offer.viable[:1] * recipes)
    result = trial.FabricRecipeSelector(context._replace(offer=offer), print).run_trial(
        HangingNodes()
    )
    assert result.recipe == "tcp" and clock[0] <= 180 and len(given) == recipes + 1
    assert recipes > 2 or min(given) >= 25


def test_a_recipe_that_the_nodes_lack_gives_way_to_the_next_unless_it_was_asked_for(machine):
    ready = at_site("aurora")
    chooser = FabricChooser(ready, lambda text, level: machine.said.append(text))
    chooser.rule_out_recipe("mpi-kvs", "no libcxi")
    assert machine.said == ["Recipe mpi-kvs is passed over: no libcxi"]
    assert chooser.choose(ready.plan()).candidate.recipe.name == "mpi"
    with pytest.raises(EzpzError, match="cannot use Slingshot: no libcxi"):
        FabricChooser(at_site("aurora", TRAIN._replace(fabric="ofi")), print).rule_out_recipe(
            "ofi", "no libcxi"
        )
