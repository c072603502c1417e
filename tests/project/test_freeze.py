import os

import pytest

from ezpz.common.errors import EzpzError
from ezpz.project.freeze import choose_files_to_freeze


def test_a_secret_deep_in_a_large_file_is_not_frozen(tmp_path):
    os.environ["HF_TOKEN"] = secret = f"hf_{os.urandom(16).hex()}"
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/__init__.py").touch()
    # It lies across the end of the first 16 MiB.
    (tmp_path / "lib/table.txt").write_text("1234567\n" * ((2 << 20) - 1) + f"{secret}\n")
    with pytest.raises(EzpzError, match=f"table.txt:{2 << 20} holds a secret"):
        choose_files_to_freeze(tmp_path, [])
