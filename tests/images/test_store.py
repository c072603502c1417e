import hashlib
import os
import sys

import pytest
from records import stand_in_sif
from support import ezpz, refusal, run

from ezpz.common.errors import EzpzError
from ezpz.store import Store, lease_image_file


def test_a_rebuilt_tag_leaves_its_old_image_usable(tmp_path):
    store = Store()
    old = store.add(stand_in_sif(tmp_path / "a.sif", vendor="cpu", build=1), "ezpz:cpu")
    new = store.add(stand_in_sif(tmp_path / "a.sif", vendor="cpu", build=2), "ezpz:cpu")
    assert new.sha256 == hashlib.sha256(new.path.read_bytes()).hexdigest() != old.sha256
    assert store.resolve("ezpz:cpu") == new
    assert store.resolve(old.sha256[:12]).path == old.path
    assert "(untagged)" in ezpz("image", "list").stdout
    assert "ezpz:cpu" in refusal("image", "inspect", "ezpz:gpu").partition("known images")[2]

    ezpz("image", "rm", old.sha256[:12])
    assert store.images() == [new]


def test_a_file_goes_with_its_last_tag(tmp_path):
    store = Store()
    for tag in ("a:1", "b:1"):
        image = store.add(stand_in_sif(tmp_path / "a.sif"), tag)
    store.remove("a:1")
    assert image.path.exists()
    store.remove("b:1")
    assert not image.path.exists() and store.images() == []


def test_format_1_of_the_store_opens(tmp_path):
    home = tmp_path / "old"
    (home / "images").mkdir(parents=True)
    (home / "tags/paper").mkdir(parents=True)
    stand_in_sif(home / "images" / f"{'a' * 64}.sif", format=1, vendor="cpu")
    (home / "tags/paper/v1.json").write_text(f'{{"format": 1, "sha256": "{"a" * 64}"}}')
    assert Store(home).resolve("paper:v1").vendor == "cpu"


@pytest.mark.parametrize(("text", "message"), [('{"format": 9}', "newer ezpz"), ("{", "damaged")])
def test_a_tag_that_cannot_be_read(tmp_path, text, message):
    (tmp_path / "tags/a").mkdir(parents=True)
    (tmp_path / "tags/a/1.json").write_text(text)
    with pytest.raises(EzpzError, match=message):
        Store(tmp_path).resolve("a:1")


def test_a_file_outside_the_store_is_hashed_again_when_it_changes(tmp_path):
    for build in (1, 22):
        file = stand_in_sif(tmp_path / "mine.sif", build=build)
        assert Store().resolve("mine.sif").sha256 == hashlib.sha256(file.read_bytes()).hexdigest()


def test_files_that_are_no_whole_image(tmp_path):
    (tmp_path / "text.sif").write_text("hello")
    assert "not a SIF image" in refusal("launch", "--image", "text.sif", "true")
    os.truncate(stand_in_sif(tmp_path / "short.sif", vendor="cpu"), 720)
    assert "cut short" in refusal("launch", "--image", "short.sif", "true")


def test_a_missing_engine_is_named(tmp_path):
    stand_in_sif(tmp_path / "a.sif")
    (tmp_path / "python").symlink_to(os.path.realpath(sys.executable))
    env = {"PATH": "", "PYTHONPATH": ":".join(sys.path[1:])}
    for line in ("launch --image a.sif true", "image build cpu"):
        result = run(tmp_path / "python", "-m", "ezpz", *line.split(), env=env, status=1)
        assert result.stderr.count("\n") == 1 and "module load apptainer" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"), [("tpu", "no recipe for 'tpu'"), ("cpu --tag ../x:y", "not an image name")]
)
def test_bad_builds_are_refused(line, message):
    assert message in refusal("image", "build", *line.split())


def test_the_last_copy_of_an_image_that_a_record_needs_goes_only_by_force(tmp_path):
    image = (store := Store()).add(stand_in_sif(tmp_path / "a.sif"), "a:1")
    store.tag(image.sha256, "a:2")
    store.runs.mkdir()
    (store.runs / "run.json").write_text(f'{{"image": {{"sha256": "{image.sha256}"}}}}')
    ezpz("image", "rm", "a:2")
    for reference in ("a:1", image.sha256[:12]):
        assert "1 run record cannot be rerun" in refusal("image", "rm", reference)
        assert store.images() == [image]
    ezpz("image", "rm", "--force", "a:1")
    assert store.images() == []


def test_a_damaged_image_can_be_listed_and_removed(tmp_path):
    image = Store().add(stand_in_sif(tmp_path / "a.sif", vendor="cpu"), "ezpz:cpu")
    os.truncate(image.path, 200)
    assert "(damaged)" in ezpz("image", "list").stdout
    ezpz("image", "rm", image.sha256[:12])
    assert Store().images() == []


def test_a_tag_or_a_shared_store_that_cannot_be_read_is_skipped_with_one_line(tmp_path):
    Store().add(stand_in_sif(tmp_path / "a.sif"), "good:1")
    (Store().home / "tags/good/bad.json").write_text("{")
    listed = ezpz("image", "list", env={"EZPZ_SHARED_HOMES": tmp_path / "absent"})
    assert "good:1" in listed.stdout and listed.stderr.count("skipped") == 2
    ezpz("image", "rm", "good:bad")
    assert Store().tags() == ["good:1"]


def test_a_leased_image_goes_with_its_lease_unless_it_is_named_again(tmp_path):
    for is_named_again in (False, True):
        image = Store().add(stand_in_sif(tmp_path / "a.sif"), "a:1")
        with lease_image_file(image.path):
            assert "when the job that uses it ends" in ezpz("image", "rm", "a:1").stdout
            assert image.path.exists() and not Store().tags()
            if is_named_again:
                ezpz("image", "tag", image.sha256, "a:2")
        assert image.path.exists() == is_named_again
