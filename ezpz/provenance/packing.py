"""Chooses what of a run goes into an archive, and refuses what looks like a secret."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.secrecy import (
    Finding,
    hide_settings,
    hide_variables,
    hide_words,
    is_secret_file,
    known_secrets,
)
from ezpz.common.errors import EzpzError
from ezpz.common.files import is_home_or_above
from ezpz.common.output import list_briefly
from ezpz.images.freezing import matches
from ezpz.provenance import hub, inputs
from ezpz.provenance.code import PRIVATE, as_committed, summarize
from ezpz.provenance.metrics import RecordedMetrics
from ezpz.provenance.private_inputs import private_among
from ezpz.provenance.record import Record
from ezpz.provenance.restoring import restore_code
from ezpz.provenance.scanning import scan, scan_file

RECORD, CODE, METRICS, INPUTS = "record.json", "code", "metrics", "inputs"

# Why an archive lacks a file, as its reader is told.
NOT_ASKED_FOR = "exported without --with-inputs"
LEFT_OUT = "left out by the author"
KEPT_PRIVATE = "kept private by the author"
TOO_MANY = "too many files to list"
SKIPPED = "a log, an environment or a hidden folder"
REWRITTEN = "changed by the run itself"
LEADS_OUT = "a link to something outside the archive"
SUBMODULE = "a git submodule whose commit was not recorded"


class Wishes(NamedTuple):
    left_out: Sequence[str] = ()
    allowed: Sequence[str] = ()
    with_inputs: bool = False


class Pack:
    """`files` maps each name in the archive to where its content is."""

    def __init__(self, wishes: Wishes, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        self.links: dict[str, str] = {}
        self.warnings: list[str] = []
        self.to_fetch: list[str] = []
        """A short account of what the archive lacks, for its author."""
        self.public: Record = {}
        """The record as it is packed, whose `lacks` is the whole account."""
        self._lacks: dict[str, str] = {}
        self._packed_as_edited: list[str] = []
        self._wishes, self._folder = wishes, folder
        self._findings: dict[str, Finding] = {}
        self._known = known_secrets(os.environ)
        self._used_patterns: set[str] = set()

    def _is_among(self, name: str, patterns: Sequence[str]) -> bool:
        """The code's files may be named as in the checkout."""
        plain = (
            name.removeprefix(INPUTS)
            if name.startswith(f"{INPUTS}/")
            else name.removeprefix(f"{CODE}/")
        )
        fitting = {one for one in patterns if matches(name, one) or matches(plain, one)}
        self._used_patterns |= fitting
        return bool(fitting)

    def _is_left_out(self, name: str) -> bool:
        return self._is_among(name, self._wishes.left_out)

    def _is_allowed(self, name: str) -> bool:
        return self._is_among(name, self._wishes.allowed)

    def add_run(self, record: Record) -> None:
        # A record of an earlier release may show what is hidden today.
        self._known = known_secrets({**os.environ, **record["exports"]}, record["command"])
        self._add_code(record)
        if record.get("inputs"):
            self._add_inputs(record)
        self._note_links_that_lead_out()
        public = _for_the_public(record, self._add_metrics(record), self._lacks, self._known)
        self.public = public | {"packed_as_edited": self._packed_as_edited}
        (self._folder / RECORD).write_text(json.dumps(self.public, indent=2) + "\n")
        self.files[RECORD] = self._folder / RECORD
        self._tell_the_author(record)

    def _add_code(self, record: Record) -> None:
        code, root = record["code"], Path(record["code"]["root"])
        changed = restore_code(code, copy := self._folder / CODE)
        sources = {str(path.relative_to(copy)): path for path in entries_in(copy)}
        withheld = code.get("left_out", {})
        private = private_among(record, sources, self._wishes.with_inputs)
        private |= {name for name, why in withheld.items() if why == PRIVATE}
        if is_home_or_above(root):
            private |= {name for name in sources if name.startswith(".")}
        private = {name for name in private if not self._is_allowed(f"{CODE}/{name}")}
        for name in withheld:
            sources.pop(name, None)
            if (root / name).is_file():
                sources[name] = (root / name).resolve()
            else:
                self._lacks[name] = KEPT_PRIVATE
        for name, path in sources.items():
            if self._is_left_out(packed := f"{CODE}/{name}"):
                self._lacks[name] = LEFT_OUT
            elif path.is_symlink():
                self.links[packed] = os.readlink(path)  # noqa: PTH115 (verbatim)
            elif name in private:
                self._lacks[name] = KEPT_PRIVATE
            else:
                self.files[packed] = path
                self._judge_by_the_record(record, name)
        for name in {*changed, *withheld} - private:
            is_settled = self._is_left_out(f"{CODE}/{name}") or self._is_allowed(f"{CODE}/{name}")
            if not is_settled and (finding := scan(as_committed(code, name), name, self._known)):
                what = f"{finding.what}, in the commit that the record names"
                self._findings[f"{CODE}/{name}"] = finding._replace(what=what)
        if "submodules" not in code:  # git leaves an empty folder for each.
            empty = (folder for folder, subs, files in os.walk(copy) if not (subs or files))
            names = (os.path.relpath(folder, copy) for folder in empty)
            self._lacks |= {name: SUBMODULE for name in names if name != "."}

    def _judge_by_the_record(self, record: Record, name: str) -> None:
        """The launch searched for the run's secrets, which this shell may not know."""
        code, listed = record["code"], record.get("inputs") or {"files": {}}
        then = listed["files"].get(name) if name in code.get("left_out", {}) else None
        has_changed = then and inputs.how_it_differs(then, Path(code["root"], name))
        line = code.get("secret_lines", {}).get(name) or listed.get("secret_lines", {}).get(name)
        if line and not self._is_allowed(packed := _packed_name(name)):
            what = "a secret of the run's environment or command"
            self._findings[packed] = Finding(
                line, what + (", unless you have removed it" if has_changed else "")
            )
        if has_changed:
            self._packed_as_edited.append(name)

    def _add_inputs(self, record: Record) -> None:
        known, root = record["inputs"], Path(record["code"]["root"])
        names = [name for name in known["files"] if name not in record["code"].get("left_out", {})]
        private = private_among(record, names, self._wishes.with_inputs)
        for key, why in (
            ("unlisted", TOO_MANY),
            ("skipped", SKIPPED),
            ("rewritten", REWRITTEN),
            ("private", KEPT_PRIVATE),
        ):
            self._lacks |= dict.fromkeys(known.get(key, ()), why)
        for name in known.get("private", ()):  # The record has nothing to compare them with.
            if (root / name).is_file() and self._is_allowed(_packed_name(name)):
                self.files[_packed_name(name)] = (root / name).resolve()
                del self._lacks[name]
        for name in names:
            is_allowed = self._is_allowed(packed := _packed_name(name))
            if self._is_left_out(packed):
                self._lacks[name] = LEFT_OUT
            elif name in private and not is_allowed:
                self._lacks[name] = KEPT_PRIVATE
            elif not (self._wishes.with_inputs or is_allowed):
                self._lacks[name] = NOT_ASKED_FOR
            elif how := inputs.how_it_differs(known["files"][name], root / name):
                raise EzpzError(
                    f"the input {name} {how} since the run; put it back, or --leave-out it"
                )
            else:
                self.files[packed] = (root / name).resolve()
                self._judge_by_the_record(record, name)
                for above in (packed, *map(str, Path(packed).parents)):
                    self.links.pop(above, None)

    def _note_links_that_lead_out(self) -> None:
        for name, target in self.links.items():
            reached = Path(os.path.normpath(Path(name).parent / target))
            if not reached.is_relative_to(CODE):
                self._lacks.setdefault(name.removeprefix(f"{CODE}/"), LEADS_OUT)

    def _tell_the_author(self, record: Record) -> None:
        listed = record.get("inputs") or {"named": [], "files": {}}
        lacking = [name for name, why in self._lacks.items() if why in (NOT_ASKED_FOR, LEFT_OUT)]
        if named := [name for name in lacking if inputs.is_named(listed, name)]:
            self.to_fetch.append(f"{list_briefly(named)}, which the command names")
        if others := [name for name in lacking if not inputs.is_named(listed, name)]:
            self.to_fetch.append(f"{list_briefly(others)}, if the code reads them")
        for why in (TOO_MANY, LEADS_OUT, SUBMODULE):
            if names := [name for name in self._lacks if self._lacks[name] == why]:
                self.to_fetch.append(f"{list_briefly(names)} ({why})")
        self.to_fetch += hub.downloads(listed.get("hub", {}))
        if private := sorted(name for name, why in self._lacks.items() if why == KEPT_PRIVATE):
            self.warnings.append(
                f"the archive goes without {list_briefly(private, 20)}, which you keep private; "
                "--allow FILE packs one"
            )
        self.warnings += [
            f"{name} held a secret and has changed since, so it is packed as it is now"
            for name in self._packed_as_edited
        ]
        unread = [
            name
            for name, then in listed["files"].items()
            if "sha256" not in then and _packed_name(name) in self.files
        ]
        unknown = [name for name in record.get("secret_variables", ()) if name not in os.environ]
        if unknown and (unread or "secret_lines" not in listed):
            self.warnings.append(
                f"the run had {list_briefly(unknown)}; set that here too, to have "
                f"{list_briefly(unread) if 'secret_lines' in listed else 'the files'} searched for it"
            )

    def _add_metrics(self, record: Record) -> dict[str, str]:
        """Return their marks, by their names in the archive."""
        metrics, marks = RecordedMetrics(record, self._folder), {}
        if metrics.lost:
            if not self._is_left_out(METRICS):
                raise EzpzError(
                    f"the run's metrics in {list_briefly(metrics.lost)} are gone or overwritten, so a "
                    f"reader could compare nothing; put them back, or add --leave-out {METRICS}"
                )
            self._lacks[f"{METRICS}/"] = LEFT_OUT
            return {}
        (self._folder / METRICS).mkdir()
        for number, mark in enumerate(metrics.files, start=1):
            if self._is_left_out(name := f"{METRICS}/{number}.jsonl"):
                self._lacks[name] = LEFT_OUT
            else:
                metrics.copy(mark, self._folder / name)
                self.files[name], marks[name] = self._folder / name, mark
        return marks

    def check(self, in_image: dict[str, Path]) -> None:
        """`in_image` are the project's files that are frozen into the image."""
        for name, file in {**self.files, **in_image}.items():
            if not self._is_allowed(name):
                finding = scan_file(file, name, self._known)
                if not finding and is_secret_file(name):
                    finding = Finding(1, "a file that usually holds secrets")
                if finding:
                    self._findings[name] = finding
        for name, target in self.links.items():
            if not self._is_allowed(name) and (
                finding := scan(os.fsencode(target), name, self._known)
            ):
                self._findings[name] = finding
        for pattern in (*self._wishes.left_out, *self._wishes.allowed):
            if pattern not in self._used_patterns:
                raise EzpzError(
                    f"{pattern} is no file of this run; --dry-run without it lists them"
                )
        if self._findings:
            places = [
                f"{name.removeprefix(f'{CODE}/')}:{line} ({what})"
                for name, (line, what) in sorted(self._findings.items())
            ]
            remedy = "--leave-out FILE goes without a file, and --allow FILE packs it all the same"
            if RECORD in self._findings:
                remedy += "; in the record, write (hidden) in the secret's place"
            if in_image.keys() & self._findings.keys():
                remedy += "; what is in the image stays until you build it again"
            raise EzpzError(f"likely secrets stop the export: {list_briefly(places, 20)}; {remedy}")


def _packed_name(name: str) -> str:
    return f"{INPUTS}{name}" if name.startswith("/") else f"{CODE}/{name}"


def entries_in(folder: Path) -> Iterator[Path]:
    """Yield its files and links."""
    for parent, folders, names in os.walk(folder):
        paths = (Path(parent, name) for name in (*folders, *names))
        yield from (path for path in paths if path.is_symlink() or path.is_file())


def _for_the_public(
    record: Record, marks: dict[str, str], lacks: dict[str, str], known: list[str]
) -> Record:
    """The changes stay behind, since they hold what was removed. The code has their result."""
    public = {
        name: value
        for name, value in record.items()
        if name not in ("process", "output", "secret_variables")
    }
    code = {
        "changes": {"patch": "", "files": {}},
        "summary": summarize(record["code"])["uncommitted changes"],
    }
    public |= {
        "command": hide_words(record["command"], {**os.environ, **record["exports"]}),
        "exports": hide_variables(record["exports"], os.environ),
        "variables": hide_variables(record["variables"], os.environ),
        "outcome": hide_settings(record.get("outcome"), known),
        "code": record["code"] | code,
        "metrics": list(marks),
        "metrics_marks": marks,
        "lacks": dict(sorted(lacks.items())),
    }
    if then := record.get("inputs"):
        # A short secret can be guessed from its hash.
        secret = {name for name, why in lacks.items() if why == KEPT_PRIVATE}
        secret |= {*record["code"].get("left_out", ()), *then.get("secret_lines", ())}
        public["inputs"] = then | {
            "files": {k: v for k, v in then["files"].items() if k not in secret}
        }
    return public
