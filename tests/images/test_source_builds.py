"""Source builds up to the container's door: their settings, their lock, and their sources."""

import base64
import contextlib
import hashlib
import http.server
import json
import os
import re
import shutil
import sys
import threading
import tomllib
import zipfile
from pathlib import Path

import pytest
from locking import ezpz, publish, refusal, use_local_index
from records import GIT, commit, write
from support import BIN, need, run
from wheels import make_sdist, make_wheel

from ezpz.common.errors import EzpzError
from ezpz.images import import_check, package_sources
from ezpz.images.package_sources import NeedsNewerPython, PackageMetadata
from ezpz.images.recipe import PinnedPackage
from ezpz.images.source_archives import download_source_archives
from ezpz.images.source_builds import check_built_wheel
from ezpz.images.steps import StepRunner, hide_build_progress
from ezpz.project.config import find_project, read_build_table, read_uv_build_settings
from ezpz.project.image import explain_import_failure
from ezpz.project.lock import (
    CUDA_ARCHITECTURES_KEY,
    ProjectLock,
    StaleLockError,
    choose_cuda_architectures,
    cuda_arch_list_warning,
    read_lock,
)
from ezpz.store import sha256_of

PASSWORD = os.urandom(8).hex()


def settings(text, vendor="cpu"):
    Path("ezpz.toml").write_text(f'name = "paper"\nvendor = "{vendor}"\n{text}')


def table(text):
    return read_build_table(tomllib.loads(text)["build"], os.environ)


@pytest.fixture
def local_index(sandbox, monkeypatch):
    use_local_index(monkeypatch)


@pytest.fixture
def commands(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    return StepRunner(folder, hide_build_progress, os.environ)


@pytest.fixture
def sdist(tmp_path, local_index):
    """Makes an sdist in pip's find-links. The test fails if its setup.py is run."""
    os.environ["PIP_FIND_LINKS"] = str(Path("index").absolute())
    files = {"setup.py": f"open({str(tmp_path / 'ran')!r}, 'w'); import torch"}
    yield lambda name, version, requires=(): make_sdist("index", name, version, files, requires)
    assert not (tmp_path / "ran").exists()


def pin_of(name, version, *files):
    return PinnedPackage(f"{name}=={version}", tuple(f"sha256:{sha256_of(file)}" for file in files))


def test_a_packages_settings_win_over_those_for_all():
    found = table(
        '[build]\nenv = { CC = "gcc", JOBS = 4 }\nrequires = ["ninja"]\n'
        '[build.My_Ops]\nenv.CC = "mpicc"\n'
        'config_settings = { cmake.define.MPI = true, setup-args = ["-Da", "-Db"] }'
    )
    own, other = found.settings_for("my-ops"), found.settings_for("other")
    assert (own.env, other.env) == ({"CC": "mpicc", "JOBS": "4"}, {"CC": "gcc", "JOBS": "4"})
    assert own.config_settings == {"cmake.define.MPI": ["true"], "setup-args": ["-Da", "-Db"]}
    assert own.requires == ("ninja",) and not other.config_settings


def test_uvs_own_build_settings_count_and_ezpz_toml_wins():
    Path("pyproject.toml").write_text(
        '[tool.uv]\nno-binary-package = ["H5py"]\nconfig-settings = { debug = "no" }\n'
        'extra-build-variables.h5py = { HDF5_MPI = "ON", CC = "gcc", RPATH = "$ORIGIN" }\n'
        'config-settings-package.h5py = { args = ["-a", "-b"] }\n'
        'extra-build-dependencies.h5py = ["ninja", { requirement = "numpy", match-runtime = true }]'
    )
    uvs, from_source = read_uv_build_settings(Path.cwd(), {})
    found = (
        table('build.env.CC = "mpicc"').settings_for("h5py").merged_over(uvs.settings_for("h5py"))
    )
    script = "\n".join([*found.shell_export_lines(), 'echo "$HDF5_MPI $CC $RPATH"'])
    assert run("sh", "-c", script).stdout == "ON mpicc $ORIGIN\n"
    assert found.config_settings == {"debug": ["no"], "args": ["-a", "-b"]}
    assert found.requires == ("ninja",) and from_source == ["h5py"]
    Path("uv.toml").write_text('extra-build-variables = ["A=b"]')
    with pytest.raises(EzpzError, match="misshapen"):
        read_uv_build_settings(Path.cwd(), {})


def test_a_value_reaches_the_build_as_it_is_written():
    text = "build.env = { ODD = '''a 'b' \"c\" `d` $$ORIGIN $(e) ü\n''', PATH = '/first:$PATH' }"
    script = "\n".join([*table(text).common.shell_export_lines(), 'printf %s "$ODD$PATH"'])
    expected = f"a 'b' \"c\" `d` $ORIGIN $(e) ü\n/first:{os.environ['PATH']}"
    assert run("sh", "-c", script).stdout == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('build = "h5py"', "build is no table"),
        ('build.HDF5_MPI = "ON"', 'write a variable as env = { HDF5_MPI = "value" }'),
        ('build.h5py.HDF5_MPI = "ON"', "unknown key HDF5_MPI in [build.h5py]"),
        ("build.h5py.config-settings = {}", "did you mean config_settings?"),
        ('build.env = ["A=b"]', "build.env is no table"),
        ("build.env.A = true", "cannot hold A"),
        ('build.env."A;b" = "c"', "cannot hold A;b"),
        ('build.env.HDF5_DIR = "$HDF5_ROOT"', "a build has none of your shell's"),
        ("build.config_settings.a = [[]]", "cannot hold a"),
        ('build.requires = "ninja"', "is no list of packages"),
        ('build.requires = ["--index-url=x"]', "is no list of packages"),
        ("build.a_b = {}\nbuild.A-B = {}", "two tables for a-b"),
    ],
)
def test_a_bad_table_is_refused(text, message):
    settings(text)
    with pytest.raises(EzpzError, match=re.escape(message)):
        find_project()


@pytest.mark.parametrize(
    "text",
    [
        f'env.GITHUB_TOKEN = "{PASSWORD}"',
        f'env.MIRROR = "https://bob:{PASSWORD}@example.invalid/"',
        f'env.CMAKE_ARGS = "-DA=1 --password={PASSWORD}"',
        f'config_settings.api-key = "{PASSWORD}"',
        f'requires = ["a @ https://bob:{PASSWORD}@example.invalid/a.whl"]',
    ],
    ids=lambda text: text.partition(" =")[0],  # Parallel workers must agree on the ids.
)
def test_a_secret_is_refused_and_not_shown(text):
    with pytest.raises(EzpzError) as refused:
        table(f"[build.h5py]\n{text}")
    assert PASSWORD not in str(refused.value)


def test_the_user_says_what_is_a_secret():
    text = f'build.env.SEED = "{PASSWORD}"'
    assert table(text).common.env
    os.environ["HF_TOKEN"] = PASSWORD
    with pytest.raises(EzpzError, match=r"SEED in \[build\] holds a secret"):
        table(text)
    os.environ["EZPZ_SECRET_NAMES"] = "!SEED"
    assert table(text).common.env


def test_a_builds_output_and_wheel_never_hold_the_proxys_password(tmp_path):
    os.environ["https_proxy"] = f"http://bob:{PASSWORD}@127.0.0.1:9"
    commands, shown = StepRunner(tmp_path, hide_build_progress, os.environ), []
    commands.show = shown.append
    with pytest.raises(EzpzError) as failed:
        commands.run(["sh", "-c", 'echo "error: no route by $https_proxy"; false'])
    assert "no route" in shown[0] and PASSWORD not in shown[0] + str(failed.value)
    wheel = make_wheel(".", "chatty", "1", code=f"BUILT_WITH = {os.environ['https_proxy']!r}")
    with pytest.raises(EzpzError, match=r"your proxy's password into chatty\.py"):
        check_built_wheel(wheel, None, os.environ)


def test_a_failed_build_names_the_compilers_error(commands):
    output = [
        "error: subprocess-exited-with-error",
        "h5.c:3:10: fatal error: hdf5.h: No such file or directory",
        "error: command '/usr/bin/gcc' failed with exit code 1",
    ]
    assert "hdf5.h: No such file" in str(commands.failure(output, "remedy"))


@pytest.mark.slow
def test_the_settings_are_part_of_the_lock(sdist):
    sdist("ezpz_test_native", "1")
    start = 'packages = ["ezpz-test-native"]\n[build.ezpz-test-native]\n'
    settings(start + 'env = { B = "2", HDF5_MPI = "ON" }')
    ezpz("lock")
    lock = read_lock(find_project())
    assert '# [build.ezpz-test-native] {"env": {"B": "2", "HDF5_MPI": "ON"}}\n' in lock.text

    settings(start + '# In another order.\nenv.HDF5_MPI = "ON"\nenv.B = 2')
    Path("ezpz.lock").write_bytes(lock.text.replace("\n", "\r\n").encode("utf-16"))
    assert read_lock(find_project()) == lock
    for changed in (start + 'env = { B = "2", HDF5_MPI = "OFF" }', start.partition("\n")[0]):
        settings(changed)
        with pytest.raises(StaleLockError):
            read_lock(find_project())


@pytest.mark.slow
@pytest.mark.usefixtures("local_index")
def test_settings_for_a_package_that_is_never_built_are_refused():
    make_wheel(".", "mine", "1")
    settings('packages = ["./mine-1-py3-none-any.whl"]\nbuild.mine.env.A = "b"')
    assert "that package is a finished wheel" in refusal("lock")
    settings('build.hpy5.env.HDF5_MPI = "ON"')
    assert "no such package is locked; did you mean h5py?" in refusal("lock")


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, {"UV_NO_CONFIG": "1"}])
def test_a_source_is_locked_with_its_dependencies_and_is_not_run(sdist, env):
    # The newest has no source, and the next does not suit the image's torch.
    make_wheel("index", "ezpz_test_native", "4")
    sdist("ezpz_test_native", "3", ["torch<2"])
    chosen = sdist("ezpz_test_native", "2", ["torch", "ezpz_test_a", "[more]", "ezpz_test_b"])
    for name in ("ezpz_test_a", "ezpz_test_b"):
        make_wheel("index", name, "1")
    settings('compile = ["ezpz-test-native[more]"]')
    ezpz("lock", env=env)
    pins = read_lock(find_project()).pins
    assert pins["ezpz-test-native"] == pin_of("ezpz-test-native", "2", chosen)
    assert {"ezpz-test-a", "ezpz-test-b"} <= pins.keys()


@pytest.mark.heavy
@pytest.mark.parametrize("line", ["flash-attn", "flash-attn==2.6.3"])
def test_the_real_flash_attn_is_locked_and_fetched(line, commands):
    settings(f'compile = ["{line}"]', vendor="cuda")
    ezpz("lock")
    pins = read_lock(find_project()).pins
    archives = download_source_archives(
        commands, {"flash-attn": pins["flash-attn"]}, ["flash-attn"]
    )
    source = package_sources.unpack_source_archive(commands, archives["flash-attn"], Path("source"))
    assert "einops" in pins and any(source.rglob("*.cu"))


@pytest.fixture
def private_server(tmp_path):
    """Serves this folder to bob alone, and calls a .tar.gz an encoded file, as some do."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            login = base64.b64encode(f"bob:{PASSWORD}".encode()).decode()
            if self.headers["Authorization"] == f"Basic {login}":
                super().do_GET()
            else:
                self.send_error(401)

        def end_headers(self):
            if self.path.endswith(".gz"):
                self.send_header("Content-Encoding", "gzip")
            super().end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_source_at_a_url_is_locked_by_its_hash_and_without_the_login(sdist, private_server):
    file = sdist("ezpz_test_native", "1", ["ezpz_test_a"])
    make_wheel("index", "ezpz_test_a", "1")
    path = f"{private_server}/index/{file.name}"
    settings(f'compile = ["ezpz-test-native @ http://bob:{PASSWORD}@{path}"]')
    ezpz("lock")
    pins = read_lock(find_project()).pins
    digest = f"sha256:{sha256_of(file)}"
    assert pins["ezpz-test-native"] == PinnedPackage(f"ezpz-test-native @ http://{path}", (digest,))
    assert "ezpz-test-a" in pins


def test_a_later_patch_of_python_is_asked_for_only_where_it_helps():
    def check(python, *requires, installed=()):
        PackageMetadata("a", "1", python, list(requires), []).check_python("3.11.2", {*installed})

    backport = "async-timeout; python_full_version < '3.11.3'"
    check(">=3.9", "b; extra == 'c'", "d; python_version < '3.12'")
    check(">=3.9", backport, installed=["async-timeout"])
    for case in ([">=3.11.4"], ["!=3.11.2"], [">=3.9", backport]):
        with pytest.raises(NeedsNewerPython):
            check(*case)
    with pytest.raises(EzpzError, match=r"needs Python >=3\.12.*set python") as refused:
        check(">=3.12")
    assert not isinstance(refused.value, NeedsNewerPython)


def test_what_is_no_package_is_refused(commands):
    with zipfile.ZipFile(archive := Path("a.zip"), "w") as opened:
        opened.writestr("a/README", "")
    with pytest.raises(EzpzError, match=r"a\.zip has no pyproject\.toml or setup\.py"):
        package_sources.unpack_source_archive(commands, archive, Path("source"))
    with pytest.raises(EzpzError, match="is no wheel"):
        package_sources.read_wheel_metadata(archive)


def repository(folder, files, large=None):
    """Return its URL at its commit. `large` is the content of weights.bin, which Git LFS keeps."""
    if large:
        digest = hashlib.sha256(large.encode()).hexdigest()
        pointer = (
            f"{package_sources.LFS_POINTER.decode()}v1\noid sha256:{digest}\nsize {len(large)}\n"
        )
        files = {**files, "weights.bin": pointer, ".gitattributes": "*.bin filter=lfs -text\n"}
    Path(folder).mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        commit(files)
        if large:
            write({f".git/lfs/objects/{digest[:2]}/{digest[2:4]}/{digest}": large})
        return f"git+{Path.cwd().as_uri()}@{run('git', 'rev-parse', 'HEAD').stdout.strip()}"


@pytest.fixture
def lfs_repository(tmp_path):
    """It and its submodule have LFS files. The user has run `git lfs install`."""
    os.environ.update(GIT_CONFIG_GLOBAL=str(tmp_path / "gitconfig"), GIT_CONFIG_NOSYSTEM="1")
    Path("gitconfig").write_text('[protocol "file"]\nallow = always\n')
    repository("inner", {"a.txt": ""}, large="inner weights")
    run(*GIT, "init", "outer")
    run(*GIT, "-C", "outer", "submodule", "add", (tmp_path / "inner").as_uri(), "part")
    url = repository("outer", {"run.sh": "a\nb\n"}, large="outer weights")
    with Path("gitconfig").open("a") as file:
        file.write('[core]\nautocrlf = true\n[lfs]\nfetchexclude = "*"\n')
        file.write('[filter "lfs"]\nprocess = git-lfs filter-process\nrequired = true\n')
    return url


def test_with_git_lfs_a_repository_has_its_real_files(lfs_repository, tmp_path):
    need(shutil.which("git-lfs"), "git-lfs")
    os.environ["GIT_LFS_SKIP_SMUDGE"] = "1"
    commands = StepRunner(tmp_path, hide_build_progress, os.environ)
    source = package_sources.clone_git_source(
        commands, "outer", lfs_repository, tmp_path / "source"
    )
    found = [(source / name).read_bytes() for name in ("weights.bin", "part/weights.bin", "run.sh")]
    assert found == [b"outer weights", b"inner weights", b"a\nb\n"]


def test_without_git_lfs_such_a_repository_is_refused(lfs_repository, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    for program in (*Path("/usr/bin").iterdir(), Path(shutil.which("git"))):
        if program.name != "git-lfs" and not os.path.lexists(folder / program.name):
            (folder / program.name).symlink_to(program)
    os.environ["PATH"] = str(folder)
    commands = StepRunner(tmp_path, hide_build_progress, os.environ)
    with pytest.raises(EzpzError, match=r"outer keeps weights\.bin in Git LFS.*no git-lfs"):
        package_sources.clone_git_source(commands, "outer", lfs_repository, tmp_path / "source")


def test_a_local_clone_without_its_lfs_files_is_refused(tmp_path):
    with zipfile.ZipFile(wheel := make_wheel(".", "mine", "1"), "a") as opened:
        opened.writestr("mine/weights.bin", package_sources.LFS_POINTER + b"v1\n")
    with pytest.raises(EzpzError, match=r"mine/weights\.bin is a Git LFS pointer"):
        check_built_wheel(wheel, tmp_path, {})


def test_a_subdirectory_stays_in_its_repository(commands):
    url = repository("repository", {"python/setup.py": ""})
    found = package_sources.clone_git_source(
        commands, "a", f"{url}#subdirectory=python", Path("first")
    )
    assert (found / "setup.py").exists()
    with pytest.raises(EzpzError, match="has no folder"):
        package_sources.clone_git_source(commands, "a", f"{url}#subdirectory=..", Path("second"))


@pytest.mark.slow
@pytest.mark.usefixtures("local_index")
def test_the_shell_chooses_the_gpus_aloud_and_only_until_the_lock_has_them():
    settings("", vendor="cuda")
    project, fresh = find_project(), ProjectLock("", {})
    assert cuda_arch_list_warning(project, fresh, os.environ) == ""
    os.environ["TORCH_CUDA_ARCH_LIST"] = "7.5 8.6"
    assert choose_cuda_architectures(project, fresh, os.environ) == "7.5;8.6"
    assert "7.5;8.6, from your shell's" in cuda_arch_list_warning(project, fresh, os.environ)

    ezpz("lock")
    read_lock(project)._replace(built={CUDA_ARCHITECTURES_KEY: "9.0"}).write(project.lock)
    publish("public", "einops", "1")
    ezpz("add", "einops")
    lock = read_lock(project := find_project())
    assert choose_cuda_architectures(project, lock, os.environ) == "9.0"
    assert "9.0, from ezpz.lock" in cuda_arch_list_warning(project, lock, os.environ)
    settings('cuda_architectures = ["10.0"]', vendor="cuda")
    assert choose_cuda_architectures(find_project(), lock, os.environ) == "10.0"


@pytest.mark.parametrize(
    ("module", "code", "message"),
    [
        ("git", None, "which lacks the program git; add the Debian package"),
        ("a", "import ctypes; ctypes.CDLL('libabsent.so.1')", "lacks the library libabsent.so.1"),
        ("a", "import absent", "lacks the module absent; add its package"),
        ("a", "raise OSError('libcuda.so.1: cannot open shared object file')", "sees no GPU"),
        ("a", "import subprocess; subprocess.run('nvidia-smi')", "sees no GPU"),
        ("a", "1 / 0", "in the new image: ZeroDivisionError: division by zero"),
    ],
)
def test_a_failed_import_is_given_its_true_cause(module, code, message):
    if code:
        Path("a.py").write_text(code)
    check = f"import json, {import_check.__name__} as m"
    check += f"; print(json.dumps(m.try_imports([{module!r}])))"
    found = json.loads(run(sys.executable, "-c", check, env={"PATH": BIN}).stdout.splitlines()[-1])
    line = explain_import_failure(module, found[module])
    assert message in line and ("GPU" in line) == ("GPU" in message)


@pytest.mark.parametrize(
    ("symbol", "cause"), [("_ZN3c105ErrorC2E", "another torch"), ("H5Pset_fapl_mpio", "other libr")]
)
def test_a_missing_symbol_stops_the_build(symbol, cause):
    with pytest.raises(EzpzError, match=f"was built for {cause}"):
        explain_import_failure("a", {"error": f"a.so: undefined symbol: {symbol}", "program": ""})
