"""Writes the run record of a launch, in the format of `runs.record`."""

import contextlib
import json
import os
import re
import stat
import threading
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from ezpz._version import __version__
from ezpz.cluster.hosts import compress_hostlist
from ezpz.cluster.schedulers import active_scheduler
from ezpz.common import secrets
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write_private
from ezpz.common.output import print_log_line
from ezpz.common.processes import process_start_time
from ezpz.engines.base import Bind
from ezpz.launch.diagnosis import LaunchOutcome
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import PreparedLaunch
from ezpz.runs import inputs, metrics
from ezpz.runs.record import RECORD_FORMAT, RECORDED_VARIABLES, Record
from ezpz.runs.time_spent import AttemptTimes
from ezpz.store import Store

# The folders that these variables name are no inputs of a run.
_CACHE_VARIABLES = r"(HF|TORCH)_HOME|\w*CACHE\w*|(PYTHON|LD_LIBRARY_)?PATH|TMPDIR"
_MOST_DIVERGENCES = 20
_LONG_PARTS = ("code", "inputs", "attempt_times")


def make_run_record(prepared: PreparedLaunch, plan: LaunchPlan) -> Record:
    """Return a run's JSON record of command, image and machine, as yet without code or inputs."""
    request, env = prepared.request, prepared.context.env
    facts, gpus, scheduler = plan.as_json_dict(), plan.allocation.gpus, active_scheduler(env)
    pid = os.getpid()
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
        "once_per_node": request.once_per_node,
        "independent": request.independent,
        "hosts": compress_hostlist(plan.layout.hosts),
        "layout": {"nodes": len(plan.layout.hosts), "ranks_per_node": plan.layout.per_node},
        "job": scheduler and scheduler.job_id(env),
        "array": scheduler and scheduler.array_id(env),
        "cluster": scheduler and scheduler.cluster_of_job(env),
        "process": {"host": os.uname().nodename, "pid": pid, "start": process_start_time(pid)},
        "output": _stdout_file(),
        "machine": {
            **{name: facts[name] for name in ("site", "scheduler", "launcher", "engine")},
            "fabric": _proven_fabric(plan),
            "gpu_vendor": gpus.vendor if gpus.count else None,
            "gpus_per_node": gpus.count,
            "driver": gpus.driver,
            "cpu": _cpu_model(),
            "cpus": os.cpu_count(),
            "kernel": os.uname().release,
        },
        "exports": secrets.redact_variables(request.exports, plan.user_env),
        "variables": _recorded_variables(plan, env),
        "secret_variables": [k for k in env if secrets.collect_secret_values({k: env[k]})],
        "secret_names": list(secrets.declared_secret_names()),
        "fabric": facts["fabric_recipe"],
        "code": None,
        "inputs": None,
        "outcome": None,
        **({"is_guests": True} if request.untrusted_home else {}),
    }


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return os.uname().machine


def _recorded_variables(plan: LaunchPlan, env: Mapping[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in env.items() if name not in plan.unset}
    effective = {**inherited, **plan.env, **plan.fabric.variables}
    names = sorted(filter(re.compile(RECORDED_VARIABLES).fullmatch, effective))
    redacted = secrets.redact_variables({name: effective[name] for name in names}, plan.user_env)
    return {name: value for name, value in redacted.items() if secrets.HIDDEN not in value}


def _proven_fabric(plan: LaunchPlan) -> str | None:
    # Only a trial shows which network is used, or without an image, a variable that forces one.
    is_known = plan.fabric.proof or (not plan.container and plan.fabric.variables)
    return plan.fabric.name if is_known and plan.fabric.name else None


def _stdout_file() -> str | None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(1).st_mode):
            return str(Path("/proc/self/fd/1").readlink())
    return None


class RunRecorder:
    """Writes a run's JSON record as it starts, so that a killed run has one too, and as it ends.

    It goes to ezpz's store, and to `extra_file` from `--record`. `overrides` replace its keys.
    """

    def __init__(
        self, prepared: PreparedLaunch, plan: LaunchPlan, extra_file: Path | None, overrides: Record
    ) -> None:
        self._record = make_run_record(prepared, plan) | overrides
        self._env, self._secrets = prepared.context.env, plan.user_env
        self._save_lock, self._started, store = threading.Lock(), time.time(), Store()
        with contextlib.suppress(OSError):  # Saving reports it.
            store.make_folder(store.runs)
            store.make_folder(metrics.metrics_file_list_path(plan.run_id).parent)
        self._files = [store.runs / f"{time.strftime('%Y%m%d-%H%M%S')}-{plan.run_id}.json"]
        self._failed: set[Path] = set()
        if extra_file:
            try:
                if extra_file.exists() and not extra_file.is_file():
                    raise OSError(0, "it is no plain file")
                extra_file = extra_file.resolve()
                self._write(extra_file)
            except OSError as error:
                cause = f"cannot write --record {extra_file}: {error.strerror}"
                raise EzpzError(f"{cause}; choose another file") from None
            self._files.append(extra_file)
        # A large checkout must not delay the ranks' start.
        self._scan = threading.Thread(target=self._add_files, args=[prepared, plan], daemon=True)
        self._scan.start()

    @property
    def path(self) -> Path | None:
        """The path of the run's JSON record to show to the user, or None if none was written."""
        return next((file for file in reversed(self._files) if file not in self._failed), None)

    def _add_files(self, prepared: PreparedLaunch, plan: LaunchPlan) -> None:
        record, request, cwd = self._record, prepared.request, Path(plan.cwd)
        env = {**self._env, **request.exports}
        code = record["code"] or inputs.capture_git_state(cwd, plan.command, env)
        words = list(record["command"])
        words += (v for k, v in record["exports"].items() if not re.fullmatch(_CACHE_VARIABLES, k))
        if not request.untrusted_home:
            words += (bind.source for bind in Bind.parse_all(request.binds))
        named = inputs.paths_in_command(words, cwd)
        outputs = [*map(str, self._files), record["output"] or ""]
        secret_files = secrets.paths_of_secret_files(plan.user_env, plan.command)
        private = [os.path.normpath(cwd / file) for file in secret_files]
        known = secrets.collect_secret_values(plan.user_env)
        listed = inputs.fingerprint_inputs(code, named, outputs, private, known)
        record.update(code=code, inputs=listed)
        self._save()

    def record_chosen_fabric(self, plan: LaunchPlan) -> None:
        """Update the run's record with the fast-network setup that a test has chosen."""
        self._record["machine"]["fabric"] = _proven_fabric(plan)
        self._record["fabric"] = plan.fabric.json_fields()
        self._record["variables"] = _recorded_variables(plan, self._env)
        self._save()

    def finish(
        self,
        outcome: LaunchOutcome,
        tried: Sequence[LaunchPlan],
        times: Sequence[AttemptTimes] = (),
    ) -> None:
        """Save the run's record with its outcome and metrics. `tried` has each attempt's plan."""
        self._scan.join()
        record, failure = self._record, outcome.failure
        files, revisions, _ = metrics.read_launch_status(record["id"])
        marks = metrics.fingerprint_metrics(files)
        record.update(metrics=files, metrics_marks=marks, metrics_since=self._started)
        if listed := record["inputs"]:
            listed = inputs.drop_rewritten_inputs(listed, record["code"]["root"], self._started)
            record["inputs"] = listed | {"hub": revisions}
        diverged = [one for file in files for one in metrics.diverged_metrics(Path(file), None)]
        record["outcome"] = {
            "status": outcome.status,
            "failure": failure and secrets.redact_command([failure], self._secrets)[0],
            "attempts": len(tried),
            "ended": _now(),
            "cut_short_by": outcome.cut_short_by,
            "last_step": metrics.last_logged_step(files),
            "diverged": [one._asdict() for one in diverged[:_MOST_DIVERGENCES]],
        }
        record["attempt_times"] = [attempt._asdict() for attempt in times]
        if tried:  # Spare nodes may have come in.
            record["hosts"] = compress_hostlist(tried[-1].layout.hosts)
        self._save()
        if not self.path:
            fallback = Path(record["directory"], f"ezpz-run-{record['id']}.json")
            with contextlib.suppress(OSError):
                self._write(fallback)
                self._files.append(fallback)
                print_log_line(f"The run record is in {fallback} instead", "W")
        metrics.delete_launch_status(record["id"])

    def _save(self) -> None:
        """Write the record's files. One that fails only gets a warning, and is tried next time."""
        with self._save_lock:
            for file in self._files:
                try:
                    self._write(file)
                    self._failed.discard(file)
                except OSError as error:
                    if file not in self._failed:
                        problem = f"The run record {file} cannot be written: {error.strerror}"
                        print_log_line(f"{problem}; see --record", "W")
                    self._failed.add(file)

    def _write(self, file: Path) -> None:
        # The long parts go last, so that `read_record_head` can stop before them.
        items = sorted(self._record.items(), key=lambda item: item[0] in _LONG_PARTS)
        with atomic_write_private(file) as partial:
            partial.write_text(json.dumps(dict(items), indent=2) + "\n")
