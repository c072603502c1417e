"""Chooses which of a run's files go into an archive, and refuses what looks like a secret."""

import contextlib
import csv
import itertools
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.common import secrets
from ezpz.common.arguments import paths_in_argument
from ezpz.common.commands import find_program, run_command, run_git, split_git_names
from ezpz.common.errors import EzpzError
from ezpz.common.files import is_home_or_above, owner_only_files
from ezpz.common.output import list_briefly
from ezpz.common.text import read_text
from ezpz.engines import find_unsquashfs
from ezpz.project.code import matches_path_pattern, repository_commits
from ezpz.runs import inputs
from ezpz.runs.hf_revisions import hf_download_hints
from ezpz.runs.metrics import RecordedMetrics
from ezpz.runs.record import Record
from ezpz.runs.secret_scan import find_secret, find_secret_in_file
from ezpz.sif import squashfs_offset
from ezpz.store import SifImage

RECORD, CODE, METRICS, INPUTS = "record.json", "code", "metrics", "inputs"
"""The names at the top of an archive."""

# Why an archive lacks a file, as its reader is told.
KEPT_PRIVATE = "kept private by the author"
REWRITTEN = "changed by the run itself"
_NOT_ASKED_FOR = "exported without --with-inputs"
_LEFT_OUT = "left out by the author"
_TOO_MANY = "too many files to list"
_SKIPPED = "a log, an environment or a hidden folder"
_LEADS_OUT = "a link to something outside the archive"
_SUBMODULE = "a git submodule whose commit was not recorded"

_LARGEST_SECRET_FILE, _LONGEST_SECRET = 64 << 10, 300


class ExportOptions(NamedTuple):
    """The `--leave-out`, `--allow` and `--with-inputs` of `ezpz image export`."""

    left_out: Sequence[str] = ()
    allowed: Sequence[str] = ()
    with_inputs: bool = False


class ArchiveContents:
    """The files and links that `ezpz image export` packs, by their names in the tar file.

    Files that must first be made, such as the code at its commit, are written into `folder`.
    """

    def __init__(self, options: ExportOptions, folder: Path, env: Mapping[str, str]) -> None:
        self.files: dict[str, Path] = {}
        self.links: dict[str, str] = {}
        self.warnings: list[str] = []
        self.to_fetch: list[str] = []  # Tells the author briefly what a reader will lack.
        self.public_record: Record = {}  # Its `lacks` tells the reader in full.
        self._options, self._folder, self._env = options, folder, env
        self._lacks: dict[str, str] = {}
        self._packed_as_edited: list[str] = []
        self._findings: dict[str, secrets.SecretFinding] = {}
        self._known = secrets.collect_secret_values(env)
        self._used_patterns: set[str] = set()

    def _matches(self, packed: str, patterns: Sequence[str]) -> bool:
        """A pattern may name a file as in the archive, or as on the author's machine."""
        prefix = INPUTS if packed.startswith(f"{INPUTS}/") else f"{CODE}/"
        names = (packed, packed.removeprefix(prefix))
        matching = {one for one in patterns for name in names if matches_path_pattern(name, one)}
        self._used_patterns |= matching
        return bool(matching)

    def _is_left_out(self, packed: str) -> bool:
        return self._matches(packed, self._options.left_out)

    def _is_allowed(self, packed: str) -> bool:
        return self._matches(packed, self._options.allowed)

    def add_run(self, record: Record) -> None:
        """Add a run's code, inputs, metrics and JSON record, with the record's secrets hidden."""
        # A record of an earlier release may show what is hidden today.
        env = {**self._env, **record["exports"]}
        self._known = secrets.collect_secret_values(env, record["command"])
        self._add_code(record)
        if record.get("inputs"):
            self._add_inputs(record)
        for name, target in self.links.items():
            if not Path(os.path.normpath(Path(name).parent / target)).is_relative_to(CODE):
                self._lacks.setdefault(name.removeprefix(f"{CODE}/"), _LEADS_OUT)
        self._add_public_record(record, self._add_metrics(record))
        self._tell_the_author(record)

    def _add_code(self, record: Record) -> None:
        code, root, copy = record["code"], Path(record["code"]["root"]), self._folder / CODE
        changed = restore_recorded_code(code, copy, self._env)
        sources = {str(path.relative_to(copy)): path for path in walk_files_and_links(copy)}
        withheld = code.get("left_out", {})  # The record has only their names.
        private = _private_files(record, sources, self._options.with_inputs)
        private |= {name for name, why in withheld.items() if why == inputs.PRIVATE}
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
            packed = f"{CODE}/{name}"
            if self._is_left_out(packed):
                self._lacks[name] = _LEFT_OUT
            elif path.is_symlink():
                self.links[packed] = os.readlink(path)  # noqa: PTH115 (verbatim)
            elif name in private:
                self._lacks[name] = KEPT_PRIVATE
            else:
                self.files[packed] = path
                self._note_recorded_secret(record, name)
        for name in {*changed, *withheld} - private:
            packed = f"{CODE}/{name}"
            if self._is_left_out(packed) or self._is_allowed(packed):
                continue
            if finding := find_secret(inputs.read_committed_file(code, name), name, self._known):
                what = f"{finding.what}, in the commit that the record names"
                self._findings[packed] = finding._replace(what=what)
        if "submodules" not in code:  # An old record lacks them, and git leaves empty folders.
            for folder, subfolders, files in os.walk(copy):
                if not (subfolders or files or folder == str(copy)):
                    self._lacks[os.path.relpath(folder, copy)] = _SUBMODULE

    def _note_recorded_secret(self, record: Record, name: str) -> None:
        """Use the launch's own search of a file, for secrets that this shell may not know."""
        code, listed = record["code"], record.get("inputs") or {"files": {}}
        recorded = listed["files"].get(name) if name in code.get("left_out", {}) else None
        what = "a secret of the run's environment or command"
        if recorded and inputs.describe_file_change(recorded, Path(code["root"], name)):
            self._packed_as_edited.append(name)
            what += ", unless you have removed it"
        line = code.get("secret_lines", {}).get(name) or listed.get("secret_lines", {}).get(name)
        if line and not self._is_allowed(_packed_name(name)):
            self._findings[_packed_name(name)] = secrets.SecretFinding(line, what)

    def _add_inputs(self, record: Record) -> None:
        listed, root = record["inputs"], Path(record["code"]["root"])
        names = [name for name in listed["files"] if name not in record["code"].get("left_out", {})]
        private = _private_files(record, names, self._options.with_inputs)
        for key, why in (("unlisted", _TOO_MANY), ("skipped", _SKIPPED), ("rewritten", REWRITTEN)):
            self._lacks |= dict.fromkeys(listed.get(key, ()), why)
        for name in listed.get("private", ()):  # The record has no fingerprints to check these by.
            self._lacks[name] = KEPT_PRIVATE
            if (root / name).is_file() and self._is_allowed(_packed_name(name)):
                self.files[_packed_name(name)] = (root / name).resolve()
                del self._lacks[name]
        for name in names:
            packed = _packed_name(name)
            is_allowed = self._is_allowed(packed)
            if self._is_left_out(packed):
                self._lacks[name] = _LEFT_OUT
            elif name in private and not is_allowed:
                self._lacks[name] = KEPT_PRIVATE
            elif not (self._options.with_inputs or is_allowed):
                self._lacks[name] = _NOT_ASKED_FOR
            elif change := inputs.describe_file_change(listed["files"][name], root / name):
                raise EzpzError(
                    f"the input {name} {change} since the run; put it back, or --leave-out it"
                )
            else:
                self.files[packed] = (root / name).resolve()
                self._note_recorded_secret(record, name)
                for above in (packed, *map(str, Path(packed).parents)):
                    self.links.pop(above, None)  # The file replaces the link that led to it.

    def _add_metrics(self, record: Record) -> dict[str, str]:
        """Return the marks of the packed metrics files, by their names in the archive."""
        metrics, marks = RecordedMetrics(record, self._folder), {}
        if metrics.lost:
            if not self._is_left_out(METRICS):
                raise EzpzError(
                    f"the run's metrics in {list_briefly(metrics.lost)} are gone or overwritten, "
                    "so a reader could compare nothing; put them back, or add --leave-out metrics"
                )
            self._lacks[f"{METRICS}/"] = _LEFT_OUT
            return {}
        (self._folder / METRICS).mkdir()
        for number, mark in enumerate(metrics.files, start=1):
            name = f"{METRICS}/{number}.jsonl"
            if self._is_left_out(name):
                self._lacks[name] = _LEFT_OUT
            else:
                metrics.copy_file(mark, self._folder / name)
                self.files[name], marks[name] = self._folder / name, mark
        return marks

    def _add_public_record(self, record: Record, marks: dict[str, str]) -> None:
        env, code = self._env, record["code"]
        local_keys = ("process", "output", "secret_variables")
        public = {key: record[key] for key in record if key not in local_keys}
        summary = inputs.code_versions(code)["uncommitted changes"]
        public |= {
            "command": secrets.redact_command(record["command"], {**env, **record["exports"]}),
            "exports": secrets.redact_variables(record["exports"], env),
            "variables": secrets.redact_variables(record["variables"], env),
            "outcome": secrets.redact_settings(record.get("outcome"), self._known),
            # A patch shows what was removed. The packed code has it applied.
            "code": code | {"changes": {"patch": "", "files": {}}, "summary": summary},
            "metrics": list(marks),
            "metrics_marks": marks,
            "lacks": dict(sorted(self._lacks.items())),
            "packed_as_edited": self._packed_as_edited,
        }
        if listed := record.get("inputs"):  # A short secret can be guessed from its file's hash.
            secret = {name for name, why in self._lacks.items() if why == KEPT_PRIVATE}
            secret |= {*code.get("left_out", ()), *listed.get("secret_lines", ())}
            files = {k: v for k, v in listed["files"].items() if k not in secret}
            public["inputs"] = listed | {"files": files}
        self.public_record, self.files[RECORD] = public, self._folder / RECORD
        self.files[RECORD].write_text(json.dumps(public, indent=2) + "\n")

    def _tell_the_author(self, record: Record) -> None:
        def lacking(*reasons: str) -> list[str]:
            return [name for name, why in self._lacks.items() if why in reasons]

        listed, unpacked = record.get("inputs") or {"files": {}}, lacking(_NOT_ASKED_FOR, _LEFT_OUT)
        if named := [name for name in unpacked if inputs.is_input_in_command(listed, name)]:
            self.to_fetch.append(f"{list_briefly(named)}, which the command names")
        if others := [name for name in unpacked if not inputs.is_input_in_command(listed, name)]:
            self.to_fetch.append(f"{list_briefly(others)}, if the code reads them")
        for why in filter(lacking, (_TOO_MANY, _LEADS_OUT, _SUBMODULE)):
            self.to_fetch.append(f"{list_briefly(lacking(why))} ({why})")
        self.to_fetch += hf_download_hints(listed.get("hub", {}))
        if private := sorted(lacking(KEPT_PRIVATE)):
            self.warnings.append(
                f"the archive goes without {list_briefly(private, 20)}, which you keep private; "
                "--allow FILE packs one"
            )
        for name in self._packed_as_edited:
            warning = f"{name} held a secret and has changed since, so it is packed as it is now"
            self.warnings.append(warning)
        # The launch searched only the inputs that it hashed, and an old one searched none.
        unhashed = (name for name, found in listed["files"].items() if "sha256" not in found)
        unsearched = list_briefly([name for name in unhashed if _packed_name(name) in self.files])
        if "secret_lines" not in listed:
            unsearched = "the files"
        unknown = [name for name in record.get("secret_variables", ()) if name not in self._env]
        if unknown and unsearched:
            remedy = f"set that here too, to have {unsearched} searched for it"
            self.warnings.append(f"the run had {list_briefly(unknown)}; {remedy}")

    def refuse_secrets(self, image: SifImage) -> None:
        """Raise if a file to export, or code built into the image, has a secret and no --allow."""
        frozen = _unpack_frozen_files(image, self._folder / "image")
        for name, file in {**self.files, **frozen}.items():
            if self._is_allowed(name):
                continue
            if finding := find_secret_in_file(file, name, self._known):
                self._findings[name] = finding
            elif secrets.is_secret_file(name):
                self._findings[name] = secrets.SecretFinding(1, "a file that usually holds secrets")
        for name, target in self.links.items():
            finding = find_secret(os.fsencode(target), name, self._known)
            if not self._is_allowed(name) and finding:
                self._findings[name] = finding
        for pattern in (*self._options.left_out, *self._options.allowed):
            if pattern not in self._used_patterns:
                remedy = "--dry-run without it lists them"
                raise EzpzError(f"{pattern} is no file of this run; {remedy}")
        if self._findings:
            places = [
                f"{name.removeprefix(f'{CODE}/')}:{line} ({what})"
                for name, (line, what) in sorted(self._findings.items())
            ]
            remedy = "--leave-out FILE goes without a file, and --allow FILE packs it all the same"
            if RECORD in self._findings:
                remedy += "; in the record, write (hidden) in the secret's place"
            if frozen.keys() & self._findings.keys():
                remedy += "; what is in the image stays until you build it again"
            raise EzpzError(f"likely secrets stop the export: {list_briefly(places, 20)}; {remedy}")


def _packed_name(name: str) -> str:
    return f"{INPUTS}{name}" if name.startswith("/") else f"{CODE}/{name}"


def walk_files_and_links(folder: Path) -> Iterator[Path]:
    """Yield every file and symbolic link below a folder, without following links."""
    for parent, folders, names in os.walk(folder):
        paths = (Path(parent, name) for name in (*folders, *names))
        yield from (path for path in paths if path.is_symlink() or path.is_file())


def _private_files(record: Record, names: Collection[str], with_inputs: bool) -> set[str]:
    """Return the files that only their owner can read, except for data that the command names."""
    root, cwd = Path(record["code"]["root"]), Path(record["directory"])
    private = owner_only_files(root, names)
    if not (private and with_inputs):
        return private
    words = [*record["command"], *(f"{k}={v}" for k, v in record["exports"].items())]
    given_as_secrets = set()
    for option, value in [*itertools.pairwise(words), *(w.partition("=")[::2] for w in words)]:
        if "=" not in option and secrets.secret_likelihood(option):
            paths = list(map(str, paths_in_argument(value, cwd)))
            given_as_secrets.update(inputs.paths_in_command(paths, cwd))
    for named in inputs.paths_in_command([*words, *record["binds"]], cwd):
        if root.is_relative_to(named):
            continue
        inside = [name for name in names if (root / name).is_relative_to(named)]
        below = {name: str((root / name).relative_to(named)) for name in inside}
        # A folder that is closed as a whole singles out none of its files.
        singled_out = owner_only_files(named, [*below.values()]) if named.is_dir() else set()
        for name in private.intersection(inside):
            file = root / name
            # Their libraries write these through a temporary file, whose mode is 0600.
            if file.suffix in (".safetensors", ".arrow") or not (
                below[name] in singled_out or _may_be_secret(file, named in given_as_secrets)
            ):
                private.remove(name)
    return private


def _may_be_secret(file: Path, is_given_as_secret: bool) -> bool:
    """Return whether a file is small, and either named like a secret or only one line of text."""
    with contextlib.suppress(OSError):
        if file.stat().st_size > _LARGEST_SECRET_FILE:
            return False
        content = file.read_bytes().strip()
        is_one_line = len(content) <= _LONGEST_SECRET and b"\n" not in content
        return bool(is_given_as_secret or is_one_line or secrets.secret_likelihood(file.name))
    return True


def restore_recorded_code(code: inputs.Code, target: Path, env: Mapping[str, str]) -> list[str]:
    """Write a run's git commit and uncommitted changes to a new folder. Return patched files."""
    changes = code["changes"]
    if changes is None:
        raise EzpzError(
            f"the run's uncommitted changes were over {inputs.MAX_CHANGES_BYTES >> 20} MiB, or git "
            "could not list them, so its record lacks them; commit them and run again, or export "
            "the image alone"
        )
    target.mkdir()
    env = {**env, "GIT_INDEX_FILE": str(target.with_name("index"))}
    for prefix, commit in repository_commits(code).items():
        if not (target / prefix).resolve().is_relative_to(target.resolve()):
            raise EzpzError(f"the record's submodule {prefix!r} leads out of its folder; check it")
        _check_out(Path(code["root"], prefix), commit, target / prefix, env)
    changed = []
    if patch := os.fsencode(changes["patch"]):
        # With no --git-dir, git would apply it to a repository that the folder lies in.
        apply = ("--git-dir=/dev/null", "apply", "--whitespace=nowarn")
        counts = split_git_names(run_git(target, *apply, "--numstat", "-z", given=patch))
        changed = [row.split("\t", 2)[-1] for row in counts]
        if run_git(target, *apply, given=patch) is None:
            raise EzpzError("the record's changes do not apply to its commit; check the record")
    for name, file in changes["files"].items():
        path = target / name
        if not path.resolve().is_relative_to(target.resolve()):
            raise EzpzError(f"the record's file {name!r} leads out of its folder; check the record")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(file["text"]))
        path.chmod(0o755 if file["is_executable"] else 0o644)
    return changed


def _check_out(root: Path, commit: str, target: Path, env: Mapping[str, str]) -> None:
    # `git archive` would leave out and rewrite what .gitattributes tells it to.
    git = [find_program("git") or "git", "-C", str(root)]
    read = [*git, "read-tree", "--end-of-options", commit]
    write = [*git, "checkout-index", "--all", f"--prefix={target}/"]
    if not root.is_dir() or any(run_command(step, env=env).returncode for step in (read, write)):
        raise EzpzError(
            f"commit {commit[:12]} is not in {root}; put the checkout back, or fetch the commit"
        )


def _unpack_frozen_files(image: SifImage, folder: Path) -> dict[str, Path]:
    """Return the project's files in an image from `--freeze`: those that no package installed."""
    if not (image.metadata.get("project") or {}).get("is_frozen"):
        return {}
    options = ["-no-xattrs", "-no-progress", "-offset", str(squashfs_offset(image.path))]
    if run_command([find_unsquashfs(), *options, "-dest", folder, image.path, "env"]).returncode:
        remedy = "free some space in /tmp"
        raise EzpzError(f"cannot unpack {image.name} to search it for secrets; {remedy}")
    top, installed, frozen = folder / "env", set(), {}
    for listing in top.glob("*.dist-info/RECORD"):
        rows = csv.reader(read_text(listing, errors="replace").splitlines())
        installed |= {os.path.normpath(row[0]) for row in rows if row}
    for file in walk_files_and_links(top):
        name = file.relative_to(top)
        is_generated = name.parts[0] in ("bin", "cuda") or name.suffix == ".pyc"
        if not (is_generated or file.is_symlink() or str(name) in installed):
            frozen[f"image/{name}"] = file
    return frozen
