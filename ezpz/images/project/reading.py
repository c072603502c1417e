"""Reads `ezpz.toml`, and the files that it names, into a `Project`.

Every launch does this, also in someone else's archive, so it runs no program. The project's own
tool is asked only for a new lock, in installs.py.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.text import locate_in_file, read_text, read_toml
from ezpz.images.build_settings import BuildTable, read_build_table
from ezpz.images.checkout import FILE, find_root
from ezpz.images.indexes import Index, write_indexes
from ezpz.images.project import format_2, pyproject, settings
from ezpz.images.project.needs import Needs, checked, parse
from ezpz.images.project.pinned import read_pinned
from ezpz.images.project.requirements import read_requirements
from ezpz.images.recipe import digest_of, known_vendors, load_recipe, python_of_base


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    vendor: str
    torch: str | None = None
    python: str | None = None
    packages: Sequence[str] = ()
    """With those of the requirements files, but not those that the project's tool lists."""
    own_packages: Sequence[str] = ()
    """Those that ezpz.toml lists itself."""
    constraints: Sequence[str] = ()
    indexes: Sequence[Index] = ()
    """Those that the requirements files name."""
    pylocks: Sequence[Path] = ()
    """The requirements files that are locks."""
    allows_prereleases: bool = False
    tool: str | None = None
    """uv, poetry, pdm or pip, if the project's own requirements count."""
    own_lock: Path | None = None
    """That tool's lock."""
    own_mentions: Sequence[Sequence[str]] = ()
    """The extras of `pyproject = true`, and of each `-e .`."""
    groups: Sequence[str] | None = None
    """Dependency groups. None: those that the tool installs by default."""
    compile: Sequence[str] = ()
    build: BuildTable = BuildTable()  # noqa: RUF009 (immutable)
    cuda_architectures: Sequence[str] = ()
    freeze_also: Sequence[str] = ()
    nvcc: bool = False
    system: Sequence[str] = ()
    base: str | None = None
    notes: Sequence[str] = ()
    refusals: Sequence[str] = ()
    lock_elsewhere: Path | None = None

    @property
    def lock(self) -> Path:
        return self.lock_elsewhere or self.root / "ezpz.lock"

    @property
    def tag(self) -> str:
        return f"{self.name}:{self.vendor}"

    @property
    def python_to_lock(self) -> str:
        return _python_to_lock(self.python, self.base, self.vendor)

    @property
    def extras(self) -> list[str]:
        return sorted({extra for extras in self.own_mentions for extra in extras})

    def identity(self, lock_format: int, also: Sequence[str] = ()) -> str:
        """Changes with what the lock is resolved from, and not with comments or order.

        `also` names the files that the build backend took requirements from.
        """
        packages, constraints = list(self.packages), list(self.constraints)
        sources: list[tuple[str, str]] = []
        own_lock = self.own_lock
        if lock_format < 3 and self.tool:
            then = format_2.read_as_then(self.root, self.own_mentions, self.python_to_lock)
            packages += then.packages
            constraints += then.constraints
            sources, own_lock = then.sources, then.own_lock
        wanted: list[object] = [self.vendor, self.torch, sorted(packages), sorted(self.compile)]
        if lock_format > 1 or self.python:
            own_text = read_text(own_lock) if own_lock else None
            wanted += [self.python_to_lock, sorted(constraints), sorted(sources), own_text]
        if lock_format > 2:
            files = [*self.pylocks, *(self.root / name for name in also)]
            wanted += [
                write_indexes(self.indexes, self.root),
                self.allows_prereleases,
                self.tool and [self.tool, pyproject.inputs(self.root), self.extras],
                self.tool and self.groups is not None and sorted(self.groups),
                [read_text(file) if file.is_file() else None for file in files],
            ]
        return digest_of([json.dumps(wanted).encode()])


def _python_to_lock(python: str | None, base: str | None, vendor: str) -> str:
    return python or python_of_base(base or "") or load_recipe(vendor).python


def find_project() -> Project:
    if not (root := find_root(Path.cwd())):
        raise EzpzError(
            f"there is no {FILE} here or above; run `ezpz init` at the top of your project, "
            "or for a plain image run `ezpz image build VENDOR`"
        )
    try:
        return make_project(root, read_toml(root / FILE))
    except EzpzError as error:
        raise EzpzError(f"{root / FILE}: {str(error).removeprefix(f'{FILE} ')}") from None


def read_needs(root: Path, data: Mapping[str, Any], python: str) -> Needs:
    needs, files = Needs(), data.get("requirements", [])
    for file in (root / name for name in ([files] if isinstance(files, str) else files)):
        if file.suffix.lower() in (".yml", ".yaml"):
            from ezpz.images.project.conda import read_environment  # PyYAML is slow to import.

            read_environment(file, root, needs)
        elif file.suffix.lower() == ".toml" and file.name != pyproject.FILE:
            needs.pylocks.append(file)
            for name, one in read_pinned(read_toml(file), file, python).items():
                if one.place in (".", "./"):
                    continue
                if one.place:
                    needs.packages.append(
                        one.place if one.place[0] in "./" else f"{name} @ {one.place}"
                    )
                else:
                    needs.packages.append(f"{name}=={one.version}")
        elif file.name == pyproject.FILE:
            raise EzpzError(f"requirements cannot be {file.name}; write pyproject = true")
        else:
            read_requirements(file, root, needs)
    if data.get("pyproject") or data.keys() & {"extras", "groups"}:
        needs.own_mentions.append(data.get("extras", []))
        if not pyproject.is_package(root):
            raise EzpzError(
                f"no {pyproject.FILE}, setup.py or setup.cfg here describes a package; "
                "remove `pyproject`, `extras` and `groups`, and list the packages"
            )
    return needs


def make_project(root: Path, data: Mapping[str, Any]) -> Project:
    for key, value in data.items():
        settings.check(key, value)
    if (vendor := data.get("vendor", "missing")) not in known_vendors():
        raise EzpzError(f"vendor is {vendor}; choose {', '.join(known_vendors())}")
    if vendor != "cuda" and data.get("nvcc"):
        raise EzpzError(f"nvcc is for the vendor cuda, not {vendor}; remove that line")
    for line in (*data.get("packages", ()), *data.get("compile", ())):
        try:
            parse(line)
        except ValueError:
            checked(line, locate_in_file(root / FILE, line))
    name = data.get("name", image_name(root.name))
    if name == "ezpz":
        raise EzpzError('the name ezpz is for the plain images; add name = "NAME"')
    base = data.get("base")
    python = _python_to_lock(data.get("python"), base, vendor)
    needs = read_needs(root, data, python)
    return Project(
        root=root,
        name=name,
        vendor=vendor,
        torch=data.get("torch"),
        python=data.get("python"),
        packages=[*data.get("packages", ()), *needs.packages],
        own_packages=data.get("packages", ()),
        constraints=needs.constraints,
        indexes=list(dict.fromkeys(needs.indexes)),
        pylocks=needs.pylocks,
        allows_prereleases=needs.allows_prereleases,
        tool=pyproject.tool_of(root) if needs.own_mentions else None,
        own_lock=pyproject.own_lock(root) if needs.own_mentions else None,
        own_mentions=needs.own_mentions,
        # `-e .` in a requirements file is pip's, which takes no groups.
        groups=data.get("groups", None if data.get("pyproject") or "extras" in data else ()),
        compile=data.get("compile", ()),
        build=read_build_table(data.get("build", {})),
        cuda_architectures=data.get("cuda_architectures", ()),
        freeze_also=data.get("freeze_also", ()),
        nvcc=data.get("nvcc", False),
        system=sorted([*data.get("system", ()), *set(needs.system)]),
        base=str(root / base) if base and (root / base).is_file() else base,
        notes=needs.notes,
        refusals=needs.refusals,
    )


def image_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII).lstrip("_.-")[:100] or "project"
