"""The files that projects already have, as people save them."""

import os
import tomllib
from pathlib import Path

import pytest

from ezpz.common.errors import EzpzError
from ezpz.project.code import import_roots, importable_files
from ezpz.project.config import project_binds_and_env, project_from_config
from ezpz.project.init import draft_ezpz_toml
from ezpz.project.tool_locks import read_tool_lock
from ezpz.project.tools import collect_requirements
from ezpz.project.uv import UvRunner

SAVED_AS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


def write(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def project(**settings):
    return project_from_config(Path.cwd(), {"vendor": "cpu", "name": "p", **settings}, os.environ)


def required(**settings):
    """With what the project's `[project]` table requires."""
    return collect_requirements(project(**settings), UvRunner(Path.cwd(), os.environ)).packages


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
    assert (
        found.listed.constraints == ["e<3"] and "r.txt, line 12: numpy" in found.listed.refusals[0]
    )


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
    assert (
        "left out _libgcc_mutex, pytorch-cuda, cudatoolkit, libpng, openh264,"
        in found.listed.notes[1]
    )
    assert found.listed.notes[0].endswith("names: numpy, scipy, pandas, librosa, tqdm, h5py")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.txt", "a\n\nnumpy=1.26", r"r.txt, line 3: cannot read 'numpy=1.26'.*NAME==1.2"),
        ("r.txt", "a\npip install b", "r.txt, line 2: cannot read"),
        ("r.txt", "a\n-i https://me:secret@example.test", "line 2: .* has a password"),
        ("r.txt", "--no-index", "line 1 has the option --no-index, which"),
        ("r.txt", "-r lost.txt", "line 1: there is no file lost.txt"),
        ("r.txt", "a\n<<<<<<< HEAD", "line 2"),
        ("e.yml", "dependencies:\n- a\n\t- b", "e.yml, line 3: .*correct the YAML"),
        ("e.yml", "dependencies:\n- a\n- numpy=1.1|", "e.yml, line 3: cannot read"),
        ("e.yml", f"dependencies:\n- numpy={'1' * 40}$", "e.yml, line 2: cannot read"),
        pytest.param("e.yml", f"dependencies:\n- a={'1 ' * 10**5}$", "line 2: cannot", id="long"),
        pytest.param("r.txt", f"a @ {'x://' * 10**5} b", "line 1: cannot", id="long-url"),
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


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        ("numpy=1.25|1.26", "numpy>=1.25,<1.27"),
        ("numpy 1.23.* | 1.26.*", "numpy>=1.23,<1.27,!=1.24.*,!=1.25.*"),
        ("numpy=1.11.1|1.11.3", "numpy>=1.11.1,<=1.11.3,!=1.11.2"),
        ("numpy>=1,<1.5|>=2", "numpy>=2"),
        ("conda-forge::numpy >= 1.2 , < 2 py311_0", "numpy>=1.2,<2"),
    ],
)
def test_condas_versions(spec, line):
    write({"e.yml": f"dependencies:\n- {spec}"})
    found = project(requirements="e.yml")
    assert found.packages == [line] and ("several ranges" in found.listed.notes[0]) == (
        line == "numpy>=2"
    )


PYPROJECT = """
[project]
name = "My_Lab"
dependencies = ["a", "mac; sys_platform == 'darwin'"]
[project.optional-dependencies]
plot = ["b", "my-lab[all]"]
all = ["my-lab[plot]", "c @ {root:uri}/c"]
[dependency-groups]
dev = ["d"]
"""


def test_a_pyproject_with_extras_and_groups():
    write({"pyproject.toml": PYPROJECT})
    assert required(extras=["all"]) == ["a", f"c @ {Path.cwd().as_uri()}/c", "b"]
    assert required(groups=["dev"]) == ["a", "d"]
    write({"pyproject.toml": PYPROJECT.replace('"a", ', '\n"a",\n"b=1",')})
    with pytest.raises(EzpzError, match=r"pyproject.toml, line 6: cannot read 'b=1'"):
        required(pyproject=True)


POETRYS_LOCK = """
[[package]]
name = "numpy"
version = "2.0.0"
groups = ["main", "dev"]
markers = { main = "python_version < '3.12' and extra == 'a' and extra == 'b'" }
[[package]]
name = "numpy"
version = "2.3.0"
groups = ["main"]
markers = "python_version >= '3.12'"
[[package]]
name = "tool"
version = "1"
groups = ["main"]
source = { type = "git", url = "git@c.test:tool", resolved_reference = "abc", subdirectory = "py" }
"""


def test_a_lock_is_read_for_one_python_and_the_chosen_extras_and_groups():
    def read(*choice):
        return read_tool_lock(tomllib.loads(POETRYS_LOCK), Path("poetry.lock"), *choice)

    assert "numpy" not in read("3.11", ["a"]) and read("3.12")["numpy"].version == "2.3.0"
    assert read("3.11", ["a", "b"])["numpy"] == read("3.11", [], ["dev"])["numpy"]
    assert read("3.11")["tool"].url == "git+ssh://git@c.test/tool@abc#subdirectory=py"


NAMED = '[project]\nname = "Named"\nrequires-python = ">=3.12.4"'
CONDA = "name: lab\ndependencies: [python=3.13, pip: [-r requirements.txt]]"


@pytest.mark.parametrize(
    ("texts", "expected", "said"),
    [
        ({"pyproject.toml": NAMED}, {"name": "Named", "python": "3.12", "pyproject": True}, ""),
        ({"pyproject.toml": NAMED, ".python-version": "3.13.1\n"}, {"python": "3.13"}, ""),
        ({"pyproject.toml": NAMED, "uv.lock": "", "requirements.txt": ""}, {}, "is not used"),
        ({"pylock.toml": "lock-version = '1.0'"}, {"requirements": "pylock.toml"}, ""),
        (
            {"environment.yml": CONDA, "requirements.txt": ""},
            {"name": "lab", "python": "3.13", "requirements": "environment.yml"},
            "",
        ),
        ({"environment.yaml": "dependencies: [python=3.8]"}, {"python": "3.11"}, "Python ==3.8.*"),
        ({}, {"python": "3.11"}, "no list of packages"),
        (
            {"environment.yml": "# as requirements.txt\ndependencies: []", "requirements.txt": ""},
            {"requirements": "requirements.txt"},
            "environment.yml is not used",
        ),
        ({"pyproject.toml": NAMED, ".python-version": "3.10"}, {"python": "3.12"}, "passed over"),
        (
            {"pyproject.toml": NAMED + "\n[dependency-groups]\ntrain = []"},
            {},
            "groups train are left out",
        ),
    ],
)
def test_what_init_takes_from_a_project(texts, expected, said):
    write(texts)
    lines = []
    assert expected.items() <= draft_ezpz_toml(Path.cwd(), "cpu", os.environ, lines.append).items()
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
    found = project_binds_and_env(Path.cwd(), data, {"HOME": "/h"})
    assert found[:2] == ([f"{Path.cwd()}/data:/d:ro"], {"A": "/h/a", "N": "4"})
    assert "/no/such is skipped" in found.notes[0] and "$SCRATCH is not set" in found.notes[1]
    with pytest.raises(EzpzError, match="env cannot hold A-B"):
        project_binds_and_env(Path.cwd(), {"env": {"A-B": "1"}}, {})


LAB = '[project]\nname = "My_Lab"\ndependencies = ["a>2"]\n'


@pytest.mark.parametrize(
    "line",
    ["-e .", "-e CWD", "my-lab @ file://CWD", "-e git+https://example.test/r@1f#egg=my_lab"],
)
def test_a_freeze_that_names_the_project_itself(line):
    line = line.replace("CWD", str(Path.cwd()))
    write({"pyproject.toml": LAB, "r.txt": f"{line}\npkg_resources==0.0.0\n-e b", "b/setup.py": ""})
    assert required(requirements="r.txt") == ["./b", "a>2"]


def test_a_member_of_a_workspace_has_its_lock():
    top = '[tool.uv.workspace]\nmembers = ["packages/*"]'
    write({"pyproject.toml": top, "uv.lock": "", "packages/core/pyproject.toml": LAB})
    member = project_from_config(
        Path.cwd() / "packages/core", {"vendor": "cpu", "pyproject": True}, {}
    )
    assert member.tool_lock == Path.cwd() / "uv.lock"
    with pytest.raises(EzpzError, match="in a member"):
        draft_ezpz_toml(Path.cwd(), "cpu", os.environ, print)


def test_a_conda_package_is_left_out_on_a_guess_only_aloud():
    write({"e.yml": "dependencies: [sentencepiece=0.2.0=h38be061_10, hiplot, odd=1.0=h1_0]"})
    found = project(requirements="e.yml")
    assert found.packages == ["sentencepiece==0.2.0", "hiplot"]
    assert "left out odd, whose builds" in found.listed.notes[1]
