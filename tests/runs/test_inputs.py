"""What a record knows of a run's inputs, and what a rerun says of them."""

import json
import os
import sys
from pathlib import Path

import pytest
from forked import ezpz
from records import commit, write
from support import run

from ezpz.node import hook
from ezpz.node.hf_cache import HfCacheWatcher
from ezpz.runs import hf_revisions, inputs
from ezpz.runs.inputs import capture_git_state

pytestmark = pytest.mark.usefixtures("project")

OLD, NEW = "a" * 40, "b" * 40


def differences(*flags, **options):
    said = ezpz("rerun", "run.json", "--dry-run", *flags, **options).stderr.splitlines()
    found = [line.partition("record: ")[2] for line in said if "Differs" in line]
    return [line for line in found if "no pinned image" not in line]


def survey(project, *words):
    return inputs.fingerprint_inputs(
        capture_git_state(project, words, os.environ), inputs.paths_in_command(words, project), []
    )


@pytest.mark.parametrize("has_git", [True, False])
def test_a_rerun_names_the_inputs_that_changed(has_git):
    (commit if has_git else write)(
        {"train.sh": "date +%N | tee result.txt >outputs/a", ".gitignore": "*.jinja"}
    )
    write({"train.jsonl": "a", "chat.jinja": "a", "../shards/1": "a", "../shards/2": "a"})
    write({"result.txt": "", "outputs/a": ""})
    with Path("large.bin").open("wb") as large:
        large.truncate(1 << 30)
    ezpz("launch", "--record", "run.json", "sh", "train.sh", "--data=../shards")
    os.utime("train.jsonl", (1, 1))
    assert differences() == []

    write({"train.jsonl": "b", "chat.jinja": "longer", "../shards/3": "a", "result.txt": "other"})
    Path("../shards/2").unlink()
    os.utime("large.bin", (1, 1))
    shards = Path("../shards").resolve()
    assert differences() == [
        f"{shards}/2 is missing",
        "chat.jinja has changed: it had 1 bytes, and has 6",
        "large.bin may have changed: it has the same size, but another time",
        "train.jsonl has changed",
        f"{shards}/3 is new",
    ]


@pytest.mark.parametrize("has_git", [True, False])
def test_a_crowded_folder_is_said_to_be_left_out_and_hides_no_other(project, has_git, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_IN_FOLDER", 10)
    (commit if has_git else write)({"train.py": "", "tracked/a.py": ""})
    write({f"{folder}/{n}": "" for n in range(11) for folder in ("images", "tracked")})
    write({"text/a": "", ".venv/a": "", "env/pyvenv.cfg": "", "slurm-7.out": ""})
    Path("text/loop").symlink_to("../text")
    found = survey(project, "train.py", "images/3")
    assert [*found["files"]] == ["images/3", "text/a"] and found["unlisted"] == [
        "images",
        "tracked",
    ]


def test_the_training_libraries_variables_come_back():
    env = {"ACCELERATE_MIXED_PRECISION": "bf16", "TRANSFORMERS_CACHE": "/a/place"}
    show = "echo $ACCELERATE_MIXED_PRECISION $TRANSFORMERS_CACHE"
    ezpz("launch", "--record", "run.json", "sh", "-c", show, env=env)
    assert ezpz("rerun", "run.json").stdout == "bf16\n"
    other = {"ACCELERATE_MIXED_PRECISION": "no"}
    assert differences(env=other) == ["ACCELERATE_MIXED_PRECISION: was bf16, is no"]


def cache_model(name, revision, ref="main"):
    folder = Path(os.environ["HF_HOME"], "hub", name)
    write({folder / f"blobs/{revision[::-1]}0": "{}", folder / "refs" / ref: revision})
    (snapshot := folder / "snapshots" / revision).mkdir(parents=True)
    (snapshot / "config.json").symlink_to(f"../../blobs/{revision[::-1]}0")
    return snapshot / "config.json"


@pytest.fixture
def cache(tmp_path):
    os.environ.update(HF_HOME=str(tmp_path / "hf"), HF_HUB_OFFLINE="1")
    os.environ.pop("HF_HUB_CACHE", None)
    cache_model("models--lab--unused", OLD)
    return cache_model("models--lab--tiny", OLD)


@pytest.mark.slow
def test_the_revision_that_the_real_library_loads_is_recorded(cache):
    load = "import huggingface_hub as h; open(h.hf_hub_download('lab/tiny', 'config.json')).read()"
    ezpz("launch", "--record", "run.json", sys.executable, "-c", load)
    assert json.loads(Path("run.json").read_text())["inputs"]["hub"] == {
        "models--lab--tiny": {OLD: "main"}
    }
    assert differences() == []
    cache_model("models--lab--tiny", NEW)
    said = ezpz("rerun", "run.json").stderr
    assert f"the model lab/tiny: was revision {OLD}, and your main is {NEW}" in said
    assert f"was revision {OLD}, and the rerun used {NEW}" in said
    (absent,) = differences(env={"HF_HOME": "/nowhere"})
    assert f"`hf download lab/tiny --revision {OLD}`" in absent


def watching(*folder):
    use = HfCacheWatcher(os.environ, *folder)
    use.is_watching.wait()
    return use


def test_what_someone_else_adds_to_the_cache_is_no_input(cache):
    use = watching()
    (cache.parents[2] / "refs/main").read_text(), cache.read_text()
    for name in ("tiny", "unused", "fetched"):
        cache_model(f"models--lab--{name}", NEW).read_text()
    (cache.parents[3] / "models--lab--unused/refs/main").read_text()
    assert use.finish() == {"models--lab--tiny": {OLD: "main"}}


def test_pinned_and_prepared_revisions_are_seen_by_their_names_on_the_hub(cache, tmp_path):
    cache_model("models--lab--tiny", NEW)
    cache_model("datasets--lab--TinyStories", OLD)
    tables = [
        tmp_path / f"hf/datasets/lab___{name}/default/0.0.0/{OLD}/a.arrow"
        for name in ("tiny_stories", "text", "open_orca")
    ]
    write(dict.fromkeys(tables, ""))
    write({tables[2].with_name("dataset_info.json"): f'"hf://datasets/lab/OpenOrca@{OLD}/a.csv"'})
    use = watching()
    for file in (cache, *tables):
        file.read_text()
    names = [
        "models--lab--tiny",
        *(f"datasets--lab--{n}" for n in ("TinyStories", "text", "OpenOrca")),
    ]
    assert (used := use.finish()) == {name: {OLD: None} for name in names}
    assert not [*hf_revisions.hf_cache_changes(used, os.environ, checks_refs=True)]


@pytest.mark.slow
def test_the_library_tells_what_a_rank_asked_for_in_any_cache(cache, tmp_path):
    use = watching(tmp_path)
    cache_model("models--lab--fetched", NEW, ref="v2"), cache_model("models--lab--theirs", NEW)
    cache_model("datasets--lab--Rows", NEW).parents[2].rename(tmp_path / "datasets--lab--Rows")
    load = f"""if True:
        import huggingface_hub as h
        h.hf_hub_download("lab/fetched", "config.json", revision="v2")
        h.snapshot_download("lab/Rows", repo_type="dataset", revision="{NEW}", cache_dir="..")"""
    run(
        sys.executable,
        "-c",
        load,
        env={"PYTHONPATH": hook.install_sitecustomize_hook(tmp_path, False)},
    )
    assert use.finish() == {"models--lab--fetched": {NEW: "v2"}, "datasets--lab--Rows": {NEW: None}}


@pytest.mark.slow
def test_a_launch_records_a_revision_that_arrives_meanwhile_only_if_it_uses_it(cache):
    for name in ("mine", "theirs"):
        cache_model(f"models--lab--{name}", NEW).parents[2].rename(f"models--lab--{name}")
    load = "import huggingface_hub as h; h.hf_hub_download('lab/mine', 'config.json')"
    script = f'sleep 0.2; cp -a models--* "$HF_HOME/hub" && {sys.executable} -c "{load}"'
    ezpz("launch", "--record", "run.json", "sh", "-c", script)
    used = json.loads(Path("run.json").read_text())["inputs"]["hub"]
    assert used == {"models--lab--mine": {NEW: "main"}}


def test_an_untrusted_run_is_lent_the_recorded_revision_and_its_links_lead_nowhere(cache, tmp_path):
    cache_model("models--lab--tiny", NEW)
    for name in ("home", "outside"):
        Path(name).mkdir()
    Path("home/.cache").symlink_to("../outside")
    lent = hf_revisions.link_hf_revisions(
        {"models--lab--tiny": {OLD: "main"}}, os.environ, Path("home").absolute()
    )
    theirs = Path("home/.cache/huggingface/hub/models--lab--tiny")
    assert (theirs / "refs/main").read_text() == OLD and lent == [str(cache.resolve().parent)]
    assert (theirs / f"snapshots/{OLD}/config.json").samefile(cache) and not any(
        Path("outside").iterdir()
    )
