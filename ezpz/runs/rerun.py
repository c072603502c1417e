"""A recorded run as seen from this machine: where its files are now, and what has changed.

`launch.rerun` turns it into a launch.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.schedulers import short_job_id
from ezpz.common.errors import EzpzError
from ezpz.common.files import is_home_or_above
from ezpz.common.output import list_briefly, print_log_line
from ezpz.common.secrets import HIDDEN, redact_command, redact_variables
from ezpz.engines.base import Bind
from ezpz.images.contents import diff_mappings
from ezpz.node.hf_cache import Revisions
from ezpz.runs import archive, inputs, listing
from ezpz.runs.export import CODE, INPUTS, KEPT_PRIVATE, RECORD, REWRITTEN
from ezpz.runs.hf_revisions import hf_repo_display_name
from ezpz.runs.record import NUMERICS_VARIABLES, PATH_VARIABLES, Record, read_record
from ezpz.store import Store

_MOST_FILES_SHOWN = 12
# These decide what is loaded into every program, or where the user's requests go.
_DANGEROUS_VARIABLES = (
    r"(?i)LD_(PRELOAD|AUDIT)|BASH_ENV|ENV|(APPTAINER|SINGULARITY)\w*|NCCL_\w+_PLUGIN|\w+_PROXY"
)


def find_record_to_rerun(source: Path, env: Mapping[str, str]) -> Path:
    """Return the JSON record file for `ezpz rerun`, given a path or a run, job or launch id."""
    if os.path.lexists(source) or source.parent != Path():
        return source
    name = source.name
    run = listing.run_by_id(listing.all_runs(env), name)
    if not run:
        raise EzpzError(f"there is no file or run {name}; `ezpz runs` lists the runs")
    if not run.launches:
        raise EzpzError(f"the run {run.id} has launched nothing; see `ezpz runs show {run.id}`")
    of_job = [launch for launch in run.launches if name in (launch.job, short_job_id(launch.job))]
    launches = of_job or [one for one in run.launches if one.id.startswith(name)] or run.launches
    if len(launches) > 1:
        is_array = run.submitted and run.submitted.is_array
        if is_array or any(launch.command != launches[0].command for launch in launches):
            ids = list_briefly([launch.id for launch in launches])
            raise EzpzError(f"{name} has {len(launches)} different launches; name one of {ids}")
        print_log_line(f"{name} launched its command {len(launches)} times; this reruns the last.")
    return Path(launches[-1].file)


class RecordedRun(NamedTuple):
    """A past run to be rerun: its JSON record, and the folder where its code is now."""

    record: Record
    root: Path
    imported: Path | None
    """The folder from `ezpz image import` that the record is in, if it is in one."""

    @classmethod
    def open(cls, path: Path) -> "RecordedRun":
        """Load a run's JSON record or imported folder. If its code is gone, look in the cwd."""
        file = (path / RECORD if path.is_dir() else path).absolute()
        record = read_record(file)
        if file.name == RECORD and file.with_name(archive.MANIFEST).is_file():
            code = file.parent.resolve() / CODE
            if code.is_symlink():
                raise EzpzError(f"{code} is a link out of its folder; import the archive again")
            return cls(record, code, code.parent)
        root = Path(record["code"]["root"])
        return cls(record, root.resolve() if os.path.isdir(root) else Path.cwd(), None)  # noqa: PTH112 (any text)

    @property
    def folder(self) -> Path:
        """The folder with the run's own files: its unpacked archive, or else its code's root."""
        return self.imported or self.root

    @property
    def hf_revisions(self) -> Revisions:
        """The commit of each Hugging Face model and data set that the run used."""
        return dict((self.record.get("inputs") or {}).get("hub", {}))

    def relocate_path(self, word: str) -> str:
        """Rewrite a path from the original run, alone or in NAME=PATH, to where its file is now."""
        name, equals, value = word.partition("=")
        whole = self._relocate_path(word)
        return name + equals + self._relocate_path(value) if equals and whole == word else whole

    def _relocate_path(self, text: str) -> str:
        old, listed = self.record["code"]["root"], self.record.get("inputs")
        if text == old or text.startswith((f"{old}/", f"{old}:")):
            return str(self.root) + text.removeprefix(old)
        if self.imported and listed and text.startswith(("/", "../")):
            path = os.path.normpath(Path(self.record["directory"], text))
            packed = f"{self.imported / INPUTS}{path}"
            if inputs.is_input_in_command(listed, path) and os.path.exists(packed):  # noqa: PTH110 (any text)
                return packed
        return text

    def _locate_input(self, name: str) -> Path:
        return Path(self._relocate_path(name)) if name.startswith("/") else self.root / name

    def working_directory(self) -> Path:
        """Return where the run's working directory is now. Raise if that is outside its project."""
        directory = Path(os.path.realpath(self.relocate_path(self.record["directory"])))
        if not directory.is_relative_to(self.root):
            raise EzpzError(
                f"the record's directory leads out of its code, to {directory}; check the record"
            )
        return directory

    def image_reference(self) -> str | None:
        """Return the value of `--image` that gives the recorded image. Raise if it is not here."""
        image = self.record["image"]
        if not image or not image["sha256"]:
            return str(image["name"]) if image else None
        if Store().find(image["sha256"]):
            return f"sha256:{image['sha256']}"
        if os.path.isfile(image["path"] or ""):  # noqa: PTH113 (any text)
            return f"{image['path']}@sha256:{image['sha256']}"
        raise EzpzError(
            f"the run's image, {image['name']}@sha256:{image['sha256'][:12]}, is not in the store; "
            "get it with `ezpz image import` or `ezpz image pull`"
        )

    def numerics_variables(self, with_paths: bool) -> dict[str, str]:
        """Return the run's environment variables that affect numerics, with or without paths."""
        return {
            name: self.relocate_path(value)
            for name, value in self.record["variables"].items()
            if re.fullmatch(NUMERICS_VARIABLES, name)
            and (with_paths or not re.fullmatch(PATH_VARIABLES, name))
        }

    def binds(self, typed: Sequence[str]) -> list[Bind]:
        """Return the run's bind mounts whose sources exist here, unless `typed` replaces them."""
        cwd = str(self.working_directory())
        taken = {bind.container_path(cwd) for bind in Bind.parse_all(typed)}
        binds = []
        for bind in Bind.parse_all(self.record["binds"]):
            source = self.relocate_path(bind.source)
            if source != bind.source and not source.startswith(str(self.root)):  # It was packed.
                bind = bind._replace(inside=bind.inside or bind.source)
            source = os.path.normpath(Path(cwd, source))
            if os.path.exists(source) and bind.container_path(cwd) not in taken:  # noqa: PTH110 (any text)
                binds.append(bind._replace(source=source))
        return binds

    def rerun_preview_lines(self) -> Iterator[str]:
        """Yield what a rerun would execute, mount, set and download, for the user to review."""
        image = self.record["image"] or {"name": "none", "sha256": None}
        digest = f"@sha256:{image['sha256'][:12]}" if image["sha256"] else ""
        yield f"command: {shlex.join(redact_command(self.record['command'], {}))}"
        yield f"image: {image['name']}{digest}"
        yield f"folder: {self.folder}"
        yield from (f"bind: {bind}" for bind in self.record["binds"])
        variables = self.numerics_variables(with_paths=False) | self.record["exports"]
        if shown := [f"{k}={shlex.quote(v)}" for k, v in redact_variables(variables, {}).items()]:
            yield f"variables: {' '.join(shown)}"
        yield from (f"download: {hf_repo_display_name(name)}" for name in self.hf_revisions)

    def security_concerns(
        self,
        source: Path,
        command: Sequence[str],
        exports: Mapping[str, str],
        binds: Sequence[str],
        env: Mapping[str, str],
    ) -> Iterator[str]:
        """Yield each way in which a rerun would reach outside its container and its own folder.

        The arguments are what the user has typed, which needs no confirmation.
        """
        record, folder = self.record, self.folder
        if not record["image"]:
            yield "it runs on the host, in no image"
        elif not record["image"]["sha256"]:
            yield f"its image, {record['image']['name']}, is pinned to no digest"
        nearby = (Path.cwd(), self.imported or source.resolve().parent)
        if is_home_or_above(folder) or not any(path.is_relative_to(folder) for path in nearby):
            yield f"it runs in {folder}"
        for bind in self.binds(binds):
            if not Path(bind.source).resolve().is_relative_to(folder):
                yield f"it binds {bind.source}"
        variables = {k: v for k, v in record["exports"].items() if k not in exports}
        for name, value in variables.items():
            if HIDDEN in value and name in env:
                yield f"it takes your own {name}"
            elif re.fullmatch(_DANGEROUS_VARIABLES, name):
                yield f"it sets {name}"
        words = [*([] if command else record["command"]), *variables.values()]
        allowed = [folder, *(Path(bind.partition(":")[0]).resolve() for bind in binds)]
        for path in inputs.paths_in_command(
            list(map(self.relocate_path, words)), self.working_directory()
        ):
            if not any(map(path.resolve().is_relative_to, allowed)):
                yield f"it names {path.resolve()}"

    def code_differences(self, command: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """Return a line for each way in which the code here differs from the recorded code."""
        recorded = self.record["code"]
        if self.imported:
            listed = (self.record.get("inputs") or {"files": {}})["files"]
            edited = archive.code_edited_since_import(self.imported)
            code = [name for name in edited if name.removeprefix(f"{CODE}/") not in listed]
            lines = _abridge([f"{name} has been edited or removed" for name in code])
            for name in self.record.get("packed_as_edited", ()):
                lines.append(f"{name} is not as it ran, since its author took a secret out")
            return lines
        present = inputs.capture_git_state(self.working_directory(), command, env)
        if "submodules" not in recorded:  # Earlier releases did not record them.
            del present["submodules"]
        lines = difference_lines(inputs.code_versions(recorded), inputs.code_versions(present))
        names = diff_mappings(
            inputs.git_changes_by_file(recorded), inputs.git_changes_by_file(present)
        )
        if lines and names:
            lines[-1] += f", in {list_briefly(names)}"
        if recorded["changes"] is None:
            lines.append("the recorded changes were too large to compare")
        return lines

    def input_differences(self) -> list[str]:
        """Return a line for each input file that is changed, new or missing here."""
        listed = self.record.get("inputs") or {}
        found = inputs.input_differences(listed, self._locate_input) if listed else []
        if not self.imported:
            return _abridge(found)
        # An old archive does not say what it lacks, but still names its code's private files.
        private = dict.fromkeys(self.record["code"].get("left_out", {}), KEPT_PRIVATE)
        lacks = self.record.get("lacks", private)
        names = [name for name in lacks if lacks[name] != REWRITTEN]
        names = [name for name in names if not os.path.exists(self._locate_input(name))]  # noqa: PTH110 (any text)
        names.sort(key=lambda name: not inputs.is_input_in_command(listed, name))
        lines = _abridge([f"{name} is missing ({lacks[name]})" for name in names])
        if len(names) > _MOST_FILES_SHOWN:
            lines[-1] += f", which {self.imported / 'README.txt'} lists"
        explained = {f"{name} is missing" for name in names}
        return lines + _abridge([line for line in found if line not in explained])

    def uncompared_inputs(self) -> Iterator[str]:
        """Yield a line for each group of input files that cannot be checked for changes."""
        listed = self.record.get("inputs") or {}
        if not listed:
            yield "The record lists no inputs, so its data files and models were not compared."
        if unlisted := listed.get("unlisted"):
            yield f"Not compared, for having too many files: {list_briefly(unlisted)}."
        if rewritten := listed.get("rewritten"):
            yield f"Not compared, since it changed during the run: {list_briefly(rewritten)}."


def difference_lines(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Return a line of the form "NAME: was A, is B" for each value that differs."""
    lines = []
    for name, values in diff_mappings(old, new).items():
        was, now = ("(none)" if value in (None, "") else value for value in values)
        lines.append(f"{name}: was {was}, is {now}")
    return lines


def _abridge(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_FILES_SHOWN:
        return lines
    return [*lines[:_MOST_FILES_SHOWN], f"{len(lines) - _MOST_FILES_SHOWN:,} more files"]
