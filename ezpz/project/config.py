"""Reads `ezpz.toml`, and the files that it names, into a `Project`.

Every launch does this, also in someone else's archive, so it runs no program. The project's own
tool is asked only for a new lock, in installs.py.
"""

import json
import os
import re
import shlex
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.common.secrets import (
    SECRET_NAME_PATTERN,
    collect_secret_values,
    holds_secret,
    is_declared_secret,
    redact_text,
)
from ezpz.common.text import get_nested, locate_in_file, read_text, read_toml
from ezpz.images.recipe import (
    TORCH_VERSION,
    combined_sha256,
    known_vendors,
    load_recipe,
    normalize_package_name,
    python_of_base_image,
)
from ezpz.project import dependencies, old_locks
from ezpz.project.code import PROJECT_FILE, find_project_root
from ezpz.project.dependencies import (
    ListedDependencies,
    PackageIndex,
    check_requirement,
    find_uv_workspace,
    format_index_lines,
    parse_requirement,
    read_requirements_file,
)
from ezpz.project.tool_locks import read_tool_lock

# MERGED ezpz.images.build_settings
# The `[build]` table of `ezpz.toml`: what a package's build from source is given.

# ezpz sets these in every build that needs them, so a value may build on them.
_EXPANDED = ("PATH", "PYTHONPATH", "CUDA_HOME")


class SourceBuildSettings(NamedTuple):
    env: Mapping[str, str] = {}
    config_settings: Mapping[str, list[str]] = {}
    """For the build backend, as pip's --config-settings."""
    requires: tuple[str, ...] = ()
    """Build tools that the package needs and does not declare."""

    def over(self, other: "SourceBuildSettings") -> "SourceBuildSettings":
        """Return the two joined. Where they differ, these win."""
        return SourceBuildSettings(
            {**other.env, **self.env},
            {**other.config_settings, **self.config_settings},
            tuple(sorted({*other.requires, *self.requires})),
        )

    def as_json(self) -> str:
        return json.dumps({k: v for k, v in self._asdict().items() if v}, sort_keys=True)

    def exports(self) -> list[str]:
        """Return the lines of a shell script that set the variables."""
        return [f"export {name}={_for_shell(value)}" for name, value in self.env.items()]


class BuildTable(NamedTuple):
    common: SourceBuildSettings = SourceBuildSettings()
    packages: Mapping[str, SourceBuildSettings] = {}
    """By their names in the lock."""

    def settings_for(self, name: str) -> SourceBuildSettings:
        return self.packages.get(name, SourceBuildSettings()).over(self.common)

    def over(self, other: "BuildTable") -> "BuildTable":
        """Return the two joined. Where they differ, this one wins."""
        names = sorted({*self.packages, *other.packages})
        packages = {name: self.settings_for(name).over(other.settings_for(name)) for name in names}
        return BuildTable(self.common.over(other.common), packages)

    def lock_lines(self) -> list[str]:
        """Return the table as a lock holds it. An empty one leaves no trace there."""
        tables = {f"build.{name}": self.packages[name] for name in sorted(self.packages)}
        if any(self.common):
            tables = {"build": self.common} | tables
        return [f"# [{title}] {settings.as_json()}" for title, settings in tables.items()]


def read_build_table(table: Any) -> BuildTable:
    """No error shows a value, since it may be a secret."""
    if not isinstance(table, dict):
        raise EzpzError('build is no table; write [build.PACKAGE], then env = { NAME = "value" }')
    common = {k: v for k, v in table.items() if k in SourceBuildSettings._fields}
    packages = {}
    for name, own in table.items():
        if name in common:
            continue
        if not isinstance(own, dict) or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
            raise _unknown_key("build", name)
        if normalize_package_name(name) in packages:
            raise EzpzError(f"[build] has two tables for {normalize_package_name(name)}; join them")
        packages[normalize_package_name(name)] = _read_build_settings(own, f"build.{name}")
    return BuildTable(_read_build_settings(common, "build"), packages)


def _unknown_key(title: str, key: str) -> EzpzError:
    remedy = did_you_mean(key, SourceBuildSettings._fields)
    if re.fullmatch(r"[A-Z][A-Z0-9_]*", key):
        remedy = f'write a variable as env = {{ {key} = "value" }}'
    return EzpzError(f"unknown key {key} in [{title}]; {remedy}")


def _read_build_settings(table: Mapping[str, Any], title: str) -> SourceBuildSettings:
    for key, value in table.items():
        if key not in SourceBuildSettings._fields:
            raise _unknown_key(title, key)
        if key != "requires" and not isinstance(value, dict):
            raise EzpzError(f'{title}.{key} is no table; write {key} = {{ NAME = "value" }}')
    settings = SourceBuildSettings(
        {k: _variable(title, k, v) for k, v in sorted(table.get("env", {}).items())},
        dict(sorted(_config_settings(title, table.get("config_settings", {})))),
        _requires(title, table.get("requires", [])),
    )
    _refuse_secrets(title, settings)
    return settings


def _variable(title: str, name: str, value: Any) -> str:
    is_text = type(value) in (str, int) and "\0" not in str(value)
    if not (is_text and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise EzpzError(f'{title}.env cannot hold {name}; write NAME = "value", with quotes')
    if any(one not in _EXPANDED for one in string.Template(str(value)).get_identifiers()):
        raise EzpzError(
            f"{name} in {title}.env refers to a variable, and a build has none of your shell's; "
            "write the value itself, or $$ for a dollar sign"
        )
    return str(value)


def _for_shell(value: str) -> str:
    """Quote all but the references to `_EXPANDED`."""
    marked = string.Template(value).safe_substitute({name: f"\0{name}\0" for name in _EXPANDED})
    return "".join(
        f'"${{{part}?is not set in this build}}"' if number % 2 else shlex.quote(part)
        for number, part in enumerate(marked.split("\0"))
    )


def _config_settings(
    title: str, table: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, list[str]]]:
    for key, value in table.items():
        if isinstance(value, dict):  # TOML reads cmake.build-type as two tables.
            yield from _config_settings(title, value, f"{prefix}{key}.")
            continue
        items = value if isinstance(value, list) else [value]
        texts = [str(item).lower() if isinstance(item, bool) else str(item) for item in items]
        is_text = all(isinstance(item, str | int) for item in items) and "\0" not in "".join(texts)
        if not (items and is_text and re.fullmatch(r"[^=\s\0]+", prefix + key)):
            raise EzpzError(
                f"{title}.config_settings cannot hold {prefix}{key.partition('=')[0]}; "
                'write NAME = "value", or NAME = ["one", "another"]'
            )
        yield prefix + key, texts


def _requires(title: str, lines: Any) -> tuple[str, ...]:
    try:
        if isinstance(lines, list) and not any(Requirement(line).url for line in lines):
            return tuple(sorted(lines))
    except (InvalidRequirement, TypeError):
        pass
    raise EzpzError(f'{title}.requires is no list of packages; write it as ["ninja", "cython<3"]')


def _refuse_secrets(title: str, settings: SourceBuildSettings) -> None:
    values = [*settings.env.items()]
    values += [(name, item) for name, items in settings.config_settings.items() for item in items]
    known = collect_secret_values(os.environ) if values else []
    for name, value in values:
        is_secret = holds_secret(name, value) or redact_text(value, known) != value
        if is_secret and is_declared_secret(name) is not False:
            raise EzpzError(
                f"{name} in [{title}] holds a secret, which would be kept in the lock and the "
                "image; remove it, or if it is none, list its name under not_secrets"
            )


# MERGED ezpz.images.uv_build_settings
# What a project's `[tool.uv]` says about source builds, which ezpz's builds follow as uv's do.

_PER_PACKAGE = {
    "extra-build-variables": "env",
    "config-settings-package": "config_settings",
    "extra-build-dependencies": "requires",
}


class UvBuildSettings(NamedTuple):
    table: BuildTable
    """Unlike one in ezpz.toml, a package's settings do not keep it from coming as a wheel."""
    from_source: list[str]


def read_uv_build_settings(root: Path) -> UvBuildSettings:
    top = find_uv_workspace(root) or root
    settings: dict[str, Any] = {}
    for file, keys in ((top / "pyproject.toml", ("tool", "uv")), (top / "uv.toml", ())):
        if file.is_file() and isinstance(found := get_nested(read_toml(file), *keys), dict):
            settings |= found
    try:
        return _translate(settings)
    except (AttributeError, KeyError, TypeError):
        raise EzpzError(
            f"uv's build settings in {top} are misshapen; `uv lock` says which"
        ) from None


def _translate(settings: dict[str, Any]) -> UvBuildSettings:
    packages: dict[str, dict[str, Any]] = {}
    for uvs_key, key in _PER_PACKAGE.items():
        for name, value in settings.get(uvs_key, {}).items():
            if key == "env":  # uv expands nothing.
                value = {variable: text.replace("$", "$$") for variable, text in value.items()}
            elif key == "requires":  # A build sees the image's own version of those that match it.
                tools = [{"requirement": one} if isinstance(one, str) else one for one in value]
                value = [one["requirement"] for one in tools if not one.get("match-runtime")]
            packages.setdefault(normalize_package_name(name), {})[key] = value
    table = BuildTable(
        _read_build_settings({"config_settings": settings.get("config-settings", {})}, "tool.uv"),
        {name: _read_build_settings(own, "tool.uv") for name, own in packages.items()},
    )
    return UvBuildSettings(
        table, sorted(map(normalize_package_name, settings.get("no-binary-package", ())))
    )


# MERGED ezpz.images.project.settings
# The keys of `ezpz.toml`, and those of them that a launch uses.

_TEXTS = ("name", "vendor", "torch", "python", "base")
_LISTS = (
    *("packages", "compile", "system", "extras", "bind", "cuda_architectures", "freeze_also"),
    *("secrets", "not_secrets", "groups"),
)
_FLAGS = ("pyproject", "nvcc")
_FORMS = {
    **dict.fromkeys(
        ("secrets", "not_secrets"), (SECRET_NAME_PATTERN, 'names, as "DB_LOGIN" or "--pin"')
    ),
    "name": (r"[A-Za-z0-9][\w.-]{0,99}", "letters, digits and _.-"),
    "torch": (TORCH_VERSION, 'a whole version, as "2.13.0"'),
    "python": (r"3\.(1[1-9]|[2-9]\d)", '3.11 or newer, as "3.12"'),
    "system": (r"[a-z0-9][a-z0-9+.-]+(=[\w.:~+-]+)?", 'Debian\'s names, as "git"'),
    "packages": (r"[^-\s][^\r\n]*", 'requirements, as "einops>=0.8", or paths, as "./x.whl"'),
    "compile": (r"[^-\s][^\r\n]*", 'requirements, as "flash-attn==2.8.3", or paths, as "./ops"'),
    "cuda_architectures": (r"\d+\.\d[af]?(\+PTX)?", 'versions, as "8.0" or "9.0+PTX"'),
}


def _check_key(key: str, value: Any) -> None:
    known = (*_TEXTS, *_LISTS, *_FLAGS, "requirements", "env", "build")
    if key not in known:
        raise EzpzError(f"unknown key {key}; {did_you_mean(key, known)}")
    if key in _FLAGS:
        if not isinstance(value, bool):
            raise EzpzError(f"{key} cannot be {value!r}; write true or false")
    elif key == "env":
        _check_variables(value)
    elif key == "build":
        read_build_table(value)
    else:
        items = value if isinstance(value, list) else [value]
        is_misshapen = key != "requirements" and isinstance(value, list) != (key in _LISTS)
        if is_misshapen or not all(isinstance(item, str) for item in items):
            kind = 'a list of texts, as ["a", "b"]' if key in _LISTS else "text in quotes"
            raise EzpzError(f"{key} cannot be {value!r}; write {kind}")
        pattern, form = _FORMS.get(key, (".+", "some text"))
        for item in items:
            if not re.fullmatch(pattern, item, re.ASCII):
                raise EzpzError(f"{key} cannot hold {item!r}; write {form}")


def _check_variables(table: Any) -> None:
    if not isinstance(table, dict):
        raise EzpzError('env is no table; write env = { NAME = "value" }')
    for name, value in table.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or type(value) not in (str, int):
            raise EzpzError(f'env cannot hold {name}; write NAME = "value", with quotes')


class ProjectLaunchSettings(NamedTuple):
    binds: list[str]
    variables: dict[str, str]
    notes: list[str]


def project_launch_settings(
    root: Path, data: Mapping[str, Any], env: Mapping[str, str]
) -> ProjectLaunchSettings:
    """One file serves several machines, so what names something absent here is skipped."""
    settings = ProjectLaunchSettings([], {}, [])

    def expand(text: str, what: str) -> str | None:
        template = string.Template(text)
        if unset := [name for name in template.get_identifiers() if name not in env]:
            settings.notes.append(
                f"{PROJECT_FILE}'s {what} is skipped, since ${unset[0]} is not set here"
            )
            return None
        return os.path.expanduser(template.safe_substitute(env))  # noqa: PTH111 (any text)

    for key in data.keys() & {"bind", "env"}:
        try:
            _check_key(key, data[key])
        except EzpzError as error:
            raise EzpzError(f"{root / PROJECT_FILE}: {error}") from None
    for text in data.get("bind", ()):
        if (bind := expand(text, f"bind {text}")) is not None:
            source, colon, rest = bind.partition(":")
            if (root / source).exists():
                settings.binds.append(f"{root / source}{colon}{rest}")
            else:
                settings.notes.append(
                    f"{PROJECT_FILE}'s bind {source} is skipped, since it is not here"
                )
    for name, text in data.get("env", {}).items():
        if (value := expand(str(text), name)) is not None:
            settings.variables[name] = value
    return settings


# MERGED ezpz.images.project.reading
# Reads `ezpz.toml`, and the files that it names, into a `Project`.
#
# Every launch does this, also in someone else's archive, so it runs no program. The project's own
# tool is asked only for a new lock, in installs.py.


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
    indexes: Sequence[PackageIndex] = ()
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
            then = old_locks.read_as_then(self.root, self.own_mentions, self.python_to_lock)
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
                format_index_lines(self.indexes, self.root),
                self.allows_prereleases,
                self.tool
                and [self.tool, dependencies.dependency_settings_json(self.root), self.extras],
                self.tool and self.groups is not None and sorted(self.groups),
                [read_text(file) if file.is_file() else None for file in files],
            ]
        return combined_sha256([json.dumps(wanted).encode()])


def _python_to_lock(python: str | None, base: str | None, vendor: str) -> str:
    return python or python_of_base_image(base or "") or load_recipe(vendor).python


def find_project() -> Project:
    if not (root := find_project_root(Path.cwd())):
        raise EzpzError(
            f"there is no {PROJECT_FILE} here or above; run `ezpz init` at the top of your project, "
            "or for a plain image run `ezpz image build VENDOR`"
        )
    try:
        return project_from_config(root, read_toml(root / PROJECT_FILE))
    except EzpzError as error:
        raise EzpzError(
            f"{root / PROJECT_FILE}: {str(error).removeprefix(f'{PROJECT_FILE} ')}"
        ) from None


def read_listed_dependencies(
    root: Path, data: Mapping[str, Any], python: str
) -> ListedDependencies:
    needs, files = ListedDependencies(), data.get("requirements", [])
    for file in (root / name for name in ([files] if isinstance(files, str) else files)):
        if file.suffix.lower() in (".yml", ".yaml"):
            from ezpz.project.conda import read_conda_environment  # PyYAML is slow to import.

            read_conda_environment(file, root, needs)
        elif file.suffix.lower() == ".toml" and file.name != dependencies.PYPROJECT_FILE:
            needs.pylocks.append(file)
            for name, one in read_tool_lock(read_toml(file), file, python).items():
                if one.place in (".", "./"):
                    continue
                if one.place:
                    needs.packages.append(
                        one.place if one.place[0] in "./" else f"{name} @ {one.place}"
                    )
                else:
                    needs.packages.append(f"{name}=={one.version}")
        elif file.name == dependencies.PYPROJECT_FILE:
            raise EzpzError(f"requirements cannot be {file.name}; write pyproject = true")
        else:
            read_requirements_file(file, root, needs)
    if data.get("pyproject") or data.keys() & {"extras", "groups"}:
        needs.own_mentions.append(data.get("extras", []))
        if not dependencies.is_python_package(root):
            raise EzpzError(
                f"no {dependencies.PYPROJECT_FILE}, setup.py or setup.cfg here describes a package; "
                "remove `pyproject`, `extras` and `groups`, and list the packages"
            )
    return needs


def project_from_config(root: Path, data: Mapping[str, Any]) -> Project:
    for key, value in data.items():
        _check_key(key, value)
    if (vendor := data.get("vendor", "missing")) not in known_vendors():
        raise EzpzError(f"vendor is {vendor}; choose {', '.join(known_vendors())}")
    if vendor != "cuda" and data.get("nvcc"):
        raise EzpzError(f"nvcc is for the vendor cuda, not {vendor}; remove that line")
    for line in (*data.get("packages", ()), *data.get("compile", ())):
        try:
            parse_requirement(line)
        except ValueError:
            check_requirement(line, locate_in_file(root / PROJECT_FILE, line))
    name = data.get("name", sanitize_image_name(root.name))
    if name == "ezpz":
        raise EzpzError('the name ezpz is for the plain images; add name = "NAME"')
    base = data.get("base")
    python = _python_to_lock(data.get("python"), base, vendor)
    needs = read_listed_dependencies(root, data, python)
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
        tool=dependencies.detect_packaging_tool(root) if needs.own_mentions else None,
        own_lock=dependencies.find_tool_lock(root) if needs.own_mentions else None,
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


def sanitize_image_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII).lstrip("_.-")[:100] or "project"
