"""The keys of `ezpz.toml`, and those of them that a launch uses."""

import os
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.cluster.secret_names import NAME_FORM
from ezpz.common.errors import EzpzError, did_you_mean
from ezpz.images.build_settings import read_build_table
from ezpz.images.checkout import FILE
from ezpz.images.recipe import TORCH_VERSION

_TEXTS = ("name", "vendor", "torch", "python", "base")
_LISTS = (
    *("packages", "compile", "system", "extras", "bind", "cuda_architectures", "freeze_also"),
    *("secrets", "not_secrets", "groups"),
)
_FLAGS = ("pyproject", "nvcc")
_FORMS = {
    **dict.fromkeys(("secrets", "not_secrets"), (NAME_FORM, 'names, as "DB_LOGIN" or "--pin"')),
    "name": (r"[A-Za-z0-9][\w.-]{0,99}", "letters, digits and _.-"),
    "torch": (TORCH_VERSION, 'a whole version, as "2.13.0"'),
    "python": (r"3\.(1[1-9]|[2-9]\d)", '3.11 or newer, as "3.12"'),
    "system": (r"[a-z0-9][a-z0-9+.-]+(=[\w.:~+-]+)?", 'Debian\'s names, as "git"'),
    "packages": (r"[^-\s][^\r\n]*", 'requirements, as "einops>=0.8", or paths, as "./x.whl"'),
    "compile": (r"[^-\s][^\r\n]*", 'requirements, as "flash-attn==2.8.3", or paths, as "./ops"'),
    "cuda_architectures": (r"\d+\.\d[af]?(\+PTX)?", 'versions, as "8.0" or "9.0+PTX"'),
}


def check(key: str, value: Any) -> None:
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


class LaunchSettings(NamedTuple):
    binds: list[str]
    variables: dict[str, str]
    notes: list[str]


def launch_settings(root: Path, data: Mapping[str, Any], env: Mapping[str, str]) -> LaunchSettings:
    """One file serves several machines, so what names something absent here is skipped."""
    settings = LaunchSettings([], {}, [])

    def expand(text: str, what: str) -> str | None:
        template = string.Template(text)
        if unset := [name for name in template.get_identifiers() if name not in env]:
            settings.notes.append(f"{FILE}'s {what} is skipped, since ${unset[0]} is not set here")
            return None
        return os.path.expanduser(template.safe_substitute(env))  # noqa: PTH111 (any text)

    for key in data.keys() & {"bind", "env"}:
        try:
            check(key, data[key])
        except EzpzError as error:
            raise EzpzError(f"{root / FILE}: {error}") from None
    for text in data.get("bind", ()):
        if (bind := expand(text, f"bind {text}")) is not None:
            source, colon, rest = bind.partition(":")
            if (root / source).exists():
                settings.binds.append(f"{root / source}{colon}{rest}")
            else:
                settings.notes.append(f"{FILE}'s bind {source} is skipped, since it is not here")
    for name, text in data.get("env", {}).items():
        if (value := expand(str(text), name)) is not None:
            settings.variables[name] = value
    return settings
