"""ezpz.toml and its lock. Locking asks the package index."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from locking import ezpz, refusal, use_local_index
from support import EZPZ, ROOT, run
from wheels import make_wheel

from ezpz.cluster.gpus import NodeGpus
from ezpz.cluster.sites import choose_site
from ezpz.images.recipe import RUNTIME_LOCK, known_vendors, load_recipe, parse_pins
from ezpz.images.toolkits import match_torch_to_site
from ezpz.project.config import find_project
from ezpz.project.lock import hash_lock_inputs, read_lock, recipe_for_locked_torch
from ezpz.project.tools import collect_requirements
from ezpz.project.uv import UvRunner


@pytest.fixture
def local_index(sandbox, monkeypatch):
    use_local_index(monkeypatch)


def write(text):
    Path("ezpz.toml").write_text(f'name = "paper"\nvendor = "cpu"\n{text}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('pakages = ["a"]', "unknown key pakages; did you mean packages?"),
        ('packages = "einops"', "a list of texts"),
        ("torch = 2.9", "text in quotes"),
        ('torch = "2.9"', "a whole version"),
        ('system = ["git; id"]', "Debian's names"),
        ('packages = ["--index-url=x"]', "cannot hold"),
        ('requirements = "lost.txt"', "cannot read lost.txt"),
        ("pyproject = true", "describes a package"),
        ("packages = [einops]", "is not TOML"),
    ],
)
def test_bad_files(text, message):
    write(text)
    line = refusal("lock")
    assert "ezpz.toml" in line and message in line


def test_every_source_of_requirements_and_files_as_people_save_them(monkeypatch):
    Path("ezpz.toml").write_bytes(
        b'\xef\xbb\xbfvendor = "cuda"\r\npackages = ["a"]\r\nrequirements = "r.txt"\r\n'
        b'extras = ["plot"]\r\n'
    )
    Path("r.txt").write_bytes(b"# mine\r\nb>=1  # why\r\n\r\n-r more.txt\r\n")
    Path("more.txt").write_text("c==2 \\\n  --hash=sha256:00\n-r r.txt")
    Path("pyproject.toml").write_text(
        '[project]\ndependencies = ["d"]\n'
        '[project.optional-dependencies]\nplot = ["e"]\ndev = ["f"]'
    )
    Path("src").mkdir()
    monkeypatch.chdir("src")
    assert {*collect_requirements(find_project(), UvRunner(Path.cwd(), os.environ)).packages} == {
        "a",
        "b>=1",
        "c==2",
        "d",
        "e",
    }


def test_a_chosen_torch_keeps_the_vendors_build():
    assert load_recipe("xpu", "2.9.1").torch == "2.9.1+xpu"
    older = load_recipe("cuda", "2.9.1+cu126")
    assert older.torch_index.endswith("/whl/cu126") and not older.torch_lock
    assert parse_pins(load_recipe("cuda").torch_lock)["torch"].hashes
    assert known_vendors() == ["cpu", "cuda", "rocm", "xpu"]


@pytest.mark.parametrize(
    ("vendor", "site", "driver", "torch"),
    [
        ("xpu", "sunspot", None, "2.14.1+xpu"),
        ("rocm", "frontier", None, "2.10.0+rocm7.1"),
        ("cuda", "polaris", "580.65", "2.13.0+cu126"),
        ("cuda", "perlmutter", "570.1", "2.13.0+cu126"),
        ("cuda", "none", "535.54.03", "2.13.0+cu126"),
        ("cuda", "perlmutter", "580.65", None),
        ("cpu", "polaris", "535.54", None),
    ],
)
def test_the_torch_matches_the_site_and_the_driver(vendor, site, driver, torch):
    match = match_torch_to_site(vendor, choose_site(site, "", {}), NodeGpus("cuda", driver=driver))
    assert (match and match.torch) == torch
    # Its hashes cannot be had here, so the first build must find them.
    assert not match or not load_recipe(vendor, match.torch).torch_lock


@pytest.mark.slow
@pytest.mark.usefixtures("local_index")
def test_a_first_lock_takes_the_sites_torch_and_later_ones_keep_theirs():
    def locked(*words):
        ezpz("lock", *words)
        return re.search(r"# torch: (.*)", Path("ezpz.lock").read_text())[1]

    Path("ezpz.toml").write_text('vendor = "cuda"')
    assert locked("--site", "polaris") == locked("--upgrade") == "2.13.0+cu126"
    Path("ezpz.toml").write_text('vendor = "cuda"\ntorch = "2.13.0"')
    assert locked("--site", "polaris") == "2.13.0"
    Path("ezpz.toml").write_text('vendor = "cpu"')
    assert locked() == load_recipe("cpu").torch
    assert "no whole version" in refusal("image", "build", "cpu", "--torch", "2.9", status=2)


def test_the_hashes_in_existing_locks_of_every_format_still_match():
    def hashes(config):
        Path("ezpz.toml").write_text(f'name = "lab"\n{config}')
        return [hash_lock_inputs(find_project(), number, [])[:12] for number in (1, 2, 3)]

    Path("r.txt").write_text("--pre\n-f wheels\nd==1\n")
    config = 'vendor = "cpu"\npackages = ["b", "a"]\nrequirements = "r.txt"\ncompile = ["c"]'
    assert hashes(config) == ["57e4ee7d4508", "fb682433ef04", "55df7a970757"]
    Path("pyproject.toml").write_text(
        '[project]\nname = "lab"\ndependencies = ["a"]\noptional-dependencies.x = ["b"]\n[tool.uv]'
    )
    config = 'vendor = "cuda"\nextras = ["x"]'
    assert hashes(config) == ["10bdc6e4da28", "6c1358dc0da9", "ef765f857552"]


def test_a_lock_of_format_1_opens():
    Path("ezpz.toml").write_text('name = "paper"\nvendor = "cpu"\npackages = ["einops"]')
    shutil.copy(Path(__file__).with_name("lock-format-1.txt"), "ezpz.lock")
    lock = read_lock(project := find_project())
    assert lock.pins["einops"].requirement == "einops==0.8.1" and lock.built == {
        "g++": "4:12.2.0-3"
    }
    assert recipe_for_locked_torch(project, lock).torch == "2.12.0+cpu"


@pytest.mark.slow
def test_a_lock_is_exact_stable_and_free_of_this_machine(tmp_path):
    os.environ["PIP_FIND_LINKS"] = str(tmp_path / "index")
    make_wheel("index", "ezpz_test_helper", "1.0")
    make_wheel("local", "mine", "0.1", ["ezpz_test_helper", "torch>=2", "ezpz"])
    write('packages = ["./local/mine-0.1-py3-none-any.whl", "einops", "ezpz"]')
    assert "run `ezpz lock`" in refusal("image", "build")
    ezpz("lock")
    pins = parse_pins(text := Path("ezpz.lock").read_text())
    assert pins["mine"].requirement == "mine @ file:local/mine-0.1-py3-none-any.whl"
    assert re.fullmatch(r"einops==[\d.]+", pins["einops"].requirement)
    assert all(pin.hashes for pin in pins.values()) and not {"torch", "ezpz"} & pins.keys()
    assert "://" not in text and str(tmp_path) not in text
    runtime = parse_pins(RUNTIME_LOCK.read_text())
    assert all(pins[name].requirement == pin.requirement for name, pin in runtime.items())

    make_wheel("index", "ezpz_test_helper", "2.0")
    assert "is up to date" in run(EZPZ, "lock").stdout
    ezpz("lock", "--upgrade")
    assert "ezpz-test-helper==2.0" in Path("ezpz.lock").read_text()

    assert "which --torch cannot change" in refusal("image", "build", "--torch", "2.9.1")
    make_wheel("local", "mine", "0.1", code="tampered = True")
    assert "not the lock's" in refusal("image", "build")
    write('packages = ["einops"]')
    assert "is out of date" in refusal("image", "build")


@pytest.mark.slow
@pytest.mark.parametrize("vendor", ["cpu", "cuda", "rocm", "xpu"])
@pytest.mark.usefixtures("local_index")
def test_nothing_may_replace_the_vendors_torch(vendor):
    make_wheel(".", "old", "1", ["torch<2"])
    Path("ezpz.toml").write_text(f'vendor = "{vendor}"\npackages = ["./old-1-py3-none-any.whl"]')
    assert f"would replace the image's torch {load_recipe(vendor).torch}" in refusal("lock")
    assert not Path("ezpz.lock").exists()


def test_a_login_node_with_no_engine_is_told_how_to_build_in_a_job(tmp_path):
    # Outside the venv, where ezpz would find its Apptainer.
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    env = {
        "PATH": tmp_path,
        "PYTHONPATH": ":".join([str(ROOT), *sys.path]),
        "EZPZ_SITE": "frontier",
    }
    error = run("bare/bin/python", "-m", "ezpz", "image", "build", "rocm", env=env, status=1).stderr
    submit = shlex.split(error.partition("use a compute node: ezpz ")[2])
    script = run(EZPZ, submit[0], "--dry-run", *submit[1:], env={"EZPZ_SITE": "frontier"}).stdout
    assert "#SBATCH -C nvme" in script and script.endswith("python -m ezpz image build rocm\n")
