"""Turns a record back into a launch, and says how that launch differs from the recorded one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.secrecy import HIDDEN
from ezpz.errors import EzpzError
from ezpz.images.contents import changes
from ezpz.images.store import Store
from ezpz.launch.planning.layout import Counts
from ezpz.launch.planning.plan import Plan
from ezpz.launch.planning.request import Request
from ezpz.provenance import archive
from ezpz.provenance.code import describe_code, summarize
from ezpz.provenance.record import CHANGES_RESULTS, Record, make_record, read_record


class Rerun(NamedTuple):
    record: Record
    root: Path
    """Where the code is now."""
    imported: Path | None

    @classmethod
    def open(cls, path: Path) -> "Rerun":
        """The code is that of the archive which the record came in, or else where it was."""
        file = (path / archive.RECORD if path.is_dir() else path).absolute()
        record = read_record(file)
        if file.name == archive.RECORD and file.with_name(archive.MANIFEST).is_file():
            return cls(record, file.with_name(archive.CODE), file.parent)
        root = Path(record["code"]["root"])
        return cls(record, root if root.is_dir() else Path.cwd(), None)

    def moved(self, text: str) -> str:
        """Point a path that was in the code at where the code is now."""
        old = self.record["code"]["root"]
        name, equals, value = text.partition("=")
        if text == old or text.startswith((f"{old}/", f"{old}:")):
            return str(self.root) + text.removeprefix(old)
        return f"{name}={self.moved(value)}" if equals else text

    def enter_directory(self) -> None:
        # Git does not keep an empty one.
        (directory := Path(self.moved(self.record["directory"]))).mkdir(parents=True, exist_ok=True)
        os.chdir(directory)
        os.environ["PWD"] = str(directory)

    def image(self) -> str | None:
        if not (image := self.record["image"]) or not image["sha256"]:
            return image and str(image["name"])
        if Store().find(image["sha256"]):
            return f"sha256:{image['sha256']}"
        if Path(image["path"]).is_file():
            return f"{image['path']}@sha256:{image['sha256']}"
        raise EzpzError(
            f"the run's image, {image['name']}@sha256:{image['sha256'][:12]}, is not in the store; "
            "get it with `ezpz image import` or `ezpz image pull`"
        )

    def counts(self, asked: Counts, available: int) -> Counts:
        """The same number of ranks, on the same number of nodes if there are that many."""
        layout = self.record["layout"]
        ranks = layout["nodes"] * layout["ranks_per_node"]
        if asked.ranks or asked.per_node or asked.nodes:
            is_whole = asked.ranks or (asked.per_node and asked.nodes)
            return asked if is_whole else Counts(ranks, asked.per_node, asked.nodes)
        return Counts(ranks, nodes=layout["nodes"] if layout["nodes"] <= available else None)

    def request(
        self, command: Sequence[str], exports: dict[str, str], binds: Sequence[str]
    ) -> Request:
        """The arguments are what the user gives now, which wins."""
        if not command and any(HIDDEN in word for word in self.record["command"]):
            raise EzpzError(
                "the recorded command held a secret, which was not kept; give it again after --"
            )
        arithmetic = {
            k: v for k, v in self.record["variables"].items() if CHANGES_RESULTS.fullmatch(k)
        }
        os.environ.update(
            {name: value for name, value in arithmetic.items() if name not in os.environ}
        )
        recorded = {
            name: os.environ.get(name) if HIDDEN in value else self.moved(value)
            for name, value in self.record["exports"].items()
        }
        old_binds = (self.moved(bind) for bind in self.record["binds"])
        return Request(
            command or [self.moved(word) for word in self.record["command"]],
            {name: value for name, value in recorded.items() if value is not None} | exports,
            [*(bind for bind in old_binds if Path(bind.partition(":")[0]).exists()), *binds],
            gpu="none" if self.record["gpu"] == "none" else None,
        )

    def differences(self, plan: Plan, request: Request) -> list[str]:
        old, new = self.record, make_record(plan, request)
        if self.imported:
            edited = archive.edited_since_import(self.imported)
            found = [f"{name} has been edited or removed" for name in edited]
        else:
            now = summarize(describe_code(Path(plan.cwd), plan.command))
            found = _lines(summarize(old["code"]), now)
            if old["code"]["changes"] is None:
                found.append("the recorded changes were too large to compare")
        if not (old["image"] and old["image"]["sha256"]):
            found.append("the run was in no pinned image, so its software may differ")

        def flat(record: Record) -> dict[str, object]:
            plain = {name: record[name] for name in ("ezpz", "directory", "hosts")}
            lists = {name: " ".join(map(self.moved, record[name])) for name in ("command", "binds")}
            variables = record["variables"] | {
                k: self.moved(v) for k, v in record["exports"].items()
            }
            return {**plain, **lists, **record["layout"], **record["machine"], **variables}

        return found + _lines(flat(old), flat(new))


def _lines(
    old: dict[str, object] | dict[str, str], new: dict[str, object] | dict[str, str]
) -> list[str]:
    def shown(value: object) -> object:
        return "(none)" if value in (None, "") else value

    return [f"{name}: was {shown(a)}, is {shown(b)}" for name, (a, b) in changes(old, new).items()]
