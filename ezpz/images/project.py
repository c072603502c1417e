"""`ezpz.toml`: what a project adds to a vendor's image."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ezpz.errors import EzpzError, did_you_mean
from ezpz.images.checkout import FILE, find_root
from ezpz.images.recipe import TORCH_VERSION, digest_of, known_vendors

_TEXTS = ("name", "vendor", "torch", "requirements", "base")
_LISTS = ("packages", "compile", "system", "extras")
_FORMS = {
    "name": (r"[A-Za-z0-9][\w.-]{0,99}", "letters, digits and _.-"),
    "torch": (TORCH_VERSION, 'a whole version, as "2.13.0"'),
    "system": (r"[a-z0-9][a-z0-9+.-]+(=[\w.:~+-]+)?", 'Debian\'s names, as "git"'),
    "packages": (r"[^-\s][^\r\n]*", 'requirements, as "einops>=0.8", or paths, as "./x.whl"'),
    "compile": (r"[^-\s][^\r\n]*", 'requirements, as "flash-attn==2.8.3", or paths, as "./ops"'),
}


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    vendor: str
    torch: str | None = None
    packages: Sequence[str] = ()
    """With those of the requirements file and of pyproject.toml."""
    compile: Sequence[str] = ()
    system: Sequence[str] = ()
    base: str | None = None
    lock_elsewhere: Path | None = None

    @property
    def lock(self) -> Path:
        return self.lock_elsewhere or self.root / "ezpz.lock"

    @property
    def identity(self) -> str:
        """Changes with what the lock is resolved from, and not with comments or order."""
        wanted = [self.vendor, self.torch, sorted(self.packages), sorted(self.compile)]
        return digest_of([json.dumps(wanted).encode()])


def find_project() -> Project:
    if not (root := find_root(Path.cwd())):
        raise EzpzError(
            f'there is no {FILE} here or above; write one, starting with vendor = "cpu", '
            "or for a plain image run `ezpz image build VENDOR`"
        )
    try:
        return _make_project(root, _read_toml(root / FILE))
    except EzpzError as error:
        raise EzpzError(f"{root / FILE}: {str(error).removeprefix(f'{FILE} ')}") from None


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EzpzError(f"cannot read {file.name}: {error.strerror}; check its path") from None
    except UnicodeDecodeError:
        raise EzpzError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise EzpzError(f"{file.name} is not TOML: {error}; correct it") from None


def _make_project(root: Path, data: Mapping[str, Any]) -> Project:
    for key, value in data.items():
        _check(key, value)
    if data.get("vendor") not in known_vendors():
        raise EzpzError(
            f"vendor is {data.get('vendor', 'missing')}; choose {', '.join(known_vendors())}"
        )
    packages = list(data.get("packages", ()))
    if "requirements" in data:
        packages += _read_requirements(root / data["requirements"], root)
    if data.get("pyproject") or "extras" in data:
        packages += _own_dependencies(root, data.get("extras", ()))
    folders_name = re.sub(r"[^\w.-]", "_", root.name, flags=re.ASCII).lstrip("_.-")
    name = data.get("name", folders_name or "project")
    if name == "ezpz":
        raise EzpzError('the name ezpz is for the plain images; add name = "NAME"')
    return Project(
        root,
        name,
        data["vendor"],
        data.get("torch"),
        packages,
        data.get("compile", ()),
        sorted(data.get("system", ())),
        str(root / base) if (base := data.get("base")) and (root / base).is_file() else base,
    )


def _check(key: str, value: Any) -> None:
    known = (*_TEXTS, *_LISTS, "pyproject")
    if key not in known:
        raise EzpzError(f"unknown key {key}; {did_you_mean(key, known)}")
    if key == "pyproject":
        if not isinstance(value, bool):
            raise EzpzError(f"pyproject cannot be {value!r}; write true or false")
        return
    items = value if isinstance(value, list) else [value]
    if isinstance(value, list) != (key in _LISTS) or not all(isinstance(i, str) for i in items):
        kind = 'a list of texts, as ["a", "b"]' if key in _LISTS else "text in quotes"
        raise EzpzError(f"{key} cannot be {value!r}; write {kind}")
    pattern, form = _FORMS.get(key, (".+", "some text"))
    for item in items:
        if not re.fullmatch(pattern, item, re.ASCII):
            raise EzpzError(f"{key} cannot hold {item!r}; write {form}")


def _read_requirements(file: Path, root: Path, chain: Sequence[Path] = ()) -> Iterator[str]:
    for line in re.sub(r"\\\n", " ", _read_text(file)).splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", line):
            if (other := (file.parent / included[1]).resolve()) not in chain:
                yield from _read_requirements(other, root, [*chain, other])
        elif re.fullmatch(r"(-e\s*)?\./?", line):
            yield from _own_dependencies(root, ())  # Its code is imported live.
        elif line.startswith("-"):
            raise EzpzError(
                f"{file.name} has the option {line.split()[0].partition('=')[0]}, which a lock "
                "cannot hold; set indexes in pip's configuration, and name packages plainly"
            )
        elif line:
            yield line


def _own_dependencies(root: Path, extras: Sequence[str]) -> list[str]:
    table = _read_toml(root / "pyproject.toml").get("project")
    if table is None or "dependencies" in table.get("dynamic", ()):
        raise EzpzError("pyproject.toml lists no [project] dependencies; name them under packages")
    optional = table.get("optional-dependencies", {})
    for extra in extras:
        if extra not in optional:
            hint = did_you_mean(extra, list(optional)) if optional else "leave extras out"
            raise EzpzError(f"pyproject.toml has no extra {extra}; {hint}")
    return [*table.get("dependencies", ()), *(line for extra in extras for line in optional[extra])]
