"""Writes the run record: one JSON file for each launch."""

import contextlib
import json
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ezpz._version import __version__
from ezpz.cluster.hosts import compress_hostlist
from ezpz.cluster.schedulers import active_scheduler
from ezpz.common.errors import EzpzError
from ezpz.common.files import private_write
from ezpz.common.processes import process_start_time
from ezpz.common.secrets import (
    HIDDEN,
    collect_secret_values,
    declared_secret_names,
    paths_of_secret_files,
    redact_command,
    redact_variables,
)
from ezpz.engines.base import Bind
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.request import LaunchRequest
from ezpz.runs import Record, metrics
from ezpz.runs.inputs import describe_code, describe_inputs, paths_named, without_results
from ezpz.runs.record import _LONG_PARTS, RECORD_FORMAT, RECORDED
from ezpz.store import Store

_CACHES = re.compile(r"(HF|TORCH)_HOME|\w*CACHE\w*|(PYTHON|LD_LIBRARY_)?PATH|TMPDIR")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(models, os.uname().machine)
    return os.uname().machine


def _variables(plan: LaunchPlan) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in plan.unset}
    effective = {**inherited, **plan.env, **plan.fabric.variables}
    matters = {name: effective[name] for name in sorted(effective) if RECORDED.fullmatch(name)}
    return {k: v for k, v in redact_variables(matters, plan.secrets).items() if HIDDEN not in v}


def _network_in_use(plan: LaunchPlan) -> str | None:
    """Only a trial can tell, or without an image, a variable that forbids any other."""
    is_known = plan.fabric.proof or (not plan.container and plan.fabric.variables)
    return plan.fabric.name if is_known and plan.fabric.name else None


def _output_file() -> str | None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(1).st_mode):
            return str(Path("/proc/self/fd/1").readlink())
    return None


def make_record(plan: LaunchPlan, request: LaunchRequest) -> Record:
    """All but the code and the inputs, which take a while to look at."""
    facts, gpus, env = plan.describe(), plan.allocation.gpus, os.environ
    scheduler = active_scheduler(env)
    return {
        "format": RECORD_FORMAT,
        "id": plan.run_id,
        "ezpz": __version__,
        "started": _now(),
        "command": facts["command"],
        "directory": plan.cwd,
        "image": facts["image"],
        "binds": list(request.binds),
        "gpu": request.gpu,
        "hosts": compress_hostlist(plan.layout.hosts),
        "layout": {"nodes": len(plan.layout.hosts), "ranks_per_node": plan.layout.per_node},
        "job": scheduler and scheduler.job_id(env),
        "array": scheduler and scheduler.array_id(env),
        "cluster": scheduler and scheduler.cluster_of_job(env),
        "process": {
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "start": process_start_time(os.getpid()),
        },
        "output": _output_file(),
        "machine": {
            **{name: facts[name] for name in ("site", "scheduler", "launcher", "engine")},
            "fabric": _network_in_use(plan),
            "gpu_vendor": gpus.vendor if gpus.count else None,
            "gpus_per_node": gpus.count,
            "driver": gpus.driver,
            "cpu": _cpu_model(),
            "cpus": os.cpu_count(),
            "kernel": os.uname().release,
        },
        "exports": redact_variables(request.exports, plan.secrets),
        "variables": _variables(plan),
        "secret_variables": [name for name in env if collect_secret_values({name: env[name]})],
        "secret_names": list(declared_secret_names()),
        "fabric": facts["fabric_recipe"],
        "code": None,
        "inputs": None,
        "outcome": None,
        **({"is_guests": True} if request.untrusted_home else {}),
    }


class RunRecorder:
    """Writes the record when the job starts, so that a killed one has one too, and when it ends."""

    def __init__(
        self,
        plan: LaunchPlan,
        request: LaunchRequest,
        chosen: Path | None,
        warn: Callable[[str], None],
        as_submitted: Mapping[str, Any],
    ) -> None:
        self._record, self._warn = make_record(plan, request) | dict(as_submitted), warn
        self._secrets = plan.secrets
        self._saving, self._started, store = threading.Lock(), time.time(), Store()
        with contextlib.suppress(OSError):  # Saving reports it.
            store.make_folder(store.runs)
            store.make_folder(metrics.metrics_note_path(plan.run_id).parent)
        stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
        self._files = [store.runs / f"{stamp}-{plan.run_id}.json"]
        self._failed: set[Path] = set()
        if chosen:
            try:
                if chosen.exists() and not chosen.is_file():
                    raise OSError(0, "it is no plain file")
                self._write(chosen := chosen.resolve(), self._record)
            except OSError as error:
                raise EzpzError(
                    f"cannot write --record {chosen}: {error.strerror}; choose another file"
                ) from None
            self._files.append(chosen)
        # Beside the launch, which a large checkout would delay.
        self._start = threading.Thread(target=self._add_code, args=[plan, request], daemon=True)
        self._start.start()

    @property
    def path(self) -> Path | None:
        return next((file for file in reversed(self._files) if file not in self._failed), None)

    def _add_code(self, plan: LaunchPlan, request: LaunchRequest) -> None:
        cwd = Path(plan.cwd)
        code = self._record["code"] or describe_code(cwd, plan.command, request.exports)
        words = [
            *self._record["command"],
            *(v for k, v in self._record["exports"].items() if not _CACHES.fullmatch(k)),
        ]
        words += [
            bind.source for bind in Bind.parse_all(request.binds) if not request.untrusted_home
        ]
        ours = [*map(str, self._files), self._record["output"] or ""]
        private = [
            os.path.normpath(cwd / one) for one in paths_of_secret_files(plan.secrets, plan.command)
        ]
        known = collect_secret_values(plan.secrets)
        inputs = describe_inputs(code, paths_named(words, cwd), ours, private, known)
        self._record.update(code=code, inputs=inputs)
        self._save()

    def note_fabric(self, plan: LaunchPlan) -> None:
        self._record["machine"]["fabric"] = _network_in_use(plan)
        self._record.update(fabric=plan.fabric.describe(), variables=_variables(plan))
        self._save()

    def finish(
        self,
        status: int,
        failure: str | None,
        tried: Sequence[LaunchPlan],
        cut_short_by: str | None = None,
    ) -> None:
        self._start.join()
        failure = failure and redact_command([failure], self._secrets)[0]
        outcome = {"status": status, "failure": failure, "attempts": len(tried), "ended": _now()}
        self._record["metrics"] = files = metrics.metrics_files(self._record["id"])
        self._record.update(metrics_marks=metrics.metrics_marks(files), metrics_since=self._started)
        if inputs := self._record["inputs"]:
            inputs = without_results(inputs, self._record["code"]["root"], self._started)
            self._record["inputs"] = inputs | {"hub": metrics.hub_use(self._record["id"])}
        more = {"cut_short_by": cut_short_by, "last_step": metrics.last_logged_step(files)}
        self._record["outcome"] = outcome | more | {"diverged": metrics.diverged(files)}
        if tried:  # Spares may have come in.
            self._record["hosts"] = compress_hostlist(tried[-1].layout.hosts)
        self._save()
        if not self.path:
            self._save_in_the_working_directory()
        metrics.forget_notes(self._record["id"])

    def _save(self) -> None:
        """A file that fails is no reason to lose a job. It is tried again at the next save."""
        with self._saving:
            for file in self._files:
                try:
                    self._write(file, self._record)
                    self._failed.discard(file)
                except OSError as error:
                    if file not in self._failed:
                        self._warn(
                            f"The run record {file} cannot be written: {error.strerror}; "
                            "see --record"
                        )
                    self._failed.add(file)

    def _save_in_the_working_directory(self) -> None:
        file = Path(self._record["directory"], f"ezpz-run-{self._record['id']}.json")
        with contextlib.suppress(OSError):
            self._write(file, self._record)
            self._files.append(file)
            self._warn(f"The run record is in {file} instead")

    @staticmethod
    def _write(file: Path, record: Record) -> None:
        brief_first = dict(sorted(record.items(), key=lambda item: item[0] in _LONG_PARTS))
        with private_write(file) as partial:
            partial.write_text(json.dumps(brief_first, indent=2) + "\n")
