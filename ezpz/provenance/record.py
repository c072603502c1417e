"""The run record: one JSON file for each launch."""

import contextlib
import json
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ezpz._version import __version__
from ezpz.cluster.hostlist import fold
from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.secrecy import HIDDEN, hide_variables
from ezpz.errors import EzpzError
from ezpz.files import atomic_write
from ezpz.images.store import Store
from ezpz.launch.planning.plan import Plan
from ezpz.launch.planning.request import Request
from ezpz.provenance import progress
from ezpz.provenance.code import describe_code

RECORD_FORMAT = 1

_MOST_CHARACTERS = 32 << 20  # An archive in its place has gigabytes.

Record = dict[str, Any]

CHANGES_RESULTS = re.compile(
    r"(TORCH|PYTORCH|MKL|CUBLAS|CUDNN|ONEDNN|DNNL|ATEN)_.*|NVIDIA_TF32_OVERRIDE|OMP_NUM_THREADS"
    r"|PYTHONHASHSEED|NCCL_(ALGO|PROTO)"
)
"""The variables that a rerun takes over, since they bear on the arithmetic and not on a machine."""
_MATTERS = re.compile(
    rf"{CHANGES_RESULTS.pattern}|(NCCL|RCCL|CCL|FI|GLOO|UCX|ZE|SYCL|OMP|KMP|HSA)_.*"
    r"|.*_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING"
)
_KINDS = {
    **dict.fromkeys(("command", "binds"), list),
    **dict.fromkeys(("layout", "machine", "exports", "variables", "code"), dict),
    "directory": str,
}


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
    matters = {name: effective[name] for name in sorted(effective) if _MATTERS.fullmatch(name)}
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
    """All but the code, which takes a while to look at."""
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
        "array": env.get("SLURM_ARRAY_JOB_ID"),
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
        "fabric": facts["fabric_recipe"],
        "code": None,
        "outcome": None,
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
        self._saving = threading.Lock()
        stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
        self._files = [Store().runs / f"{stamp}-{plan.run_id}.json"]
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
        self._start = threading.Thread(target=self._add_code, args=[plan], daemon=True)
        self._start.start()

    @property
    def path(self) -> Path | None:
        return self._files[-1] if self._files else None

    def _add_code(self, plan: Plan) -> None:
        self._record["code"] = self._record["code"] or describe_code(Path(plan.cwd), plan.command)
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
        outcome = {"status": status, "failure": failure, "attempts": len(tried), "ended": _now()}
        self._record["metrics"] = files = progress.metrics_files(self._record["id"])
        more = {"cut_short_by": cut_short_by, "last_step": progress.last_step(files)}
        self._record["outcome"] = outcome | more
        if tried:  # Spares may have come in.
            self._record["hosts"] = fold(tried[-1].layout.hosts)
        self._save()
        with contextlib.suppress(OSError):
            progress.metrics_note(self._record["id"]).unlink()

    def _save(self) -> None:
        with self._saving:
            for file in list(self._files):
                try:
                    self._write(file, self._record)
                except OSError as error:  # No reason to lose a job.
                    self._files.remove(file)
                    self._warn(
                        f"The run record {file} cannot be written: {error.strerror}; see --record"
                    )

    @staticmethod
    def _write(file: Path, record: Record) -> None:
        with atomic_write(file, is_durable=False) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n")


def read_record(file: Path) -> Record:
    try:
        with file.open(encoding="utf-8-sig") as text:
            record = json.loads(text.read(_MOST_CHARACTERS))
        if record["format"] > RECORD_FORMAT:
            raise EzpzError(f"{file} was written by a newer ezpz; upgrade this one")
        if record["code"] is None:
            raise EzpzError(f"{file} is of a run that was killed as it started; use another record")
        if not all(isinstance(record[name], kind) for name, kind in _KINDS.items()):
            raise TypeError
        for name in ("nodes", "ranks_per_node"):
            record["layout"][name] = _count(record["layout"][name])
    except OSError as error:
        raise EzpzError(
            f"cannot read the record {file}: {error.strerror}; check its path"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise EzpzError(
            f"{file} is no run record, or is damaged; name one that a launch wrote, "
            "or first `ezpz image import` an archive"
        ) from None
    return dict(record)


def _count(value: object) -> int:
    """Some JSON tools write 1 as 1.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or value < 1:
        raise TypeError
    return value


def records_naming(store: Store, sha256: str) -> Iterator[Path]:
    for file in sorted(store.runs.glob("*.json")):
        with contextlib.suppress(OSError):
            if f'"sha256": "{sha256}"' in file.read_text(errors="replace"):
                yield file
