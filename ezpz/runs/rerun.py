"""Turns a record back into a launch, and says how that launch differs from the recorded one."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.common.secrets import HIDDEN, SecretLikelihood, secret_likelihood
from ezpz.engines.base import Bind
from ezpz.images.contents import diff_mappings
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.recorder import make_record
from ezpz.launch.request import LaunchRequest, RankCounts
from ezpz.runs import Record, archive, hf_revisions, inputs
from ezpz.runs.export import CODE, INPUTS, KEPT_PRIVATE, RECORD, REWRITTEN
from ezpz.runs.inputs import changed_files, describe_code, summarize_code
from ezpz.runs.record import CHANGES_RESULTS, OF_LIBRARIES, PLACE, read_record
from ezpz.store import Store

_MOST_FILES_SHOWN = 12


class RecordedRun(NamedTuple):
    record: Record
    root: Path
    """Where the code is now."""
    imported: Path | None

    @classmethod
    def open(cls, path: Path) -> "RecordedRun":
        """The code is that of the archive which the record came in, or else where it was."""
        file = (path / RECORD if path.is_dir() else path).absolute()
        record = read_record(file)
        if file.name == RECORD and file.with_name(archive.MANIFEST).is_file():
            if ((folder := file.parent.resolve()) / CODE).is_symlink():
                raise EzpzError(
                    f"{folder / CODE} is a link out of its folder; import the archive again"
                )
            return cls(record, folder / CODE, folder)
        root = Path(record["code"]["root"])
        return cls(record, root.resolve() if os.path.isdir(root) else Path.cwd(), None)  # noqa: PTH112 (any text)

    @property
    def hub_use(self) -> hf_revisions.Used:
        return dict((self.record.get("inputs") or {}).get("hub", {}))

    def moved(self, text: str) -> str:
        """Point a path that was in the code, or that was packed, at where it is now."""
        name, equals, value = text.partition("=")
        whole = self._moved_path(text)
        return name + equals + self._moved_path(value) if equals and whole == text else whole

    def _moved_path(self, text: str) -> str:
        old = self.record["code"]["root"]
        if text == old or text.startswith((f"{old}/", f"{old}:")):
            return str(self.root) + text.removeprefix(old)
        if self.imported and text.startswith(("/", "../")) and (known := self.record.get("inputs")):
            path = os.path.normpath(Path(self.record["directory"], text))
            packed = f"{self.imported / INPUTS}{path}"
            if inputs.is_named(known, path) and os.path.exists(packed):  # noqa: PTH110 (any text)
                return packed
        return text

    def find_input(self, name: str) -> Path:
        return Path(self._moved_path(name)) if name.startswith("/") else self.root / name

    def directory(self) -> Path:
        directory = Path(os.path.realpath(self.moved(self.record["directory"])))
        if not directory.is_relative_to(self.root):
            raise EzpzError(
                f"the record's directory leads out of its code, to {directory}; check the record"
            )
        return directory

    def enter_directory(self) -> None:
        # Git does not keep an empty one.
        (directory := self.directory()).mkdir(parents=True, exist_ok=True)
        os.chdir(directory)
        os.environ["PWD"] = str(directory)

    def image(self) -> str | None:
        if not (image := self.record["image"]) or not image["sha256"]:
            return image and str(image["name"])
        if Store().find(image["sha256"]):
            return f"sha256:{image['sha256']}"
        if os.path.isfile(image["path"] or ""):  # noqa: PTH113 (any text)
            return f"{image['path']}@sha256:{image['sha256']}"
        raise EzpzError(
            f"the run's image, {image['name']}@sha256:{image['sha256'][:12]}, is not in the store; "
            "get it with `ezpz image import` or `ezpz image pull`"
        )

    def counts(self, asked: RankCounts, available: int) -> RankCounts:
        """The same number of ranks, on the same number of nodes if there are that many."""
        layout = self.record["layout"]
        ranks = layout["nodes"] * layout["ranks_per_node"]
        if asked.ranks or asked.per_node or asked.nodes:
            is_whole = asked.ranks or (asked.per_node and asked.nodes)
            return asked if is_whole else RankCounts(ranks, asked.per_node, asked.nodes)
        return RankCounts(ranks, nodes=layout["nodes"] if layout["nodes"] <= available else None)

    def arithmetic(self, is_own: bool) -> dict[str, str]:
        """Return the variables to take over. Someone else's folders mean nothing here."""
        names = filter(CHANGES_RESULTS.fullmatch, self.record["variables"])
        taken = (name for name in names if is_own or not PLACE.fullmatch(name))
        return {name: self.moved(self.record["variables"][name]) for name in taken}

    def binds(self, given: Sequence[str]) -> list[Bind]:
        """Return the recorded ones whose sources are here, and that the user does not replace."""
        here = str(self.directory())
        taken = {bind.seen_at(here) for bind in Bind.parse_all(given)}
        binds = []
        for bind in Bind.parse_all(self.record["binds"]):
            source = self.moved(bind.source)
            if source != bind.source and not source.startswith(str(self.root)):
                bind = bind._replace(inside=bind.inside or bind.source)  # Packed.
            source = os.path.normpath(Path(here, source))
            if os.path.exists(source) and bind.seen_at(here) not in taken:  # noqa: PTH110 (any text)
                binds.append(bind._replace(source=source))
        return binds

    def request(
        self, command: Sequence[str], exports: dict[str, str], binds: Sequence[str]
    ) -> LaunchRequest:
        """The arguments are what the user gives now, which wins."""
        if not command and any(HIDDEN in word for word in self.record["command"]):
            raise EzpzError(
                "the recorded command held a secret, which was not kept; give it again after --, "
                "and if it was none, list its option under not_secrets in ezpz.toml"
            )
        # A run can often do without a token. Anything else may have been a setting.
        for name, value in self.record["exports"].items():
            is_given = name in exports or name in os.environ
            if HIDDEN in value and not is_given and secret_likelihood(name) < SecretLikelihood.SURE:
                raise EzpzError(
                    f"the run's {name} was taken for a secret, and not kept; give it with "
                    f"-x {name}=VALUE"
                )
        recorded = {
            name: os.environ.get(name) if HIDDEN in value else self.moved(value)
            for name, value in self.record["exports"].items()
        }
        return LaunchRequest(
            command or [self.moved(word) for word in self.record["command"]],
            {name: value for name, value in recorded.items() if value is not None} | exports,
            [*map(str, self.binds(binds)), *binds],
            gpu="none" if self.record["gpu"] == "none" else None,
        )

    def differences(self, plan: LaunchPlan, request: LaunchRequest) -> list[str]:
        old, new = self.record, make_record(plan, request)
        found = self._code_differences(plan, request) + self._input_differences()
        found += hf_revisions.differences(
            self.hub_use, {**os.environ, **request.exports}, not request.untrusted_home
        )
        if not (old["image"] and old["image"]["sha256"]):
            found.append("the run was in no pinned image, so its software may differ")
        if "inputs" not in old:
            new["variables"] = {
                k: v for k, v in new["variables"].items() if not OF_LIBRARIES.fullmatch(k)
            }
        then, now = _flat(old, self.moved), _flat(new, str)
        found_binds = [*map(str, self.binds(()))]
        if len(found_binds) == len(Bind.parse_all(old["binds"])):
            then["binds"] = " ".join(found_binds)
        if request.untrusted_home:  # Without those that lend it models.
            now["binds"] = " ".join(bind for bind in new["binds"] if bind in found_binds)
        return found + _lines(then, now)

    def _code_differences(self, plan: LaunchPlan, request: LaunchRequest) -> list[str]:
        if self.imported:
            known = (self.record.get("inputs") or {"files": {}})["files"]
            edited = archive.edited_since_import(self.imported)
            code = [name for name in edited if name.removeprefix(f"{CODE}/") not in known]
            cleaned = self.record.get("packed_as_edited", ())
            return _folded([f"{name} has been edited or removed" for name in code]) + [
                f"{name} is not as it ran, since its author took a secret out" for name in cleaned
            ]
        now = describe_code(Path(plan.cwd), plan.command, request.exports)
        if "submodules" not in self.record["code"]:
            del now["submodules"]
        found = _lines(summarize_code(self.record["code"]), summarize_code(now))
        if found and (names := changed_files(self.record["code"], now)):
            found[-1] += f", in {list_briefly(names)}"
        if self.record["code"]["changes"] is None:
            found.append("the recorded changes were too large to compare")
        return found

    def _input_differences(self) -> list[str]:
        known = self.record.get("inputs")
        found = inputs.input_differences(known, self.find_input) if known else []
        if not self.imported:
            return _folded(found)
        # An archive that does not say what it lacks still names the private files of its code.
        private = dict.fromkeys(self.record["code"].get("left_out", {}), KEPT_PRIVATE)
        lacking = {
            name: why
            for name, why in self.record.get("lacks", private).items()
            if why != REWRITTEN and not os.path.exists(self.find_input(name))  # noqa: PTH110 (any text)
        }
        names = sorted(lacking, key=lambda name: not (known and inputs.is_named(known, name)))
        explained = {f"{name} is missing" for name in names}
        lines = _folded([f"{name} is missing ({lacking[name]})" for name in names])
        if len(names) > _MOST_FILES_SHOWN:
            lines[-1] += f", which {self.imported / 'README.txt'} lists"
        return lines + _folded([line for line in found if line not in explained])

    def blind_spots(self) -> Iterator[str]:
        """Yield what was not looked at."""
        if not (known := self.record.get("inputs")):
            yield "The record lists no inputs, so its data files and models were not compared."
            return
        if known["unlisted"]:
            yield f"Not compared, for having too many files: {list_briefly(known['unlisted'])}."
        if known.get("rewritten"):
            yield f"Not compared, since it changed during the run: {list_briefly(known['rewritten'])}."


def _flat(record: Record, move: Callable[[str], str]) -> dict[str, object]:
    plain = {
        "ezpz": record["ezpz"],
        "hosts": record["hosts"],
        "directory": move(record["directory"]),
    }
    lists = {name: " ".join(map(move, record[name])) for name in ("command", "binds")}
    variables = {k: move(v) for k, v in (record["variables"] | record["exports"]).items()}
    return {**plain, **lists, **record["layout"], **record["machine"], **variables}


def _folded(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_FILES_SHOWN:
        return lines
    return [*lines[:_MOST_FILES_SHOWN], f"{len(lines) - _MOST_FILES_SHOWN:,} more files"]


def _lines(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    def shown(value: object) -> object:
        return "(none)" if value in (None, "") else value

    return [
        f"{name}: was {shown(a)}, is {shown(b)}" for name, (a, b) in diff_mappings(old, new).items()
    ]
