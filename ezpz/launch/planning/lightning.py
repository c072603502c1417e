"""Recognises a Lightning program, which has its own way to outlive a Slurm job."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_IMPORT = re.compile(rb"^\s*(import|from) (pytorch_)?lightning\b", re.MULTILINE)
_LOCKED = re.compile(rb"^(pytorch-)?lightning==", re.MULTILINE)
_MOST_BYTES = 4 << 20


def uses_lightning(command: Sequence[str], project: Path | None, env: Mapping[str, str]) -> bool:
    # By these names Lightning knows an interactive job, where it ignores Slurm.
    if env.get("ENVIRONMENT") != "BATCH" or env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return False
    files = [(Path(word), _IMPORT) for word in command[:20] if word.endswith(".py")]
    for file, pattern in [*files, *([(project / "ezpz.lock", _LOCKED)] if project else [])]:
        with contextlib.suppress(OSError), file.open("rb") as stream:
            if pattern.search(stream.read(_MOST_BYTES)):
                return True
    return False
