"""`History`, to which a training loop gives its metrics."""

import contextlib
import logging
import operator
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz.cluster.rank_env import get_rank
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.common.step_counters import MonotonicStep
from ezpz.configs import PathLike
from ezpz.distributed.world import get_world_size
from ezpz.history import table
from ezpz.history.journal import MetricsJournal
from ezpz.history.journal_lines import MetricsUpdate, records_to_table, reject_oversized_metrics
from ezpz.history.run_info import collect_run_info
from ezpz.history.table import MetricsRow, MetricsTable
from ezpz.log import get_logger, json_log_path
from ezpz.output_paths import get_timestamp, safe_file_name, submit_dir
from ezpz.tracker import CSVBackend, Tracker
from ezpz.tracker.setup import make_default_tracker
from ezpz.utils.conversion import flatten_dict, tensors_to_cpu, to_config_dict, to_metric_value
from ezpz.utils.formatting import format_compact_summary
from ezpz.utils.measured_values import perf_metric_keys
from ezpz.utils.run_identity import run_folder_name

if TYPE_CHECKING:
    import xarray as xr

    from ezpz.history.rank_statistics import CrossRankStatistics
    from ezpz.history.results import RunReportFiles

logger = get_logger(__name__)

_MAX_RANKS_FOR_STATISTICS = 384
_MAX_UPLOADED_ROWS = 200_000  # What a table of W&B holds.
_NUMBERS = frozenset({float, int, bool})


def _wants_statistics(asked: bool | None) -> bool:
    size = get_world_size()
    if size == 1 or os.getenv("EZPZ_NO_DISTRIBUTED_HISTORY") or os.getenv("EZPZ_LOCAL_HISTORY"):
        return False
    return size <= _MAX_RANKS_FOR_STATISTICS if asked is None else asked


def _default_timeout() -> float:
    return read_positive_number(os.environ, "EZPZ_HISTORY_TIMEOUT", 1800)


def _to_row(metrics: Mapping[str, Any]) -> MetricsRow:
    if _NUMBERS.issuperset(map(type, metrics.values())) and set(map(type, metrics)) == {str}:
        return dict(metrics)
    flat = tensors_to_cpu(flatten_dict(metrics, "/"))
    row = {key: to_metric_value(value) for key, value in flat.items()}
    reject_oversized_metrics(row)
    return row


def _find_exchange() -> "CrossRankStatistics | None":
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        return None
    from ezpz.history.rank_statistics import get_cross_rank_statistics

    return get_cross_rank_statistics()


class History:
    """Records a training's metrics in memory, in a JSONL file and in trackers such as W&B.

    With several ranks, every rank must make every `update`, which waits `timeout` seconds for the
    others. `timings` names the metrics that `ezpz rerun --check` must not compare, such as speeds.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        *,
        report_dir: PathLike | None = None,
        report_enabled: bool = True,
        jsonl_path: PathLike | None = None,
        jsonl_overwrite: bool = False,
        distributed_history: bool | None = None,
        project_name: str | None = None,
        backends: str | Sequence[str] | None = None,
        config: Any = None,
        outdir: PathLike | None = None,
        tracker: Tracker | None = None,
        timeout: float | None = None,
        timings: Iterable[str] | None = None,
    ) -> None:
        self.keys = list(keys or ())
        self.distributed_history = _wants_statistics(distributed_history)
        self._timeout = timeout or _default_timeout()
        self._id = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        self._report_enabled, self._config = report_enabled, config
        timings = [timings] if isinstance(timings, str) else timings
        self._timings = None if timings is None else tuple(timings)
        self._own_rows, self._is_resumed = MetricsTable(), False
        self._all_rows: MetricsTable | None = None
        self._lists: dict[str, list[Any]] | None = None
        self._has_warned = False
        self._exchange: CrossRankStatistics | None = None

        folder = Path(report_dir or submit_dir() / "outputs/history", run_folder_name() or self._id)
        if outdir and not report_dir:
            folder = Path(outdir)
        path = Path(jsonl_path or folder / f"{self._id}.jsonl")
        if path.is_dir():
            raise ValueError(f"jsonl_path={str(path)!r} is a folder; name a file in it")
        self._journal = MetricsJournal(path, bool(jsonl_path), jsonl_overwrite)
        self._is_rank_zero = get_rank() == 0
        self.tracker = tracker or make_default_tracker(project_name, backends, config, outdir)
        self._was_given_tracker = tracker is not None
        if isinstance(self.tracker, Tracker):
            self.tracker.resume_step_axis(MonotonicStep(past=()))
        if tracker and config:
            tracker.log_config(to_config_dict(config))
        logger.info("Using History with distributed_history=%s", self.distributed_history)

    @property
    def history(self) -> dict[str, list[Any]]:
        """Each metric's values as a list. Once used, the lists are kept, at 4 times the memory."""
        if self._lists is None:
            self._lists = {key: [] for key in self.keys} | self._table.values_by_metric()
        return self._lists

    data = history

    @property
    def groups(self) -> dict[str, dict[str, list[Any]]]:
        """Each group's metrics, such as `train`'s, as lists. Rows with no prefix are in ""."""
        groups = {}
        for group in self._table.groups():
            lists = self._table.values_by_metric(group)
            labels = table.strip_group_prefix(group, lists)
            groups[group] = {labels[key]: values for key, values in lists.items()}
        return groups

    def update(
        self,
        metrics: Mapping[str, Any],
        precision: int = 6,
        use_wandb: bool | None = None,
        commit: bool | None = True,
        summarize: bool | None = True,
        step: int | None = None,
    ) -> str:
        """Record one step's metrics, and return them as a line to log."""
        step = None if step is None else operator.index(step)
        with self._get_exchange() or contextlib.nullcontext() as exchange:
            own = _to_row(metrics)
            statistics = exchange.statistics(self, own, step, self._timeout) if exchange else {}
            row = own | statistics
            self._append_row(row, step, table.metric_group(own))
            if self._is_rank_zero:
                marks = perf_metric_keys(own), self._timings_in(own)
                self._journal.write(MetricsUpdate(own, statistics, step, time.time(), *marks))
                self._refresh_earlier_rows(is_tracked=False)
                if getattr(self.tracker, "is_active", True):
                    # The row has only the text of an object such as wandb.Image.
                    objects = {k: v for k, v in metrics.items() if type(row.get(k)) is str}
                    tracker = self.tracker.without("wandb") if use_wandb is False else self.tracker
                    tracker.log(row | objects, step=step, commit=commit is not False)
            return format_compact_summary(row, precision) if summarize else ""

    def _timings_in(self, row: MetricsRow) -> list[str] | None:
        if self._timings is None:
            return None
        names = self._timings
        return [key for key in row if key in names or any(fnmatchcase(key, n) for n in names)]

    def _refresh_earlier_rows(self, is_tracked: bool) -> None:
        """After a resume, put the earlier jobs' rows before this job's.

        `is_tracked` says whether the trackers already have the last update.
        """
        if not self._journal.earlier_rows_changed:
            return
        self._is_resumed, self._all_rows = True, None
        with contextlib.suppress(OSError):  # The next update tries again.
            if isinstance(self.tracker, Tracker) and self.tracker.is_active:
                self.tracker.resume_step_axis(self._journal.tracker_step_axis(with_last=is_tracked))
            if self._lists is not None:
                lists = self._table.values_by_metric()
                self._lists.clear()
                self._lists |= {key: [] for key in self.keys} | lists
            self._journal.earlier_rows_changed = False

    @property
    def _table(self) -> MetricsTable:
        """All of the run's rows. Those of earlier jobs are read at the first use."""
        if not self._is_resumed:
            return self._own_rows
        if self._all_rows is None:
            rows = records_to_table(self._journal.earlier_job_records())
            rows.extend(self._own_rows)
            self._all_rows = rows
        return self._all_rows

    def _append_row(self, row: MetricsRow, step: int | None, group: str) -> None:
        self._own_rows.append(row, step, group)
        if self._all_rows is not None:
            self._all_rows.append(row, step, group)
        if self._lists is not None:
            for key, value in row.items():
                listed = value.tolist() if hasattr(value, "tolist") else value
                self._lists.setdefault(key, []).append(listed)

    def _get_exchange(self) -> "CrossRankStatistics | None":
        if not self.distributed_history:
            return None
        if exchange := _find_exchange():
            self._exchange = exchange  # For the report, which may come after `cleanup`.
        elif not self._has_warned:
            logger.warning("There are no statistics across ranks without ezpz.setup_torch().")
            self._has_warned = True
        return exchange

    def log_metrics(
        self,
        metrics: Mapping[str, Any],
        *,
        logger: logging.Logger | None = None,
        include_summary: bool = True,
        rank0_only_summary: bool = True,
        debug_prefixes: Sequence[str] = (),
    ) -> None:
        """Log a summary of `metrics` without recording them. Every rank must call it.

        `include_summary` adds their spread across ranks, which only rank 0 ever has. Keys that
        start with one of `debug_prefixes` are logged at the DEBUG level.
        """
        exchange = self._get_exchange() if include_summary else None
        _log_summary(exchange, self, metrics, self._timeout, logger, tuple(debug_prefixes))

    def get_dataset(
        self, data: Mapping[str, Iterable[Any]] | None = None, warmup: float | None = 0.0
    ) -> "xr.Dataset":
        """Return the metrics, or `data`, in xarray. `warmup` drops a count or share of rows."""
        from ezpz.history.dataset import to_xarray

        return to_xarray(self._table if data is None else table.table_from_lists(data), warmup)

    def get_grouped_datasets(self, warmup: float | None = 0.0) -> "dict[str, xr.Dataset]":
        """Return an xarray data set for each group of metrics, such as `train` and `eval`."""
        from ezpz.history.dataset import to_xarray

        return {group: to_xarray(self._table, warmup, group) for group in self._table.groups()}

    def finalize(
        self,
        outdir: PathLike | None = None,
        run_name: str | None = None,
        dataset_fname: str | None = None,
        num_chains: int = 128,
        warmup: float | None = 0.0,
        verbose: bool = False,
        save: bool = True,
        plot: bool = True,
        append_tplot: bool = True,
        title: str | None = None,
        data: Mapping[str, Iterable[Any]] | None = None,
        dataset: "xr.Dataset | None" = None,
        xkey: str | None = None,
        plot_kwargs: Mapping[str, Any] | None = None,
        subplots_kwargs: Mapping[str, Any] | None = None,
        tplot_type: str | None = None,
        env_info: Mapping[str, Any] | None = None,
        timings: Mapping[str, Any] | None = None,
    ) -> "xr.Dataset | dict[str, xr.Dataset]":
        """Write the metrics' data set, plots and report, and finish the trackers, such as W&B.

        Call it on rank 0 or on all ranks: only rank 0 writes, and no rank waits for another.
        It returns the xarray data set, or one per metric prefix, such as `train`, if several.
        """
        from ezpz.history.dataset import datasets_by_group
        from ezpz.history.results import RunReportOptions, write_report_and_plots

        now = run_folder_name() or get_timestamp()
        folder = Path(outdir or Path("outputs", safe_file_name(run_name or f"History-{now}"), now))
        journal = None
        if self._is_rank_zero:  # First, since a resume may have been waiting for room on the disk.
            with self._explain_write_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
                journal = self._journal.move_to(folder)
            self._refresh_earlier_rows(is_tracked=True)
        rows = self._table if data is None else table.table_from_lists(data)
        datasets = datasets_by_group(rows, warmup) if dataset is None else {"": dataset}
        if self._is_rank_zero:
            if self._journal.has_concurrent_writer and not dataset_fname:
                dataset_fname = self._journal.path.stem
            options = RunReportOptions(
                name=dataset_fname,
                save=save,
                plot=plot,
                report=self._report_enabled,
                verbose=verbose,
                title=title,
                xkey=xkey,
                max_lines=num_chains,
                scatter=tplot_type == "scatter",
                text_in_report=append_tplot,
                line_options=plot_kwargs or {},
                figure_options=subplots_kwargs or {},
            )
            info = collect_run_info(self._config, timings, env_info)
            if self._exchange:
                info["Slow ranks"] = self._exchange.describe_slow_ranks()
            with self._explain_write_errors(folder):
                _link_log(folder)
                written = write_report_and_plots(folder, self._id, datasets, info, options)
                written.files |= {"metrics": journal} if journal else {}
                self._finish_tracker(folder, written)
        return datasets if len(datasets) > 1 else datasets[""]

    @contextlib.contextmanager
    def _explain_write_errors(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = f"mend that, and run `ezpz report {self._journal.path}`"
            if count := self._journal.unwritten_count:
                remedy = f"{count} updates are not on disk, so finalize into a folder with room"
            raise EzpzError(
                f"cannot write the results to {folder} ({error.strerror or error}); {remedy}"
            ) from error

    def _finish_tracker(self, folder: Path, written: "RunReportFiles") -> None:
        for key, image in written.images.items():
            self.tracker.log_image(key, image)
        self.tracker.log_artifacts(written.files)
        if self._was_given_tracker and (others := self.tracker.without("csv")).is_active:
            columns, rows = self._table.as_rows()
            others.log_table("training_history", columns, islice(rows, _MAX_UPLOADED_ROWS))
        self.tracker.finish()
        backend = self.tracker.get_backend("csv")
        if isinstance(backend, CSVBackend):
            backend.move_to(folder)
            backend.log_table("training_history", *self._table.as_rows())


def _link_log(folder: Path) -> None:
    log = json_log_path()
    if log and log.exists() and not os.path.lexists(folder / log.name):
        try:
            (folder / log.name).symlink_to(log)
        except OSError as error:
            logger.warning("The log stays at %s only: %s", log, error)


def _log_summary(
    exchange: "CrossRankStatistics | None",
    caller: object,
    metrics: Mapping[str, Any],
    timeout: float,
    target: logging.Logger | None,
    debug_prefixes: tuple[str, ...] = (),
) -> None:
    with exchange or contextlib.nullcontext():
        row = _to_row(metrics)
        row |= exchange.statistics(caller, row, None, timeout) if exchange else {}
        details = {key: row.pop(key) for key in list(row) if key.startswith(debug_prefixes)}
        (target or logger).info("%s", format_compact_summary(row), stacklevel=3)
        if details:
            (target or logger).debug("%s", format_compact_summary(details), stacklevel=3)


def log_metrics(metrics: Mapping[str, Any], *, logger: logging.Logger | None = None) -> None:
    """Log a summary of `metrics`, with their spread across ranks. Every rank must call it."""
    exchange = _find_exchange() if _wants_statistics(None) else None
    _log_summary(exchange, log_metrics, metrics, _default_timeout(), logger)
