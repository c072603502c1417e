"""The folder in the store of a run from `ezpz submit`, which all its jobs read and add to.

- `run.json`: what was submitted, called the run's facts.
- `events`: a line of JSON for each thing that has happened to the run.
- `job.sh`: the script of its later jobs.
- `variables.json`: the submitter's environment, with null for each secret.
- `tags/` and `snapshot/`: the digests of the images, and the copies of the user's files.
- `reserve`: disk space for the events, which becomes `out-of-space` when the store fills up.
"""

import base64
import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ezpz.cluster.schedulers import short_job_id
from ezpz.cluster.schedulers.base import drop_job_variables
from ezpz.common import secrets, text
from ezpz.common.errors import EzpzError, is_disk_full
from ezpz.common.files import atomic_write, atomic_write_private
from ezpz.store import Store, read_pinned_tags

_FORMAT = 2
_RESERVE_BYTES = 64 << 10
# These lead to a login's agents and tickets, or to the scheduler as one machine reaches it.
_LOGIN_VARIABLE = re.compile(
    r"SSH_.*|XDG_(RUNTIME_DIR|SESSION_.*)|DBUS_.*|DISPLAY|KRB5CCNAME|X509_USER_PROXY|HOST(NAME)?"
    r"|PBS_.*|SLURM_CONF\w*"
)

Event = dict[str, str]


def submission_folder(run_id: str) -> Path:
    """Return the folder under EZPZ_HOME that holds the state of a run from `ezpz submit`."""
    return Store().home / "submitted" / run_id


class SubmittedRun:
    """A run from `ezpz submit`: its settings and event log, kept in a folder under EZPZ_HOME.

    Other processes add events at any time, so each query reads them afresh. With `reads_once`,
    queries see only the events of the first one, and those that this object adds.
    """

    def __init__(self, folder: Path, reads_once: bool = False) -> None:
        try:
            self.facts: dict[str, Any] = text.read_json(folder / "run.json")
            is_newer = self.facts["format"] > _FORMAT
            self.id = str(self.facts["id"])
        except (text.InputError, LookupError, TypeError) as error:
            cause = str(error).partition(";")[0]
            raise EzpzError(
                f"cannot read the run in {folder} ({cause}); keep EZPZ_HOME where the nodes see it"
            ) from None
        if is_newer:
            raise EzpzError(f"{folder} was written by a newer ezpz; upgrade this one")
        self.folder, self.script, self.snapshot = folder, folder / "job.sh", folder / "snapshot"
        self.is_chain = "max_jobs" in self.facts
        self.is_array = bool(self.facts.get("array"))
        self.is_own_script = "script" in self.facts  # The user wrote the job script.
        self.resume_hint = f"`ezpz runs resume {self.id}` continues it"
        self._reads_once = reads_once
        self._events: list[Event] | None = None

    @classmethod
    def create(cls, run_id: str, facts: dict[str, Any], env: Mapping[str, str]) -> "SubmittedRun":
        """Make a new run's folder, saving its settings, environment and the image tags' digests."""
        folder = submission_folder(run_id)
        Store().make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        facts = {"format": _FORMAT, "id": run_id, "submitted": time.time(), **facts}
        with atomic_write(folder / "run.json", is_durable=False) as partial:
            partial.write_text(json.dumps(facts, indent=2) + "\n")
        (folder / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))  # Zeros would be compressed.
        with atomic_write_private(folder / "variables.json") as partial:
            partial.write_text(json.dumps(_without_secrets(env)))
        Store().pin_tags_for_run(folder)
        return cls(folder)

    @property
    def ezpz_home_filled_up(self) -> bool:
        """Whether the disk of EZPZ_HOME has been full since the run was submitted or resumed."""
        return (self.folder / "out-of-space").exists()

    @property
    def has_snapshot(self) -> bool:
        """Whether the copy of the user's code and inputs that was taken at submission exists."""
        return (self.snapshot / "index").exists()

    def discard_snapshot(self) -> None:
        """Delete the files copied at submission, except backups of edits that the run replaced."""
        with contextlib.suppress(OSError):
            if self.has_snapshot and not any(self.snapshot.glob("mounted/*")):
                (self.snapshot / "index").unlink()
                for part in {*self.snapshot.iterdir()} - {self.snapshot / "replaced"}:
                    shutil.rmtree(part)
                for name in ("variables.json", "reserve"):
                    (self.folder / name).unlink()

    def add_event(self, **event: str) -> None:
        """Append an event to the run's log. On a full disk, use the space reserved for that.

        The kinds are `queued` (with `cluster` or `after`), `started`, `dropped`, `problem`,
        `progress` (with `step`), `failed` (with `how`), `ended` (with `why`), `resumed`, and
        `unsure`, for a job that got no answer when it submitted the next. Each has its time, `at`.
        """
        line = (json.dumps({"at": f"{time.time():.2f}", **event}) + "\n").encode()
        self._events = None
        try:
            self._append(line)
        except OSError as error:
            if not is_disk_full(error):
                raise
            with contextlib.suppress(OSError):  # Renaming needs no space.
                os.truncate(self.folder / "reserve", 0)
                (self.folder / "reserve").rename(self.folder / "out-of-space")
            self._append(b"\n" + line)

    def add_resumed_event(self, how: str, **more: str) -> None:
        """Log that the run was resumed, and refill the disk space reserved for its log."""
        if self.ezpz_home_filled_up:
            with contextlib.suppress(OSError):
                (self.folder / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
                (self.folder / "out-of-space").unlink()
        self.add_event(resumed=how, **more)

    def _append(self, line: bytes) -> None:
        descriptor = os.open(self.folder / "events", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(line)

    def events(self, kind: str, since_resume: bool = False) -> list[Event]:
        """Return the events of one kind in order, or only those since the run was last resumed."""
        if self._events is None or not self._reads_once:
            self._events = self._read_events()
        found: list[Event] = []
        for event in self._events:
            if since_resume and "resumed" in event:
                found = []
            if kind in event:
                found.append(event)
        return found

    def _read_events(self) -> list[Event]:
        events = []
        with contextlib.suppress(FileNotFoundError):
            for line in text.read_bytes(self.folder / "events").splitlines():
                with contextlib.suppress(ValueError):  # A full disk cuts a line short.
                    events.append(text.parse_json(line, "an event"))
        return [event for event in events if isinstance(event, dict)]

    def event_values(self, kind: str, since_resume: bool = False) -> list[str]:
        """Return the values of the run's events of one kind, such as job ids for `started`."""
        return [event[kind] for event in self.events(kind, since_resume)]

    def has_job(self, job: str) -> bool:
        """Return whether this job was queued for the run."""
        return short_job_id(job) in map(short_job_id, self.event_values("queued"))

    @property
    def end_event(self) -> Event | None:
        """The event that ended the run, or None if there has been none since it was resumed."""
        return next(iter(self.events("ended", since_resume=True)), None)

    @property
    def image_digests(self) -> set[str]:
        """The digests, or their first digits, of the stored images that the run's jobs use."""
        tags, digests = read_pinned_tags(self.folder), set()
        for name in self.facts.get("image_names", ()):
            if not Path(name.partition("@")[0]).is_file():  # The user's own SIF is in no store.
                digests.update(re.findall(r"(?:^|sha256:)([0-9a-f]{12,64})$", name))
            digests |= {tags[tag] for tag in tags if name in (tag, tag.partition(":")[0])}
        if self.facts["format"] == 1 and self.script.exists():  # Only its script has the digest.
            script = text.read_text(self.script, errors="replace")
            digests.update(re.findall(r"--image [\w.-]+@sha256:(\w+)", script))
        return digests

    def stored_variables(self) -> dict[str, str | None] | None:
        """Return the environment saved at submission, with None for secrets. Old runs have none."""
        file = self.folder / "variables.json"
        return text.read_json(file) if file.exists() else None

    def job_environment(self, present: Mapping[str, str]) -> dict[str, str]:
        """Return the next job's environment: as at submission, with secrets from `present`."""
        stored = self.stored_variables()
        if stored is None:
            return dict(present)
        env = {k: v for k, v in present.items() if k in stored or _LOGIN_VARIABLE.fullmatch(k)}
        return env | {name: value for name, value in stored.items() if value is not None}

    def exported_secrets(self, present: Mapping[str, str]) -> dict[str, str]:
        """Return the `-x` variables kept out of the job script as secret, valued from `present`."""
        variables = {name: present.get(name, "") for name in self.facts.get("variables", ())}
        for name in self.facts.get("encoded", ()):  # A script of format 1 decodes these.
            variables[name] = base64.b64encode(os.fsencode(variables[name])).decode()
        return variables


def _without_secrets(env: Mapping[str, str]) -> dict[str, str | None]:
    own = {k: v for k, v in drop_job_variables(env).items() if not _LOGIN_VARIABLE.fullmatch(k)}
    redacted = secrets.redact_variables(own, env)
    kept: dict[str, str | None] = {}
    for name, value in own.items():
        # A doubtful one, such as a webhook's address, can as well come from the shell again.
        is_doubtful = secrets.secret_likelihood(name) and len(value) >= 20 and value[0] != "/"
        kept[name] = None if is_doubtful or redacted[name] != value else value
    return kept
