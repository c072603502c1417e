"""What is bound without being asked for. `home` stands for what a container sees anyway."""

import os
from pathlib import Path

import pytest

from ezpz.engines import ENGINES, engine_class
from ezpz.engines.base import Bind, ContainerSpec
from ezpz.launch.binds import add_binds_for_data_paths, unbound_path_in_error
from ezpz.node.binds import BindFinder
from ezpz.store import PathsInImage


@pytest.fixture
def top(tmp_path):
    for name in ("home/project", "far/a", "far/b", "image/x"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("far/a/file", "image/file"):
        (tmp_path / name).touch()
    return tmp_path


def sight(top):
    in_image = {*map(str, (top, *top.parents, top / "far", top / "image", top / "image/x"))}
    return BindFinder([top / "home"], in_image.__contains__)


def bound(top, *arguments, links=(), cwd="home/project", **env):
    for name, target in dict(links).items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).symlink_to(target if target.startswith(".") else top / target)
    words = [word.replace("TOP", str(top)) for word in arguments]
    env = {name: str(top / value) for name, value in {"HOME": "home", **env}.items()}
    add_binds_for_data_paths(
        found := sight(top), top / cwd, top / "home/project", words, env, ["CHOSEN"]
    )
    return [str(Path(path).relative_to(top)) for path in found.binds]


@pytest.mark.parametrize(
    "word",
    [
        *("TOP/far/a", "--data=TOP/far/a/file", "data.files=[TOP/far/a/file,x]", "../../far/a"),
        *("TOP/far/a/new/run", "TOP/far/a/*.tar", "file://TOP/far/a", "+out='TOP/far/a'"),
    ],
)
def test_a_path_among_the_arguments(top, word):
    assert bound(top, word) == ["far/a"]


@pytest.mark.parametrize(
    "word", ["TOP/image/x", "TOP/lost", "/", "https://TOP/far/a", "org/model", "a" * 5000, "\n"]
)
def test_nothing_covers_the_images_paths_and_other_text_is_no_path(top, word):
    assert bound(top, word) == []


def test_a_file_in_a_folder_of_the_images_is_bound_alone(top):
    assert bound(top, "TOP/image/file") == ["image/file"]


def test_variables_and_the_working_directory(top):
    assert bound(top, HF_HOME="far/a/new", OTHER="far/b/new") == ["far/a"]
    for name in ("XDG_CONFIG_HOME", "CUDA_CACHE_PATH", "VLLM_CACHE_ROOT", "NCCL_DEBUG_FILE"):
        assert bound(top, **{name: "far/a/new"}, APPTAINER_CACHE_DIR="far/b") == ["far/a"]
    assert bound(top, CHOSEN="far/a", cwd="far/b") == ["far/b", "far/a"]


def test_any_variable_that_names_data_keeps_it(top):
    assert bound(top, CORPUS="far/a") == bound(top, LABELS="far/a/file") == ["far/a"]
    assert bound(top, SHARDS=f"far/a:{top}/far/b") == ["far/a", "far/b"]


def test_the_hosts_software_and_the_folder_of_a_credential_stay_outside(top, monkeypatch):
    for name in ("CUDA_HOME", "MODULEPATH", "BASH_ENV", "OLDPWD", "NETRC", "CURL_CA_BUNDLE"):
        assert bound(top, **{name: "far/a/file"}) == []
    (top / "far/a/lib").mkdir()
    assert bound(top, LAB="far/a") == ["far/a"]
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)
    assert bound(top, HDF5_ROOT="far/a", HDF5_LIBS="far/a/lib", CORPUS="far/b") == ["far/b"]


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        ({"home/project/data/mine": "far/a"}, ["far/a"]),
        ({"home/project/data": "../../far/a"}, ["far/a"]),
        ({"home/.cache/huggingface/hub": "far/a"}, ["far/a"]),
        ({"home/.cache": "far/a"}, ["far/a"]),
        ({"home/project/data": "home/scratch/file", "home/scratch": "far/a"}, ["far/a"]),
        ({"home/project/data": "far/a/next", "far/a/next": "far/b"}, ["far/a/next"]),
        ({"home/project/x": "far/a/file2", "far/a/file2": "image/file"}, ["far/a", "image/file"]),
        ({"home/project/too/deep/data": "far/a"}, []),
        ({"home/project/env/pyvenv.cfg": "./x", "home/project/env/lib64": "far/a"}, []),
        ({"home/project/loop": "./loop", "home/project/gone": "far/gone"}, []),
    ],
)
def test_links(top, links, expected):
    assert bound(top, links=links) == expected


def test_a_model_in_the_hubs_cache_brings_its_blobs_and_many_siblings_become_their_parent(top):
    assert bound(top, "TOP/far/b", links={"far/b/weights": "../a/file"}) == ["far/b", "far/a"]
    for number in range(20):
        (top / f"far/a/{number}").mkdir()
    assert bound(top, links={f"home/project/{n}": f"far/a/{n}" for n in range(20)}) == ["far/a"]


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: 'TOP/far/a/file'", "far/a"),
        ("OSError: [Errno 30] Read-only file system: 'TOP/far/a/new'", "far/a"),
        ("FileNotFoundError: TOP/far/a/file not found.", "far/a"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'TOP/far/a/typo'", None),
        ("ValueError: division by zero in a/b", None),
    ],
)
def test_the_last_line_says_what_to_bind(top, failure, expected):
    found = unbound_path_in_error(
        failure.replace("TOP", str(top)), sight(top), top / "home/project"
    )
    assert found == (expected and str(top / expected))


def test_an_image_that_cannot_be_listed_keeps_its_usual_folders():
    paths = PathsInImage(None, find_unsquashfs=None)
    assert all(map(paths.has, ("/", "/srv", "/opt/conda", "/usr/share/x", "/workspace/a")))
    assert not paths.has("/srv/data")


@pytest.mark.parametrize("path", ["/a", "/a,b"])
@pytest.mark.parametrize("name", ENGINES)
def test_a_bind_is_taken_out_of_each_engines_command_line(name, path):
    engine, other = engine_class(name)(name), Bind(path, "/b")
    argv = [*engine.argv(ContainerSpec([Bind(path), other])), path]
    assert engine.argv_without_bind(argv, path) == [*engine.argv(ContainerSpec([other])), path]
