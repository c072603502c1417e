"""The user's runs: those that were submitted, each with its launches, and the other launches."""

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

from ezpz.cluster.schedulers import scheduler_named
from ezpz.cluster.schedulers.base import SchedulerUnavailable
from ezpz.cluster.schedulers.request import parse_array_indices
from ezpz.common.errors import EzpzError
from ezpz.common.files import private_write
from ezpz.common.processes import process_start_time
from ezpz.common.text import read_json
from ezpz.runs import metrics as progress
from ezpz.runs.inputs import summarize_code
from ezpz.runs.record import read_record_head
from ezpz.runs.submitted import SubmittedRun
from ezpz.store import Store

ACTIVE = ("running", "queued")

_CLOCKS_DIFFER = timedelta(seconds=60)


class LaunchSummary(NamedTuple):
    """What is listed of a record."""

    id: str
    file: str
    started: str
    state: str
    """Empty if the record has no outcome."""
    why: str
    job: str
    submitted_as: str
    scheduler: str
    image: str
    command: list[str]
    directory: str
    last_step: int | None
    metrics: list[str]
    output: str
    process: dict[str, Any] | None
    cluster: str = ""
    last_signal: str = ""
    """With no outcome: what the scheduler sent to end the job, if the first node noted that."""
    diverged: Sequence[Sequence[str]] = ()
    """With an outcome: the fields of each `progress.Divergence`."""


@dataclasses.dataclass
class RunSummary:
    id: str
    started: str
    command: list[str]
    directory: str
    image: str
    scheduler: str
    jobs: list[str]
    launches: list[LaunchSummary]
    submitted: SubmittedRun | None = None
    state: str = ""
    why: str = ""
    no_answer: SchedulerUnavailable | None = None
    """Why its scheduler could not say whether its jobs are over."""

    @property
    def cluster(self) -> str:
        return self.submitted.cluster if self.submitted else self.launches[0].cluster

    @property
    def ids(self) -> list[str]:
        return [self.id, *(launch.id for launch in self.launches)]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(file for launch in self.launches for file in launch.metrics))

    @property
    def last_step(self) -> int | None:
        steps = [launch.last_step for launch in self.launches if launch.last_step is not None]
        return steps[-1] if steps else None

    @functools.cached_property
    def diverged(self) -> list[progress.Divergence]:
        """The metrics that end in NaN or infinity. A later job of a chain may have rolled back."""
        launches = [launch for launch in self.launches if launch.metrics]
        is_chain = self.submitted and self.submitted.is_chain
        found = []
        for launch in launches[-1:] if is_chain else launches:
            if launch.state:
                found += [progress.Divergence(*fields) for fields in launch.diverged]
            else:
                found += _divergences(dict.fromkeys(launch.metrics))
        return list(dict.fromkeys(found))

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "state": self.state,
            "why": self.why or None,
            "started": self.started,
            "scheduler": self.scheduler or None,
            "jobs": self.jobs,
            "image": self.image or None,
            "last_step": self.last_step,
            "diverged": [one._asdict() for one in self.diverged],
            "command": self.command,
            "directory": self.directory,
            "metrics": self.metrics,
            "records": [launch.file for launch in self.launches],
        }


def _state_of(outcome: Mapping[str, Any] | None) -> str:
    if not outcome:
        return ""
    if outcome.get("cut_short_by"):
        return "cancelled" if outcome["cut_short_by"] == "SIGINT" else "cut short"
    return "failed" if outcome["status"] else "finished"


def _divergences(marks: Mapping[str, str | None]) -> list[progress.Divergence]:
    return [
        one for file, mark in marks.items() for one in progress.find_divergences(Path(file), mark)
    ]


def _read_launch(file: str) -> LaunchSummary | None:
    try:
        record = read_record_head(file)
        outcome, job = record["outcome"] or {}, str(record.get("job") or "")
        if "diverged" in outcome:
            diverged = [progress.Divergence(**one) for one in outcome["diverged"]]
        else:
            diverged = _divergences(record.get("metrics_marks", {}))
        return LaunchSummary(
            id=str(record["id"]),
            file=file,
            started=str(record["started"]),
            state=_state_of(outcome),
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
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _launches(store: Store) -> list[LaunchSummary]:
    """A record with an outcome never changes, so an index spares reading it again."""
    index, known = store.cache / f"runs-2-{os.getuid()}.json", {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        known = {row[1]: LaunchSummary(*row) for row in read_json(index)}
    folder = str(store.runs.absolute())
    names = sorted(os.listdir(folder)) if store.runs.is_dir() else []  # noqa: PTH208
    # An imported record names someone else's job, process and files.
    files = [
        f"{folder}/{n}" for n in names if n.endswith(".json") and not n.startswith("imported-")
    ]
    launches = list(filter(None, (known.get(file) or _read_launch(file) for file in files)))
    if len(ended := [one for one in launches if one.state]) != len(known):
        _save_index(store, index, ended)
    return [one if one.state else _with_progress(one) for one in launches]


def _with_progress(launch: LaunchSummary) -> LaunchSummary:
    files = progress.metrics_files(launch.id)
    return launch._replace(
        metrics=files,
        last_step=progress.last_logged_step(files),
        last_signal=progress.last_signal(launch.id),
    )


def _submitted_runs(store: Store) -> Iterator[RunSummary]:
    for folder in (store.home / "submitted").glob("*"):
        with contextlib.suppress(EzpzError, KeyError):
            facts = (submitted := SubmittedRun.open(folder)).facts
            dropped = submitted.dropped
            yield RunSummary(
                id=facts["id"],
                started=datetime.fromtimestamp(facts["submitted"], UTC).isoformat("T", "seconds"),
                command=facts["command"],
                directory=facts["directory"],
                image=facts.get("image") or "",
                scheduler=facts["scheduler"],
                jobs=[job for job in submitted.jobs if job not in dropped],
                launches=[],
                submitted=submitted,
            )


def all_runs() -> list[RunSummary]:
    """The oldest first."""
    store = Store()
    runs = sorted(_submitted_runs(store), key=lambda run: run.started)
    by_job = collections.defaultdict(list)
    for run in runs:
        for job in run.jobs:
            by_job[job, run.scheduler].append(run)
    for launch in _launches(store):
        # Another cluster's job, or one from before a counter's wrap, may have the same number.
        namesakes = by_job.get((launch.submitted_as, launch.scheduler), ())
        if earlier := [one for one in namesakes if _came_before(one, launch)]:
            run = earlier[-1]
            run.launches.append(launch)
            run.image = run.image or launch.image
        else:
            jobs = [launch.job] if launch.job else []
            facts = (launch.command, launch.directory, launch.image, launch.scheduler)
            runs.append(RunSummary(launch.id, launch.started, *facts, jobs, [launch]))
    _set_states(runs, store)
    return sorted(runs, key=lambda run: run.started)


def _came_before(run: RunSummary, launch: LaunchSummary) -> bool:
    return launch.started >= (datetime.fromisoformat(run.started) - _CLOCKS_DIFFER).isoformat()


def _set_states(runs: Sequence[RunSummary], store: Store) -> None:
    """Ask each cluster once, and never again about a run whose jobs it has seen end."""
    index, over = store.cache / f"runs-over-{os.getuid()}.json", set()
    with contextlib.suppress(OSError, ValueError, TypeError):
        over = set(read_json(index))
    by_cluster = collections.defaultdict(list)
    for run in runs:
        if run.jobs and (run.submitted or not run.launches[0].state) and _mark(run) not in over:
            by_cluster[run.scheduler, run.cluster].append(run)
        else:
            run.state, run.why = _state(run, {})
    known = len(over)
    for (name, cluster), group in by_cluster.items():
        active, no_answer = None, None
        try:
            if scheduler := scheduler_named(name):
                jobs = [job for run in group for job in run.jobs]
                active = scheduler.active_jobs(os.environ, jobs, cluster)
        except SchedulerUnavailable as error:
            no_answer = error
        for run in group:
            run.state, run.why = _state(run, active)
            run.no_answer = no_answer
            if run.state == "unknown" and no_answer:
                run.why = no_answer.cause
            if active is not None and not active.keys() & set(run.jobs):
                over.add(_mark(run))
                if (
                    run.submitted
                    and run.state == "finished"
                    and "script" not in run.submitted.facts
                ):
                    run.submitted.discard_snapshot()
    if len(over) != known:
        _save_index(store, index, list(over))


def _mark(run: RunSummary) -> str:
    """Return the run's key in the index of those whose jobs are over.

    It changes if the run gets another job, or a job of it is requeued and launches again.
    """
    return f"{run.id} {run.jobs[-1]} {len(run.launches)}"


def _save_index(store: Store, index: Path, rows: Sequence[object]) -> None:
    with contextlib.suppress(OSError):
        store.make_folder(store.cache)
        with private_write(index) as partial:
            partial.write_text(json.dumps(rows))


def _state(run: RunSummary, active: Mapping[str, str] | None) -> tuple[str, str]:
    """`active` is None if the scheduler did not answer."""
    if not run.submitted:
        (launch,) = run.launches
        return (launch.state, launch.why) if launch.state else (_liveness(launch, active), "")
    facts, end = run.submitted.facts, run.submitted.end
    problem = "".join(event["problem"] for event in run.submitted.events("problem")[-1:])
    if states := {active[job] for job in run.jobs if job in active} if active else None:
        return max(states), problem
    # A cancelled run's jobs may not have heard of it.
    if end and (active is not None or end["ended"] != "cancelled"):
        return end["ended"], end.get("why") or problem
    is_one_launch = "image" in facts and not (facts.get("array") or "max_jobs" in facts)
    if active is None and not (is_one_launch and run.launches and run.launches[-1].state):
        return "unknown", problem
    if lost := _why_it_stopped(run, run.submitted):
        return lost
    if not run.launches:
        return "ended", "no launch left a record"
    if facts.get("array"):
        return _array_state(run.launches, sum(map(len, parse_array_indices(facts["array"]))))
    own = [
        launch for launch in run.launches if launch.submitted_as == run.launches[-1].submitted_as
    ]
    last = own[-1] if "max_jobs" in facts else _most_telling(own)
    return _last_state(last), last.why or problem


def _why_it_stopped(run: RunSummary, submitted: SubmittedRun) -> tuple[str, str] | None:
    """Return the state and its reason, if a job that is gone could not note them itself."""
    if not run.jobs:
        return "ended", "the scheduler gave no answer to its submission, and no job has started"
    if submitted.ran_out_of_space:
        return "failed", f"its store, {submitted.folder.parents[1]}, was full"
    started = {_number(event["started"]) for event in submitted.events("started")}
    notes_its_start = submitted.is_chain or (
        "image" in submitted.facts and submitted.facts["format"] > 1
    )
    job = run.jobs[-1]
    if not notes_its_start or submitted.facts.get("array") or _number(job) in started:
        return None
    if not Path(run.directory).is_dir():
        return "failed", f"its job {job} could not start, since {run.directory} is gone"
    return "cancelled", f"its job {job} was cancelled before it started, or could not start"


def _most_telling(launches: Sequence[LaunchSummary]) -> LaunchSummary:
    return next((launch for launch in launches if launch.state == "failed"), launches[-1])


def _last_state(launch: LaunchSummary) -> str:
    """Return the state of a launch that is known to be gone."""
    return launch.state or ("cut short" if launch.last_signal else "killed")


def _array_state(launches: Sequence[LaunchSummary], tasks: int) -> tuple[str, str]:
    by_task = collections.defaultdict(list)
    for launch in launches:
        by_task[launch.job].append(launch)
    last = [_most_telling(own) for own in by_task.values()]
    counts = collections.Counter(map(_last_state, last))
    counts["never launched"] = tasks - len(by_task)
    if counts["finished"] >= tasks:
        return "finished", ""
    state = next((one for one in ("failed", "killed") if counts[one]), "cut short")
    parts = ", ".join(f"{count} {name}" for name, count in counts.most_common() if count > 0)
    first = next((f"; {launch.why}" for launch in last if launch.state == "failed"), "")
    return state, f"of {tasks} tasks: {parts}{first}"


def _liveness(launch: LaunchSummary, active: Mapping[str, str] | None) -> str:
    if launch.process and launch.process["start"] and is_here(launch):
        is_running = process_start_time(launch.process["pid"]) == launch.process["start"]
    elif launch.job and active is not None:
        is_running = launch.job in active
    else:
        return "unknown"
    return "running" if is_running else _last_state(launch)


def is_here(launch: LaunchSummary) -> bool:
    return launch.process is not None and launch.process["host"] == os.uname().nodename


def _number(job: str) -> str:
    return job.partition(".")[0].removesuffix("[]")


def match_run(runs: Sequence[RunSummary], word: str) -> RunSummary | None:
    """Return the run with this id, a start of it, or this job."""
    by_job = [r for r in runs if word in r.jobs or word.removesuffix("[]") in map(_number, r.jobs)]
    by_id = [r for r in runs if any(name.startswith(word) for name in r.ids)]
    found = by_job or (by_id if len(word) >= 4 else [])
    if len(found) > 1:
        raise EzpzError(f"{word} fits {len(found)} runs; name one, such as {found[-1].id}")
    return found[0] if found else None


def last_step_in_job(scheduler: str, job: str) -> int | None:
    """Return the last step that the latest launch of a job has logged."""
    own = [one for one in _launches(Store()) if (one.scheduler, one.job) == (scheduler, job)]
    return own[-1].last_step if own else None


def active_runs_using_image(digest: str) -> list[RunSummary]:
    """Return the runs with a queued or running job that has this image."""

    def needs(run: RunSummary) -> bool:
        if run.submitted and any(map(digest.startswith, run.submitted.images)):
            return True
        going = (launch.file for launch in run.launches if not launch.state)
        return any((read_record_head(f).get("image") or {}).get("sha256") == digest for f in going)

    return [run for run in all_runs() if run.state in (*ACTIVE, "unknown") and needs(run)]


def launch_facts_for_metrics(journals: Sequence[Path]) -> list[dict[str, str]]:
    """Return, for each file of metrics, what the last launch that wrote it ran."""
    by_file = {file: launch for launch in _launches(Store()) for file in launch.metrics}
    found = []
    for journal in journals:
        facts = {}
        if launch := by_file.get(str(journal.resolve())) or by_file.get(str(journal.absolute())):
            record = read_json(Path(launch.file))
            facts = {"command": shlex.join(launch.command), "image": launch.image or "none"}
            facts["image sha256"] = (record["image"] or {}).get("sha256") or "none"
            facts |= summarize_code(record["code"]) if record["code"] else {}
            facts |= {name: str(value) for name, value in record["exports"].items()}
        found.append(facts)
    return found
