"""conda's `environment.yml`, turned into packages of PyPI and Debian."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ezpz.errors import EzpzError
from ezpz.images.project.needs import Needs, checked
from ezpz.images.project.requirements import add_lines
from ezpz.text import read_text

_SPEC = re.compile(
    r"(?:\S+::)?(?P<name>\w[\w.-]*)\s*(?P<version>(?:[<>!=~]*\s*\d[\w.*+!]*\s*,?\s*?)*|=?\*)"
    r"(?:[= ]\s*(?P<build>[\w.*+]+))?"
)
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


def read_environment(file: Path, root: Path, needs: Needs) -> None:
    try:
        top = yaml.compose(read_text(file), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise EzpzError(f"{file.name}, line {line}: {error.problem}; correct the YAML") from None
    except yaml.YAMLError as error:
        raise EzpzError(f"{file.name} is not YAML ({error}); correct it") from None
    sections = dict(_pairs(top))
    if not isinstance(sections.get("dependencies"), yaml.SequenceNode):
        raise EzpzError(f"{file.name} has no list of dependencies; name a conda environment file")
    if isinstance(sections.get("name"), yaml.ScalarNode):
        needs.name = sections["name"].value
    left_out: list[str] = []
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
                add_lines(lines, file, root, needs)
            elif key in ("", "sel(linux)", "sel(unix)"):
                left_out += (name for item in items if (name := _add(item.value, place, needs)))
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


def _add(text: str, place: str, needs: Needs) -> str | None:
    """Return the package's name if it is left out."""
    if not text.strip():
        return None
    if not (spec := _SPEC.fullmatch(text.strip())):
        raise EzpzError(f"{place}: cannot read {text[:80]!r}; write NAME, NAME=1.2 or NAME>=1.2,<2")
    name, versions = spec["name"].lower(), _specifier(spec["version"])
    if name == "python":
        needs.python = checked(name + versions, place).removeprefix(name)
    elif name in _IN_DEBIAN:
        needs.system.append(_IN_DEBIAN[name])
    elif name in _ON_PYPI or name in _COMPILED_PYTHONS:
        needs.packages.append(checked(_ON_PYPI.get(name, name) + versions, place))
    elif _NOT_PYTHONS.fullmatch(name) or (spec["build"] and not _PYTHON_BUILD.match(spec["build"])):
        return name
    else:
        needs.packages.append(checked(name + versions, place))
    return None


def _specifier(versions: str) -> str:
    """To conda, `=1.2` is any 1.2.x."""
    clauses = []
    for sign, number in re.findall(r"([<>!=~]*)\s*(\d[\w.*+!]*)", versions):
        plain = number.rstrip(".*")
        if sign not in ("", "=", "==", "!="):
            clauses.append(sign + plain)
        elif number != plain or (sign in ("", "=") and re.fullmatch(r"\d+(\.\d+)?", plain)):
            clauses.append(f"{'!=' if sign == '!=' else '=='}{plain}.*")
        else:
            clauses.append(f"{'!=' if sign == '!=' else '=='}{plain}")
    return ",".join(clauses)
