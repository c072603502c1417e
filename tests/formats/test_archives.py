"""A record, an archive and a lock that commit 97480c2 stored. write_archive.py made them."""

import gzip
import json
import re
import shutil
from pathlib import Path

from forked import ezpz

from ezpz.launch.request import LaunchRequest
from ezpz.launch.rerun import request_from_record
from ezpz.project.config import find_project
from ezpz.project.lock import read_lock, recipe_for_locked_torch
from ezpz.runs.metrics import RecordedMetrics
from ezpz.runs.record import read_record
from ezpz.runs.rerun import RecordedRun
from ezpz.store import Store

STORED = Path(__file__).with_name("format-2")


def test_the_record_loads_whole_and_is_listed():
    file = STORED / "record.json"
    record = read_record(file)
    assert record == json.loads(file.read_text())
    Store().runs.mkdir(parents=True)
    shutil.copy(file, Store().runs / f"20261231-052004-{record['id']}.json")
    assert re.search(rf"{record['id'][:8]}.*finished", ezpz("runs").stdout)


def test_the_archive_gives_its_image_code_inputs_and_metrics(tmp_path):
    ezpz("image", "import", STORED / "paper.tar.gz")
    again = RecordedRun.open(Path("paper"))
    assert again.image_reference() == f"sha256:{Store().resolve('paper:v1').sha256}"
    code = {file.name: file.read_text() for file in again.root.iterdir()}
    assert "History" in code.pop("train.py")
    assert code == {"notes.md": "edited\n", "new.py": "# new\n", "rows.txt": "3\n2\n"}
    request = request_from_record(again, LaunchRequest(), {})
    assert request.exports == {"MODE": "a"} and request.command[:3] == [
        "python3",
        "train.py",
        "rows.txt",
    ]
    assert (data := Path(request.command[3], "more.txt")).read_text() == "1\n"
    assert data.is_relative_to(tmp_path)
    lines = RecordedMetrics(again.record, again.imported).lines()
    assert [json.loads(line)["metrics"]["loss"] for line in lines] == [3, 2]
    # Its export left these out, and did not say so.
    assert again.input_differences() == [
        "mine.yaml is missing (kept private by the author)",
        "model.safetensors is missing",
    ]


def test_the_lock_is_current_and_has_all_its_pins():
    text = gzip.decompress((STORED / "ezpz.lock.gz").read_bytes()).decode()
    Path("ezpz.lock").write_text(text)
    settings = 'name = "paper"\nvendor = "cpu"\npackages = ["einops==0.8.1"]\n'
    for more in ("", 'secrets = ["--pin"]\nnot_secrets = ["MY_TOKEN"]'):
        Path("ezpz.toml").write_text(settings + more)
        lock = read_lock(project := find_project())
        pins = lock.pins.values()
        assert [pin.requirement for pin in pins] == re.findall(r"(?m)^(\w.*?) \\$", text)
        assert [one for pin in pins for one in pin.hashes] == re.findall(r"--hash=(\S+)", text)
        assert lock.pins["einops"].requirement == "einops==0.8.1"
        assert recipe_for_locked_torch(project, lock).torch == "2.13.0+cpu"
