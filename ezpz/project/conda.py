"""conda's `environment.yml`, turned into packages of PyPI and Debian."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.common.text import read_yaml_nodes
from ezpz.project.dependencies import ListedDependencies, add_requirement_lines, check_requirement

_SPEC = re.compile(r"(?:(?P<channel>\S{1,300}?)::)?(?P<name>\w[\w.-]*+)\s*+(?P<rest>.*)")
_CLAUSE = re.compile(r"(?P<sign>[<>!=~]{0,2})(?P<number>\d[\w.*+!]*+|\*)")
_BUILD = re.compile(r"(?<=[\w*])[= ](?P<build>[\w.*+]++)$")
_ON_PYPI = {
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
_IN_DEBIAN = {
    **{name: name for name in ("ffmpeg", "git", "git-lfs", "make", "sox", "graphviz", "wget")},
    **{name: name for name in ("curl", "unzip", "swig", "pkg-config", "nodejs", "pandoc")},
    "libsndfile": "libsndfile1",
    "libaio": "libaio-dev",
}
_PUBLIC_CHANNELS = (
    *("conda-forge", "defaults", "main", "free", "anaconda", "pytorch", "pytorch-nightly"),
    *("nvidia", "pyg", "huggingface", "xformers"),
)
# The image has its own, or wheels bring them. On PyPI many of these names are strangers'.
_NOT_PYTHONS = re.compile(
    r"_.*|lib(?!rosa|cst|clang$|sass|pysal|tmux|igl|lzfse).*|.*_linux-(64|aarch64)|(py)?torch-(cuda|mutex)"
    r"|cpuonly|cuda(?!-python|-bindings|-core)(toolkit)?(-.*)?|cudnn|nccl|magma.*|nvcc|rocm.*|hip(?!lot|py).*"
    r"|(no)?mkl.*|intel-openmp|llvm-openmp|tbb.*|(open)?blas.*|lapack|numpy-base|python_abi|cpython"
    r"|g(cc|xx|fortran)|(c-|cxx-|fortran-)?compilers?|binutils|mpi|mpich|openmpi|hdf5|conda|mamba"
    r"|ca-certificates|openssl|readline|ncurses|sqlite|tk|tzdata|xz.*|zlib.*|zstd|bzip2|lz4-c|yaml"
    r"|expat|icu|jpeg|freetype|gmp|mpfr|mpc|lcms2|lerc|openjpeg|giflib|xorg-.*|pip"
    r"|gnutls|lame|nettle|openh264|x26[45]|pcre2?|krb5|keyutils|c-ares|fontconfig|glib|dbus|zeromq"
)
# Their builds in conda are named like those of C libraries.
_COMPILED_PYTHONS = ("sentencepiece", "ninja", "cmake", "ruff", "uv", "xgboost", "lightgbm")
_PYTHON_BUILD = re.compile(r"(^|[_*])(np\d+)?py|.*py3|pypi_0|\*")


def read_conda_environment(file: Path, root: Path, needs: ListedDependencies) -> None:
    top = read_yaml_nodes(file)
    sections = dict(_pairs(top))
    if not isinstance(sections.get("dependencies"), yaml.SequenceNode):
        raise EzpzError(f"{file.name} has no list of dependencies; name a conda environment file")
    if isinstance(sections.get("name"), yaml.ScalarNode):
        needs.name = sections["name"].value
    channels = sections.get("channels")
    for node in channels.value if isinstance(channels, yaml.SequenceNode) else ():
        if re.match(r"\w+://|[./~]", str(node.value)) and not _is_public(str(node.value)):
            needs.refusals.append(
                f"{file.name}, line {node.start_mark.line + 1}: PyPI's packages may not be those "
                "of this channel; remove it, and list its packages by their URLs under `pip:`"
            )
    left_out: list[str] = []
    guesses: list[str] = []
    for node in sections["dependencies"].value:
        entries = dict(_pairs(node)) if isinstance(node, yaml.MappingNode) else {"": node}
        for key, value in entries.items():
            place = f"{file.name}, line {value.start_mark.line + 1}"
            items = value.value if isinstance(value, yaml.SequenceNode) else [value]
            is_flat = all(isinstance(item, yaml.ScalarNode) for item in items)
            if not is_flat or not re.fullmatch(r"|pip|sel\(\w+\)", key):
                raise EzpzError(f"{place}: this is no package; write `- NAME=VERSION`, or `- pip:`")
            if key == "pip":
                lines = [(item.start_mark.line + 1, item.value) for item in items]
                add_requirement_lines(lines, file, root, needs)
            elif key in ("", "sel(linux)", "sel(unix)"):
                left_out += (
                    name for item in items if (name := _add(item.value, place, needs, guesses))
                )
    if guesses:
        needs.notes.append(
            f"{file.name}: taken from PyPI under conda's names: {list_briefly(guesses, 30)}"
        )
    if shown := [name for name in left_out if name != "pip" and _NOT_PYTHONS.fullmatch(name)]:
        more = f" and {len(shown) - 12} more" if len(shown) > 12 else ""
        needs.notes.append(
            f"{file.name}: left out {', '.join(shown[:12])}{more}, which the image or the wheels "
            "bring; `system` in ezpz.toml adds Debian's packages"
        )
    if guessed := [name for name in left_out if not _NOT_PYTHONS.fullmatch(name)]:
        needs.notes.append(
            f"{file.name}: left out {', '.join(guessed)}, whose builds are not for Python; "
            "`ezpz add PACKAGE` adds one from PyPI"
        )


def _pairs(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, yaml.MappingNode):
        yield from ((str(key.value), value) for key, value in node.value)


def _add(text: str, place: str, needs: ListedDependencies, guesses: list[str]) -> str | None:
    """Return the package's name if it is left out. `guesses` gets it if PyPI's is taken for it."""
    if not text.strip():
        return None
    spec = _SPEC.fullmatch(text.strip())
    # conda allows spaces around signs, and then a space or `=` comes before the build.
    rest = re.sub(r" ?([,|]) ?|([<>=~]) ", r"\1\2", " ".join(spec["rest"].split())) if spec else ""
    build = _BUILD.search(rest)
    options = [part.split(",") for part in (rest[: build.start()] if build else rest).split("|")]
    if not spec or (rest and not all(_CLAUSE.fullmatch(one) for part in options for one in part)):
        raise EzpzError(f"{place}: cannot read {text[:80]!r}; write NAME, NAME=1.2 or NAME>=1.2,<2")
    name = spec["name"].lower()
    versions = _any_of([_specifier(part) for part in options], f"{place}: {name}", needs)
    if name == "python":
        needs.python = check_requirement(name + versions, place).removeprefix(name)
    elif name in _IN_DEBIAN:
        needs.system.append(_IN_DEBIAN[name])
    elif name in _ON_PYPI or name in _COMPILED_PYTHONS:
        needs.packages.append(check_requirement(_ON_PYPI.get(name, name) + versions, place))
    elif _NOT_PYTHONS.fullmatch(name) or (build and not _PYTHON_BUILD.match(build["build"])):
        return name
    else:
        if spec["channel"] and not _is_public(spec["channel"]):
            needs.refusals.append(
                f"{place}: PyPI's {name} may not be that of its channel; move it under `pip:` "
                "if it is, or list it under `system` in ezpz.toml if it is a program"
            )
        needs.packages.append(check_requirement(name + versions, place))
        guesses.append(name)
    return None


def _is_public(channel: str) -> bool:
    """Whether it packages PyPI's projects under their own names. A mirror ends in its name."""
    return not {*channel.split("/")}.isdisjoint(_PUBLIC_CHANNELS)


def _any_of(options: list[str], what: str, needs: ListedDependencies) -> str:
    """Return one specifier for conda's `A|B`. pip has no "or", but it can leave out the gaps."""
    if len(options) == 1 or "" in options:
        return min(options)
    found = [re.fullmatch(r"==((?:\d+\.)*)(\d{1,4})(\.\*|)", option) for option in options]
    parts = [one.groups() for one in found if one]
    if len(parts) < len(options) or len({(start, end) for start, _, end in parts}) > 1:
        needs.notes.append(f"{what} has several ranges, of which the last is taken, {options[-1]}")
        return options[-1]
    (start, _, end), numbers = parts[0], {int(number) for _, number, _ in parts}
    first, last = min(numbers), max(numbers)
    gaps = (f"!={start}{n}{end}" for n in range(first, last) if n not in numbers)
    return ",".join(
        [f">={start}{first}", f"<{start}{last + 1}" if end else f"<={start}{last}", *gaps]
    )


def _specifier(versions: list[str]) -> str:
    """To conda, `=1.2` is any 1.2.x."""
    clauses = []
    for sign, number in (one.groups() for one in map(_CLAUSE.fullmatch, versions) if one):
        if not (plain := number.rstrip(".*")):
            continue
        if sign not in ("", "=", "==", "!="):
            clauses.append(sign + plain)
        elif number != plain or (sign in ("", "=") and re.fullmatch(r"\d+(\.\d+)?", plain)):
            clauses.append(f"{'!=' if sign == '!=' else '=='}{plain}.*")
        else:
            clauses.append(f"{'!=' if sign == '!=' else '=='}{plain}")
    return ",".join(clauses)
