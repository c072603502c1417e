"""The tracker backend for Weights & Biases."""

import contextlib
import netrc
import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ezpz._version import __version__
from ezpz.cluster.rank_env import get_rank
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.common.secrets import redact_command
from ezpz.configs import PathLike
from ezpz.distributed.world import get_machine, get_world_size
from ezpz.tracker import backend
from ezpz.tracker.backend import TrackerBackend, TrackerDisabled, TrackerUpdate
from ezpz.utils.conversion import to_config_dict
from ezpz.utils.run_identity import run_folder_name
from ezpz.utils.timing import active_wandb_run

_FINISH_SECONDS = 600
_DISABLED = "W&B is disabled"
# W&B's own steps cannot go back, as a resumed run's do.
_AXIS = "ezpz/step"


def _why_unavailable(mode: str | None = None) -> str | None:
    import wandb  # noqa: F401 (its absence is the first reason)

    mode = (mode or os.environ.get("WANDB_MODE", "")).lower()
    if mode == "disabled" or os.environ.get("WANDB_DISABLED", "").lower() not in ("", "0", "false"):
        return _DISABLED
    if mode in ("offline", "dryrun") or active_wandb_run() or _has_credentials():
        return None
    # wandb would ask for a key, and wait for ever in a batch job.
    return "there are no credentials; run `wandb login`, or set WANDB_MODE=offline"


def _has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        hosts = netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
        server = urlsplit(os.environ.get("WANDB_BASE_URL", "")).netloc
        return server in hosts or any("wandb" in host for host in hosts)
    return False


def verify_wandb() -> bool:
    """Return whether W&B is installed, enabled, and offline or logged in. No request is made."""
    try:
        return _why_unavailable() is None
    except ImportError:
        return False


class WandbBackend(TrackerBackend):
    """A tracker backend that joins the live W&B run, or starts one with the given options."""

    name = "wandb"

    @classmethod
    def _prepare(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        if reason := _why_unavailable(options.get("mode")):
            raise (TrackerDisabled if reason == _DISABLED else EzpzError)(reason)
        return {}

    @classmethod
    def _seconds_to_start(cls) -> float:
        return read_positive_number(os.environ, "WANDB_INIT_TIMEOUT", backend.tracker_timeout())

    @classmethod
    def _seconds_to_finish(cls) -> float:
        if os.environ.get("WANDB_FINISH_TIMEOUT") in ("0", "0.0"):  # W&B's word for no limit.
            return threading.TIMEOUT_MAX / 2
        default = backend.tracker_timeout(_FINISH_SECONDS)
        return read_positive_number(os.environ, "WANDB_FINISH_TIMEOUT", default)

    def __init__(
        self,
        project_name: str | None = None,
        config: Any = None,
        outdir: PathLike | None = None,
        rank: int | None = None,
        **options: Any,
    ) -> None:
        import wandb

        if backend.is_smoke_test():
            options["mode"] = "offline"
        self._wandb: Any = wandb
        self.run: Any = None
        self._open_step: int | None = None
        self._keys_on_axis: set[str] = set()
        self._is_resumed: bool | None = None
        if (get_rank() if rank is None else rank) != 0:
            return
        if run_name := options.pop("run_name", None):  # MLflow's word for it.
            options.setdefault("name", run_name)
        options.pop("run_id", None)
        if outdir:
            Path(outdir).mkdir(parents=True, exist_ok=True)
            options.setdefault("dir", str(outdir))
        project = re.sub(r"[/\\#?%:]", "-", project_name or backend.default_project_name())[:128]
        # Without these, an unreachable server holds the program at its start and at its exit.
        limits = {"init": self._seconds_to_start(), "finish": self._seconds_to_finish()}
        settings: dict[str, Any] = {}
        for phase, seconds in limits.items():
            name = f"{phase}_timeout"
            if name in wandb.Settings.model_fields and f"WANDB_{name.upper()}" not in os.environ:
                settings[name] = seconds
        if redact_command(sys.argv, os.environ) != sys.argv:
            settings["x_disable_meta"] = True  # W&B's facts about a run include its arguments.
        defaults: dict[str, Any] = {"project": project, "settings": settings}
        if run_folder_name() and not options.get("reinit") and "WANDB_RUN_ID" not in os.environ:
            defaults |= {"id": run_folder_name(), "resume": "allow"}
        self.run = None if options.get("reinit") else active_wandb_run()
        self.run = self.run or wandb.init(**defaults | options)
        about = {
            "ezpz_version": __version__,
            "world_size": get_world_size(),
            "machine": get_machine(),
            "image_sha256": os.environ.get("EZPZ_IMAGE_SHA256"),
        }
        self.log_config(about | ({"config": to_config_dict(config)} if config else {}))

    def log(self, metrics: dict[str, Any], step: int | None = None, commit: bool = True) -> None:
        """Log metrics, keeping their step open, since W&B drops what comes for a closed one."""
        if not self.run:
            return
        if self._open_step is not None and step != self._open_step:
            self.run.log({}, commit=True)
            self._open_step = None
        if step is None:
            self.run.log(metrics, commit=commit)
            return
        current = self.run.step
        if step < current:
            self._put_on_axis(metrics)
        self.run.log({**metrics, _AXIS: step}, step=max(step, current), commit=False)
        self._open_step = step

    def _log_updates(self, updates: Sequence[TrackerUpdate]) -> None:
        for metrics, step, commit, _, x in updates:
            if x is None or not self.run:
                self.log(metrics, step, commit)
            else:  # Not as a step, since updates with the same counter must keep their own rows.
                if self._is_resumed is None:  # Offline, W&B does not know that a run is resumed.
                    self._is_resumed = self.run.resumed or x > 1
                if self._is_resumed:
                    self._put_on_axis(metrics)
                self.log({**metrics, _AXIS: x}, commit=commit)

    def _put_on_axis(self, metrics: Mapping[str, Any]) -> None:
        for key in metrics.keys() - self._keys_on_axis:
            self.run.define_metric(key, step_metric=_AXIS)
        self._keys_on_axis.update(metrics)

    def log_config(self, config: dict[str, Any]) -> None:
        if self.run:
            self.run.config.update(config, allow_val_change=True)

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        self.log({key: self._wandb.Table(columns=list(columns), data=list(data))}, commit=False)

    def log_image(self, key: str, image_path: PathLike, caption: str | None = None) -> None:
        self.log({key: self._wandb.Image(str(image_path), caption=caption)}, commit=False)

    def log_artifacts(self, paths: Mapping[str, PathLike]) -> None:
        if self.run and paths:
            artifact = self._wandb.Artifact(f"ezpz-{self.run.id}", type="results")
            for path in map(Path, paths.values()):
                (artifact.add_dir if path.is_dir() else artifact.add_file)(str(path), path.name)
            self.run.log_artifact(artifact)

    def watch(self, model: Any, **options: Any) -> None:
        if self.run:
            self.run.watch(model, **options)

    def finish(self) -> None:
        if self.run:
            self.run.finish()
