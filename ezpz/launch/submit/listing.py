"""The user's runs: those that were submitted, each with its launches, and the other launches."""

import collections
import contextlib
import dataclasses
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.errors import EzpzError
from ezpz.files import private_write
from ezpz.images.store import Store
from ezpz.launch.submit import queueing
from ezpz.launch.submit.submitted import Submitted
from ezpz.provenance import progress
from ezpz.provenance.code import summarize
from ezpz.provenance.record import read_brief_part, start_of

ACTIVE = ("running", "queued")

_MOST_ASKED = 1000

_CLOCKS_DIFFER = timedelta(seconds=60)


class Launch(NamedTuple):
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


@dataclasses.dataclass
class Run:
    id: str
    started: str
    command: list[str]
    directory: str
    image: str
    scheduler: str
    jobs: list[str]
    launches: list[Launch]
    submitted: Submitted | None = None
    state: str = ""
    why: str = ""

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


def _read_launch(file: str) -> Launch | None:
    try:
        record = read_brief_part(file)
        outcome, job = record["outcome"] or {}, str(record.get("job") or "")
        return Launch(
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
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _launches(store: Store) -> list[Launch]:
    """A record with an outcome never changes, so an index spares reading it again."""
    index, known = store.cache / f"runs-1-{os.getuid()}.json", {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        known = {row[1]: Launch(*row) for row in json.loads(index.read_bytes())}
    folder = str(store.runs.absolute())
    names = sorted(os.listdir(folder)) if store.runs.is_dir() else []  # noqa: PTH208
    # An imported record names someone else's job, process and files.
    files = [
        f"{folder}/{n}" for n in names if n.endswith(".json") and not n.startswith("imported-")
    ]
    launches = list(filter(None, (known.get(file) or _read_launch(file) for file in files)))
    if len(ended := [one for one in launches if one.state]) != len(known):
        with contextlib.suppress(OSError):
            store.make_folder(store.cache)
            with private_write(index) as partial:
                partial.write_text(json.dumps(ended))
    return [one if one.state else _with_progress(one) for one in launches]


def _with_progress(launch: Launch) -> Launch:
    files = progress.metrics_files(launch.id)
    return launch._replace(metrics=files, last_step=progress.last_step(files))


def _submitted_runs(store: Store) -> Iterator[Run]:
    for folder in (store.home / "submitted").glob("*"):
        with contextlib.suppress(EzpzError, KeyError):
            facts = (submitted := Submitted.open(folder)).facts
            dropped = {event["dropped"] for event in submitted.events("dropped")}
            yield Run(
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


def all_runs() -> list[Run]:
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
            runs.append(Run(launch.id, launch.started, *facts, jobs, [launch]))
    _set_states(runs)
    return sorted(runs, key=lambda run: run.started)


def _came_before(run: Run, launch: Launch) -> bool:
    return launch.started >= (datetime.fromisoformat(run.started) - _CLOCKS_DIFFER).isoformat()


def _set_states(runs: Sequence[Run]) -> None:
    open_runs = [run for run in runs if run.submitted or not run.launches[0].state]
    active: dict[str, dict[str, str] | None] = {}
    for scheduler in {run.scheduler for run in open_runs if run.jobs}:
        jobs = [job for run in open_runs if run.scheduler == scheduler for job in run.jobs]
        active[scheduler] = queueing.active_jobs(scheduler, jobs[-_MOST_ASKED:])
    for run in runs:
        run.state, run.why = _state(run, active.get(run.scheduler))


def _state(run: Run, active: Mapping[str, str] | None) -> tuple[str, str]:
    states = {active[job] for job in run.jobs if job in active} if active else set()
    if not run.submitted:
        (launch,) = run.launches
        return (launch.state, launch.why) if launch.state else (_liveness(launch, active), "")
    problem = "".join(event["problem"] for event in run.submitted.events("problem")[-1:])
    if states:
        return max(states), problem
    if end := run.submitted.end:
        return end["ended"], end.get("why") or problem
    if not run.launches:
        return "unknown" if active is None else "ended", "no launch left a record"
    failed = [launch for launch in run.launches if launch.state == "failed"]
    last = run.launches[-1] if "max_jobs" in run.submitted.facts or not failed else failed[0]
    return last.state or ("unknown" if active is None else "killed"), last.why or problem


def _liveness(launch: Launch, active: Mapping[str, str] | None) -> str:
    if launch.process and launch.process["start"] and is_here(launch):
        return "running" if start_of(launch.process["pid"]) == launch.process["start"] else "killed"
    if launch.job and active is not None:
        return "running" if launch.job in active else "killed"
    return "unknown"


def is_here(launch: Launch) -> bool:
    return launch.process is not None and launch.process["host"] == os.uname().nodename


def match(runs: Sequence[Run], word: str) -> Run | None:
    """Return the run with this id, a start of it, or this job."""
    by_job = [r for r in runs if word in r.jobs or word in (j.partition(".")[0] for j in r.jobs)]
    by_id = [r for r in runs if any(name.startswith(word) for name in r.ids)]
    found = by_job or (by_id if len(word) >= 4 else [])
    if len(found) > 1:
        raise EzpzError(f"{word} fits {len(found)} runs; name one, such as {found[-1].id}")
    return found[0] if found else None


def launches_behind(journals: Sequence[Path]) -> list[dict[str, str]]:
    """Return, for each file of metrics, what the last launch that wrote it ran."""
    by_file = {file: launch for launch in _launches(Store()) for file in launch.metrics}
    found = []
    for journal in journals:
        facts = {}
        if launch := by_file.get(str(journal.resolve())) or by_file.get(str(journal.absolute())):
            record = json.loads(Path(launch.file).read_bytes())
            facts = {"command": shlex.join(launch.command), "image": launch.image or "none"}
            facts["image sha256"] = (record["image"] or {}).get("sha256") or "none"
            facts |= summarize(record["code"]) if record["code"] else {}
            facts |= {name: str(value) for name, value in record["exports"].items()}
        found.append(facts)
    return found
