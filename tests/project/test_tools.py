"""A lock has what the project's own tool would install. The real uv reads indexes on this disk."""

import fcntl
import functools
import http.server
import json
import os
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest
from locking import RUNTIME, ezpz, list_files, publish, refusal, url, use_local_index
from support import BIN, ROOT, heavy, run
from wheels import make_sdist, make_wheel

from ezpz.common.errors import EzpzError
from ezpz.images.download import WheelDownloader
from ezpz.images.recipe import load_recipe, runtime_pins
from ezpz.images.steps import StepRunner, hide_build_progress
from ezpz.project.config import find_project
from ezpz.project.dependencies import pip_index_options
from ezpz.project.image import read_project_metadata
from ezpz.project.init import draft_ezpz_toml
from ezpz.project.lock import (
    StaleLockError,
    read_lock,
    recipe_for_locked_torch,
    stale_image_warning,
    verify_local_hashes,
)
from ezpz.project.locking import lock_project_for_cpu, write_lock
from ezpz.store import sha256_of

pytestmark = pytest.mark.slow

TORCH = load_recipe("cuda").torch


@pytest.fixture(autouse=True)
def public(sandbox, monkeypatch):
    use_local_index(monkeypatch)


@pytest.fixture(scope="session")
def real_backends(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    run(sys.executable, "-m", "pip", "download", "-d", folder, "setuptools", "poetry-core")
    return folder


@pytest.fixture
def backends(real_backends, public):
    os.environ["PIP_FIND_LINKS"] = str(real_backends)


def write(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def project(*dependencies, name="lab", more=""):
    head = f'[project]\nname = "{name}"\nversion = "3.0"\nrequires-python = ">=3.11"\n'
    return f"{head}dependencies = {json.dumps(dependencies)}\n{more}\n"


def uv_lock(*options):
    run(BIN / "uv", "lock", "--python", sys.executable, *options)


def files_here():
    found = (file for file in Path().rglob("*") if not file.name.startswith("ezpz."))
    return {file: file.is_file() and file.read_bytes() for file in found}


class Locked:
    """Locks the project here, and checks that none of its own files changes."""

    def __init__(self, settings="pyproject = true", vendor="cpu", sites=None):
        write({"ezpz.toml": f'name = "lab"\nvendor = "{vendor}"\n{settings}'})
        before, lines = files_here(), []
        write_lock(
            found := find_project(), os.environ, say=lines.append, site_torch=lambda _: sites
        )
        assert files_here() == before
        self.said, self.lock = "\n".join(lines), read_lock(found)
        verify_local_hashes(found, self.lock)
        self.torch = recipe_for_locked_torch(found, self.lock).torch
        own = {name: pin for name, pin in self.lock.pins.items() if name not in RUNTIME}
        self.versions = {name: pin.version or pin.url for name, pin in own.items()}

    def has(self, name, wheel):
        return self.lock.pins[name].hashes == (f"sha256:{sha256_of(wheel)}",)


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"http://127.0.0.1:{server.getsockname()[1]}"


with_and_without_lock = pytest.mark.parametrize("is_locked", [True, False], ids=["lock", "no-lock"])


@with_and_without_lock
def test_a_workspaces_packages_are_never_their_public_namesakes(is_locked, monkeypatch):
    for name in ("mylib", "trainer", "notes", "a", "b"):
        publish("public", name, "9")
    sources = "[tool.uv.sources]\nmylib = { workspace = true }\ntrainer = { workspace = true }\n"
    top = f'{sources}notes = {{ workspace = true }}\n[tool.uv.workspace]\nmembers = ["parts/*"]\n'
    build = '[build-system]\nrequires = []\nbuild-backend = "none"\n'
    extra = '[project.optional-dependencies]\ndocs = ["notes"]'
    write(
        {
            "pyproject.toml": project("a", name="mylib", more=top + build),
            "parts/trainer/pyproject.toml": project("mylib", name="trainer", more=build + extra),
            "parts/notes/pyproject.toml": project("b", name="notes", more=build),
        }
    )
    if is_locked:
        uv_lock()
    with monkeypatch.context() as inside:
        inside.chdir("parts/trainer")
        assert Locked().versions == {"mylib": "file:../..", "a": "9"}
    # The root needs a member that needs the root, whose code is live.
    write({"pyproject.toml": project("a", "trainer", name="mylib", more=top + build)})
    if is_locked:
        uv_lock()
    assert Locked().versions == {"trainer": "file:parts/trainer", "a": "9"}
    with pytest.raises(EzpzError, match="notes is a member of this workspace"):
        Locked('pyproject = true\npackages = ["notes"]')
    assert Locked('pyproject = true\npackages = ["./parts/notes"]').versions["b"] == "9"


def test_a_local_package_gets_the_members_of_its_own_workspace():
    publish("public", "part", "9")
    top = '[tool.uv.sources]\npart = { workspace = true }\n[tool.uv.workspace]\nmembers = ["part"]'
    write({"tool/pyproject.toml": project("part", name="tool", more=top)})
    source = '[tool.uv.sources]\nbeside = { path = "../../beside", editable = true }'
    write({"tool/part/pyproject.toml": project("beside", name="part", more=source)})
    write({"beside/pyproject.toml": project(name="beside")})
    found = Locked('packages = ["./tool"]')
    assert found.versions == {
        "tool": "file:tool",
        "part": "file:tool/part",
        "beside": "file:beside",
    }


def test_a_plugin_of_the_project_does_not_bring_the_public_one():
    publish("public", "lab", "9")
    publish("public", "plugin", "1", ["lab>=2"])
    write({"pyproject.toml": project("plugin")})
    assert Locked().versions == {"plugin": "1"}
    found = Locked('packages = ["lab"]')
    assert not found.versions and "lab is this project" in found.said


@with_and_without_lock
@pytest.mark.parametrize("kind", ["plain", "explicit", "overridden"])
def test_a_package_of_uvs_own_index_comes_from_there(kind, is_locked, tmp_path):
    publish("public", "inner", "1")
    publish("public", "inner", "9")
    publish("public", "outer", "1", ["inner"])
    own = publish("private", "inner", "1")
    more = '[[tool.uv.index]]\nname = "lab"\nurl = "../private"\n'
    if kind == "explicit":
        more += 'explicit = true\n[tool.uv.sources]\ninner = { index = "lab" }'
    elif kind == "overridden":
        more += '[tool.uv]\noverride-dependencies = ["inner>=1"]'
    write({"pyproject.toml": project("outer", *["inner"][: kind == "explicit"], more=more)})
    if is_locked:
        uv_lock()
    found = Locked()
    assert found.versions == {"inner": "1", "outer": "1"} and found.has("inner", own)
    assert str(tmp_path) not in found.lock.text

    if (kind, is_locked) != ("explicit", True):
        return
    # A build finds that file, though pip's configuration does not name the index.
    (scratch := tmp_path / "scratch").mkdir()
    target = json.dumps([[3, 11, 2], "2.36", os.uname().machine])
    pip = WheelDownloader(StepRunner(scratch, hide_build_progress, os.environ), target)
    indexes = pip_index_options(found.lock.text, Path.cwd())
    pip.fetch(
        scratch / "wheels", *indexes, *pip.pinned_arguments({"inner": found.lock.pins["inner"]})
    )
    assert (scratch / "wheels" / own.name).read_bytes() == own.read_bytes()


def test_an_index_that_does_not_answer_is_not_passed_over():
    publish("public", "inner", "9")
    write({"pyproject.toml": project("inner", more=f'[[tool.uv.index]]\nurl = "{closed_port()}"')})
    with pytest.raises(EzpzError, match=r"an index does not answer .*127\.0\.0\.1"):
        Locked()


@pytest.mark.parametrize("version", ["1", "9"])
def test_a_lock_from_an_index_that_no_file_names_is_refused(version):
    publish("public", "inner", version)
    publish("private", "inner", "1")
    write({"pyproject.toml": project("inner")})
    uv_lock("--index", url("private"))
    with pytest.raises(EzpzError, match=r"another inner than the 1 .*private"):
        Locked()
    os.environ["PIP_EXTRA_INDEX_URL"] = url("private")
    assert Locked().versions == {"inner": "1"}


@with_and_without_lock
def test_uvs_overrides_exclusions_constraints_and_groups(is_locked):
    publish("public", "aug", "1", ["cv-gui", "old<2", "never"])
    for name in ("cv-gui", "cv-headless", "never", "test-tool", "docs-tool"):
        publish("public", name, "1")
    for name, version in [("old", "1"), ("old", "2"), ("old", "3")]:
        publish("public", name, version)
    more = """[dependency-groups]
dev = [{ include-group = "test" }]
test = ["test-tool"]
docs = ["docs-tool"]
[tool.uv]
override-dependencies = ["old>=2", "never; sys_platform == 'never'"]
constraint-dependencies = ["old<3"]
exclude-dependencies = ["cv-gui"]
"""
    write({"pyproject.toml": project("aug", "cv-headless", more=more)})
    if is_locked:
        uv_lock()
    base = {"aug": "1", "cv-headless": "1", "old": "2"}
    found = Locked()
    assert (found.versions, found.said) == (base | {"test-tool": "1"}, "")
    found = Locked('groups = ["docs"]')
    assert found.versions == base | {"docs-tool": "1"} and "no longer has test-tool" in found.said
    with pytest.raises(EzpzError, match=r"asks for old==1, and pyproject\.toml overrides"):
        Locked('pyproject = true\npackages = ["old==1"]')
    with pytest.raises(EzpzError, match="no dependency group doc; did you mean docs"):
        Locked('groups = ["doc"]')


def test_each_of_two_conflicting_extras_has_its_own_pins():
    for version in "123":
        publish("public", "shared", version)
    publish("public", "left", "1", ["shared<2"])
    publish("public", "right", "1", ["shared>=2"])
    more = '[project.optional-dependencies]\nl = ["left"]\nr = ["right"]\n'
    more += '[tool.uv]\nconflicts = [[{ extra = "l" }, { extra = "r" }]]'
    write({"pyproject.toml": project(more=more)})
    uv_lock()
    publish("public", "shared", "1.5")
    publish("public", "shared", "4")
    assert Locked('extras = ["l"]').versions == {"left": "1", "shared": "1"}
    assert Locked('extras = ["r"]').versions == {"right": "1", "shared": "3"}
    with pytest.raises(EzpzError, match="uv cannot export"):
        Locked('extras = ["l", "r"]')


def test_a_uv_lock_that_is_behind_gives_its_pins_and_the_new_sources():
    publish("public", "a", "1")
    publish("public", "gone", "1")
    write({"pyproject.toml": project("a", "gone")})
    uv_lock()
    publish("public", "a", "2")
    publish("public", "inner", "9")
    wheel = make_wheel("wheels", "inner", "1")
    source = f'[tool.uv.sources]\ninner = {{ path = "wheels/{wheel.name}" }}'
    write({"pyproject.toml": project("a", "inner", more=source)})
    assert Locked().versions == {"a": "1", "inner": f"file:wheels/{wheel.name}"}


def test_only_the_pin_that_the_runtime_contradicts_moves_and_is_named():
    for name in ("a", "b"):
        publish("public", name, "1")
    write({"pyproject.toml": project("a", "b")})
    uv_lock()
    for name in ("a", "b"):
        publish("public", name, "2")
    shutil.rmtree("../public/wandb")
    publish("public", "wandb", "50", ["a>=2"])
    found = Locked()
    assert found.versions == {"a": "2", "b": "1"}
    assert found.said.startswith("a==1 becomes 2: ") and "wandb" in found.said


def test_a_locked_commit_stays_when_its_branch_moves(tmp_path):
    git = ["git", "-C", tmp_path / "tool", "-c", "user.name=a", "-c", "user.email=a@example.test"]
    write({"../tool/pyproject.toml": project(name="tool")})
    for step in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "1"]):
        run(*git, *step)
    commit = run(*git, "rev-parse", "HEAD").stdout.strip()
    write({"pyproject.toml": project(f"tool @ git+{url('tool')}@main")})
    uv_lock()
    run(*git, "commit", "--allow-empty", "-m", "2")
    assert Locked().versions["tool"].endswith(commit)

    Path("uv.lock").unlink()
    newer = Locked(vendor="cuda")
    assert f"{commit} to git+" in newer.said
    run(*git, "commit", "--allow-empty", "-m", "3")
    assert (
        read_lock(lock_project_for_cpu(find_project(), tmp_path, os.environ)).pins["tool"]
        == newer.lock.pins["tool"]
    )


@with_and_without_lock
def test_a_private_source_archive_is_locked_without_being_run(is_locked, tmp_path):
    publish("public", "kernels", "9")
    publish("public", "a", "1")
    files = {"setup.py": "import torch"}
    archive = make_sdist("../private/kernels", "kernels", "1", files, ["a"])
    list_files(Path("../private/kernels"))
    more = '[[tool.uv.index]]\nurl = "../private"\n'
    told = '[[tool.uv.dependency-metadata]]\nname = "kernels"\nversion = "1"\nrequires-dist = ["a"]'
    write({"pyproject.toml": project("kernels", more=more + told * is_locked)})
    if is_locked:
        uv_lock()
    found = Locked("pyproject = true\n" + 'compile = ["kernels"]' * (not is_locked))
    assert found.versions == {"kernels": "1", "a": "1"} and found.has("kernels", archive)


def entry(table, name, version, wheel, more=""):
    file = f'{{ file = "{wheel.name}", hash = "sha256:{sha256_of(wheel)}" }}'
    files = f"files = [{file}]\n" if table == "package" else ""
    return f'[[{table}]]\nname = "{name}"\nversion = "{version}"\n{files}{more}\n'


def publish_two(*names):
    """Return the older of each."""
    for name in names:
        publish("public", name, "2")
    return {name: publish("public", name, "1") for name in names}


POETRY = """[tool.poetry]
name = "lab"
version = "1"
[tool.poetry.dependencies]
python = "^3.11"
a = ">=0.1,<0.2 || >=1,<3"
b = { version = "*", optional = true }
inner = { version = "*", source = "lab" }
mac = { version = "*", markers = "sys_platform == 'darwin'" }
[tool.poetry.extras]
plot = ["b"]
[tool.poetry.group.dev.dependencies]
c = "*"
[tool.poetry.group.docs]
optional = true
dependencies = { d = "*" }
[tool.poetry.scripts]
train = "lab:main"
[[tool.poetry.source]]
name = "lab"
url = "PRIVATE"
priority = "explicit"
[build-system]
requires = ["poetry-core"]
build-backend = "poetry.core.masonry.api"
"""


@pytest.mark.parametrize("lock_version", [None, "2.0", "2.1"])
def test_poetrys_own_table(lock_version, backends):
    old = publish_two("a", "b", "c", "d", "inner")
    old["inner"] = publish("private", "inner", "1")
    write({"pyproject.toml": POETRY.replace("PRIVATE", url("private")), "lab.py": ""})
    if lock_version:
        groups = {"b": 'groups = ["main"]\nmarkers = "extra == \\"plot\\""'}
        groups |= {"c": 'groups = ["dev"]', "d": 'groups = ["docs"]'}
        text = ""
        for name, wheel in old.items():
            more = groups.get(name, 'groups = ["main"]') if lock_version == "2.1" else ""
            text += entry("package", name, "1", wheel, more)
        text += f'[package.source]\ntype = "legacy"\nurl = "{url("private")}"\nreference = "lab"\n'
        write({"poetry.lock": f'{text}[metadata]\nlock-version = "{lock_version}"'})
    version = "1" if lock_version else "2"
    found = Locked('extras = ["plot"]')
    assert found.versions == {"a": version, "b": version, "c": version, "inner": "1"}
    assert found.has("inner", old["inner"]) and not found.said
    assert found.lock.header_value("requires") == "a b inner"
    if not lock_version:
        points = read_project_metadata(Path.cwd(), os.environ).entry_points
        assert points == {"console_scripts": {"train": "lab:main"}}


def test_poetry_2_and_the_pythons_that_it_allows(backends):
    publish_two("inner", "a")
    make_wheel("wheels", "inner", "1")
    source = '[tool.poetry.dependencies]\ninner = { path = "wheels/inner-1-py3-none-any.whl" }'
    text = project("inner", more=f"{source}\n[tool.poetry.group.dev.dependencies]\na = '^1'")
    write({"pyproject.toml": text})
    assert Locked().versions == {"inner": "file:wheels/inner-1-py3-none-any.whl", "a": "1"}
    write({"pyproject.toml": text.replace(">=3.11", ">=3.12")})
    assert draft_ezpz_toml(Path.cwd(), "cpu", os.environ, print)["python"] == "3.12"
    write({"pyproject.toml": text.replace(">=3.11", ">=3.8,<3.11"), "poetry.lock": "[metadata]"})
    with pytest.raises(EzpzError, match=r"so is poetry\.lock, but ezpz needs 3\.11"):
        Locked()


PDM = """[project.optional-dependencies]
plot = ["b"]
[tool.pdm.dev-dependencies]
test = ["c"]
[tool.pdm.resolution]
excludes = ["unwanted"]
overrides = { b = "1" }
"""


@pytest.mark.parametrize("name", ["pdm.lock", "pylock.toml"])
def test_pdms_locks(name):
    old = publish_two("b", "c", "unwanted")
    old["a"] = publish("public", "a", "1", ["unwanted"])
    publish("public", "a", "2")
    groups = {"a": "default", "b": "plot", "c": "test"}
    if name == "pdm.lock":
        text = '[metadata]\ngroups = ["default", "plot", "test"]\n'
        text += "".join(
            entry("package", k, "1", old[k], f"groups = {[v]}") for k, v in groups.items()
        )
    else:
        text = 'lock-version = "1.0"\ncreated-by = "pdm"\nextras = ["plot"]\n'
        text += 'dependency-groups = ["default", "test"]\ndefault-groups = ["default"]\n'
        for key, group in groups.items():
            marker = (
                f"""marker = '"{group}" in {"extras" if key == "b" else "dependency_groups"}'"""
            )
            text += entry("packages", key, "1", old[key], marker)
    write({"pyproject.toml": project("a", more=PDM), name: text})
    assert Locked().versions == {"a": "1", "b": "1", "c": "1"}
    assert Locked("groups = []").versions == {"a": "1"}
    if name == "pylock.toml":  # Alone, it gives its default groups and nothing more.
        assert Locked('requirements = "pylock.toml"').versions == {"a": "1"}


def test_an_editable_folder_of_pdms():
    more = '[tool.pdm.dev-dependencies]\ndev = ["-e file:///${PROJECT_ROOT}/part#egg=part"]'
    write({"pyproject.toml": project(more=more), "part/pyproject.toml": project(name="part")})
    assert Locked().versions == {"part": "file:part"}


def test_a_source_of_pdms_comes_before_the_public_index():
    publish("public", "inner", "9")
    own = publish("private", "inner", "1")
    source = f'[[tool.pdm.source]]\nname = "lab"\nurl = "{url("private")}"'
    write({"pyproject.toml": project("inner", more=source)})
    assert Locked().has("inner", own)


SETUP_CFG = """[metadata]
name = lab
version = 1
[options]
py_modules = lab
install_requires = a<2
[options.extras_require]
plot = b
[options.entry_points]
console_scripts = train = lab:main
"""
SETUP_PY = """from setuptools import setup
setup(name="lab", version="1", py_modules=["lab"], long_description=open("README.md").read(),
    install_requires=open("deps/base").read().split()[1::2], extras_require={"plot": ["b"]},
    entry_points={"console_scripts": ["train = lab:main"]})
"""


@pytest.mark.parametrize("name", [heavy("setup.cfg"), "setup.py"])
def test_the_build_backend_gives_requirements_and_commands(name, backends):
    publish_two("a", "b")
    write({name: {"setup.cfg": SETUP_CFG, "setup.py": SETUP_PY}[name], "lab.py": ""})
    write({"README.md": "Needs a.", "deps/base": "0 a<2", "pyproject.toml": "[tool.ruff]"})
    before = files_here()
    assert draft_ezpz_toml(Path.cwd(), "cpu", os.environ, print)["pyproject"]
    points = read_project_metadata(Path.cwd(), os.environ).entry_points
    assert points == {"console_scripts": {"train": "lab:main"}} and files_here() == before
    assert Locked('extras = ["plot"]').versions == {"a": "1", "b": "2"}

    write({"README.md": "Edited."})
    read_lock(find_project())
    write({"deps/base": "0 a"} if name == "setup.py" else {name: SETUP_CFG.replace("<2", "")})
    with pytest.raises(StaleLockError):
        read_lock(find_project())


def test_a_setup_py_that_fails_is_a_refusal_and_a_launch_never_runs_it(backends):
    code = "import setuptools; open('../ran', 'w'); import torch"
    write({"setup.py": code, "r.txt": "-e .", "ezpz.lock": "# format: 3\n# inputs: 0"})
    write({"ezpz.toml": 'name = "lab"\nvendor = "cpu"\nrequirements = "r.txt"'})
    assert "is older than" in stale_image_warning(
        "lab:cpu", {"project": {"name": "lab"}, "vendor": "cpu"}
    )
    assert not Path("../ran").exists()
    assert "No module named 'torch'" in refusal("lock") and Path("../ran").exists()


def test_init_goes_without_the_backend_only_if_the_projects_own_code_fails(real_backends):
    write({"setup.py": "import setuptools, torch", "requirements.txt": ""})
    os.environ["PIP_INDEX_URL"] = closed_port()
    with pytest.raises(EzpzError, match="backend cannot be installed"):
        draft_ezpz_toml(Path.cwd(), "cpu", os.environ, print)
    os.environ.update(PIP_INDEX_URL=url("public"), PIP_FIND_LINKS=str(real_backends))
    lines = []
    assert "pyproject" not in draft_ezpz_toml(Path.cwd(), "cpu", os.environ, lines.append)
    assert "No module named 'torch'" in lines[0]


def test_a_torchcodec_that_was_locked_beside_another_torch_is_named():
    publish("public", "torch", "2.5.1")
    publish("public", "torchcodec", "0.1")
    write({"pyproject.toml": project("torch", "torchcodec")})
    uv_lock()
    assert "torchcodec==0.1 was locked beside torch 2.5.1" in Locked().said


def test_the_indexes_and_links_of_a_requirements_file():
    for name in ("scatter", "inner", "mine"):
        publish("public", name, "2")
    linked, own = make_wheel("../page", "scatter", "2+pt213"), publish("private", "inner", "1")
    local = make_wheel("wheels", "mine", "1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="../page")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = f"http://127.0.0.1:{server.server_port}/"
        options = f"-f {page}\n-f wheels\n--extra-index-url {url('private')}\n"
        write({"r.txt": f"{options}scatter\ninner\nmine"})
        found = Locked('requirements = "r.txt"')
        server.shutdown()
    assert found.has("scatter", linked) and found.has("inner", own) and found.has("mine", local)
    assert pip_index_options(found.lock.text, Path.cwd()) == [
        f"--extra-index-url={url('private')}",
        f"--find-links={url('work/wheels')}",
        f"--find-links={page}",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.txt", "a @ file:///no/such/work", "a is to come from /no/such/work.*--format=freeze"),
        ("r.txt", "\n".join(f"{n}==1; python_version < '3.11'" for n in "abcd"), "4 of the 4"),
        ("r.txt", "torch @ git+https://example.test/torch", "torch from a source of its own"),
        ("e.yml", "dependencies: [lab::a]", "PyPI's a may not be that of its channel"),
        ("e.yml", "channels: [/lab/channel]\ndependencies: [a]", "line 1: PyPI's packages may"),
    ],
)
def test_what_would_be_replaced_or_dropped_is_refused(name, text, message):
    publish("public", "a", "1")
    write({name: text})
    with pytest.raises(EzpzError, match=message):
        Locked(f'requirements = "{name}"')


@pytest.mark.parametrize(
    "text",
    [
        f"torch=={TORCH}+cu126",
        f"--extra-index-url https://download.pytorch.org/whl/cu126\ntorch=={TORCH}",
        f"torch @ https://example.test/torch-{TORCH}%2Bcu126-cp311-cp311-linux_x86_64.whl",
    ],
)
def test_torchs_build_is_kept(text):
    write({"r.txt": text})
    found = Locked('requirements = "r.txt"', "cuda")
    assert (found.torch, found.said) == (f"{TORCH}+cu126", "")
    found = Locked('requirements = "r.txt"')
    assert (
        found.torch == f"{TORCH}+cpu" and "is for cu126, and gets the build for cpu" in found.said
    )


@with_and_without_lock
def test_the_build_of_uvs_source_for_torch_is_kept(is_locked):
    publish("vendors/cu126", "torch", f"{TORCH}+cu126")
    more = '[tool.uv.sources]\ntorch = { index = "own" }\n'
    more += f'[[tool.uv.index]]\nname = "own"\nurl = "{url("vendors/cu126")}"\nexplicit = true'
    write({"pyproject.toml": project("torch", more=more)})
    if is_locked:
        uv_lock()
    found = Locked(vendor="cuda")
    assert (found.torch, found.versions, found.said) == (f"{TORCH}+cu126", {}, "")


def test_an_index_of_pytorchs_gives_the_last_torch_that_it_has():
    publish("public", "torch", TORCH)
    publish("vendors/cu128", "torch", "2.10.0+cu128")
    write({"r.txt": "--extra-index-url https://download.pytorch.org/whl/cu128\ntorch"})
    found = Locked('requirements = "r.txt"', "cuda")
    assert (found.torch, found.said) == ("2.10.0+cu128", "")


def test_a_pin_of_torchvision_chooses_its_torch():
    for torch, vision in [("2.9.1", "0.24.1"), (TORCH, "0.28.0")]:
        publish("public", "torch", torch)
        publish("public", "torchvision", vision, [f"torch=={torch}"])
    found = Locked('packages = ["torchvision==0.24.1"]', "cuda")
    assert (found.torch, found.versions, found.said) == ("2.9.1", {"torchvision": "0.24.1"}, "")


def test_a_torch_that_a_site_overruled_stays_and_the_true_reason_is_given():
    write({"r.txt": "torch==2.9.1"})
    found = Locked('requirements = "r.txt"', "cuda", sites=f"{TORCH}+cu126")
    asks = f"the project asks for torch==2.9.1, and gets {TORCH}+cu126, since "
    assert found.said == asks + "this site or driver needs that"
    assert Locked('requirements = "r.txt"', "cuda").said.startswith(asks + "ezpz.lock has that")


def test_init_writes_no_torch_and_does_not_pass_over_a_vendors_index_out_of_reach():
    publish("public", "torch", "2.9.1")
    write({"requirements.txt": "torch==2.9.1"})
    line = refusal("init", "--vendor", "cpu", env={"EZPZ_TORCH_INDEX": closed_port()})
    assert "torch 2.9.1+cpu" in line and "does not answer" in line
    assert "torch" not in Path("ezpz.toml").read_text() and not Path("ezpz.lock").exists()
    publish("vendors/cpu", "torch", "2.9.1+cpu")
    assert not ezpz("lock").stderr
    assert "# torch: 2.9.1+cpu" in Path("ezpz.lock").read_text()


def test_init_does_not_choose_among_lists_but_is_told():
    publish_two("a")
    write({"requirements/train.txt": "a==1\ntorch==2.5.1", "requirements/docs.txt": "b"})
    assert "--requirements" in refusal("init", "--vendor", "cpu")
    said = ezpz("init", "--vendor", "cpu", "--requirements", "requirements/train.txt").stderr
    gets = f"gets {TORCH}+cpu, since ezpz needs 2.9 or newer"
    assert said == f"ezpz: the project asks for torch==2.5.1, and {gets}\n"
    assert read_lock(find_project()).pins["a"].version == "1"


def test_a_cache_that_cannot_lock_files_is_not_used(monkeypatch, tmp_path):
    def flock(file, how, real=fcntl.flock):
        number = file if isinstance(file, int) else file.fileno()
        if Path(f"/proc/self/fd/{number}").readlink().is_relative_to(tmp_path):
            raise OSError(524, "Unknown error 524")  # As on NERSC's homes.
        real(file, how)

    with monkeypatch.context() as without_flock:
        without_flock.setattr(fcntl, "flock", flock)
        Locked("")
    assert not (tmp_path / "cache").exists()
    Locked("")
    assert (tmp_path / "cache").exists()


def test_a_lock_of_97480c2_is_current_and_keeps_its_pins_when_made_again():
    shutil.copytree(ROOT / "tests/formats/uv-project", Path.cwd(), dirs_exist_ok=True)
    publish_two("a", "b", "c", "d")
    assert read_lock(find_project()).pins["a"].version == "1"
    found = Locked(Path("ezpz.toml").read_text().partition('"cpu"')[2])
    assert found.versions == {"a": "1", "b": "1", "c": "1", "d": "2", "part": "file:part"}
    assert "# format: 3" in found.lock.text and "moves" not in found.said


def test_an_open_version_is_the_newest_if_the_project_asks_and_else_the_plain_images():
    plain = runtime_pins(load_recipe("cpu"))
    for name in ("numpy", "rich"):
        publish("public", name, plain[name].version)
    publish("public", "typer", "50")
    write({"requirements.txt": "numpy\ntyper"})
    pins = (locked := Locked('requirements = "requirements.txt"')).lock.pins
    assert "typer is 0.1, not the newest 50: ezpz's own" in locked.said
    assert (pins["numpy"].version, pins["rich"].version) == ("50", plain["rich"].version)
