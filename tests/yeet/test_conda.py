"""A real conda environment, against what conda itself installs at the new path."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from support import ezpz, need, run

pytestmark = pytest.mark.slow

CONDA = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
WHERE = """
import ssl, sysconfig, zoneinfo
zoneinfo.ZoneInfo("America/Chicago")
print(ssl.get_default_verify_paths().openssl_cafile, sysconfig.get_config_var("LIBDIR"))
"""


def install(prefix):
    channel = ("--override-channels", "-c", "conda-forge")
    run(CONDA, "create", "-y", "-q", "-p", prefix, *channel, "python=3.12", "pip", timeout=500)


def installed(prefix):
    files = (path for path in prefix.rglob("*") if not path.is_symlink() and path.is_file())
    kept = (path for path in files if path.suffix != ".pyc" and "conda-meta" not in path.parts)
    return {path: (path.stat().st_mode, hash(path.read_bytes())) for path in kept}


@pytest.mark.heavy
def test_a_copy_equals_an_environment_installed_in_its_place(tmp_path):
    need(CONDA, "micromamba, mamba or conda")
    source, copy = tmp_path / "shared/env", tmp_path / "node/a-longer-name"
    install(copy)
    expected = installed(copy)
    shutil.rmtree(copy)
    install(source)
    active = {"CONDA_PREFIX": source, "VIRTUAL_ENV": ""}
    ezpz("yeet", "--dst", copy, env=active)
    assert installed(copy) == expected
    with tarfile.open("env.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(source, "env")
    shutil.rmtree(source)
    ezpz("yeet", "env.tar.gz", "--dst", shorter := tmp_path / "e")
    for prefix in (copy, shorter):
        assert f" from {prefix}/lib/" in run(prefix / "bin/pip", "--version").stdout
        found = run(prefix / "bin/python", "-c", WHERE).stdout
        assert found == f"{prefix}/ssl/cert.pem {prefix}/lib\n"


@pytest.mark.parametrize("name", ["{outside}", "../../../../outside", "door/outside", "link"])
def test_a_record_cannot_have_a_file_outside_rewritten(tmp_path, name):
    (source := tmp_path / "env").joinpath("conda-meta").mkdir(parents=True)
    (outside := tmp_path / "outside").write_text(f"{source}\n")
    (source / "inside").write_text(f"-L{source}\n")
    (source / "door").symlink_to(tmp_path)
    (source / "link").symlink_to(outside)
    names = (name.format(outside=outside), "inside")
    paths = [{"_path": name, "prefix_placeholder": "/placeholder"} for name in names]
    (source / "conda-meta/a.json").write_text(json.dumps({"paths_data": {"paths": paths}}))
    (source / "conda-meta/cut-short.json").write_text('{"paths_data')
    ezpz("yeet", source, "--dst", "node/copy")
    assert outside.read_text() == f"{source}\n"
    assert Path("node/copy/inside").read_text() == f"-L{tmp_path}/node/copy\n"
