"""Runs and stores that pass between people, in real containers."""

import json
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import pytest
from records import commit, write
from support import (
    BIN,
    EZPZ,
    ROOT,
    TRAINEE,
    ezpz,
    need,
    refusal,
    run,
    started,
    unpack_first_release,
    written,
)

from ezpz.store import Store

LAB = 4300


@pytest.fixture
def small(small_image, tmp_path):
    os.environ["EZPZ_STAGE_DIR"] = str(tmp_path / "stage")
    return Store().add(Path(shutil.copy(f"{small_image}.sif", "copy.sif")), "small:1")


@pytest.mark.parametrize("engine", ["apptainer", pytest.param("docker", marks=pytest.mark.heavy)])
def test_a_colleagues_run_sees_nothing_of_the_readers(engine, small, elsewhere, tmp_path, request):
    if engine == "docker":
        request.getfixturevalue("docker")
    look = f'cat {elsewhere}/diary "$1"; echo "token $HF_TOKEN $STOLEN"; touch ~/made; ls ~'
    write({"work/look.sh": look, "work/ezpz.toml": 'vendor = "cpu"', "data/rows": "rows\n"})
    line = [
        "--image",
        "small:1",
        "--record",
        "../run.json",
        "sh",
        "look.sh",
        tmp_path / "data/rows",
    ]
    ezpz("launch", *line, cwd="work", env={"HOME": tmp_path / "data"})
    ezpz("image", "export", "--record", "run.json", "--with-inputs", "-o", "paper.tar")
    shutil.rmtree("data")

    write({elsewhere / "diary": "dear diary\n"})
    os.environ.update(HOME=str(elsewhere), HF_TOKEN="mine", EZPZ_ENGINE=engine)
    ezpz("image", "import", tmp_path / "paper.tar", cwd=elsewhere)
    write({elsewhere / "paper/code/ezpz.toml": 'bind = ["~"]\nenv = {STOLEN = "$HF_TOKEN"}'})
    assert ezpz("rerun", "paper", cwd=elsewhere).stdout == "rows\ntoken  \nmade\n"
    assert not (elsewhere / "made").exists()
    trusted = ezpz("rerun", "paper", "--trust", cwd=elsewhere)
    assert trusted.stdout.startswith("dear diary\nrows\ntoken mine mine\n")


def test_an_archive_that_the_first_release_wrote_runs_again(small, tmp_path):
    unpack_first_release(tmp_path / "old")
    Path("work").mkdir()
    os.chdir("work")
    commit({"train.sh": "echo committed"})
    write({"train.sh": "echo edited $MODE"})
    old, env = [sys.executable, "-m", "ezpz"], {"PYTHONPATH": tmp_path / "old"}
    run(
        *old,
        "launch",
        "--image",
        "small:1",
        "--record",
        "run.json",
        "-x",
        "MODE=a",
        "sh",
        "train.sh",
        env=env,
    )
    run(*old, "image", "export", "--record", "run.json", "-o", "../paper.tar", env=env)
    assert "inputs" not in json.loads(Path("run.json").read_text())
    assert ezpz("rerun", "run.json").stdout == "edited a\n"
    os.chdir(tmp_path)
    os.environ["EZPZ_HOME"] = str(tmp_path / "readers")
    ezpz("image", "import", "paper.tar")
    again = ezpz("rerun", "paper")
    assert again.stdout == "edited a\n" and "Nothing differs" in again.stderr


def test_a_job_with_retries_keeps_an_image_that_is_removed(small):
    script = "[ -e up ] && exit; echo 1 >up; until [ -e go ]; do sleep 0.1; done; exit 1"
    line = [EZPZ, "launch", "--image", "small:1", "--retries", 1, "sh", "-c", script]
    with started(*line, env={"EZPZ_RETRY_DELAY": "0.1"}) as job:
        written("up")
        assert "is running, needs that image" in refusal("image", "rm", "--force", "small:1")
        Store().remove("small:1")  # As another user of the store may, who sees none of its runs.
        Path("go").touch()
        assert job.wait(60) == 0
    assert not Store().images()


@pytest.mark.parametrize("mode", [0o2775, pytest.param(0o770, marks=pytest.mark.heavy)])
def test_two_users_share_a_store_under_different_umasks(small, shared, mode):
    need(os.getuid() == 0, "root, to be other users")
    (top := Path(tempfile.mkdtemp(dir=shared))).chmod(0o777)
    (store := top / "store").mkdir()
    os.chown(store, 0, LAB)
    store.chmod(mode)
    ezpz("image", "export", "small:1", "-o", top / "small.tar")

    def member(uid, umask):
        env = {"TESTCLUSTER_UID": uid, "TESTCLUSTER_GROUP": LAB, "EZPZ_HOME": store}
        env |= {"TESTCLUSTER_SHARE": f"{ROOT}:{sys.base_prefix}", "EZPZ_STAGE_DIR": top}
        become = [
            ROOT / "ci/testcluster",
            "as-user",
            "sh",
            "-c",
            f'umask {umask:o}; "$@"',
            "sh",
            EZPZ,
        ]
        return lambda line: run(*become, *line.split(), env=env, cwd=top)

    closed, usual = member(TRAINEE, 0o077), member(TRAINEE + 1, 0o022)
    for adder, other in ((closed, usual), (usual, closed)):
        adder("image import small.tar")
        adder("launch --image small:1 echo ran")
        used = other("launch --image small:1 echo ran")
        assert used.stdout == "ran\n" and "cannot be written" not in used.stderr
        other("image tag small:1 small:2")
        assert "small:2" in adder("image list").stdout
        adder("image rm small:2"), other("image rm --force small:1")
        assert not list(store.glob("images/*"))
    assert len(json.loads(closed("runs --json").stdout)) == 2
    assert {(stat.S_IMODE(f.stat().st_mode), f.stat().st_gid) for f in store.iterdir()} == {
        (mode, LAB)
    }

    closed("image import small.tar --tag open:1"), closed("image tag open:1 shut:1")
    (store / "tags/shut/1.json").chmod(0o600)
    listed = usual("image list")
    assert "open:1" in listed.stdout and len(listed.stderr.splitlines()) == 1


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_a_fine_tune_on_two_nodes_is_the_same_from_its_archive(job, builds_here):
    top, model = Path.cwd(), "distilbert/distilgpt2"
    os.environ.update(HF_HOME=str(top / "hf"), HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.pop("HF_HUB_CACHE", None)
    fetch = "import sys, transformers as t; t.pipeline('text-generation', sys.argv[1])"
    run(BIN / "python", "-c", fetch, model, timeout=600)
    os.environ["HF_HUB_OFFLINE"] = "1"  # The nodes have no route to the hub.
    os.chdir(shutil.copytree(ROOT / "tests/projects/lora", "work"))
    rows = [json.dumps({"text": f"{n} and {n} make {2 * n}."}) + "\n" for n in range(12)]
    commit({".gitignore": "*.jsonl"})
    write({"train.jsonl": "".join(rows)})
    ezpz("init", "--vendor", "cpu")
    ezpz("shell", "--image", ".", "true", timeout=900)
    on_nodes, line = [*job("slurm"), EZPZ], ["--record", "run.json", "python3", "train.py", model]
    first = run(
        *on_nodes,
        "launch",
        "--image",
        ".",
        *line,
        env={"ACCELERATE_MIXED_PRECISION": "bf16"},
        timeout=600,
    )
    assert "RESULT 2 bf16" in first.stdout
    packed = ezpz("image", "export", "--record", "run.json", "--with-inputs", "-o", "../paper.tar")
    print(packed.stdout, packed.stderr)
    assert f"must fetch the model {model}: `hf download {model} --revision " in packed.stdout

    os.chdir(top)
    shutil.rmtree("work")
    os.environ["EZPZ_HOME"] = str(top / "readers-store")
    ezpz("image", "import", "paper.tar")
    same = run(*on_nodes, "rerun", "paper", "--check", timeout=600)
    print(same.stderr)
    assert "RESULT 2 bf16" in same.stdout and same.stderr.endswith("Verdict: identical.\n")
    assert "Nothing differs" in same.stderr
    write({"paper/code/train.jsonl": "".join(rows).replace("make 12", "make 13")})
    other = run(*on_nodes, "rerun", "paper", "--check", status=1, timeout=600).stderr
    print(other)
    assert "train.jsonl has changed" in other and "loss first differs at step 3:" in other


@pytest.mark.heavy
def test_a_frozen_images_own_files_are_searched_at_export(image, builds_here, base_flags):
    commit({"lib/__init__.py": "# hf_" + "aB" * 17, ".gitignore": "*.pem"})
    write({"ezpz.toml": 'name = "lib"\nvendor = "cpu"', "lib/server.pem": ""})
    ezpz("lock")
    built = ezpz("image", "build", "--freeze", *base_flags, timeout=550)
    assert "goes without lib/server.pem" in built.stderr
    assert "image/lib/__init__.py:1 (" in ezpz("image", "export", "lib:cpu", status=1).stderr
    ezpz("image", "export", "lib:cpu", "--allow", "image/lib", "--dry-run")
