"""The files that projects already have, as people save them."""

from pathlib import Path

import pytest

from ezpz.errors import EzpzError
from ezpz.images.checkout import import_roots
from ezpz.images.project.code import importable_files
from ezpz.images.project.pinned import from_other_indexes, read_pinned
from ezpz.images.project.reading import make_project
from ezpz.images.project.settings import launch_settings
from ezpz.images.project.starting import draft

SAVED_AS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


def write(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def project(**settings):
    return make_project(Path.cwd(), {"vendor": "cpu", "name": "p", **settings})


REQUIREMENTS = """# ü
--extra-index-url https://download.pytorch.org/whl/cu121
--prefer-binary
-c limits.txt
a[x] >= 1 ; python_version > "3"  # why
b==2 \\
    --hash=sha256:00 \\
    --hash=sha256:01
-e git+https://example.test/c.git@v1#egg=c
-e ./libs/d
libs/d
numpy @ file:///croot/numpy_1682520569166/work
"""


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
def test_requirements(encoding, newline):
    write({"limits.txt": "e<3", "libs/d/setup.py": ""})
    Path("r.txt").write_bytes(REQUIREMENTS.replace("\n", newline).encode(encoding))
    found = project(requirements="r.txt")
    assert found.packages == [
        *('a[x] >= 1 ; python_version > "3"', "b==2", "git+https://example.test/c.git@v1#egg=c"),
        *("./libs/d", "./libs/d", "numpy"),
    ]
    assert found.constraints == ["e<3"] and "r.txt, line 12: numpy" in found.notes[0]


ENVIRONMENT = """name: lab  # mine
channels: [pytorch, conda-forge]
dependencies:
- _libgcc_mutex=0.1=main
- python=3.10.12=h955ad1f_0
- pytorch::pytorch=2.1.0=py3.10_cuda12.1_cudnn8.9.2_0
- pytorch-cuda=12.1
- cudatoolkit
- numpy=1.26
- scipy >=1.10,<2
- pandas 2.1.*
- matplotlib-base==3.8.0
- librosa
- libpng
- openh264=2.1.1=h4ff587b_0
- tqdm=4.66.1=pyhd8ed1ab_0
- "h5py=*=mpi_openmpi_py311*"
- ffmpeg=4.3
- sel(win): pywin32
- pip
- pip:
  - einops==0.7.0
  - -r more.txt
prefix: /home/someone/miniconda3/envs/lab
"""


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
def test_a_conda_environment(encoding, newline):
    write({"more.txt": "timm"})
    Path("environment.yml").write_bytes(ENVIRONMENT.replace("\n", newline).encode(encoding))
    found = project(requirements="environment.yml")
    assert found.packages == [
        *("torch==2.1.0", "numpy==1.26.*", "scipy>=1.10,<2", "pandas==2.1.*", "matplotlib==3.8.0"),
        *("librosa", "tqdm==4.66.1", "h5py", "einops==0.7.0", "timm"),
    ]
    assert found.system == ["ffmpeg"]
    assert "left out _libgcc_mutex, pytorch-cuda, cudatoolkit, libpng, openh264," in found.notes[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.txt", "a\n\nnumpy=1.26", r"r.txt, line 3: cannot read 'numpy=1.26'.*NAME==1.2"),
        ("r.txt", "a\npip install b", "r.txt, line 2: cannot read"),
        ("r.txt", "a\n-i https://me:secret@example.test", "line 2 has the option -i, which"),
        ("r.txt", "-r lost.txt", "line 1: there is no file lost.txt"),
        ("r.txt", "a\n<<<<<<< HEAD", "line 2"),
        ("e.yml", "dependencies:\n- a\n\t- b", "e.yml, line 3: .*correct the YAML"),
        ("e.yml", "dependencies:\n- a\n- numpy=1.1|1.2", "e.yml, line 3: cannot read"),
        ("e.yml", "dependencies:\n- pip:\n  - a\n  - b=1", "e.yml, line 4: cannot read 'b=1'"),
        ("e.yml", "dependencies:\n- numpy: 1.2", "line 2: this is no package"),
        ("e.yml", "", "no list of dependencies"),
        ("pylock.toml", '[[packages]]\nname = "a"\nversion = "x y"', "line 2: cannot read this"),
        ("pylock.toml", "a = = 1", "line 1"),
        ("pylock.toml", '[[packages]]\nname = "a"', "line 2: cannot read this"),
        ("r.txt", "x @ git+https://me:a/secret@example.test/x y", "line 1: cannot read"),
    ],
)
def test_a_file_that_cannot_be_used_names_its_line(name, text, message):
    write({name: text})
    with pytest.raises(EzpzError, match=message) as raised:
        project(requirements=name)
    assert "secret" not in str(raised.value)


PYPROJECT = """
[project]
name = "My_Lab"
dependencies = ["a", "member"]
[project.optional-dependencies]
plot = ["b", "my-lab[all]"]
all = ["my-lab[plot]", "c"]
[tool.uv.workspace]
members = ["packages/*"]
[tool.uv.sources]
a = { git = "https://example.test/a", tag = "v1" }
b = [{ path = "mac", marker = "sys_platform == 'darwin'" }, { path = "libs/b" }]
torch = { index = "pytorch" }
member = { workspace = true }
"""


def test_a_pyproject_with_extras_and_sources():
    write({"pyproject.toml": PYPROJECT, "packages/m/pyproject.toml": '[project]\nname = "member"'})
    found = project(extras=["all"])
    assert found.packages == ["a", "member", "c", "b"]
    sources = {"a": "git+https://example.test/a@v1", "b": "./libs/b", "member": "./packages/m"}
    assert dict(found.sources) == sources
    write({"pyproject.toml": PYPROJECT.replace('"a", "member"', '\n"a",\n"b=1"')})
    with pytest.raises(EzpzError, match=r"pyproject.toml, line 6: cannot read 'b=1'"):
        project(pyproject=True)


UV_LOCK = """
version = 1
[[package]]
name = "mine"
source = { editable = "." }
[[package]]
name = "numpy"
version = "2.0.0"
source = { registry = "https://a.test" }
resolution-markers = ["python_full_version < '3.12'"]
wheels = [{ url = "x", hash = "sha256:01" }]
[[package]]
name = "numpy"
version = "2.3.0"
source = { registry = "https://a.test" }
resolution-markers = ["python_full_version >= '3.12'"]
[[package]]
name = "other"
version = "1"
source = { registry = "https://a.test" }
[[package]]
name = "ours"
version = "1"
source = { registry = "https://b.test" }
[[package]]
name = "tool"
version = "1"
source = { git = "https://c.test/tool?subdirectory=py&branch=main#abc" }
"""


def test_a_uv_lock():
    write({"uv.lock": UV_LOCK})
    pinned = read_pinned(Path("uv.lock"), "3.11")
    assert list(pinned) == ["numpy", "other", "ours", "tool"] and pinned["numpy"].hashes
    assert pinned["numpy"].version == "2.0.0"
    assert read_pinned(Path("uv.lock"), "3.12")["numpy"].version == "2.3.0"
    assert pinned["tool"].place == "git+https://c.test/tool@abc#subdirectory=py"
    assert from_other_indexes(pinned) == {"ours"}


NAMED = '[project]\nname = "Named"\nrequires-python = ">=3.12.4"'
CONDA = "name: lab\ndependencies: [python=3.13, pip: [-r requirements.txt]]"


@pytest.mark.parametrize(
    ("texts", "expected", "said"),
    [
        ({"pyproject.toml": NAMED}, {"name": "Named", "python": "3.12", "pyproject": True}, ""),
        ({"pyproject.toml": NAMED, ".python-version": "3.13.1\n"}, {"python": "3.13"}, ""),
        ({"pyproject.toml": NAMED, "uv.lock": "", "requirements.txt": ""}, {}, "is not used"),
        ({"pyproject.toml": "[tool.ruff]", "pylock.toml": ""}, {"requirements": "pylock.toml"}, ""),
        (
            {"environment.yml": CONDA, "requirements.txt": ""},
            {"name": "lab", "python": "3.13", "requirements": "environment.yml"},
            "",
        ),
        ({"environment.yaml": "dependencies: [python=3.8]"}, {"python": "3.11"}, "Python ==3.8.*"),
        ({}, {"python": "3.11"}, "no list of packages"),
        ({"setup.py": "", "requirements/train.txt": ""}, {}, "setup.py, requirements/train.txt"),
        ({"pyproject.toml": NAMED, ".python-version": "3.10"}, {"python": "3.12"}, "passed over"),
        ({"pyproject.toml": NAMED + '\n[tool.uv]\ndefault-groups = ["train"]'}, {}, "(train)"),
        (
            {
                "pyproject.toml": '[tool.poetry.dependencies]\npython = "^3.12"',
                "requirements.txt": "",
            },
            {"python": "3.12"},
            "",
        ),
    ],
)
def test_what_init_takes_from_a_project(texts, expected, said):
    write(texts)
    lines = []
    assert expected.items() <= draft(Path.cwd(), "cpu", lines.append).items()
    assert said in "".join(lines) and bool(lines) == bool(said)


@pytest.mark.parametrize(
    ("texts", "roots"),
    [
        ({"train.py": ""}, ["."]),
        ({"src/lab/__init__.py": ""}, ["src"]),
        ({"src/__init__.py": "", "src/logging.py": ""}, ["."]),
        ({"src/__init__.py": "", "src/datasets/a.py": "", "ezpz.lock": "datasets==4"}, ["."]),
        ({"src/__init__.py": "", "src/lab/__init__.py": ""}, [".", "src"]),
        ({"src/kernel.cpp": "", "lab/__init__.py": ""}, ["src", "."]),
        ({"py/a.py": "", "pyproject.toml": '[tool.setuptools.package-dir]\n"" = "py"'}, ["py"]),
    ],
)
def test_where_the_code_is_imported_from(texts, roots):
    write(texts)
    assert import_roots(Path()) == list(map(Path, roots))
    assert Path("__init__.py") not in importable_files(Path())


def test_binds_and_variables_that_this_machine_lacks_are_skipped_aloud():
    Path("data").mkdir()
    data = {"bind": ["data:/d:ro", "/no/such", "$SCRATCH"], "env": {"A": "$HOME/a", "N": 4}}
    found = launch_settings(Path.cwd(), data, {"HOME": "/h"})
    assert found[:2] == ([f"{Path.cwd()}/data:/d:ro"], {"A": "/h/a", "N": "4"})
    assert "/no/such is skipped" in found.notes[0] and "$SCRATCH is not set" in found.notes[1]
    with pytest.raises(EzpzError, match="env cannot hold A-B"):
        launch_settings(Path.cwd(), {"env": {"A-B": "1"}}, {})


LAB = '[project]\nname = "My_Lab"\ndependencies = ["a>2"]\n'


@pytest.mark.parametrize(
    "line",
    ["-e .", "-e CWD", "my-lab @ file://CWD", "-e git+https://example.test/r@1f#egg=my_lab"],
)
def test_a_freeze_that_names_the_project_itself(line):
    line = line.replace("CWD", str(Path.cwd()))
    write({"pyproject.toml": LAB, "r.txt": f"{line}\npkg_resources==0.0.0\n-e b", "b/setup.py": ""})
    assert project(requirements="r.txt").packages == ["a>2", "./b"]


def test_uvs_constraints_and_overrides():
    uv = '[tool.uv]\nconstraint-dependencies = ["b==1"]\noverride-dependencies = ["a==1"]'
    write({"pyproject.toml": LAB + uv})
    found = project(pyproject=True)
    assert (found.packages, found.constraints) == (["a==1"], ["b==1", "a==1"])


@pytest.mark.parametrize(
    ("table", "remedy"),
    [
        (
            '[tool.uv.sources]\na = { index = "lab" }\n'
            '[[tool.uv.index]]\nname = "lab"\nurl = "https://example.test/simple"',
            "uv lock",
        ),
        ('[tool.poetry.dependencies]\na = { git = "https://example.test/a" }', "poetry lock"),
    ],
)
def test_a_private_package_is_not_taken_from_the_public_index(table, remedy):
    write({"pyproject.toml": LAB + table})
    with pytest.raises(EzpzError, match=f"line 5: .*{remedy}"):
        project(pyproject=True)


def test_a_member_of_a_workspace_has_its_lock():
    top = '[tool.uv.workspace]\nmembers = ["packages/*"]'
    write({"pyproject.toml": top, "uv.lock": "", "packages/core/pyproject.toml": LAB})
    member = make_project(Path.cwd() / "packages/core", {"vendor": "cpu", "pyproject": True})
    assert member.own_lock == Path.cwd() / "uv.lock"
    with pytest.raises(EzpzError, match="in a member"):
        draft(Path.cwd(), "cpu", print)


def test_a_conda_package_is_left_out_on_a_guess_only_aloud():
    write({"e.yml": "dependencies: [sentencepiece=0.2.0=h38be061_10, hiplot, odd=1.0=h1_0]"})
    found = project(requirements="e.yml")
    assert found.packages == ["sentencepiece==0.2.0", "hiplot"]
    assert "left out odd, whose builds" in found.notes[0]
