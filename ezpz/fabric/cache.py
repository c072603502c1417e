"""What trials have found, kept in the store's cache under all that could change the result."""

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
from ezpz.cluster.sites import job_has_directive
from ezpz.common.text import read_json, read_text
from ezpz.fabric.choice import FabricCandidate, FabricProof
from ezpz.fabric.trial import interpreter
from ezpz.launch.prepare import PreparedLaunch
from ezpz.node.binds import nccl_settings_files
from ezpz.store import Store

_FORMAT = 1
_FABRIC_VARIABLE = re.compile(r"(NCCL|RCCL|CCL|FI|OFI|I_MPI|UCX|PSM3|GLOO)_.*|TORCH_BACKEND")
_BESIDE_THE_POINT = re.compile(r".*(DEBUG|LOG_LEVEL|_HYDRA_).*")
_DEPENDENCY_LAYER = ("vendor", "torch", "base", "base_digest", "lock_sha256", "system_packages")
# Hosts from a hostfile have no job that ends.
_WITHOUT_A_JOB_SECONDS = 12 * 3600
_OF_A_JOB_SECONDS = 30 * 24 * 3600


class TrialResult(NamedTuple):
    recipe: str
    """The winner's name, or "tcp". Empty if the image has no torch."""
    proof: FabricProof | None = None
    reasons: Sequence[str] = ()
    """Why the recipes before it were passed over."""
    had_bad_luck: bool = False
    """Whether one of those may work in another job."""


class FabricCache:
    def __init__(self) -> None:
        self._folder = Store().cache / "fabric"
        self._kept: dict[Path, TrialResult] = {}
        """For a store that cannot be written."""

    def lasting(self, prepared: PreparedLaunch) -> Path:
        return self._folder / f"{_digest(_circumstances(prepared))}.json"

    def of_this_job(self, prepared: PreparedLaunch, hosts: Sequence[str]) -> Path:
        """With other hosts, as after a failover, a sick node may be gone."""
        env = prepared.here.env
        job = scheduler.job_id(env) if (scheduler := active_scheduler(env)) else None
        name = _digest([_circumstances(prepared), job, list(hosts)])
        return self._folder / ("jobs" if job else "hosts") / f"{name}.json"

    def recall(self, file: Path) -> TrialResult | None:
        if file in self._kept:
            return self._kept[file]
        try:
            if _is_stale(file):
                return None
            saved = read_json(file)
            proof = FabricProof(**saved["proof"]) if saved["proof"] else None
            return TrialResult(saved["recipe"], proof, saved["reasons"])
        except (OSError, ValueError, KeyError, TypeError):  # It costs only a trial.
            return None

    def keep(self, file: Path, result: TrialResult) -> None:
        self._kept[file] = result
        saved = result._asdict() | {"proof": result.proof and result.proof._asdict()}
        with contextlib.suppress(OSError):
            with Store().write(file, is_durable=False) as partial:
                partial.write_text(json.dumps(saved, indent=2))
            for other in filter(_is_stale, file.parent.glob("*.json")):
                other.unlink()

    def forget(self, file: Path) -> None:
        self._kept.pop(file, None)
        with contextlib.suppress(OSError):
            file.unlink()


def _is_stale(file: Path) -> bool:
    limit = {"hosts": _WITHOUT_A_JOB_SECONDS, "jobs": _OF_A_JOB_SECONDS}.get(file.parent.name)
    return limit is not None and time.time() - file.stat().st_mtime > limit


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _circumstances(prepared: PreparedLaunch) -> dict[str, object]:
    image, here = prepared.image, prepared.here
    assert image and here.engine
    site = here.allocation.site
    layer = [image.metadata.get(name) for name in _DEPENDENCY_LAYER] if image.vendor else None
    return {
        "format": _FORMAT,
        "image": layer or image.sha256 or image.name,
        "recipes": [_describe(prepared, candidate) for candidate in here.fabric.viable],
        "site": site and [site.key, vars(site.container)],
        "variables": [_fabric_variables(here.env), _fabric_variables(prepared.request.exports)],
        "programs": [here.engine.name, here.launcher.name, interpreter(prepared)],
        "machine": [here.allocation.gpus.vendor, here.allocation.gpus.driver, os.uname().release],
        "shares_nodes": prepared.layout.per_node > 1,
        **_nccl_settings({**here.env, **prepared.request.exports}),
    }


def _nccl_settings(env: Mapping[str, str]) -> dict[str, str]:
    return {file: read_text(Path(file), errors="replace") for file in nccl_settings_files(env)}


def _fabric_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in env.items()
        if _FABRIC_VARIABLE.fullmatch(name) and not _BESIDE_THE_POINT.fullmatch(name)
    }


def _describe(prepared: PreparedLaunch, candidate: FabricCandidate) -> list[object]:
    files = []
    watched = [file for pattern in candidate.recipe.watches for file in glob.glob(pattern)]  # noqa: PTH207
    bound = filter(os.path.isfile, (bind.source for bind in candidate.binds))
    for file in sorted([*candidate.libraries.values(), *watched, *bound]):
        with contextlib.suppress(OSError):
            status = Path(file).stat()
            files.append([file, status.st_size, status.st_mtime_ns])
    site, here = prepared.here.allocation.site, prepared.here
    directives = site.directives if site else ()
    given = [d.variables for d in directives if job_has_directive(d, here.env, here.missing_paths)]
    return [vars(candidate.recipe), files, list(filter(None, given))]
