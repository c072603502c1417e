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
from ezpz.cluster.hostlist import fold
from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.secrecy import (
    HIDDEN,
    hide_variables,
    hide_words,
    known_secrets,
    secret_files,
)
from ezpz.cluster.secret_names import users_names
from ezpz.common.errors import EzpzError
from ezpz.common.files import private_write
from ezpz.common.text import JSON_LIMIT, open_bytes, parse_json, read_bytes
from ezpz.engines.base import Bind
from ezpz.images.store import Store
from ezpz.launch.planning.plan import Plan
from ezpz.launch.planning.request import Request
from ezpz.provenance import progress
from ezpz.provenance.code import describe_code
from ezpz.provenance.inputs import describe_inputs, paths_named, without_results
from ezpz.provenance.variables import RECORDED

RECORD_FORMAT = 1

Record = dict[str, Any]

_LONG_PARTS, _BRIEF_BYTES = ("code", "inputs"), 8192
_CACHES = re.compile(r"(HF|TORCH)_HOME|\w*CACHE\w*|(PYTHON|LD_LIBRARY_)?PATH|TMPDIR")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(models, os.uname().machine)
    return os.uname().machine


def _variables(plan: Plan) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in plan.unset}
    effective = {**inherited, **plan.env, **plan.fabric.variables}
    matters = {name: effective[name] for name in sorted(effective) if RECORDED.fullmatch(name)}
    return {k: v for k, v in hide_variables(matters, plan.secrets).items() if HIDDEN not in v}


def _network_in_use(plan: Plan) -> str | None:
    """Only a trial can tell, or without an image, a variable that forbids any other."""
    is_known = plan.fabric.proof or (not plan.container and plan.fabric.variables)
    return plan.fabric.name if is_known and plan.fabric.name else None


def start_of(pid: int) -> str | None:
    """Return what tells a live process from a later one with its number."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return None if state == "Z" else fields[18]
    return None


def _output_file() -> str | None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(1).st_mode):
            return str(Path("/proc/self/fd/1").readlink())
    return None


def make_record(plan: Plan, request: Request) -> Record:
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
        "hosts": fold(plan.layout.hosts),
        "layout": {"nodes": len(plan.layout.hosts), "ranks_per_node": plan.layout.per_node},
        "job": scheduler and scheduler.job_id(env),
        "array": scheduler and scheduler.array_id(env),
        "cluster": scheduler and scheduler.cluster_of_job(env),
        "process": {
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "start": start_of(os.getpid()),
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
        "exports": hide_variables(request.exports, plan.secrets),
        "variables": _variables(plan),
        "secret_variables": [name for name in env if known_secrets({name: env[name]})],
        "secret_names": list(users_names()),
        "fabric": facts["fabric_recipe"],
        "code": None,
        "inputs": None,
        "outcome": None,
        **({"is_guests": True} if request.guest_home else {}),
    }


class Recorder:
    """Writes the record when the job starts, so that a killed one has one too, and when it ends."""

    def __init__(
        self,
        plan: Plan,
        request: Request,
        chosen: Path | None,
        warn: Callable[[str], None],
        as_submitted: Mapping[str, Any],
    ) -> None:
        self._record, self._warn = make_record(plan, request) | dict(as_submitted), warn
        self._secrets = plan.secrets
        self._saving, self._started, store = threading.Lock(), time.time(), Store()
        with contextlib.suppress(OSError):  # Saving reports it.
            store.make_folder(store.runs)
            store.make_folder(progress.metrics_note(plan.run_id).parent)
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

    def _add_code(self, plan: Plan, request: Request) -> None:
        cwd = Path(plan.cwd)
        code = self._record["code"] or describe_code(cwd, plan.command, request.exports)
        words = [
            *self._record["command"],
            *(v for k, v in self._record["exports"].items() if not _CACHES.fullmatch(k)),
        ]
        words += [bind.source for bind in Bind.parse_all(request.binds) if not request.guest_home]
        ours = [*map(str, self._files), self._record["output"] or ""]
        private = [os.path.normpath(cwd / one) for one in secret_files(plan.secrets, plan.command)]
        known = known_secrets(plan.secrets)
        inputs = describe_inputs(code, paths_named(words, cwd), ours, private, known)
        self._record.update(code=code, inputs=inputs)
        self._save()

    def note_fabric(self, plan: Plan) -> None:
        self._record["machine"]["fabric"] = _network_in_use(plan)
        self._record.update(fabric=plan.fabric.describe(), variables=_variables(plan))
        self._save()

    def finish(
        self,
        status: int,
        failure: str | None,
        tried: Sequence[Plan],
        cut_short_by: str | None = None,
    ) -> None:
        self._start.join()
        failure = failure and hide_words([failure], self._secrets)[0]
        outcome = {"status": status, "failure": failure, "attempts": len(tried), "ended": _now()}
        self._record["metrics"] = files = progress.metrics_files(self._record["id"])
        self._record.update(metrics_marks=progress.marks(files), metrics_since=self._started)
        if inputs := self._record["inputs"]:
            inputs = without_results(inputs, self._record["code"]["root"], self._started)
            self._record["inputs"] = inputs | {"hub": progress.hub_use(self._record["id"])}
        more = {"cut_short_by": cut_short_by, "last_step": progress.last_step(files)}
        self._record["outcome"] = outcome | more | {"diverged": progress.diverged(files)}
        if tried:  # Spares may have come in.
            self._record["hosts"] = fold(tried[-1].layout.hosts)
        self._save()
        if not self.path:
            self._save_in_the_working_directory()
        progress.forget_notes(self._record["id"])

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


def read_brief_part(file: str) -> Record:
    """Return at least all but the code and the inputs, which may be a hundred times as long."""
    with open_bytes(file) as stream:
        brief, cut, _ = stream.read(_BRIEF_BYTES).partition(b',\n  "code": ')
    is_whole = cut and b'\n  "outcome": ' in brief  # Earlier releases wrote that last.
    record: Record = parse_json(
        brief + b"}" if is_whole else read_bytes(Path(file), JSON_LIMIT), file
    )
    return record
