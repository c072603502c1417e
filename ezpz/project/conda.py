"""Reads conda's `environment.yml`, and translates its packages into those of PyPI and Debian."""

import re
from pathlib import Path
from typing import Any

import yaml

from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.common.text import read_yaml_nodes
from ezpz.project.dependencies import ListedDependencies, check_requirement, parse_requirement_lines

_SPEC = re.compile(r"(?:(?P<channel>\S{1,300}?)::)?(?P<name>\w[\w.-]*+)\s*+(?P<rest>.*)")
_CLAUSE = re.compile(r"(?P<sign>[<>!=~]{0,2})(?P<number>\d[\w.*+!]*+|\*)")
_BUILD = re.compile(r"(?<=[\w*])[= ](?P<build>[\w.*+]++)$")
_PYPI_NAMES = {
    "pytorch": "torch",
    "pytorch-cpu": "torch",
    "pytorch-gpu": "torch",
    "torchtriton": "triton",
    "pyg": "torch-geometric",
    "pytorch_geometric": "torch-geometric",
    "matplotlib-base": "matplotlib",
    "seaborn-base": "seaborn",
    "dask-core": "dask",
    "opencv": "opencv-python-headless",
    "py-opencv": "opencv-python-headless",
    "pytables": "tables",
    "msgpack-python": "msgpack",
    "python-graphviz": "graphviz",
    "python-tzdata": "tzdata",
    "python-xxhash": "xxhash",
    "python-lmdb": "lmdb",
    "python-fastjsonschema": "fastjsonschema",
    "brotli-python": "brotli",
    "py-xgboost": "xgboost",
    "pysoundfile": "soundfile",
    "ruamel_yaml": "ruamel.yaml",
    "faiss": "faiss-cpu",
    "pyqt": "pyqt5",
}
_DEBIAN_NAMES = {
    **{name: name for name in ("ffmpeg", "git", "git-lfs", "make", "sox", "graphviz", "wget")},
    **{name: name for name in ("curl", "unzip", "swig", "pkg-config", "nodejs", "pandoc")},
    "libsndfile": "libsndfile1",
    "libaio": "libaio-dev",
}
_PUBLIC_CHANNELS = (
    *("conda-forge", "defaults", "main", "free", "anaconda", "pytorch", "pytorch-nightly"),
    *("nvidia", "pyg", "huggingface", "xformers"),
)
# The image or the wheels bring these. On PyPI, many of the names belong to unrelated packages.
_NOT_PYTHON = re.compile(
    r"_.*|lib(?!rosa|cst|clang$|sass|pysal|tmux|igl|lzfse).*|.*_linux-(64|aarch64)|(py)?torch-(cuda|mutex)"
    r"|cpuonly|cuda(?!-python|-bindings|-core)(toolkit)?(-.*)?|cudnn|nccl|magma.*|nvcc|rocm.*|hip(?!lot|py).*"
    r"|(no)?mkl.*|intel-openmp|llvm-openmp|tbb.*|(open)?blas.*|lapack|numpy-base|python_abi|cpython"
    r"|g(cc|xx|fortran)|(c-|cxx-|fortran-)?compilers?|binutils|mpi|mpich|openmpi|hdf5|conda|mamba"
    r"|ca-certificates|openssl|readline|ncurses|sqlite|tk|tzdata|xz.*|zlib.*|zstd|bzip2|lz4-c|yaml"
    r"|expat|icu|jpeg|freetype|gmp|mpfr|mpc|lcms2|lerc|openjpeg|giflib|xorg-.*|pip"
    r"|gnutls|lame|nettle|openh264|x26[45]|pcre2?|krb5|keyutils|c-ares|fontconfig|glib|dbus|zeromq"
)
# These are Python packages, though their conda builds are named like those of C libraries.
_COMPILED_PYTHON = ("sentencepiece", "ninja", "cmake", "ruff", "uv", "xgboost", "lightgbm")
_PYTHON_BUILD = re.compile(r"(^|[_*])(np\d+)?py|.*py3|pypi_0|\*")


def read_conda_environment(file: Path, found: ListedDependencies) -> None:
    """Add the packages of a conda environment file to `found`, under their PyPI or Debian names."""
    sections = _entries(read_yaml_nodes(file))
    if not isinstance(sections.get("dependencies"), yaml.SequenceNode):
        raise EzpzError(f"{file.name} has no list of dependencies; name a conda environment file")
    if isinstance(sections.get("name"), yaml.ScalarNode):
        found.name = sections["name"].value
    channels = sections.get("channels")
    for node in channels.value if isinstance(channels, yaml.SequenceNode) else ():
        if re.match(r"\w+://|[./~]", str(node.value)) and not _is_public(str(node.value)):
            found.refusals.append(
                f"{file.name}, line {node.start_mark.line + 1}: PyPI's packages may not be those "
                "of this channel; remove it, and list its packages by their URLs under `pip:`"
            )
    left_out: list[str] = []
    guesses: list[str] = []
    for node in sections["dependencies"].value:
        for key, value in _entries(node).items():
            location = f"{file.name}, line {value.start_mark.line + 1}"
            items = value.value if isinstance(value, yaml.SequenceNode) else [value]
            is_flat = all(isinstance(item, yaml.ScalarNode) for item in items)
            if not is_flat or not re.fullmatch(r"|pip|sel\(\w+\)", key):
                remedy = "write `- NAME=VERSION`, or `- pip:`"
                raise EzpzError(f"{location}: this is no package; {remedy}")
            if key == "pip":
                lines = [(item.start_mark.line + 1, item.value) for item in items]
                parse_requirement_lines(lines, file, found)
            elif key in ("", "sel(linux)", "sel(unix)"):
                for item in items:
                    _add_package(item.value, location, found, guesses, left_out)
    if guesses:
        names = list_briefly(guesses, 30)
        found.notes.append(f"{file.name}: taken from PyPI under conda's names: {names}")
    if known := [name for name in left_out if name != "pip" and _NOT_PYTHON.fullmatch(name)]:
        found.notes.append(
            f"{file.name}: left out {list_briefly(known, 12)}, which the image or the wheels "
            "bring; `system` in ezpz.toml adds Debian's packages"
        )
    if guessed := [name for name in left_out if not _NOT_PYTHON.fullmatch(name)]:
        found.notes.append(
            f"{file.name}: left out {', '.join(guessed)}, whose builds are not for Python; "
            "`ezpz add PACKAGE` adds one from PyPI"
        )


def _entries(node: Any) -> dict[str, Any]:
    """Return a YAML mapping's nodes by their keys. Any other node gets the key ""."""
    is_mapping = isinstance(node, yaml.MappingNode)
    return {str(key.value): value for key, value in node.value} if is_mapping else {"": node}


def _add_package(
    text: str, location: str, found: ListedDependencies, guesses: list[str], left_out: list[str]
) -> None:
    """Add one conda package. `guesses` gets its name if PyPI's namesake is taken for it."""
    if not text.strip():
        return
    spec = _SPEC.fullmatch(text.strip())
    # conda allows spaces around signs, and then a space or `=` comes before the build.
    rest = re.sub(r" ?([,|]) ?|([<>=~]) ", r"\1\2", " ".join(spec["rest"].split())) if spec else ""
    build = _BUILD.search(rest)
    options = [part.split(",") for part in (rest[: build.start()] if build else rest).split("|")]
    if not spec or (rest and not all(_CLAUSE.fullmatch(one) for part in options for one in part)):
        remedy = "write NAME, NAME=1.2 or NAME>=1.2,<2"
        raise EzpzError(f"{location}: cannot read {text[:80]!r}; {remedy}")
    name = spec["name"].lower()
    versions = _any_of([_specifier(part) for part in options], f"{location}: {name}", found.notes)
    if name == "python":
        found.python = check_requirement(name + versions, location).removeprefix(name)
    elif name in _DEBIAN_NAMES:
        found.system.append(_DEBIAN_NAMES[name])
    elif name in _PYPI_NAMES or name in _COMPILED_PYTHON:
        found.packages.append(check_requirement(_PYPI_NAMES.get(name, name) + versions, location))
    elif _NOT_PYTHON.fullmatch(name) or (build and not _PYTHON_BUILD.match(build["build"])):
        left_out.append(name)
    else:
        if spec["channel"] and not _is_public(spec["channel"]):
            found.refusals.append(
                f"{location}: PyPI's {name} may not be that of its channel; move it under `pip:` "
                "if it is, or list it under `system` in ezpz.toml if it is a program"
            )
        found.packages.append(check_requirement(name + versions, location))
        guesses.append(name)


def _is_public(channel: str) -> bool:
    """Whether a channel packages PyPI's projects under their names. A mirror ends in its name."""
    return not {*channel.split("/")}.isdisjoint(_PUBLIC_CHANNELS)


def _any_of(options: list[str], what: str, notes: list[str]) -> str:
    """Return one specifier for conda's `A|B`. pip has no "or", but it can leave out the gaps."""
    if len(options) == 1 or "" in options:
        return min(options)
    matches = [re.fullmatch(r"==((?:\d+\.)*)(\d{1,4})(\.\*|)", option) for option in options]
    parts = [match.groups() for match in matches if match]
    if len(parts) < len(options) or len({(start, end) for start, _, end in parts}) > 1:
        notes.append(f"{what} has several ranges, of which the last is taken, {options[-1]}")
        return options[-1]
    (start, _, end), numbers = parts[0], {int(number) for _, number, _ in parts}
    first, last = min(numbers), max(numbers)
    limits = [f">={start}{first}", f"<{start}{last + 1}" if end else f"<={start}{last}"]
    return ",".join(limits + [f"!={start}{n}{end}" for n in range(first, last) if n not in numbers])


def _specifier(versions: list[str]) -> str:
    """Translate conda's version clauses for pip. To conda, `=1.2` is any 1.2.x."""
    clauses = []
    for sign, number in (one.groups() for one in map(_CLAUSE.fullmatch, versions) if one):
        plain, pip_sign = number.rstrip(".*"), "==" if sign in ("", "=") else sign
        is_prefix = number != plain or (sign in ("", "=") and re.fullmatch(r"\d+(\.\d+)?", plain))
        if plain:
            wildcard = ".*" if is_prefix and pip_sign in ("==", "!=") else ""
            clauses.append(pip_sign + plain + wildcard)
    return ",".join(clauses)
