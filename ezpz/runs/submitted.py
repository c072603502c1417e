"""The submitter's variables, which every job of a run gets. No secret among them is stored."""

import base64
import contextlib
import errno
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ezpz.cluster.schedulers.base import drop_job_variables
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write, private_write
from ezpz.common.secrets import redact_variables, secret_likelihood
from ezpz.common.text import InputError, parse_json, read_bytes, read_json, read_text
from ezpz.store import Store, read_pinned_tags

# MERGED ezpz.launch.submit.submitted
# A submitted run in the store: what was asked, and a line for each thing that happened to it.

FORMAT = 2

_RESERVE_BYTES = 64 << 10
_DIGEST = r"(?:^|sha256:)([0-9a-f]{12,64})$"

Event = dict[str, str]


class SubmittedRun:
    """A run's folder.

    It has `run.json`, the `events`, the script of later jobs, the submitter's variables, the
    digests of the images in `tags`, and the `snapshot`.
    """

    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self.folder, self.facts = folder, facts

    @classmethod
    def folder_for(cls, run_id: str) -> Path:
        return Store().home.absolute() / "submitted" / run_id

    @classmethod
    def create(cls, run_id: str, facts: dict[str, Any]) -> "SubmittedRun":
        folder = cls.folder_for(run_id)
        Store().make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        facts = {"format": FORMAT, "id": run_id, "submitted": time.time(), **facts}
        with atomic_write(folder / "run.json", is_durable=False) as partial:
            partial.write_text(json.dumps(facts, indent=2) + "\n")
        (folder / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))  # Zeros would be compressed.
        return cls(folder, facts)

    @classmethod
    def open(cls, folder: Path) -> "SubmittedRun":
        try:
            facts = read_json(folder / "run.json")
            is_newer = facts["format"] > FORMAT
        except (InputError, LookupError, TypeError) as error:
            cause = str(error).partition(";")[0]
            raise EzpzError(
                f"cannot read the run in {folder} ({cause}); keep EZPZ_HOME where the nodes see it"
            ) from None
        if is_newer:
            raise EzpzError(f"{folder} was written by a newer ezpz; upgrade this one")
        return cls(folder, facts)

    @property
    def id(self) -> str:
        return str(self.facts["id"])

    @property
    def script(self) -> Path:
        return self.folder / "job.sh"

    @property
    def snapshot(self) -> Path:
        return self.folder / "snapshot"

    @property
    def has_snapshot(self) -> bool:
        return (self.snapshot / "index").exists()

    def discard_snapshot(self) -> None:
        """Free a finished run's copies. The user's edits that it has replaced stay."""
        with contextlib.suppress(OSError):
            if self.has_snapshot and not any(self.snapshot.glob("mounted/*")):
                (self.snapshot / "index").unlink()
                for part in {*self.snapshot.iterdir()} - {self.snapshot / "replaced"}:
                    shutil.rmtree(part)
                for name in ("variables.json", "reserve"):
                    (self.folder / name).unlink()

    @property
    def is_chain(self) -> bool:
        return "max_jobs" in self.facts

    def note(self, **event: str) -> None:
        """Add an event.

        They are `queued` (with `cluster` or `after`), `started`, `dropped`, `problem`, `progress`
        (with `step`), `failed` (with `how`), `ended` (with `why`), `resumed`, and `unsure`, for a
        job whose submission of the next got no answer.
        """
        line = (json.dumps(event) + "\n").encode()
        try:
            self._append(line)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # The reserve makes room for the run's events. Its new name needs no space at all.
            with contextlib.suppress(OSError):
                os.truncate(self.folder / "reserve", 0)
                (self.folder / "reserve").rename(self.folder / "out-of-space")
            self._append(b"\n" + line)

    def _append(self, line: bytes) -> None:
        descriptor = os.open(self.folder / "events", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(line)

    @property
    def ran_out_of_space(self) -> bool:
        return (self.folder / "out-of-space").exists()

    def events(self, kind: str) -> list[Event]:
        """Return those of a kind since the run was submitted."""
        return [event for event in self._all_events() if kind in event]

    def recent(self, kind: str) -> list[Event]:
        """Return those of a kind since the run was last resumed."""
        found: list[Event] = []
        for event in self._all_events():
            if "resumed" in event:
                found = []
            if kind in event:
                found.append(event)
        return found

    def _all_events(self) -> Iterator[Event]:
        with contextlib.suppress(FileNotFoundError):
            for line in read_bytes(self.folder / "events").splitlines():
                with contextlib.suppress(ValueError):
                    if isinstance(event := parse_json(line, "an event"), dict):
                        yield event

    @property
    def jobs(self) -> list[str]:
        return list(dict.fromkeys(event["queued"] for event in self.events("queued")))

    def has_job(self, job: str) -> bool:
        """PBS may give more of its server's name in one place than in another."""
        return job.partition(".")[0] in (one.partition(".")[0] for one in self.jobs)

    @property
    def dropped(self) -> set[str]:
        return {event["dropped"] for event in self.events("dropped")}

    @property
    def cluster(self) -> str:
        return next((event["cluster"] for event in self.events("cluster")), "")

    @property
    def end(self) -> Event | None:
        return next(iter(self.recent("ended")), None)

    @property
    def images(self) -> set[str]:
        """The digests of the stored images that its jobs use."""
        tags, digests = read_pinned_tags(self.folder), set()
        for name in self.facts.get("image_names", ()):
            if not Path(name.partition("@")[0]).is_file():  # A SIF of the user's is in no store.
                digests.update(re.findall(_DIGEST, name))
            digests |= {one for tag, one in tags.items() if name in (tag, tag.partition(":")[0])}
        if self.facts["format"] == 1 and self.script.exists():  # Only its script has the digest.
            script = read_text(self.script, errors="replace")
            digests.update(re.findall(r"--image [\w.-]+@sha256:(\w+)", script))
        return digests

    @property
    def how_to_go_on(self) -> str:
        return f"`ezpz runs resume {self.id}` continues it"


# MERGED ezpz.launch.submit.variables
# The submitter's variables, which every job of a run gets. No secret among them is stored.

_FILE = "variables.json"
# These lead to a login's agents and tickets, or to the scheduler as one machine reaches it.
_OF_A_LOGIN = re.compile(
    r"SSH_.*|XDG_(RUNTIME_DIR|SESSION_.*)|DBUS_.*|DISPLAY|KRB5CCNAME|X509_USER_PROXY|HOST(NAME)?"
    r"|PBS_.*|SLURM_CONF\w*"
)


def store_variables(run: SubmittedRun, env: Mapping[str, str]) -> None:
    own = {k: v for k, v in drop_job_variables(env).items() if not _OF_A_LOGIN.fullmatch(k)}
    hidden = redact_variables(own, env)
    # A doubtful one, such as a webhook's address, can as well come from the shell.
    doubtful = {k for k, v in own.items() if secret_likelihood(k) and len(v) >= 20 and v[:1] != "/"}
    kept = {k: v if hidden[k] == v and k not in doubtful else None for k, v in own.items()}
    with private_write(run.folder / _FILE) as partial:
        partial.write_text(json.dumps(kept))


def submitted_variables(run: SubmittedRun, present: Mapping[str, str]) -> dict[str, str]:
    """Return them, with the `present` values of the secrets. A run of format 1 stored none."""
    if not (run.folder / _FILE).exists():
        return dict(present)
    stored = read_json(run.folder / _FILE)
    env = {k: v for k, v in present.items() if k in stored or _OF_A_LOGIN.fullmatch(k)}
    return env | {name: value for name, value in stored.items() if value is not None}


def secret_names(run: SubmittedRun) -> list[str]:
    """Return the submitter's variables whose values were not stored."""
    stored = read_json(run.folder / _FILE) if (run.folder / _FILE).exists() else {}
    return [name for name, value in stored.items() if value is None]


def exported_variables(run: SubmittedRun, env: Mapping[str, str]) -> dict[str, str]:
    """Return the values for the run's `-x` options that its script does not hold."""
    variables = {name: env.get(name, "") for name in run.facts.get("variables", ())}
    for name in run.facts.get("encoded", ()):  # A stored script that decodes them.
        variables[name] = base64.b64encode(os.fsencode(variables[name])).decode()
    return variables
