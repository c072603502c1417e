"""Reads `ezpz.toml`, and the files that it names, into a `Project`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ezpz.errors import EzpzError
from ezpz.images.checkout import FILE, find_root
from ezpz.images.project import pyproject, settings
from ezpz.images.project.needs import Needs, checked, parse
from ezpz.images.project.pinned import LOCK_FILES, read_pinned
from ezpz.images.project.requirements import read_requirements
from ezpz.images.recipe import digest_of, known_vendors, load_recipe, python_of_base
from ezpz.text import line_of, read_text, read_toml


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    vendor: str
    torch: str | None = None
    python: str | None = None
    packages: Sequence[str] = ()
    """With those of the requirements files and of pyproject.toml."""
    own_packages: Sequence[str] = ()
    """Those that ezpz.toml lists itself."""
    constraints: Sequence[str] = ()
    own_lock: Path | None = None
    """The project's uv.lock or the like."""
    sources: Sequence[tuple[str, str]] = ()
    """Packages that are in no index, each with its URL or path."""
    compile: Sequence[str] = ()
    cuda_architectures: Sequence[str] = ()
    freeze_also: Sequence[str] = ()
    nvcc: bool = False
    system: Sequence[str] = ()
    base: str | None = None
    notes: Sequence[str] = ()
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

    def identity(self, lock_format: int) -> str:
        """Changes with what the lock is resolved from, and not with comments or order."""
        wanted: list[object] = [
            self.vendor,
            self.torch,
            sorted(self.packages),
            sorted(self.compile),
        ]
        if lock_format > 1 or self.python:
            own_lock = read_text(self.own_lock) if self.own_lock else None
            wanted += [
                self.python_to_lock,
                sorted(self.constraints),
                sorted(self.sources),
                own_lock,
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
            for name, one in read_pinned(file, python).items():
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
    if data.get("pyproject") or "extras" in data:
        pyproject.add_dependencies(root, data.get("extras", ()), needs)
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
            checked(line, line_of(root / FILE, line))
    name = data.get("name", image_name(root.name))
    if name == "ezpz":
        raise EzpzError('the name ezpz is for the plain images; add name = "NAME"')
    base = data.get("base")
    python = _python_to_lock(data.get("python"), base, vendor)
    needs = read_needs(root, data, python)
    own_lock = find_own_lock(root) if needs.uses_pyproject else None
    if needs.uses_pyproject and not own_lock:
        pyproject.refuse_what_needs_a_lock(root)
    return Project(
        root=root,
        name=name,
        vendor=vendor,
        torch=data.get("torch"),
        python=data.get("python"),
        packages=[*data.get("packages", ()), *needs.packages],
        own_packages=data.get("packages", ()),
        constraints=needs.constraints,
        own_lock=own_lock,
        sources=list(pyproject.uv_sources(root, python).items()) if needs.uses_pyproject else [],
        compile=data.get("compile", ()),
        cuda_architectures=data.get("cuda_architectures", ()),
        freeze_also=data.get("freeze_also", ()),
        nvcc=data.get("nvcc", False),
        system=sorted([*data.get("system", ()), *set(needs.system)]),
        base=str(root / base) if base and (root / base).is_file() else base,
        notes=needs.notes,
    )


def find_own_lock(root: Path) -> Path | None:
    files = [root / name for name in LOCK_FILES]
    if workspace := pyproject.workspace_of(root):
        files.append(workspace / "uv.lock")
    return next((file for file in files if file.is_file()), None)


def image_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII).lstrip("_.-")[:100] or "project"
