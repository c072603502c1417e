"""Reads and checks `ezpz.toml`, with the files that it names, into a `Project`.

Every launch does this, even in someone else's archive, so nothing here runs a program.
"""

import contextlib
import os
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from ezpz.common import secrets
from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.common.text import get_nested, locate_in_file, read_toml
from ezpz.images import recipe
from ezpz.images.recipe import SourceBuildSettings, normalize_package_name
from ezpz.project import dependencies as deps
from ezpz.project.code import PROJECT_FILE, find_project_root
from ezpz.project.tool_locks import read_tool_lock

_TEXT_KEYS = ("name", "vendor", "torch", "python", "base")
_LIST_KEYS = (
    *("packages", "compile", "system", "extras", "bind", "cuda_architectures", "freeze_also"),
    *("secrets", "not_secrets", "groups"),
)
_FLAG_KEYS = ("pyproject", "nvcc")
_SECRET_NAMES = (secrets.SECRET_NAME_PATTERN, 'names, as "DB_LOGIN" or "--pin"')
# The pattern that each key's values must match, and how an error describes it.
_FORMS = {
    "secrets": _SECRET_NAMES,
    "not_secrets": _SECRET_NAMES,
    "name": (r"[A-Za-z0-9][\w.-]{0,99}", "letters, digits and _.-"),
    "torch": (recipe.TORCH_VERSION, 'a whole version, as "2.13.0"'),
    "python": (r"3\.(1[1-9]|[2-9]\d)", '3.11 or newer, as "3.12"'),
    "system": (r"[a-z0-9][a-z0-9+.-]+(=[\w.:~+-]+)?", 'Debian\'s names, as "git"'),
    "packages": (r"[^-\s][^\r\n]*", 'requirements, as "einops>=0.8", or paths, as "./x.whl"'),
    "compile": (r"[^-\s][^\r\n]*", 'requirements, as "flash-attn==2.8.3", or paths, as "./ops"'),
    "cuda_architectures": (r"\d+\.\d[af]?(\+PTX)?", 'versions, as "8.0" or "9.0+PTX"'),
}
_UV_BUILD_KEYS = {
    "extra-build-variables": "env",
    "config-settings-package": "config_settings",
    "extra-build-dependencies": "requires",
}


class BuildTable(NamedTuple):
    """The `[build]` table of ezpz.toml: settings for all source builds, and for single packages."""

    common: SourceBuildSettings = SourceBuildSettings()
    packages: Mapping[str, SourceBuildSettings] = {}  # By their names in the lock.

    def settings_for(self, name: str) -> SourceBuildSettings:
        """Return one package's build settings, merged over those for all packages."""
        return self.packages.get(name, SourceBuildSettings()).merged_over(self.common)

    def lock_lines(self) -> list[str]:
        """Return the lines that record this table in ezpz.lock. An empty table has none."""
        tables = {"build": self.common} if any(self.common) else {}
        tables |= {f"build.{name}": self.packages[name] for name in sorted(self.packages)}
        return [f"# [{title}] {settings.as_json()}" for title, settings in tables.items()]


@dataclass(frozen=True)
class Project:
    """A user's project, as its ezpz.toml describes it. Most fields are keys of that file."""

    root: Path
    name: str
    vendor: str
    listed: deps.ListedDependencies  # What the files under `requirements` ask for.
    torch: str | None = None
    python: str | None = None
    base: str | None = None
    system: Sequence[str] = ()
    compile: Sequence[str] = ()
    build: BuildTable = BuildTable()  # noqa: RUF009 (immutable)
    cuda_architectures: Sequence[str] = ()
    freeze_also: Sequence[str] = ()
    nvcc: bool = False
    groups: Sequence[str] | None = None  # None stands for those that the tool installs by default.
    toml_packages: Sequence[str] = ()  # Those that ezpz.toml lists itself.
    tool: str | None = None  # uv, poetry, pdm or pip, if the project's own requirements count.
    tool_lock: Path | None = None
    lock_override: Path | None = None  # A lock to use in place of the one in `root`.

    @property
    def packages(self) -> list[str]:
        """The requirements in ezpz.toml and the files it names, but not those of pyproject.toml."""
        return [*self.toml_packages, *self.listed.packages]

    @property
    def lock(self) -> Path:
        """The path of the project's ezpz.lock."""
        return self.lock_override or self.root / "ezpz.lock"

    @property
    def tag(self) -> str:
        """The name of the project's image, such as `paper:cuda`."""
        return f"{self.name}:{self.vendor}"

    @property
    def python_to_lock(self) -> str:
        """The Python version, such as 3.11, for which the project's packages are resolved."""
        return _python_to_lock(self.python, self.base, self.vendor)

    @property
    def extras(self) -> list[str]:
        """The project's own extras to install, from ezpz.toml and from lines such as `-e .[a]`."""
        return sorted({extra for extras in self.listed.self_references for extra in extras})


def _python_to_lock(python: str | None, base: str | None, vendor: str) -> str:
    return python or recipe.python_of_base_image(base or "") or recipe.load_recipe(vendor).python


def find_project(env: Mapping[str, str] = os.environ) -> Project:
    """Read the ezpz.toml in or above the current folder, or raise if there is none."""
    if not (root := find_project_root(Path.cwd())):
        raise EzpzError(
            f"there is no {PROJECT_FILE} here or above; run `ezpz init` at the top of your "
            "project, or for a plain image run `ezpz image build VENDOR`"
        )
    try:
        return project_from_config(root, read_toml(root / PROJECT_FILE), env)
    except EzpzError as error:
        cause = str(error).removeprefix(f"{PROJECT_FILE} ")
        raise EzpzError(f"{root / PROJECT_FILE}: {cause}") from None


def project_from_config(root: Path, config: Mapping[str, Any], env: Mapping[str, str]) -> Project:
    """Check the parsed content of an ezpz.toml, and return the project that it describes."""
    for key, value in config.items():
        _check_key(key, value)
    build = read_build_table(config.get("build", {}), env)
    vendor, base = config.get("vendor", "missing"), config.get("base")
    if vendor not in recipe.known_vendors():
        raise EzpzError(f"vendor is {vendor}; choose {', '.join(recipe.known_vendors())}")
    if vendor != "cuda" and config.get("nvcc"):
        raise EzpzError(f"nvcc is for the vendor cuda, not {vendor}; remove that line")
    for line in (*config.get("packages", ()), *config.get("compile", ())):
        try:
            deps.parse_requirement(line)
        except ValueError:
            deps.check_requirement(line, locate_in_file(root / PROJECT_FILE, line))
    name = config.get("name", sanitize_image_name(root.name))
    if name == "ezpz":
        raise EzpzError('the name ezpz is for the plain images; add name = "NAME"')
    python = _python_to_lock(config.get("python"), base, vendor)
    listed = read_listed_dependencies(root, config, python)
    as_written = ("torch", "python", "compile", "cuda_architectures", "freeze_also", "nvcc")
    return Project(
        root,
        name,
        vendor,
        base=str(root / base) if base and (root / base).is_file() else base,
        system=sorted([*config.get("system", ()), *set(listed.system)]),
        build=build,
        # `-e .` in a requirements file is pip's, which installs no dependency groups.
        groups=config.get("groups", None if config.get("pyproject") or "extras" in config else ()),
        toml_packages=config.get("packages", ()),
        listed=listed,
        tool=deps.detect_packaging_tool(root) if listed.self_references else None,
        tool_lock=deps.find_packaging_tool_lock(root) if listed.self_references else None,
        **{key: config[key] for key in as_written if key in config},
    )


def sanitize_image_name(text: str) -> str:
    """Turn any text, such as a folder's name, into a valid name for an image."""
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII).lstrip("_.-")[:100] or "project"


def read_listed_dependencies(
    root: Path, config: Mapping[str, Any], python: str
) -> deps.ListedDependencies:
    """Read the requirements files, conda files and pylock.toml files that ezpz.toml names."""
    found, names = deps.ListedDependencies(root), config.get("requirements", [])
    for file in (root / name for name in ([names] if isinstance(names, str) else names)):
        if file.name == deps.PYPROJECT_FILE:
            raise EzpzError(f"requirements cannot be {file.name}; write pyproject = true")
        if file.suffix.lower() in (".yml", ".yaml"):
            from ezpz.project.conda import read_conda_environment  # PyYAML is slow to import.

            read_conda_environment(file, found)
        elif file.suffix.lower() == ".toml":
            found.pylocks.append(file)
            for name, entry in read_tool_lock(read_toml(file), file, python).items():
                if not entry.url:
                    found.packages.append(f"{name}=={entry.version}")
                elif entry.url not in (".", "./"):
                    is_path = entry.url.startswith((".", "/"))
                    found.packages.append(entry.url if is_path else f"{name} @ {entry.url}")
        else:
            deps.read_requirements_file(file, found)
    if config.get("pyproject") or config.keys() & {"extras", "groups"}:
        found.self_references.append(config.get("extras", []))
        if not deps.is_python_package(root):
            raise EzpzError(
                "no pyproject.toml, setup.py or setup.cfg here describes a package; "
                "remove `pyproject`, `extras` and `groups`, and list the packages"
            )
    return found


def _check_key(key: str, value: Any) -> None:
    known = (*_TEXT_KEYS, *_LIST_KEYS, *_FLAG_KEYS, "requirements", "env", "build")
    if key not in known:
        raise EzpzError(f"unknown key {key}; {did_you_mean(key, known)}")
    if key in _FLAG_KEYS:
        if not isinstance(value, bool):
            raise EzpzError(f"{key} cannot be {value!r}; write true or false")
    elif key == "env":
        if not isinstance(value, dict):
            raise EzpzError('env is no table; write env = { NAME = "value" }')
        for name, item in value.items():
            _check_variable("env", name, type(item) in (str, int))
    elif key != "build":
        items = value if isinstance(value, list) else [value]
        is_misshapen = key != "requirements" and isinstance(value, list) != (key in _LIST_KEYS)
        if is_misshapen or not all(isinstance(item, str) for item in items):
            kind = 'a list of texts, as ["a", "b"]' if key in _LIST_KEYS else "text in quotes"
            raise EzpzError(f"{key} cannot be {value!r}; write {kind}")
        pattern, form = _FORMS.get(key, (".+", "some text"))
        for item in items:
            if not re.fullmatch(pattern, item, re.ASCII):
                raise EzpzError(f"{key} cannot hold {item!r}; write {form}")


def _check_variable(table: str, name: str, has_valid_value: bool) -> None:
    if not (has_valid_value and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise EzpzError(f'{table} cannot hold {name}; write NAME = "value", with quotes')


# The keys that a launch uses.


class ProjectBindsAndEnv(NamedTuple):
    """The bind mounts and variables that ezpz.toml adds to a launch, and notes on those skipped."""

    binds: list[str]
    variables: dict[str, str]
    notes: list[str]


def project_binds_and_env(
    root: Path, config: Mapping[str, Any], env: Mapping[str, str]
) -> ProjectBindsAndEnv:
    """Return ezpz.toml's bind mounts and variables, except those with a missing path or `$VAR`."""
    settings = ProjectBindsAndEnv([], {}, [])

    def skip(what: str, why: str) -> None:
        settings.notes.append(f"{PROJECT_FILE}'s {what} is skipped, since {why}")

    def expand(text: str, what: str) -> str | None:
        template = string.Template(text)
        if unset := [name for name in template.get_identifiers() if name not in env]:
            skip(what, f"${unset[0]} is not set here")
            return None
        return os.path.expanduser(template.safe_substitute(env))  # noqa: PTH111 (any text)

    for key in config.keys() & {"bind", "env"}:
        try:
            _check_key(key, config[key])
        except EzpzError as error:
            raise EzpzError(f"{root / PROJECT_FILE}: {error}") from None
    for text in config.get("bind", ()):
        if (bind := expand(text, f"bind {text}")) is not None:
            source, colon, rest = bind.partition(":")
            if (root / source).exists():
                settings.binds.append(f"{root / source}{colon}{rest}")
            else:
                skip(f"bind {source}", "it is not here")
    for name, text in config.get("env", {}).items():
        if (value := expand(str(text), name)) is not None:
            settings.variables[name] = value
    return settings


# The settings of source builds. No error shows a value, since it may be a secret.


def read_build_table(table: Any, env: Mapping[str, str]) -> BuildTable:
    """Read ezpz.toml's `[build]` table. Raise if it is invalid or holds a secret from `env`."""
    if not isinstance(table, dict):
        raise EzpzError('build is no table; write [build.PACKAGE], then env = { NAME = "value" }')
    common, packages = {}, {}
    for key, value in table.items():
        name = normalize_package_name(key)
        if key in SourceBuildSettings._fields:
            common[key] = value
        elif not isinstance(value, dict) or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", key, re.ASCII):
            raise _unknown_build_key("build", key)
        elif name in packages:
            raise EzpzError(f"[build] has two tables for {name}; join them")
        else:
            packages[name] = _read_build_settings(value, f"build.{key}", env)
    return BuildTable(_read_build_settings(common, "build", env), packages)


def read_uv_build_settings(root: Path, env: Mapping[str, str]) -> tuple[BuildTable, list[str]]:
    """Return a project's `[tool.uv]` settings for source builds, and its `no-binary-package`.

    Unlike in ezpz.toml, a package with settings may still come as a wheel.
    """
    top = deps.find_uv_workspace(root) or root
    settings: dict[str, Any] = {}
    for file, keys in ((top / "pyproject.toml", ("tool", "uv")), (top / "uv.toml", ())):
        table = get_nested(read_toml(file), *keys) if file.is_file() else None
        settings |= table if isinstance(table, dict) else {}
    packages: dict[str, dict[str, Any]] = {}
    try:
        for uv_key, key in _UV_BUILD_KEYS.items():
            for name, value in settings.get(uv_key, {}).items():
                if key == "env":  # uv expands nothing.
                    value = {variable: text.replace("$", "$$") for variable, text in value.items()}
                elif key == "requires":  # For match-runtime, a build sees the image's own version.
                    tools = [{"requirement": one} if isinstance(one, str) else one for one in value]
                    value = [one["requirement"] for one in tools if not one.get("match-runtime")]
                packages.setdefault(normalize_package_name(name), {})[key] = value
        common = {"config_settings": settings.get("config-settings", {})}
        build = BuildTable(
            _read_build_settings(common, "tool.uv", env),
            {name: _read_build_settings(own, "tool.uv", env) for name, own in packages.items()},
        )
        return build, sorted(map(normalize_package_name, settings.get("no-binary-package", ())))
    except (AttributeError, KeyError, TypeError):
        cause = f"uv's build settings in {top} are misshapen"
        raise EzpzError(f"{cause}; `uv lock` says which") from None


def _unknown_build_key(title: str, key: str) -> EzpzError:
    remedy = did_you_mean(key, SourceBuildSettings._fields)
    if re.fullmatch(r"[A-Z][A-Z0-9_]*", key):
        remedy = f'write a variable as env = {{ {key} = "value" }}'
    return EzpzError(f"unknown key {key} in [{title}]; {remedy}")


def _read_build_settings(
    table: Mapping[str, Any], title: str, env: Mapping[str, str]
) -> SourceBuildSettings:
    for key, value in table.items():
        if key not in SourceBuildSettings._fields:
            raise _unknown_build_key(title, key)
        if key != "requires" and not isinstance(value, dict):
            raise EzpzError(f'{title}.{key} is no table; write {key} = {{ NAME = "value" }}')
    variables = {k: _build_variable(title, k, v) for k, v in sorted(table.get("env", {}).items())}
    config = dict(sorted(_config_settings(title, table.get("config_settings", {}))))
    requires = _build_requirements(title, table.get("requires", []))
    values = [*variables.items(), *((key, item) for key in config for item in config[key])]
    known = secrets.collect_secret_values(env) if values else []
    for name, value in values:
        is_secret = secrets.holds_secret(name, value) or secrets.redact_text(value, known) != value
        if is_secret and secrets.is_declared_secret(name) is not False:
            raise EzpzError(
                f"{name} in [{title}] holds a secret, which would be kept in the lock and the "
                "image; remove it, or if it is none, list its name under not_secrets"
            )
    return SourceBuildSettings(variables, config, requires)


def _build_variable(title: str, name: str, value: Any) -> str:
    _check_variable(f"{title}.env", name, type(value) in (str, int) and "\0" not in str(value))
    if {*string.Template(str(value)).get_identifiers()} - {*recipe.BUILD_VARIABLES}:
        raise EzpzError(
            f"{name} in {title}.env refers to a variable, and a build has none of your shell's; "
            "write the value itself, or $$ for a dollar sign"
        )
    return str(value)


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


def _build_requirements(title: str, lines: Any) -> tuple[str, ...]:
    with contextlib.suppress(InvalidRequirement, TypeError):
        if isinstance(lines, list) and not any(Requirement(line).url for line in lines):
            return tuple(sorted(lines))
    raise EzpzError(f'{title}.requires is no list of packages; write it as ["ninja", "cython<3"]')
