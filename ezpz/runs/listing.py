"""Lists the user's runs and works out their states, from the store and the schedulers.

A run is either a submission with all the launches of its jobs, or a launch on its own.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.cluster.schedulers import scheduler_named, short_job_id
from ezpz.cluster.schedulers.base import SchedulerUnavailable
from ezpz.cluster.schedulers.request import parse_array_ranges
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write_private
from ezpz.common.processes import process_start_time
from ezpz.common.text import read_json
from ezpz.runs.inputs import code_versions
from ezpz.runs.metrics import DivergedMetric, diverged_metrics, last_logged_step, read_launch_status
from ezpz.runs.record import read_record_head
from ezpz.runs.submitted import SubmittedRun
from ezpz.store import Store

ACTIVE_STATES = ("running", "queued")

_CLOCK_SKEW = timedelta(seconds=60)


class LaunchSummary(NamedTuple):
    """What `ezpz runs` shows of one `ezpz launch`. A cache file stores the fields in this order."""

    id: str
    file: str
    started: str
    state: str  # Empty if the record has no outcome.
    why: str
    job: str
    submitted_as: str  # The job's id, or for a task of an array, the array's.
    scheduler: str
    image: str
    command: list[str]
    directory: str
    last_step: int | None
    metrics: list[str]
    output: str
    process: dict[str, Any] | None
    cluster: str = ""
    last_signal: str = ""  # With no outcome: the signal with which the scheduler ended the job.
    diverged: Sequence[Sequence[str]] = ()  # With an outcome: the fields of each `DivergedMetric`.

    @property
    def local_pid_and_start(self) -> dict[str, Any] | None:
        """The `pid` and `start` of the launch's process, if it was started on this machine."""
        is_here = self.process and self.process["host"] == os.uname().nodename
        return self.process if is_here else None


@dataclasses.dataclass
class RunSummary:
    """One line of `ezpz runs`: a submitted run with its jobs and launches, or a lone launch."""

    id: str
    started: str
    command: list[str]
    directory: str
    image: str
    scheduler: str
    cluster: str
    jobs: list[str]
    launches: list[LaunchSummary]
    submitted: SubmittedRun | None = None
    state: str = ""
    why: str = ""
    scheduler_error: SchedulerUnavailable | None = None

    @property
    def may_be_active(self) -> bool:
        """Whether the run is queued or running, or its scheduler cannot say."""
        return self.state in (*ACTIVE_STATES, "unknown")

    @property
    def metrics_files(self) -> list[str]:
        """The metrics files of all the run's launches."""
        return list(dict.fromkeys(file for launch in self.launches for file in launch.metrics))

    @property
    def last_step(self) -> int | None:
        """The last step that the run has logged."""
        steps = [launch.last_step for launch in self.launches if launch.last_step is not None]
        return steps[-1] if steps else None

    @functools.cached_property
    def diverged_metrics(self) -> list[DivergedMetric]:
        """The run's metrics that end in NaN or infinity."""
        launches = [launch for launch in self.launches if launch.metrics]
        if self.submitted and self.submitted.is_chain:
            launches = launches[-1:]  # A later job may have rolled back to a checkpoint.
        found = []
        for launch in launches:
            if launch.state:
                found += [DivergedMetric(*fields) for fields in launch.diverged]
            else:
                for file in launch.metrics:
                    found += diverged_metrics(Path(file), None)
        return list(dict.fromkeys(found))

    def json_fields(self) -> dict[str, Any]:
        """Return the run as `ezpz runs --json` prints it."""
        return {
            "id": self.id,
            "state": self.state,
            "why": self.why or None,
            "started": self.started,
            "scheduler": self.scheduler or None,
            "jobs": self.jobs,
            "image": self.image or None,
            "last_step": self.last_step,
            "diverged": [one._asdict() for one in self.diverged_metrics],
            "command": self.command,
            "directory": self.directory,
            "metrics": self.metrics_files,
            "records": [launch.file for launch in self.launches],
        }


def all_runs(env: Mapping[str, str]) -> list[RunSummary]:
    """Return all the user's runs with their present states, the oldest first."""
    runs = _stored_runs(Store())
    if _set_states(runs, Store(), env):  # A job may have written its end since the store was read.
        _set_states(runs := _stored_runs(Store()), Store(), env)
    return runs


def _stored_runs(store: Store) -> list[RunSummary]:
    runs = sorted(_submitted_runs(store), key=lambda run: run.started)
    by_job = collections.defaultdict(list)
    for run in runs:
        since = (datetime.fromisoformat(run.started) - _CLOCK_SKEW).isoformat()
        for job in run.jobs:
            by_job[job, run.scheduler].append((run, since))
    for launch in _all_launches(store):
        # Another cluster's job, or one from before the counter wrapped, may have the same number.
        candidates = by_job.get((launch.submitted_as, launch.scheduler), ())
        if earlier := [run for run, since in candidates if launch.started >= since]:
            earlier[-1].launches.append(launch)
            earlier[-1].image = earlier[-1].image or launch.image
        else:
            jobs = [launch.job] if launch.job else []
            facts = launch.command, launch.directory, launch.image, launch.scheduler, launch.cluster
            runs.append(RunSummary(launch.id, launch.started, *facts, jobs, [launch]))
    return sorted(runs, key=lambda run: run.started)


def run_by_id(runs: Sequence[RunSummary], name: str) -> RunSummary | None:
    """Return the run with the scheduler job id `name`, or whose run or launch id starts with it."""
    number = name.removesuffix("[]")
    found = [run for run in runs if name in run.jobs or number in map(_job_number, run.jobs)]
    if not found and len(name) >= 4:
        for run in runs:
            if run.id.startswith(name) or any(one.id.startswith(name) for one in run.launches):
                found.append(run)
    if len(found) > 1:
        raise EzpzError(f"{name} fits {len(found)} runs; name one, such as {found[-1].id}")
    return found[0] if found else None


def last_step_in_job(scheduler: str, job: str) -> int | None:
    """Return the last training step logged by the latest `ezpz launch` in a scheduler job."""
    own = [one for one in _all_launches(Store()) if (one.scheduler, one.job) == (scheduler, job)]
    return own[-1].last_step if own else None


def active_runs_using_image(digest: str, env: Mapping[str, str]) -> list[RunSummary]:
    """Return the runs that may be queued or running, and need the image with this digest."""

    def needs_image(run: RunSummary) -> bool:
        if run.submitted and any(map(digest.startswith, run.submitted.image_digests)):
            return True
        records = (read_record_head(launch.file) for launch in run.launches if not launch.state)
        return any((record.get("image") or {}).get("sha256") == digest for record in records)

    return [run for run in all_runs(env) if run.may_be_active and needs_image(run)]


def provenance_of_metrics_files(files: Sequence[Path]) -> list[dict[str, str]]:
    """Return, for each metrics file, the command, image and code of the last launch to write it."""
    by_file = {file: launch for launch in _all_launches(Store()) for file in launch.metrics}
    found = []
    for file in files:
        facts = {}
        if launch := by_file.get(str(file.resolve())) or by_file.get(str(file.absolute())):
            record = read_json(Path(launch.file))
            facts = {"command": shlex.join(launch.command), "image": launch.image or "none"}
            facts["image sha256"] = (record["image"] or {}).get("sha256") or "none"
            facts |= code_versions(record["code"]) if record["code"] else {}
            facts |= {name: str(value) for name, value in record["exports"].items()}
        found.append(facts)
    return found


def _submitted_runs(store: Store) -> Iterator[RunSummary]:
    for folder in (store.home / "submitted").glob("*"):
        with contextlib.suppress(EzpzError, KeyError):
            run = SubmittedRun(folder, reads_once=True)
            facts, dropped = run.facts, run.event_values("dropped")
            yield RunSummary(
                id=run.id,
                started=datetime.fromtimestamp(facts["submitted"], UTC).isoformat("T", "seconds"),
                command=facts["command"],
                directory=facts["directory"],
                image=facts.get("image") or "",
                scheduler=facts["scheduler"],
                cluster=next(iter(run.event_values("cluster")), ""),
                jobs=[j for j in dict.fromkeys(run.event_values("queued")) if j not in dropped],
                launches=[],
                submitted=run,
            )


def _all_launches(store: Store) -> list[LaunchSummary]:
    # A record with an outcome never changes, so an index spares reading it again.
    index, indexed = store.cache / f"runs-2-{os.getuid()}.json", {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        indexed = {row[1]: LaunchSummary(*row) for row in read_json(index)}
    folder, launches = str(store.runs), []
    for name in sorted(os.listdir(folder)) if store.runs.is_dir() else ():  # noqa: PTH208 (faster)
        # An imported record names someone else's job, process and files.
        if name.endswith(".json") and not name.startswith("imported-"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                file = f"{folder}/{name}"
                launches.append(indexed.get(file) or _read_launch(file))
    ended = [launch for launch in launches if launch.state]
    if len(ended) != len(indexed):
        _save_index(store, index, ended)
    return [launch if launch.state else _with_notes(launch) for launch in launches]


def _read_launch(file: str) -> LaunchSummary:
    record = read_record_head(file)
    outcome, job = record["outcome"] or {}, str(record.get("job") or "")
    state = ""
    if outcome.get("cut_short_by"):
        state = "cancelled" if outcome["cut_short_by"] == "SIGINT" else "cut short"
    elif outcome:
        state = "failed" if outcome["status"] else "finished"
    diverged = [DivergedMetric(**fields) for fields in outcome.get("diverged", ())]
    if "diverged" not in outcome:  # Earlier releases did not record it.
        for name, mark in record.get("metrics_marks", {}).items():
            diverged += diverged_metrics(Path(name), mark)
    return LaunchSummary(
        id=str(record["id"]),
        file=file,
        started=str(record["started"]),
        state=state,
        why=outcome.get("failure") or "",
        job=job,
        submitted_as=record.get("array") or re.sub(r"\[\d+\]", "[]", job),
        scheduler=record["machine"].get("scheduler") or "",
        image=record["image"]["name"] if record.get("image") else "",
        command=list(map(str, record["command"])),
        directory=record["directory"],
        last_step=outcome.get("last_step"),
        metrics=record.get("metrics", []),
        output=record.get("output") or "",
        process=record.get("process"),
        cluster=str(record.get("cluster") or ""),
        diverged=diverged,
    )


def _with_notes(launch: LaunchSummary) -> LaunchSummary:
    files, _, signal = read_launch_status(launch.id)
    return launch._replace(metrics=files, last_step=last_logged_step(files), last_signal=signal)


def _save_index(store: Store, index: Path, rows: Sequence[object]) -> None:
    with contextlib.suppress(OSError):
        store.make_folder(store.cache)
        with atomic_write_private(index) as partial:
            partial.write_text(json.dumps(rows))


def _set_states(runs: Sequence[RunSummary], store: Store, env: Mapping[str, str]) -> bool:
    """Ask each cluster once, and return whether a run is newly over. That is never asked again."""

    def key(run: RunSummary) -> str:
        # It changes if the run gets another job, or a requeued job launches again.
        return f"{run.id} {run.jobs[-1]} {len(run.launches)}"

    index, over = store.cache / f"runs-over-{os.getuid()}.json", set()
    with contextlib.suppress(OSError, ValueError, TypeError):
        over = set(read_json(index))
    by_cluster = collections.defaultdict(list)
    for run in runs:
        if run.jobs and (run.submitted or not run.launches[0].state) and key(run) not in over:
            by_cluster[run.scheduler, run.cluster].append(run)
        else:
            run.state, run.why = _state(run, {})
    newly_over = []
    for (name, cluster), group in by_cluster.items():
        active, failure = None, None
        try:
            if scheduler := scheduler_named(name):
                jobs = [job for run in group for job in run.jobs]
                active = scheduler.active_job_states(env, jobs, cluster)
        except SchedulerUnavailable as error:
            failure = error
        for run in group:
            run.state, run.why = _state(run, active)
            run.scheduler_error = failure
            if run.state == "unknown" and failure:
                run.why = failure.cause
            if active is not None and active.keys().isdisjoint(run.jobs):
                newly_over.append(key(run))
                if run.state == "finished" and run.submitted and not run.submitted.is_own_script:
                    run.submitted.discard_snapshot()
    if newly_over:
        _save_index(store, index, [*over, *newly_over])
    return bool(newly_over)


def _state(run: RunSummary, active: Mapping[str, str] | None) -> tuple[str, str]:
    """Return a run's state and its reason. `active` is None if the scheduler did not answer."""
    submitted = run.submitted
    if not submitted:
        (launch,) = run.launches
        return (launch.state, launch.why) if launch.state else (_liveness(launch, active), "")
    problem = "".join(submitted.event_values("problem")[-1:])
    if active and (states := {active[job] for job in run.jobs if job in active}):
        return max(states), problem
    # A cancelled run's jobs may not have heard of it.
    end = submitted.end_event
    if end and (active is not None or end["ended"] != "cancelled"):
        return end["ended"], end.get("why") or problem
    is_one_launch = "image" in submitted.facts and not (submitted.is_array or submitted.is_chain)
    if active is None and not (is_one_launch and run.launches and run.launches[-1].state):
        return "unknown", problem
    if unnoted := _unnoted_end(run, submitted):
        return unnoted
    if not run.launches:
        return "ended", "no launch left a record"
    if submitted.is_array:
        tasks = sum(map(len, parse_array_ranges(submitted.facts["array"])))
        return _array_state(run.launches, tasks)
    last = run.launches[-1]
    if not submitted.is_chain:
        last = _failed_or_last([x for x in run.launches if x.submitted_as == last.submitted_as])
    return _final_state(last), last.why or problem


def _unnoted_end(run: RunSummary, submitted: SubmittedRun) -> tuple[str, str] | None:
    """Return the state and its reason, if a job that is gone could not note them itself."""
    if not run.jobs:
        return "ended", "the scheduler gave no answer to its submission, and no job has started"
    if submitted.ezpz_home_filled_up:
        return "failed", f"its store, {submitted.folder.parents[1]}, was full"
    facts, job = submitted.facts, run.jobs[-1]
    notes_its_start = submitted.is_chain or ("image" in facts and facts["format"] > 1)
    has_started = _job_number(job) in map(_job_number, submitted.event_values("started"))
    if has_started or submitted.is_array or not notes_its_start:
        return None
    if not Path(run.directory).is_dir():
        return "failed", f"its job {job} could not start, since {run.directory} is gone"
    return "cancelled", f"its job {job} was cancelled before it started, or could not start"


def _failed_or_last(launches: Sequence[LaunchSummary]) -> LaunchSummary:
    return next((launch for launch in launches if launch.state == "failed"), launches[-1])


def _final_state(launch: LaunchSummary) -> str:
    """Return the state of a launch that is known to be gone."""
    return launch.state or ("cut short" if launch.last_signal else "killed")


def _array_state(launches: Sequence[LaunchSummary], tasks: int) -> tuple[str, str]:
    by_task = collections.defaultdict(list)
    for launch in launches:
        by_task[launch.job].append(launch)
    last = [_failed_or_last(own) for own in by_task.values()]
    counts = collections.Counter(map(_final_state, last))
    counts["never launched"] = tasks - len(by_task)
    if counts["finished"] >= tasks:
        return "finished", ""
    state = next((state for state in ("failed", "killed") if counts[state]), "cut short")
    parts = ", ".join(f"{count} {name}" for name, count in counts.most_common() if count > 0)
    first_failure = next((f"; {launch.why}" for launch in last if launch.state == "failed"), "")
    return state, f"of {tasks} tasks: {parts}{first_failure}"


def _liveness(launch: LaunchSummary, active: Mapping[str, str] | None) -> str:
    process = launch.local_pid_and_start
    if process and process["start"]:
        is_running = process_start_time(process["pid"]) == process["start"]
    elif launch.job and active is not None:
        is_running = launch.job in active
    else:
        return "unknown"
    return "running" if is_running else _final_state(launch)


def _job_number(job: str) -> str:
    return short_job_id(job).removesuffix("[]")
