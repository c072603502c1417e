"""MLflow."""

import io
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ezpz._version import __version__
from ezpz.cluster.rank_env import get_rank
from ezpz.common.errors import EzpzError, has_crashed
from ezpz.common.text import SETTINGS_LIMIT, read_text, too_large_error
from ezpz.output_paths import claim_unique_name, safe_file_name
from ezpz.tracker.backend import (
    StrPath,
    TrackerBackend,
    TrackerUpdate,
    default_project_name,
    is_smoke_test,
)
from ezpz.utils.conversion import flatten_dict, to_config_dict, to_json_value
from ezpz.utils.run_identity import run_id_from_env

T = TypeVar("T")

# A .env also holds settings of the program's, which only rank 0 would get.
_MOST_DOTENV_LINES = 2000
_OWN_VARIABLES = ("MLFLOW_", "AMSC_", "AM_SC_", "DATABRICKS_", "WANDB_")
# The server's limits.
_METRICS_PER_REQUEST = 1000
_PARAMETERS_PER_REQUEST = 100
_NAME_LENGTH = 250
_VALUE_LENGTH = 6000


def _name(key: str) -> str:
    parts = (re.sub(r"[^\w.\- :]|^\.+|^$", "_", part) for part in str(key).split("/"))
    return "/".join(parts)[:_NAME_LENGTH].rstrip("/")


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _load_settings() -> None:
    """The nearest `.env` beats the shell, which beats `~/.amsc.env`."""
    import dotenv

    for file, wins in ((Path.home() / ".amsc.env", False), (dotenv.find_dotenv(usecwd=True), True)):
        if file and os.path.exists(file) and not os.path.isdir(file) and not is_smoke_test():  # noqa: PTH110, PTH112
            for name, value in _read_dotenv(Path(file)).items():
                is_wanted = name.startswith(_OWN_VARIABLES) and (wins or name not in os.environ)
                if is_wanted and value is not None:
                    os.environ[name] = value
    # MLflow's own patience is minutes per request, during which it would take nothing else.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")


def _read_dotenv(file: Path) -> dict[str, str | None]:
    """python-dotenv is quadratic in the settings, and each `${NAME}` may double a value."""
    import dotenv.parser

    text, sizes = read_text(file, SETTINGS_LIMIT), dict[str | None, int]()
    for number, binding in enumerate(dotenv.parser.parse_stream(io.StringIO(text)), start=1):
        if number > _MOST_DOTENV_LINES:
            raise EzpzError(f"{file} has over {_MOST_DOTENV_LINES:,} lines, the limit; shorten it")
        names = re.findall(r"\$\{(\w*)", value := binding.value or "")
        sizes[binding.key] = len(value) + sum(sizes.get(n, len(os.getenv(n, ""))) for n in names)
        if sizes[binding.key] > SETTINGS_LIMIT:
            raise too_large_error(f"the value of {binding.key} in {file}", SETTINGS_LIMIT)
    return dotenv.dotenv_values(stream=io.StringIO(text))


def _api_key() -> str | None:
    key = os.environ.get("AMSC_API_KEY") or os.environ.get("AM_SC_API_KEY")
    return None if os.environ.get("MLFLOW_TRACKING_TOKEN") else key


class _ApiKeyHeader:
    def in_context(self) -> bool:
        return bool(_api_key())

    def request_headers(self) -> dict[str, str]:
        return {"X-Api-Key": _api_key() or ""}


class MLflowBackend(TrackerBackend):
    """Joins the active run or `MLFLOW_RUN_ID`, or starts one. It logs numbers only."""

    name = "mlflow"
    _batch_size = 200
    _is_remote = True

    @classmethod
    def _prepare(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        _load_settings()
        import mlflow
        from mlflow.tracking.request_header.registry import _request_header_provider_registry

        if not any(isinstance(known, _ApiKeyHeader) for known in _request_header_provider_registry):
            _request_header_provider_registry.register(_ApiKeyHeader)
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
            latest = self._client.get_run(self._run_id).data._metric_objs
            self._next_step = 1 + max(metric.step for metric in latest)
        # A parameter cannot change, and a run that is joined has its own already.
        given = self.run.data.params
        flat = flatten_dict({"config": to_config_dict(config)}, ".") if config else {}
        self.log_config({key: value for key, value in flat.items() if _name(key) not in given})

    def _create(self, project_name: str | None, run_name: str | None) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        name = name or (project_name or default_project_name()).replace(".", "-")
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        tags = {"ezpz_version": __version__, "image_sha256": os.environ.get("EZPZ_IMAGE_SHA256")}
        if given := run_id_from_env():
            tags["ezpz_run"] = own = _name(given)
            for run in self._client.search_runs([experiment], f"tags.ezpz_run = '{own}'"):
                if run_name in (None, run.info.run_name):
                    self._client.update_run(run.info.run_id, status="RUNNING")
                    return run
        tags = {key: value for key, value in tags.items() if value}
        return self._client.create_run(experiment, run_name=run_name, tags=tags)

    def log(self, metrics: dict[str, Any], step: int | None = None, commit: bool = True) -> None:
        self._log_entries([TrackerUpdate(metrics, step, commit, time.time())])

    def _log_entries(self, entries: Sequence[TrackerUpdate]) -> None:
        if not self.run:
            return
        points = []
        for metrics, given_step, commit, timestamp, x in entries:
            step = int(next(n for n in (given_step, x, self._next_step) if n is not None))
            self._next_step = step + commit
            for key, value in metrics.items():
                if isinstance(value, int | float):
                    # So that MLflow charts a rank's own value beside the statistics.
                    name = self._own_name(f"{key}/local" if f"{key}/mean" in metrics else key)
                    points.append(
                        self._entities.Metric(name, float(value), int(timestamp * 1e3), step)
                    )
        for batch in _batches(points, _METRICS_PER_REQUEST):
            self._client.log_batch(self._run_id, metrics=batch)

    def _own_name(self, key: str) -> str:
        """`acc@1` and `acc#1` must not share a chart, though MLflow takes neither's sign."""
        if key not in self._names:
            self._names[key] = claim_unique_name(_name(key), self._taken, key=str)
        return self._names[key]

    def log_config(self, config: dict[str, Any]) -> None:
        if self.run:
            flat = {_name(k): str(v)[:_VALUE_LENGTH] for k, v in flatten_dict(config, ".").items()}
            parameters = [self._entities.Param(*item) for item in flat.items()]
            for batch in _batches(parameters, _PARAMETERS_PER_REQUEST):
                self._client.log_batch(self._run_id, params=batch)

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        if self.run:
            table = to_json_value({"columns": columns, "data": list(data)})
            self._client.log_dict(self._run_id, table, f"tables/{safe_file_name(key)}.json")

    def log_image(self, key: str, image_path: StrPath, caption: str | None = None) -> None:
        if self.run:
            self._client.log_artifact(
                self._run_id, image_path, _name(key).rpartition("/")[0] or None
            )

    def log_artifacts(self, paths: Mapping[str, StrPath]) -> None:
        for path in paths.values() if self.run else ():
            self._client.log_artifact(self._run_id, path)

    def finish(self) -> None:
        if self.run:
            self._client.set_terminated(self._run_id, "FAILED" if has_crashed() else "FINISHED")
