"""Packages that are built from source in a real image, and the locks of earlier releases."""

import contextlib
import gzip
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from records import commit, write
from support import EZPZ, ROOT, ezpz, run
from wheels import make_sdist, make_wheel

pytestmark = pytest.mark.timeout(1500)

# As flash-attn's, it imports torch and a tool that only its backend names.
SETUP = """
import os, sys
from setuptools import Extension, setup
if "egg_info" not in sys.argv:
    import ezpz_test_tool, ezpz_test_undeclared
if os.environ.get("NATIVE_MPI") != "without torch":
    import torch
word = os.environ.get("NATIVE_MPI", "off") + " " + os.environ.get("NATIVE_SHELLS", "unset")
native = Extension("ezpz_test_native", ["n.c"], extra_compile_args=[f'-DWORD="{word}"'])
setup(name="ezpz_test_native", version="1", ext_modules=[native], setup_requires=["ezpz_test_tool"])
"""
NATIVE = """
#include <Python.h>
#ifdef EXTRA
#define MORE " extra"
#else
#define MORE ""
#endif
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "ezpz_test_native", WORD MORE};
PyMODINIT_FUNC PyInit_ezpz_test_native(void) { return PyModule_Create(&module); }
"""


@pytest.fixture
def index(second_home, base_flags, tmp_path):
    if base_flags:
        os.environ["EZPZ_BASE"] = base_flags[1]
    (folder := tmp_path / "index").mkdir()
    os.environ["PIP_FIND_LINKS"] = f"{folder} {os.environ.get('PIP_FIND_LINKS', '')}"
    # The wheels that an earlier run of the tests compiled would hide a build that fails.
    shutil.rmtree(second_home / "cache/compiled", ignore_errors=True)
    return folder


def settings(text):
    Path("ezpz.toml").write_text(f'name = "paper"\nvendor = "cpu"\n{text}')


def python(code, **options):
    return ezpz("launch", "--image", ".", "python3", "-c", code, timeout=1200, **options)


def install_packages():
    """Build the project's image until its packages are in, which is quicker. Return the log."""
    ezpz("lock")
    log = ""
    with subprocess.Popen([EZPZ, "image", "build"], stderr=subprocess.PIPE, text=True) as build:
        for line in build.stderr:
            log += line
            if line.startswith("Adding ezpz"):
                build.terminate()
    assert "Adding ezpz" in log, log
    return log


def test_a_source_build_gets_the_locks_settings_and_not_the_shells(index):
    make_sdist(index, "ezpz_test_native", "1", {"setup.py": SETUP, "n.c": NATIVE})
    for name in ("ezpz_test_native", "ezpz_test_tool", "ezpz_test_undeclared"):
        make_wheel(index, name, "1")
    table = 'packages = ["ezpz-test-native"]\n[build.ezpz_test_native]\n'
    table += 'requires = ["ezpz-test-undeclared"]\n'
    show = "import ezpz_test_native as native; print(native.__doc__)"
    os.environ.update(NATIVE_MPI="shell", NATIVE_SHELLS="shell")

    settings(table + 'env = { NATIVE_MPI = "without torch" }')
    assert "is built without your shell's NATIVE_SHELLS, which" in install_packages()

    table += 'env = { NATIVE_MPI = "it\'s $$ON" }\n'
    settings(table + 'config_settings = { "--build-option" = ["build_ext", "-DEXTRA"] }')
    assert "Compiling" in install_packages()

    ezpz("add", "ezpz-test-tool")
    cached = python(show)
    assert cached.stdout == "it's $ON unset extra\n" and "Compiling" not in cached.stderr


@pytest.mark.heavy
def test_a_source_that_another_builds_with_comes_first_and_a_change_rebuilds_both(index):
    setup = "from setuptools import setup\n{}\nsetup(name={!r}, version='1', py_modules=[{!r}], {})"
    tool = "import os; open('z_tool.py', 'w').write('WORD = %r' % os.environ['WORD'])"
    user = "import sys\nif 'egg_info' not in sys.argv:\n import z_tool\n"
    user += " open('a_user.py', 'w').write('WORD = %r' % z_tool.WORD)"
    needs = "setup_requires=['z_tool'], install_requires=['ezpz-test-forgotten']"
    write(
        {
            "parts/z_tool/setup.py": setup.format(tool, "z_tool", "z_tool", ""),
            "parts/a_user/setup.py": setup.format(user, "a_user", "a_user", needs),
        }
    )
    make_wheel(index, "z_tool", "9", code="WORD = 'public'")
    for word in ("first", "second"):
        settings(
            f'compile = ["./parts/a_user", "./parts/z_tool"]\nbuild.z_tool.env.WORD = "{word}"'
        )
        result = python("import a_user; print(a_user.WORD)")
        assert result.stdout == f"{word}\n"
        assert "a-user requires ezpz-test-forgotten, which the lock does not" in result.stderr


@pytest.mark.heavy
def test_a_package_that_needs_a_later_patch_of_python_gets_one(index):
    make_wheel(index, "ezpz_test_recent", "1", python=">=3.11.4")
    settings('packages = ["ezpz-test-recent"]')
    code = "import sys, ezpz_test_recent; print((3, 11, 4) <= sys.version_info < (3, 12))"
    assert python(code).stdout == "True\n"
    assert "building" not in python(code).stderr


@pytest.mark.heavy
def test_a_build_follows_uvs_settings_and_a_git_repositorys_commit(index, tmp_path):
    setup = "import os, setuptools\nopen('worded.py', 'w').write('WORD = %r' % os.getenv('WORD'))\n"
    setup += "setuptools.setup(name='worded', version='1', py_modules=['worded'])"
    (repository := tmp_path / "repository").mkdir()
    with contextlib.chdir(repository):
        commit({"setup.py": setup})
        url = f"git+{repository.as_uri()}@{run('git', 'rev-parse', 'HEAD').stdout.strip()}"
        commit({"setup.py": "raise SystemExit('a later commit')"})
    settings(f'compile = ["worded @ {url}"]')
    Path("pyproject.toml").write_text('[tool.uv]\nextra-build-variables.worded.WORD = "uv"')
    assert python("import worded; print(worded.WORD)").stdout == "uv\n"


@pytest.mark.heavy
def test_settings_that_no_build_would_get_are_refused(index):
    settings('packages = ["einops"]\n[build]\nenv = { HDF5_MPI = "ON" }')
    assert "every package comes as a finished wheel" in python("", status=1).stderr


@pytest.mark.parametrize("stored", ["format-2", pytest.param("format-1", marks=pytest.mark.heavy)])
def test_the_lock_of_an_earlier_release_builds_as_it_is(stored, index):
    text = gzip.decompress((ROOT / "tests/formats" / stored / "ezpz.lock.gz").read_bytes()).decode()
    Path("ezpz.lock").write_text(text)
    settings('packages = ["einops==0.8.1"]')
    result = python("import einops; print(einops.__version__)")
    assert result.stdout == "0.8.1\n" and "locking" not in result.stderr
    assert Path("ezpz.lock").read_text().startswith(text)


@pytest.mark.heavy
@pytest.mark.parametrize("release", ["a88d832", "97480c2"])
def test_an_earlier_lock_with_sources_builds_as_it_is(release, index):
    shutil.copytree(ROOT / "tests/formats/sources", ".", dirs_exist_ok=True)
    text = gzip.decompress(Path(f"{release}.lock.gz").read_bytes()).decode()
    Path("ezpz.lock").write_text(text)
    code = (
        "import docopt, local_part, six; print(docopt.__version__, local_part.WORD, six.__file__)"
    )
    result = python(code)
    assert result.stdout == "0.6.2 local /env/six.py\n" and "locking" not in result.stderr
    assert Path("ezpz.lock").read_text().startswith(text)
