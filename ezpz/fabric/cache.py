"""Keeps the results of fabric trials in the store, keyed by everything that could change them."""

import contextlib
import glob
import hashlib
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.schedulers import active_scheduler
from ezpz.common.arguments import runs_python
from ezpz.common.text import read_json, read_text
from ezpz.fabric.choice import FabricCandidate, FabricContext, FabricReport
from ezpz.node.binds import nccl_settings_files
from ezpz.store import Store

_FABRIC_VARIABLE = re.compile(r"(NCCL|RCCL|CCL|FI|OFI|I_MPI|UCX|PSM3|GLOO)_.*|TORCH_BACKEND")
_IRRELEVANT_VARIABLE = re.compile(r".*(DEBUG|LOG_LEVEL|_HYDRA_).*")
_DEPENDENCY_LAYER = ("vendor", "torch", "base", "base_digest", "lock_sha256", "system_packages")
# By folder. Hosts from a hostfile have no job that ends, so their results must expire soon.
_LIFETIME_SECONDS = {"hosts": 12 * 3600, "jobs": 30 * 24 * 3600}


class FabricTrialResult(NamedTuple):
    """Which network configuration (fabric recipe) passed a test run, and why others failed."""

    recipe: str
    """The winner's name, or "tcp". Empty if the image has no torch."""
    proof: FabricReport | None = None
    reasons: Sequence[str] = ()
    """Why the recipes before the winner were passed over."""
    had_bad_luck: bool = False
    """Whether one of those may work in another job."""


class FabricCache:
    """Remembers on disk which network configuration passed its test. I/O errors are ignored."""

    def __init__(self) -> None:
        self._store = Store()
        self._in_memory: dict[Path, FabricTrialResult] = {}

    def cross_job_cache_file(self, context: FabricContext) -> Path:
        """Return the cache file for a network test valid in any job with this image here."""
        return self._store.cache / "fabric" / _file_name(_cache_key(context))

    def job_cache_file(self, context: FabricContext, hosts: Sequence[str]) -> Path:
        """Return the cache file for a network test valid only in this job, on these hosts."""
        scheduler = active_scheduler(context.env)
        job = scheduler.job_id(context.env) if scheduler else None
        name = _file_name([_cache_key(context), job, list(hosts)])
        return self._store.cache / "fabric" / ("jobs" if job else "hosts") / name

    def load(self, file: Path) -> FabricTrialResult | None:
        """Return a cached network test's result, or None if it is missing, expired or damaged."""
        if file in self._in_memory:
            return self._in_memory[file]
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if not _is_expired(file):
                saved = read_json(file)
                proof = FabricReport(**saved["proof"]) if saved["proof"] else None
                return FabricTrialResult(saved["recipe"], proof, saved["reasons"])
        return None

    def save(self, file: Path, result: FabricTrialResult) -> None:
        """Write a network test's result to a cache file, and delete expired files beside it."""
        self._in_memory[file] = result
        saved = result._asdict() | {"proof": result.proof and result.proof._asdict()}
        with contextlib.suppress(OSError):
            with self._store.write(file, is_durable=False) as partial:
                partial.write_text(json.dumps(saved, indent=2))
            for other in filter(_is_expired, file.parent.glob("*.json")):
                other.unlink()

    def delete(self, file: Path) -> None:
        """Remove a network test's result from the cache, if it is there."""
        self._in_memory.pop(file, None)
        with contextlib.suppress(OSError):
            file.unlink()


def probe_python(context: FabricContext) -> str:
    """Return the network test's Python: python3, or in a non-ezpz image the command's own."""
    is_foreign = not context.image_metadata.get("vendor")
    return context.command[0] if is_foreign and runs_python(context.command) else "python3"


def _is_expired(file: Path) -> bool:
    limit = _LIFETIME_SECONDS.get(file.parent.name)
    return limit is not None and time.time() - file.stat().st_mtime > limit


def _file_name(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32] + ".json"


def _cache_key(context: FabricContext) -> dict[str, object]:
    site, gpus, metadata = context.allocation.site, context.allocation.gpus, context.image_metadata
    layer = [metadata.get(name) for name in _DEPENDENCY_LAYER] if metadata.get("vendor") else None
    nccl_files = nccl_settings_files(context.rank_env)
    return {
        "format": 1,
        "image": layer or context.image_sha256 or context.image_name,
        "recipes": [_recipe_key(context, candidate) for candidate in context.offer.viable],
        "site": site and [site.key, vars(site.container)],
        "variables": [_fabric_variables(context.env), _fabric_variables(context.exports)],
        "programs": [context.engine, context.launcher, probe_python(context)],
        "machine": [gpus.vendor, gpus.driver, os.uname().release],
        "shares_nodes": context.ranks_per_node > 1,
        **{file: read_text(Path(file), errors="replace") for file in nccl_files},
    }


def _fabric_variables(env: Mapping[str, str]) -> dict[str, str]:
    names = filter(_FABRIC_VARIABLE.fullmatch, env)
    return {name: env[name] for name in names if not _IRRELEVANT_VARIABLE.fullmatch(name)}


def _recipe_key(context: FabricContext, candidate: FabricCandidate) -> list[object]:
    files = []
    watched = [file for pattern in candidate.recipe.watches for file in glob.glob(pattern)]  # noqa: PTH207
    bound = filter(os.path.isfile, (bind.source for bind in candidate.binds))
    for file in sorted([*candidate.libraries.values(), *watched, *bound]):
        with contextlib.suppress(OSError):
            status = Path(file).stat()
            files.append([file, status.st_size, status.st_mtime_ns])
    return [vars(candidate.recipe), files, context.job_directive_variables]
