import os
from pathlib import Path

import pytest


@pytest.fixture
def project(monkeypatch):
    """An empty folder to work in, under the usual umask."""
    umask = os.umask(0o022)
    Path("work").mkdir()
    monkeypatch.chdir("work")
    yield Path.cwd()
    os.umask(umask)
