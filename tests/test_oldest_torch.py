"""The runtime's tests again, with the oldest torch that pyproject.toml allows."""

import re
import shutil

import pytest
from support import BIN, ROOT, need, run

pytestmark = [pytest.mark.heavy, pytest.mark.slow, pytest.mark.timeout(1800)]

FOLDERS = ("checkpoint", "conformance", "distributed", "flops", "formats", "history", "observer")


def test_the_runtime(tmp_path):
    need(shutil.which("micromamba"), "micromamba, for conda-forge's CPU build of an older torch")
    oldest = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    python = tmp_path / "env/bin/python"
    create = ["micromamba", "create", "-yq", "--override-channels", "-c", "conda-forge", "-p"]
    run(*create, tmp_path / "env", "python=3.11", f"pytorch-cpu={oldest}", timeout=900)
    packages = ["-e", f"{ROOT}[runtime,mpi]", "mpich", "-r", ROOT / "ci/requirements.txt"]
    run(BIN / "uv", "pip", "install", "--python", python, *packages, timeout=600)
    assert run(python, "-c", "import torch; print(torch.__version__)").stdout.startswith(oldest)
    run(
        python, "-m", "pytest", "-q", *(f"tests/{name}" for name in FOLDERS), cwd=ROOT, timeout=1500
    )
    shutil.rmtree(tmp_path / "env")
