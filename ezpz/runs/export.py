"""Gets back a project's files from an image that was built with --freeze."""

import contextlib
import csv
import itertools
import json
import os
import subprocess
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.arguments import paths_in_argument
from ezpz.common.commands import find_program, run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.common.files import is_home_or_above, owner_only_files
from ezpz.common.output import list_briefly
from ezpz.common.secrets import (
    SecretFinding,
    collect_secret_values,
    is_secret_file,
    redact_command,
    redact_settings,
    redact_variables,
    secret_likelihood,
)
from ezpz.engines import find_unsquashfs
from ezpz.project.code import matches_path_pattern, repository_commits
from ezpz.runs import Record, hf_revisions, inputs
from ezpz.runs.inputs import MAX_CHANGES_BYTES, PRIVATE, as_committed, paths_named, summarize_code
from ezpz.runs.metrics import RecordedMetrics
from ezpz.runs.secret_scan import find_secret, find_secret_in_file
from ezpz.sif import squashfs_offset
from ezpz.store import SifImage

# MERGED ezpz.provenance.packing
# Chooses what of a run goes into an archive, and refuses what looks like a secret.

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


class ExportOptions(NamedTuple):
    left_out: Sequence[str] = ()
    allowed: Sequence[str] = ()
    with_inputs: bool = False


class ArchiveContents:
    """`files` maps each name in the archive to where its content is."""

    def __init__(self, wishes: ExportOptions, folder: Path) -> None:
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
        self._findings: dict[str, SecretFinding] = {}
        self._known = collect_secret_values(os.environ)
        self._used_patterns: set[str] = set()

    def _is_among(self, name: str, patterns: Sequence[str]) -> bool:
        """The code's files may be named as in the checkout."""
        plain = (
            name.removeprefix(INPUTS)
            if name.startswith(f"{INPUTS}/")
            else name.removeprefix(f"{CODE}/")
        )
        fitting = {
            one
            for one in patterns
            if matches_path_pattern(name, one) or matches_path_pattern(plain, one)
        }
        self._used_patterns |= fitting
        return bool(fitting)

    def _is_left_out(self, name: str) -> bool:
        return self._is_among(name, self._wishes.left_out)

    def _is_allowed(self, name: str) -> bool:
        return self._is_among(name, self._wishes.allowed)

    def add_run(self, record: Record) -> None:
        # A record of an earlier release may show what is hidden today.
        self._known = collect_secret_values({**os.environ, **record["exports"]}, record["command"])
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
            if not is_settled and (
                finding := find_secret(as_committed(code, name), name, self._known)
            ):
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
            self._findings[packed] = SecretFinding(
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
        self.to_fetch += hf_revisions.downloads(listed.get("hub", {}))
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
                finding = find_secret_in_file(file, name, self._known)
                if not finding and is_secret_file(name):
                    finding = SecretFinding(1, "a file that usually holds secrets")
                if finding:
                    self._findings[name] = finding
        for name, target in self.links.items():
            if not self._is_allowed(name) and (
                finding := find_secret(os.fsencode(target), name, self._known)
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
        "summary": summarize_code(record["code"])["uncommitted changes"],
    }
    public |= {
        "command": redact_command(record["command"], {**os.environ, **record["exports"]}),
        "exports": redact_variables(record["exports"], os.environ),
        "variables": redact_variables(record["variables"], os.environ),
        "outcome": redact_settings(record.get("outcome"), known),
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


# MERGED ezpz.provenance.private_inputs
# Tells the files that an author keeps from a reader from those that only have such a mode.

# Their libraries write them through a temporary file, whose mode is 0600.
_ALWAYS_CLOSED = (".safetensors", ".arrow")
_LARGEST_SECRET_FILE, _LONGEST_SECRET = 64 << 10, 300


def private_among(record: Record, names: Collection[str], with_inputs: bool) -> set[str]:
    """Return those that only their owner can read, except the data that the command names."""
    root = Path(record["code"]["root"])
    private = owner_only_files(root, names)
    if not (private and with_inputs):
        return private
    words = [*record["command"], *(f"{k}={v}" for k, v in record["exports"].items())]
    here = Path(record["directory"])
    suspects = set(_under_secret_names(words, here))
    for named in paths_named([*words, *record["binds"]], here):
        inside = {name for name in private if (root / name).is_relative_to(named)}
        if named.is_file():
            if named.suffix in _ALWAYS_CLOSED or not _may_be_secret(named, named in suspects):
                private -= inside
        elif not root.is_relative_to(named):
            # A folder that is closed as a whole singles out none of its files.
            files = [path for name in names if (path := root / name).is_relative_to(named)]
            closed = owner_only_files(named, [str(file.relative_to(named)) for file in files])
            for name in inside:
                file = root / name
                is_singled_out = str(file.relative_to(named)) in closed
                if file.suffix in _ALWAYS_CLOSED or not (
                    is_singled_out or _may_be_secret(file, named in suspects)
                ):
                    private.remove(name)
    return private


def _under_secret_names(words: list[str], here: Path) -> Iterator[Path]:
    pairs = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words)]
    for name, value in pairs:
        if "=" not in name and secret_likelihood(name):
            yield from paths_named([str(path) for path in paths_in_argument(value, here)], here)


def _may_be_secret(file: Path, is_given_as_one: bool) -> bool:
    """Whether it is small, and either named like a secret or no more than a line of text."""
    with contextlib.suppress(OSError):
        if file.stat().st_size > _LARGEST_SECRET_FILE:
            return False
        content = file.read_bytes().strip()
        is_a_line = len(content) <= _LONGEST_SECRET and b"\n" not in content
        return bool(is_given_as_one or is_a_line or secret_likelihood(file.name))
    return True


# MERGED ezpz.provenance.restoring
# Writes a record's code back into a folder.

# As a repository of its own, or git would apply it to one that the folder lies in.
_APPLY = ("--git-dir=/dev/null", "apply", "--whitespace=nowarn")


def restore_code(code: dict[str, Any], target: Path) -> list[str]:
    """`target` is a new folder. Return the committed files that were changed."""
    if (changes := code["changes"]) is None:
        raise EzpzError(
            f"the run's uncommitted changes were over {MAX_CHANGES_BYTES >> 20} MiB, or git could "
            "not list them, so its record lacks them; commit them and run again, or export the "
            "image alone"
        )
    target.mkdir()
    for prefix, commit in repository_commits(code).items():
        if not (target / prefix).resolve().is_relative_to(target.resolve()):
            raise EzpzError(f"the record's submodule {prefix!r} leads out of its folder; check it")
        _check_out(Path(code["root"], prefix), commit, target / prefix, target.with_name("index"))
    changed = []
    if patch := os.fsencode(changes["patch"]):
        counts = split_git_names(run_git(target, *_APPLY, "--numstat", "-z", given=patch))
        changed = [row.split("\t", 2)[-1] for row in counts]
        if run_git(target, *_APPLY, given=patch) is None:
            raise EzpzError("the record's changes do not apply to its commit; check the record")
    for name, file in changes["files"].items():
        if not (path := target / name).resolve().is_relative_to(target.resolve()):
            raise EzpzError(f"the record's file {name!r} leads out of its folder; check the record")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(file["text"]))
        path.chmod(0o755 if file["is_executable"] else 0o644)
    return changed


def _check_out(root: Path, commit: str, target: Path, index: Path) -> None:
    """Not `git archive`, which leaves out and rewrites what .gitattributes tells it to."""
    env = {**os.environ, "GIT_INDEX_FILE": str(index)}
    program = [find_program("git") or "git", "-C", str(root)]
    for step in (
        ["read-tree", "--end-of-options", commit],
        ["checkout-index", "--all", f"--prefix={target}/"],
    ):
        if (
            not root.is_dir()
            or subprocess.run([*program, *step], env=env, capture_output=True).returncode
        ):
            raise EzpzError(
                f"commit {commit[:12]} is not in {root}; put the checkout back, or fetch the commit"
            )


# MERGED ezpz.provenance.frozen
# Gets back a project's files from an image that was built with --freeze.

_NOT_THE_PROJECTS = ("bin", "cuda")


def frozen_files(image: SifImage, folder: Path) -> dict[str, Path]:
    """They are those in /env that no package installed. `folder` is a new one."""
    if not (image.metadata.get("project") or {}).get("is_frozen"):
        return {}
    options = ["-no-xattrs", "-no-progress", "-offset", str(squashfs_offset(image.path))]
    argv = [find_unsquashfs(), *options, "-dest", str(folder), str(image.path), "env"]
    if subprocess.run(argv, capture_output=True).returncode:
        raise EzpzError(
            f"cannot unpack {image.name} to search it for secrets; free some space in /tmp"
        )
    env, installed = folder / "env", set()
    for listing in env.glob("*.dist-info/RECORD"):
        rows = csv.reader(listing.read_text(errors="replace").splitlines())
        installed |= {os.path.normpath(row[0]) for row in rows if row}
    names = (file.relative_to(env) for file in entries_in(env) if not file.is_symlink())
    own = (
        name for name in names if name.parts[0] not in _NOT_THE_PROJECTS and name.suffix != ".pyc"
    )
    return {f"image/{name}": env / name for name in own if str(name) not in installed}
