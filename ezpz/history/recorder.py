"""History: what a training loop calls."""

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
from ezpz.common.errors import EzpzError, missing_extra_error
from ezpz.common.step_counters import StepAxis
from ezpz.distributed.world import get_world_size
from ezpz.history.journal import MetricsJournal
from ezpz.history.journal_lines import MetricsUpdate, check_update_size, records_to_table
from ezpz.history.run_info import collect_run_info
from ezpz.history.table import (
    MetricsRow,
    MetricsTable,
    metric_group,
    strip_group_prefix,
    table_from_lists,
)
from ezpz.log import get_logger, json_log_path
from ezpz.output_paths import get_timestamp, safe_file_name, work_dir
from ezpz.tracker import CSVBackend
from ezpz.tracker.dispatch import Tracker
from ezpz.tracker.setup import default_tracker
from ezpz.utils.conversion import flatten_dict, tensors_to_cpu, to_config_dict, to_metric_value
from ezpz.utils.formatting import format_compact_summary
from ezpz.utils.measured_values import measured_keys
from ezpz.utils.run_identity import run_folder_name

if TYPE_CHECKING:
    import xarray as xr

    from ezpz.history.rank_statistics import StatisticsExchange
    from ezpz.history.results import ResultFiles

logger = get_logger(__name__)

StrPath = str | os.PathLike[str]

_MAX_RANKS_FOR_STATISTICS = 384
_DEFAULT_TIMEOUT_SECONDS = 1800
_MAX_UPLOADED_ROWS = 200_000  # What a table of W&B holds.
_NUMBERS = frozenset({float, int, bool})


def _wants_statistics(asked: bool | None) -> bool:
    size = get_world_size()
    if size == 1 or os.getenv("EZPZ_NO_DISTRIBUTED_HISTORY") or os.getenv("EZPZ_LOCAL_HISTORY"):
        return False
    return size <= _MAX_RANKS_FOR_STATISTICS if asked is None else asked


def _plain(metrics: Mapping[str, Any]) -> MetricsRow:
    if _NUMBERS.issuperset(map(type, metrics.values())) and set(map(type, metrics)) == {str}:
        return dict(metrics)
    row = {
        key: to_metric_value(value)
        for key, value in tensors_to_cpu(flatten_dict(metrics, "/")).items()
    }
    check_update_size(row)
    return row


def _find_exchange() -> "StatisticsExchange | None":
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        return None
    from ezpz.history.rank_statistics import current_statistics_exchange

    return current_statistics_exchange()


def _statistics(
    exchange: "StatisticsExchange | None",
    caller: object,
    row: MetricsRow,
    step: int | None,
    timeout: float,
) -> dict[str, float]:
    if exchange is None:
        return {}
    scalars = {key: value for key, value in row.items() if type(value) in _NUMBERS}
    statistics = exchange.statistics(caller, scalars, step, timeout)
    # The user's own `loss/max` stays theirs.
    for key in row.keys() & statistics.keys():
        del statistics[key]
    return statistics


class History:
    """Records metrics. With several ranks, every rank must make every `update`.

    `timeout` is how many seconds an update waits for the other ranks. `timings` names the metrics
    that are times, speeds or memory sizes and no results, for `ezpz rerun --check`.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        *,
        report_dir: StrPath | None = None,
        report_enabled: bool = True,
        jsonl_path: StrPath | None = None,
        jsonl_overwrite: bool = False,
        distributed_history: bool | None = None,
        project_name: str | None = None,
        backends: str | Sequence[str] | None = None,
        config: Any = None,
        outdir: StrPath | None = None,
        tracker: Tracker | None = None,
        timeout: float | None = None,
        timings: Iterable[str] | None = None,
    ) -> None:
        self.keys = list(keys or ())
        self.distributed_history = _wants_statistics(distributed_history)
        self._timeout = timeout or read_positive_number(
            os.environ, "EZPZ_HISTORY_TIMEOUT", _DEFAULT_TIMEOUT_SECONDS
        )
        self._id = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        self._report_enabled, self._config = report_enabled, config
        timings = [timings] if isinstance(timings, str) else timings
        self._timings = None if timings is None else tuple(timings)
        self._own_rows, self._has_past = MetricsTable(), False
        self._with_past: MetricsTable | None = None
        self._lists: dict[str, list[Any]] | None = None
        self._has_warned = False
        self._exchange: StatisticsExchange | None = None

        folder = Path(
            report_dir or work_dir() / "outputs" / "history", run_folder_name() or self._id
        )
        if outdir and not report_dir:
            folder = Path(outdir)
        path = Path(jsonl_path or folder / f"{self._id}.jsonl")
        if path.is_dir():
            raise ValueError(f"jsonl_path={str(path)!r} is a folder; name a file in it")
        self._journal = MetricsJournal(path, bool(jsonl_path), jsonl_overwrite)
        self._is_rank_zero = get_rank() == 0
        self.tracker = tracker or default_tracker(project_name, backends, config, outdir)
        self._was_given_tracker = tracker is not None
        if isinstance(self.tracker, Tracker):
            self.tracker.follow(StepAxis(past=()))
        if tracker and config:
            tracker.log_config(to_config_dict(config))
        logger.info("Using History with distributed_history=%s", self.distributed_history)

    @property
    def history(self) -> dict[str, list[Any]]:
        """Each key's values. After the first use they are also kept as lists, at 4x the size."""
        if self._lists is None:
            self._lists = {key: [] for key in self.keys} | self._table.lists()
        return self._lists

    @property
    def data(self) -> dict[str, list[Any]]:
        return self.history

    @property
    def groups(self) -> dict[str, dict[str, list[Any]]]:
        """Each group's values, without its prefix. Updates with no prefix are in ""."""
        lists = {group: self._table.lists(group) for group in self._table.groups()}
        return {
            group: {label: own[key] for key, label in strip_group_prefix(group, own).items()}
            for group, own in lists.items()
        }

    def update(
        self,
        metrics: Mapping[str, Any],
        precision: int = 6,
        use_wandb: bool | None = None,
        commit: bool | None = True,
        summarize: bool | None = True,
        step: int | None = None,
    ) -> str:
        """Record one set of metrics and return a line that sums it up."""
        step = None if step is None else operator.index(step)
        with self._join_ranks() or contextlib.nullcontext() as exchange:
            own = _plain(metrics)
            statistics = _statistics(exchange, self, own, step, self._timeout)
            row = own | statistics
            self._keep(row, step, metric_group(own))
            if self._is_rank_zero:
                marks = measured_keys(own), self._timings_in(own)
                self._journal.write(MetricsUpdate(own, statistics, step, time.time(), *marks))
                self._take_in_the_past(is_tracked=False)
                if getattr(self.tracker, "is_active", True):
                    self._track(metrics, row, step, use_wandb, commit)
            return format_compact_summary(row, precision) if summarize else ""

    def _timings_in(self, row: MetricsRow) -> list[str] | None:
        if self._timings is None:
            return None
        names = self._timings
        return [key for key in row if key in names or any(fnmatchcase(key, n) for n in names)]

    def _take_in_the_past(self, is_tracked: bool) -> None:
        """After a resume, put the earlier jobs' rows before this one's.

        `is_tracked` says whether the trackers already have the last update.
        """
        if not self._journal.has_new_past:
            return
        self._has_past, self._with_past = True, None
        with contextlib.suppress(OSError):  # The next update tries again.
            if isinstance(self.tracker, Tracker) and self.tracker.is_active:
                self.tracker.follow(self._journal.axis(with_last=is_tracked))
            if self._lists is not None:
                lists = self._table.lists()
                self._lists.clear()
                self._lists |= {key: [] for key in self.keys} | lists
            self._journal.has_new_past = False

    @property
    def _table(self) -> MetricsTable:
        """All of the run's rows. Those of earlier jobs are read when they are first asked for."""
        if not self._has_past:
            return self._own_rows
        if self._with_past is None:
            table = records_to_table(self._journal.past())
            table.extend(self._own_rows)
            self._with_past = table
        return self._with_past

    def _keep(self, row: MetricsRow, step: int | None, group: str) -> None:
        self._own_rows.append(row, step, group)
        if self._with_past is not None:
            self._with_past.append(row, step, group)
        if self._lists is not None:
            for key, value in row.items():
                listed = value.tolist() if hasattr(value, "tolist") else value
                self._lists.setdefault(key, []).append(listed)

    def _join_ranks(self) -> "StatisticsExchange | None":
        if not self.distributed_history:
            return None
        if exchange := _find_exchange():
            self._exchange = exchange  # For the report, which may come after `cleanup`.
        elif not self._has_warned:
            logger.warning("There are no statistics across ranks without ezpz.setup_torch().")
            self._has_warned = True
        return exchange

    def _track(
        self,
        given: Mapping[str, Any],
        row: MetricsRow,
        step: int | None,
        use_wandb: bool | None,
        commit: bool | None,
    ) -> None:
        # Such as wandb.Image, of which the table keeps only the text.
        objects = {key: value for key, value in given.items() if type(row.get(key)) is str}
        tracker = self.tracker.without("wandb") if use_wandb is False else self.tracker
        tracker.log(row | objects, step=step, commit=commit is not False)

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
        exchange = self._join_ranks() if include_summary else None
        _log_summary(exchange, self, metrics, self._timeout, logger, tuple(debug_prefixes))

    def get_dataset(
        self, data: Mapping[str, Iterable[Any]] | None = None, warmup: float | None = 0.0
    ) -> "xr.Dataset":
        """Return all metrics, or `data`. `warmup` drops leading rows: a count, or a fraction."""
        _require_xarray()
        from ezpz.history.dataset import make_dataset

        return make_dataset(self._table if data is None else table_from_lists(data), warmup)

    def get_grouped_datasets(self, warmup: float | None = 0.0) -> "dict[str, xr.Dataset]":
        """Return a data set for each of `groups`."""
        _require_xarray()
        from ezpz.history.dataset import make_dataset

        return {group: make_dataset(self._table, warmup, group) for group in self._table.groups()}

    def finalize(
        self,
        outdir: StrPath | None = None,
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
        """Write the data set, plots and report, and finish the tracker.

        Call it on rank 0 or on all ranks: only rank 0 writes, and no rank waits for another.
        It returns the data set, or one per group if there are several.
        """
        _require_xarray()
        from ezpz.history.dataset import make_datasets
        from ezpz.history.results import ResultOptions, write_results

        now = run_folder_name() or get_timestamp()
        folder = Path(outdir or Path("outputs", safe_file_name(run_name or f"History-{now}"), now))
        journal = None
        if self._is_rank_zero:  # First, since a resume may have been waiting for room on the disk.
            with self._explaining(folder):
                folder.mkdir(parents=True, exist_ok=True)
                journal = self._journal.move_to(folder)
            self._take_in_the_past(is_tracked=True)
        table = self._table if data is None else table_from_lists(data)
        datasets = make_datasets(table, warmup) if dataset is None else {"": dataset}
        if self._is_rank_zero:
            if self._journal.has_rival and not dataset_fname:
                dataset_fname = self._journal.path.stem
            options = ResultOptions(
                *(dataset_fname, save, plot, self._report_enabled, verbose, title, xkey),
                max_lines=num_chains,
                scatter=tplot_type == "scatter",
                text_in_report=append_tplot,
                line_options=plot_kwargs or {},
                figure_options=subplots_kwargs or {},
            )
            info = collect_run_info(self._config, timings, env_info)
            if self._exchange:
                info["Slow ranks"] = self._exchange.slow_ranks()
            with self._explaining(folder):
                _link_log(folder)
                written = write_results(folder, self._id, datasets, info, options)
                written.files |= {"metrics": journal} if journal else {}
                self._finish_tracker(folder, written)
        return datasets if len(datasets) > 1 else datasets[""]

    @contextlib.contextmanager
    def _explaining(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = f"mend that, and run `ezpz report {self._journal.path}`"
            if count := self._journal.unwritten:
                remedy = f"{count} updates are not on disk, so finalize into a folder with room"
            raise EzpzError(
                f"cannot write the results to {folder} ({error.strerror or error}); {remedy}"
            ) from error

    def _finish_tracker(self, folder: Path, written: "ResultFiles") -> None:
        for key, image in written.images.items():
            self.tracker.log_image(key, image)
        self.tracker.log_artifacts(written.files)
        if self._was_given_tracker and (others := self.tracker.without("csv")).is_active:
            columns, rows = self._table.as_rows()
            others.log_table("training_history", columns, islice(rows, _MAX_UPLOADED_ROWS))
        self.tracker.finish()
        if isinstance(backend := self.tracker.get_backend("csv"), CSVBackend):
            backend.move_to(folder)
            backend.log_table("training_history", *self._table.as_rows())


def _require_xarray() -> None:
    try:
        import xarray  # noqa: F401
    except ImportError as error:
        raise missing_extra_error(error, "runtime") from None


def _link_log(folder: Path) -> None:
    log = json_log_path()
    if log and log.exists() and not os.path.lexists(link := folder / log.name):
        try:
            link.symlink_to(log)
        except OSError as error:
            logger.warning("The log stays at %s only: %s", log, error)


def _log_summary(
    exchange: "StatisticsExchange | None",
    caller: object,
    metrics: Mapping[str, Any],
    timeout: float,
    target: logging.Logger | None,
    debug_prefixes: tuple[str, ...] = (),
) -> None:
    with exchange or contextlib.nullcontext():
        row = _plain(metrics)
        row |= _statistics(exchange, caller, row, None, timeout)
        details = {key: row.pop(key) for key in list(row) if key.startswith(debug_prefixes)}
        (target or logger).info("%s", format_compact_summary(row), stacklevel=3)
        if details:
            (target or logger).debug("%s", format_compact_summary(details), stacklevel=3)


def log_metrics(metrics: Mapping[str, Any], *, logger: logging.Logger | None = None) -> None:
    """Log a summary of `metrics`, with their spread across ranks. Every rank must call it."""
    exchange = _find_exchange() if _wants_statistics(None) else None
    timeout = read_positive_number(os.environ, "EZPZ_HISTORY_TIMEOUT", _DEFAULT_TIMEOUT_SECONDS)
    _log_summary(exchange, log_metrics, metrics, timeout, logger)
