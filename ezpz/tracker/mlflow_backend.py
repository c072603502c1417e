"""The tracker backend for MLflow."""

import io
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ezpz import mlflow_plugin
from ezpz._version import __version__
from ezpz.cluster.rank_env import get_rank
from ezpz.common.errors import EzpzError, is_crashing
from ezpz.common.text import SETTINGS_LIMIT, read_text, too_large_error
from ezpz.configs import PathLike
from ezpz.output_paths import deduplicate_name, safe_file_name
from ezpz.tracker.backend import TrackerBackend, TrackerUpdate, default_project_name, is_smoke_test
from ezpz.utils.conversion import flatten_dict, to_config_dict, to_json_value
from ezpz.utils.run_identity import run_id_from_env

T = TypeVar("T")

_MOST_DOTENV_LINES = 2000
# Only these are taken from a .env, since its other settings would reach rank 0 alone.
_OWN_VARIABLES = ("MLFLOW_", "AMSC_", "AM_SC_", "DATABRICKS_", "WANDB_")
# The server's limits.
_METRICS_PER_REQUEST = 1000
_PARAMETERS_PER_REQUEST = 100
_NAME_LENGTH = 250
_VALUE_LENGTH = 6000


def _valid_name(key: str) -> str:
    parts = (re.sub(r"[^\w.\- :]|^\.+|^$", "_", part) for part in str(key).split("/"))
    return "/".join(parts)[:_NAME_LENGTH].rstrip("/")


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _load_settings() -> None:
    """Set MLflow's variables. The nearest `.env` beats the shell, which beats `~/.amsc.env`."""
    import dotenv

    for file, wins in ((Path.home() / ".amsc.env", False), (dotenv.find_dotenv(usecwd=True), True)):
        if file and os.path.exists(file) and not os.path.isdir(file) and not is_smoke_test():  # noqa: PTH110, PTH112
            for name, value in _read_dotenv(Path(file)).items():
                is_wanted = name.startswith(_OWN_VARIABLES) and (wins or name not in os.environ)
                if is_wanted and value is not None:
                    os.environ[name] = value
    # By default MLflow retries a request for minutes, which would hold up all later updates.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")


def _read_dotenv(file: Path) -> dict[str, str | None]:
    """Parse a `.env` within limits: python-dotenv is quadratic, and `${NAME}` can double sizes."""
    import dotenv.parser

    text, sizes = read_text(file, SETTINGS_LIMIT), dict[str | None, int]()
    for number, binding in enumerate(dotenv.parser.parse_stream(io.StringIO(text)), start=1):
        if number > _MOST_DOTENV_LINES:
            raise EzpzError(f"{file} has over {_MOST_DOTENV_LINES:,} lines, the limit; shorten it")
        value = binding.value or ""
        names = re.findall(r"\$\{(\w*)", value)
        sizes[binding.key] = len(value) + sum(sizes.get(n, len(os.getenv(n, ""))) for n in names)
        if sizes[binding.key] > SETTINGS_LIMIT:
            raise too_large_error(f"the value of {binding.key} in {file}", SETTINGS_LIMIT)
    return dotenv.dotenv_values(stream=io.StringIO(text))


class MLflowBackend(TrackerBackend):
    """A tracker backend that joins the active MLflow run or `MLFLOW_RUN_ID`, or starts one."""

    name = "mlflow"
    _batch_size = 200
    _is_remote = True

    @classmethod
    def _prepare(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        _load_settings()
        mlflow_plugin.ApiKeyHeaderProvider.is_enabled = True
        import mlflow

        # The active run belongs to the caller's thread.
        active = mlflow.active_run()
        return {"run_id": active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID", "")}

    def __init__(
        self,
        project_name: str | None = None,
        config: Any = None,
        rank: int | None = None,
        run_name: str | None = None,
        run_id: str | None = None,
    ) -> None:
        self.run: Any = None
        if (get_rank() if rank is None else rank) != 0:
            return
        if run_id is None:
            run_id = self._prepare({})["run_id"]
        import mlflow

        self._client: Any = mlflow.MlflowClient()
        self._entities: Any = mlflow.entities
        self._next_step = 0
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self.run = self._client.get_run(run_id) if run_id else self._create(project_name, run_name)
        self._run_id = self.run.info.run_id
        if run_id_from_env() and self.run.data.metrics:  # Go on after an earlier job's steps.
            latest = self._client.get_run(self._run_id).data.to_proto().metrics
            self._next_step = 1 + max(metric.step for metric in latest)
        # A parameter cannot change, and a run that is joined has its own already.
        given = self.run.data.params
        flat = flatten_dict({"config": to_config_dict(config)}, ".") if config else {}
        self.log_config({key: flat[key] for key in flat if _valid_name(key) not in given})

    def _create(self, project_name: str | None, run_name: str | None) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        name = name or (project_name or default_project_name()).replace(".", "-")
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        tags = {"ezpz_version": __version__, "image_sha256": os.environ.get("EZPZ_IMAGE_SHA256")}
        if given := run_id_from_env():
            tags["ezpz_run"] = own = _valid_name(given)
            for run in self._client.search_runs([experiment], f"tags.ezpz_run = '{own}'"):
                if run_name in (None, run.info.run_name):
                    self._client.update_run(run.info.run_id, status="RUNNING")
                    return run
        tags = {key: value for key, value in tags.items() if value}
        return self._client.create_run(experiment, run_name=run_name, tags=tags)

    def log(self, metrics: dict[str, Any], step: int | None = None, commit: bool = True) -> None:
        self._log_updates([TrackerUpdate(metrics, step, commit, time.time())])

    def _log_updates(self, updates: Sequence[TrackerUpdate]) -> None:
        if not self.run:
            return
        points = []
        for metrics, given_step, commit, timestamp, x in updates:
            step = int(next(n for n in (given_step, x, self._next_step) if n is not None))
            self._next_step, milliseconds = step + commit, int(timestamp * 1e3)
            for key, value in metrics.items():
                if isinstance(value, int | float):
                    # So that MLflow charts a rank's own value beside the statistics.
                    name = self._metric_name(f"{key}/local" if f"{key}/mean" in metrics else key)
                    points.append(self._entities.Metric(name, float(value), milliseconds, step))
        for batch in _batches(points, _METRICS_PER_REQUEST):
            self._client.log_batch(self._run_id, metrics=batch)

    def _metric_name(self, key: str) -> str:
        """Return a valid name that no other key has, as `acc@1` and `acc#1` both become `acc_1`."""
        if key not in self._names:
            self._names[key] = deduplicate_name(_valid_name(key), self._taken, key=str)
        return self._names[key]

    def log_config(self, config: dict[str, Any]) -> None:
        if self.run:
            flat = {_valid_name(key): str(x) for key, x in flatten_dict(config, ".").items()}
            parameters = [self._entities.Param(key, flat[key][:_VALUE_LENGTH]) for key in flat]
            for batch in _batches(parameters, _PARAMETERS_PER_REQUEST):
                self._client.log_batch(self._run_id, params=batch)

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        if self.run:
            table = to_json_value({"columns": columns, "data": list(data)})
            self._client.log_dict(self._run_id, table, f"tables/{safe_file_name(key)}.json")

    def log_image(self, key: str, image_path: PathLike, caption: str | None = None) -> None:
        if self.run:
            folder = _valid_name(key).rpartition("/")[0]
            self._client.log_artifact(self._run_id, image_path, folder or None)

    def log_artifacts(self, paths: Mapping[str, PathLike]) -> None:
        for path in paths.values() if self.run else ():
            self._client.log_artifact(self._run_id, path)

    def finish(self) -> None:
        if self.run:
            self._client.set_terminated(self._run_id, "FAILED" if is_crashing() else "FINISHED")
