"""The site file that `ezpz doctor --nodes` prints. tests/e2e/test_fabric.py has real trials."""

import tomllib
from pathlib import Path

import pytest
from plans import at_site, prepared, slurm

from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.sites import choose_site
from ezpz.doctor import launch_checks
from ezpz.fabric.choice import FabricReport
from ezpz.fabric.logs import ProbeVerdict
from ezpz.launch.fabric_trial import FabricTestNodes


@pytest.fixture
def site_file_after_trial(monkeypatch):
    def probe(_, candidate, *__):
        if candidate.recipe.name == "mpi-kvs":
            return ProbeVerdict(reason="it crashed")
        return ProbeVerdict(FabricReport("xccl", "cxi", "", 2e10, 2, "today"))

    monkeypatch.setattr(FabricTestNodes, "run_command_in_image", lambda *_: "")
    monkeypatch.setattr(FabricTestNodes, "probe", probe)
    return lambda launch: list(launch_checks._try_recipes(launch))[-1].message


def test_the_winner_comes_first_in_a_known_sites_file(site_file_after_trial):
    text = site_file_after_trial(at_site("aurora"))
    assert text.splitlines()[0].endswith("/aurora.toml") and "detect" not in tomllib.loads(text)
    Path("aurora.toml").write_text(text)
    recipes = choose_site("aurora.toml", "", {}).fabric.recipes
    tried = [(recipe.name, recipe.has_run) for recipe in recipes]
    assert tried == [("mpi", True), ("mpi-kvs", False), ("ofi", False)]


def test_an_unknown_cluster_gets_a_pattern_for_its_hosts(site_file_after_trial):
    text = site_file_after_trial(prepared(slurm("gpu[01-02]"), gpus=NodeGpus("cuda", 4)))
    site = tomllib.loads(text)
    assert (
        site["detect"]["host"] == r"gpu\d+$" and site["fabric"]["recipes"][0]["provider"] == "cxi"
    )
