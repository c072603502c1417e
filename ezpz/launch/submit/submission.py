"""Writes a job's script, gives it to the scheduler, and notes the run in the store."""

import dataclasses
import os
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from shlex import quote
from typing import Any

from ezpz.cluster.programs import find_program
from ezpz.cluster.secrecy import hide_words
from ezpz.cluster.sites.schema import Site
from ezpz.images.checkout import find_root
from ezpz.launch.submit import batch, queueing, snapshot
from ezpz.launch.submit.asking import Asks
from ezpz.launch.submit.submitted import Submitted
from ezpz.provenance.code import describe_code

# Slurm empties a requeued job's output, and PBS shows none until the job ends.
_FOR_CHAINS = {"slurm": "--open-mode=append", "pbs": "-k doe"}


@dataclasses.dataclass
class Submission:
    scheduler: str
    site: Site | None
    resources: batch.Resources
    command: list[str]
    asks: Asks = dataclasses.field(default_factory=Asks)
    setup: str | None = None
    first_lines: Sequence[str] = ()
    launch_words: Sequence[str] | None = None
    """None: the command runs once, with no launch."""
    image: str | None = None
    max_jobs: int | None = None
    warn_before: int = 0
    after: str | None = None
    """A job that must succeed first."""
    run_id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(4))

    def shown(self) -> str:
        setup = self.setup and hide_words([self.setup], os.environ)[0]
        return self._text(setup, hide_words(self.command, os.environ))

    def _variables(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return those that travel outside the script, and the encoded ones among them."""
        _, variables = batch.take_secrets(self.launch_words or ())
        return variables, queueing.encode_for_qsub(variables) if self.scheduler == "pbs" else {}

    def _text(self, setup: str | None, command: list[str]) -> str:
        whole = self.resources.with_defaults(self.scheduler, self.site, os.environ, command)
        flags, _ = batch.take_secrets(self.launch_words or ())
        lines, asks = list(self.first_lines), self.asks
        if self.warn_before:
            flags += ["--warn-before", str(self.warn_before)]
            lines.append(f"export EZPZ_JOB_ENDS=$(($(date +%s) - SECONDS + {whole.seconds}))")
        if self.max_jobs:
            flags += ["--part-of", str(Submitted.folder_for(self.run_id))]
            lines.append(f"export EZPZ_RUN_ID={quote(self.run_id)}")
            directives = [_FOR_CHAINS[self.scheduler], *asks.directives]
            asks = dataclasses.replace(asks, directives=directives)
        own = None if self.launch_words is None else flags
        encoded = self._variables()[1]
        return batch.job_script(
            self.scheduler, self.site, whole, setup, own, command, encoded, asks, lines
        )

    def submit(self, warn: Callable[[str], None]) -> str:
        """Return the first job's id."""
        facts = self._facts()
        try:
            run = self._note(facts, warn)
            job = self._queue(run, warn)
        except BaseException:
            for folder in (facts.get("snapshot"), Submitted.folder_for(self.run_id)):
                shutil.rmtree(folder or "", ignore_errors=True)
            raise
        if run:
            run.note(queued=job)
        return job

    def _facts(self) -> dict[str, Any]:
        whole = self.resources.with_defaults(self.scheduler, self.site, os.environ, self.command)
        facts = plain_facts(self.scheduler, whole.name, self.command) | {"image": self.image}
        if not self.max_jobs:
            return facts
        variables, encoded = self._variables()
        code = describe_code(Path.cwd(), self.command)
        root = find_root(Path.cwd()) or Path(code["root"])
        submitter = find_program(batch.SUBMITTERS[self.scheduler]) or "/usr/bin/"
        return facts | {
            "max_jobs": self.max_jobs,
            "variables": list(variables),
            "encoded": list(encoded),
            "scheduler_programs": str(Path(submitter).parent),
            "root": str(root),
            "snapshot": str(root / f".ezpz-run-{self.run_id}"),
            "code": code,
        }

    def _note(self, facts: dict[str, Any], warn: Callable[[str], None]) -> Submitted | None:
        if not self.max_jobs:
            return try_to_note(self.run_id, facts, warn)
        snapshot.take(Path(facts["root"]), Path(facts["snapshot"]), self.command)
        return Submitted.create(self.run_id, facts)

    def _queue(self, run: Submitted | None, warn: Callable[[str], None]) -> str:
        variables, encoded = self._variables()
        waits = batch.waiting_for(self.scheduler, self.after) if self.after else []
        while True:
            script = _save(self._text(self.setup, self.command))
            if run and self.max_jobs:
                shutil.copy(script, run.script)
            try:
                return queueing.submit(self.scheduler, script, waits, variables | encoded)
            except queueing.Refused as refusal:
                # Only a default that ezpz guessed, with no site's file to go by, is given up.
                if not refusal.field or getattr(self.resources, refusal.field) is not None:
                    raise
                if self.site and getattr(self.site.scheduler, refusal.field):
                    raise
                warn(
                    f"the scheduler does not know the default --{refusal.field}, so it is left out"
                )
                self.resources = dataclasses.replace(self.resources, **{refusal.field: ""})  # type: ignore[arg-type]
                script.unlink()


def plain_facts(scheduler: str, name: str | None, command: Sequence[str]) -> dict[str, Any]:
    shown = hide_words(command, os.environ)
    return {"scheduler": scheduler, "name": name, "directory": str(Path.cwd()), "command": shown}


def try_to_note(
    run_id: str, facts: dict[str, Any], warn: Callable[[str], None]
) -> Submitted | None:
    try:
        return Submitted.create(run_id, facts)
    except OSError as error:  # No reason to lose a job.
        warn(f"`ezpz runs` will not list this job until it starts: {error}")
        return None


def _save(text: str) -> Path:
    stamp = time.strftime("%Y%m%d_%H%M%S")
    for suffix in ("", f"-{os.getpid()}"):
        script = Path(f".ezpz-submit-{stamp}{suffix}.sh")
        if not script.exists():
            break
    script.touch(mode=0o700)
    script.write_bytes(os.fsencode(text))
    return script
