"""Chooses what of a run goes into an archive, and refuses what looks like a secret."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.private_files import is_home_or_above, kept_private
from ezpz.cluster.secrecy import (
    Finding,
    hide_settings,
    hide_variables,
    hide_words,
    is_secret_file,
    known_secrets,
)
from ezpz.errors import EzpzError
from ezpz.images.freezing import matches
from ezpz.printable import some_of
from ezpz.provenance import hub, inputs
from ezpz.provenance.code import PRIVATE, summarize
from ezpz.provenance.metrics import RecordedMetrics
from ezpz.provenance.record import Record
from ezpz.provenance.restoring import as_committed, restore_code
from ezpz.provenance.scanning import scan, scan_file

RECORD, CODE, METRICS, INPUTS = "record.json", "code", "metrics", "inputs"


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
        if unknown := [
            name for name in record.get("secret_variables", ()) if name not in os.environ
        ]:
            self.warnings.append(
                f"the run had {some_of(unknown)}; set that here too, to have its value searched for"
            )
        private = self._add_code(record)
        if record.get("inputs"):
            private |= self._add_inputs(record)
        if private:
            self.warnings.append(
                f"the archive goes without {some_of(sorted(private), 20)}, which you keep private; "
                "--allow FILE packs one"
            )
        for name in [name for name in (*self.files, *self.links) if self._is_left_out(name)]:
            self.files.pop(name, None)
            self.links.pop(name, None)
        public = _for_the_public(record, self._add_metrics(record), private, self._known)
        (self._folder / RECORD).write_text(json.dumps(public, indent=2) + "\n")
        self.files[RECORD] = self._folder / RECORD

    def _add_code(self, record: Record) -> set[str]:
        """Return the private files that were left out."""
        code, root = record["code"], Path(record["code"]["root"])
        changed = restore_code(code, copy := self._folder / CODE)
        sources = {str(path.relative_to(copy)): path for path in entries_in(copy)}
        withheld = code.get("left_out", {})
        private = kept_private(root, sources) | {n for n, why in withheld.items() if why == PRIVATE}
        if is_home_or_above(root):
            private |= {name for name in sources if name.startswith(".")}
        private = {name for name in private if not self._is_allowed(f"{CODE}/{name}")}
        for name in withheld:
            sources.pop(name, None)
            if (root / name).is_file():
                sources[name] = (root / name).resolve()
                self._judge_withheld(record, name)
        for name, path in sources.items():
            if path.is_symlink():
                self.links[f"{CODE}/{name}"] = os.readlink(path)  # noqa: PTH115 (verbatim)
            elif name not in private:
                self.files[f"{CODE}/{name}"] = path
        for name in {*changed, *withheld} - private:
            is_settled = self._is_left_out(f"{CODE}/{name}") or self._is_allowed(f"{CODE}/{name}")
            if not is_settled and (finding := scan(as_committed(code, name), name, self._known)):
                what = f"{finding.what}, in the commit that the record names"
                self._findings[f"{CODE}/{name}"] = finding._replace(what=what)
        if (copy / ".gitmodules").exists():
            self.warnings.append("the archive has the code without its git submodules")
        return private

    def _judge_withheld(self, record: Record, name: str) -> None:
        then, code = (record.get("inputs") or {"files": {}})["files"].get(name), record["code"]
        if self._is_left_out(packed := f"{CODE}/{name}"):
            return
        has_changed = then and inputs.how_it_differs(then, Path(code["root"], name))
        if (line := code.get("secret_lines", {}).get(name)) and not self._is_allowed(packed):
            what = "a secret of the run's environment or command"
            self._findings[packed] = Finding(
                line, what + (", unless you have removed it" if has_changed else "")
            )
        if has_changed:
            self.warnings.append(
                f"{name} held a secret and has changed since, so it is packed as it is now"
            )

    def _add_inputs(self, record: Record) -> set[str]:
        """Return the private files that were left out."""
        known, root = record["inputs"], Path(record["code"]["root"])
        names = [name for name in known["files"] if name not in record["code"].get("left_out", {})]
        private = kept_private(root, names)
        private = {name for name in private if not self._is_allowed(_packed_name(name))}
        lacking = list(known["unlisted"])
        for name in (name for name in names if name not in private):
            packed = _packed_name(name)
            if self._is_left_out(packed) or not (
                self._wishes.with_inputs or self._is_allowed(packed)
            ):
                lacking.append(name)
            elif how := inputs.how_it_differs(known["files"][name], root / name):
                raise EzpzError(
                    f"the input {name} {how} since the run; put it back, or --leave-out it"
                )
            else:
                self.files[packed] = (root / name).resolve()
                for above in (packed, *map(str, Path(packed).parents)):
                    self.links.pop(above, None)
        if named := [name for name in lacking if inputs.is_named(known, name)]:
            self.to_fetch.append(f"{some_of(named)}, which the command names")
        if others := [name for name in lacking if not inputs.is_named(known, name)]:
            self.to_fetch.append(f"{some_of(others)}, if the code reads them")
        for repository, revisions in known.get("hub", {}).items():
            for revision in revisions:
                self.to_fetch.append(
                    f"{hub.title(repository)}: `{hub.download_command(repository, revision)}`"
                )
        return private

    def _add_metrics(self, record: Record) -> dict[str, str]:
        """Return their marks, by their names in the archive."""
        metrics, marks = RecordedMetrics(record, self._folder), {}
        if metrics.lost:
            self.warnings.append(
                f"a rerun will compare nothing: {some_of(metrics.lost)} is gone or overwritten"
            )
            return {}
        (self._folder / METRICS).mkdir()
        for number, (mark, text) in enumerate(metrics.texts.items(), start=1):
            if not self._is_left_out(name := f"{METRICS}/{number}.jsonl"):
                (self._folder / name).write_bytes(text)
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
            raise EzpzError(f"likely secrets stop the export: {some_of(places, 20)}; {remedy}")


def _packed_name(name: str) -> str:
    return f"{INPUTS}{name}" if name.startswith("/") else f"{CODE}/{name}"


def entries_in(folder: Path) -> Iterator[Path]:
    """Yield its files and links."""
    for parent, folders, names in os.walk(folder):
        paths = (Path(parent, name) for name in (*folders, *names))
        yield from (path for path in paths if path.is_symlink() or path.is_file())


def _for_the_public(
    record: Record, marks: dict[str, str], private: set[str], known: list[str]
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
    }
    if then := record.get("inputs"):
        # A short secret can be guessed from its hash.
        secret = private | record["code"].get("left_out", {}).keys()
        public["inputs"] = then | {
            "files": {k: v for k, v in then["files"].items() if k not in secret}
        }
    return public
