"""The `[build]` table of `ezpz.toml`: what a package's build from source is given."""

import json
import os
import re
import shlex
import string
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from ezpz.cluster.secrecy import hide_text, known_secrets
from ezpz.cluster.secret_names import holds_secret, users_verdict
from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.images.pins import canonical

# ezpz sets these in every build that needs them, so a value may build on them.
_EXPANDED = ("PATH", "PYTHONPATH", "CUDA_HOME")


class BuildSettings(NamedTuple):
    env: Mapping[str, str] = {}
    config_settings: Mapping[str, list[str]] = {}
    """For the build backend, as pip's --config-settings."""
    requires: tuple[str, ...] = ()
    """Build tools that the package needs and does not declare."""

    def over(self, other: "BuildSettings") -> "BuildSettings":
        """Return the two joined. Where they differ, these win."""
        return BuildSettings(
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
    common: BuildSettings = BuildSettings()
    packages: Mapping[str, BuildSettings] = {}
    """By their names in the lock."""

    def settings_for(self, name: str) -> BuildSettings:
        return self.packages.get(name, BuildSettings()).over(self.common)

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
    common = {k: v for k, v in table.items() if k in BuildSettings._fields}
    packages = {}
    for name, own in table.items():
        if name in common:
            continue
        if not isinstance(own, dict) or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
            raise _unknown_key("build", name)
        if canonical(name) in packages:
            raise EzpzError(f"[build] has two tables for {canonical(name)}; join them")
        packages[canonical(name)] = read_settings(own, f"build.{name}")
    return BuildTable(read_settings(common, "build"), packages)


def _unknown_key(title: str, key: str) -> EzpzError:
    remedy = did_you_mean(key, BuildSettings._fields)
    if re.fullmatch(r"[A-Z][A-Z0-9_]*", key):
        remedy = f'write a variable as env = {{ {key} = "value" }}'
    return EzpzError(f"unknown key {key} in [{title}]; {remedy}")


def read_settings(table: Mapping[str, Any], title: str) -> BuildSettings:
    for key, value in table.items():
        if key not in BuildSettings._fields:
            raise _unknown_key(title, key)
        if key != "requires" and not isinstance(value, dict):
            raise EzpzError(f'{title}.{key} is no table; write {key} = {{ NAME = "value" }}')
    settings = BuildSettings(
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


def _refuse_secrets(title: str, settings: BuildSettings) -> None:
    values = [*settings.env.items()]
    values += [(name, item) for name, items in settings.config_settings.items() for item in items]
    known = known_secrets(os.environ) if values else []
    for name, value in values:
        is_secret = holds_secret(name, value) or hide_text(value, known) != value
        if is_secret and users_verdict(name) is not False:
            raise EzpzError(
                f"{name} in [{title}] holds a secret, which would be kept in the lock and the "
                "image; remove it, or if it is none, list its name under not_secrets"
            )
