"""Asks uv for the versions and hashes of packages that suit an image."""

import ast
import fcntl
import functools
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from ezpz._version import __version__
from ezpz.common.errors import EzpzError
from ezpz.common.files import make_private_folder, nearest_existing
from ezpz.common.text import parse_toml
from ezpz.images.recipe import (
    ENVS_DIR,
    URL_CREDENTIALS,
    Pin,
    Recipe,
    format_pins,
    parse_pins,
    pinned_package_name,
    runtime_pins,
)
from ezpz.project.code import PROJECT_FILE
from ezpz.project.dependencies import PackageIndex
from ezpz.project.tool_locks import read_tool_lock, with_absolute_paths

# MERGED ezpz.images.uv_process
# Runs uv, set to look where pip does, since a build downloads with pip.

_NO_ANSWER = re.compile(
    r"Failed to fetch|error sending request|could not be queried|Request failed|\b40[13] [UF]"
)


# They would make uv pass over the files that it is given here.
_UNSET = (
    *("UV_NO_CONFIG", "UV_CONFIG_FILE", "UV_PROJECT", "UV_WORKING_DIR", "UV_NO_SOURCES"),
    *("UV_LOCKED", "UV_FROZEN", "UV_NO_DEV", "UV_NO_GROUP", "UV_TORCH_BACKEND"),
)


class UvFailed(EzpzError):
    def __init__(self, status: int, output: str) -> None:
        self.status = status
        output = URL_CREDENTIALS.sub("", re.sub(r"[×╰─▶│├]", "", output))
        self.text = " ".join(output.split())
        self.is_gits = "Git operation failed" in output
        self.is_unreachable = self.is_gits or _NO_ANSWER.search(output) is not None
        """Whether an index or a repository gave no answer, as opposed to lacking a package."""
        # uv's hints name flags of its own, but only a hint tells of a refused login.
        cause, *hints = re.split(r"\bhint:", output)
        lines = [
            line.strip().removeprefix("error: ") for line in cause.splitlines() if line.strip()
        ]
        if "No solution found" not in cause:  # The first says what failed, and the last why.
            lines[1:-1] = []
        cause = " ".join(" ".join([*lines, *filter(_NO_ANSWER.search, hints)]).split())
        cause = re.sub(r"No solution found when resolving dependencies:? (cause: )?", "", cause)
        self.cause = cause if len(cause) <= 900 else f"{cause[:500]} … {cause[-400:]}"
        super().__init__(f"uv failed ({self.cause})")


class UvRunner:
    """Its cache is the user's, and `folder` takes what build backends leave behind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(
        self,
        arguments: Sequence[str | Path],
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> str:
        """Return its output. By default it searches all of pip's indexes, as pip does.

        `settings` are added to those of the project in `cwd`.
        """
        import uv

        forced = dict(self._cache)
        if settings:  # They pose as the system's, as uv reads only one file of the project's.
            (file := self.folder / "system/uv/uv.toml").parent.mkdir(parents=True, exist_ok=True)
            file.write_text(tomlkit.dumps(settings), encoding="utf-8")
            forced["XDG_CONFIG_DIRS"] = str(file.parents[1])
        defaults = self.pips_indexes() if env is None else env
        result = subprocess.run(
            [uv.find_uv_bin(), "--quiet", "--color=never", "--no-python-downloads", *arguments],
            cwd=cwd or self.folder,
            env={**self._always, **defaults, **self.backend_env, **forced},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode:
            raise UvFailed(result.returncode, result.stderr)
        return result.stdout

    def pips_indexes(self) -> dict[str, str]:
        settings = {
            "UV_DEFAULT_INDEX": self._pips.get("index-url"),
            "UV_INDEX": " ".join(self._pips.get("extra-index-url", "").split()),
            "UV_INDEX_STRATEGY": "unsafe-best-match",
        }
        return {name: value for name, value in settings.items() if value}

    def pips_indexes_last(self, has_default: bool) -> list[dict[str, str]]:
        """Return settings to try in turn, under which a project's own indexes come first.

        uv takes a package only from the first index that has it. An extra index of pip's
        may hold just a few of its versions, so those are the last resort.
        """
        default = not has_default and self._pips.get("index-url")
        first = {"UV_INDEX_URL": default} if default else {}
        extra = " ".join(self._pips.get("extra-index-url", "").split())
        return [first, first | {"UV_EXTRA_INDEX_URL": extra}] if extra else [first]

    @property
    def pips_links(self) -> list[str]:
        return self._pips.get("find-links", "").split()

    @functools.cached_property
    def backend_env(self) -> dict[str, str]:
        """The environment, under which setuptools writes no `.egg-info` into a project."""
        (eggs := self.folder / "eggs").mkdir(exist_ok=True)
        (settings := self.folder / "setuptools.cfg").write_text(f"[egg_info]\negg_base={eggs}\n")
        env = {name: value for name, value in os.environ.items() if name not in _UNSET}
        return {**env, "DIST_EXTRA_CONFIG": str(settings), "PYTHONDONTWRITEBYTECODE": "1"}

    @functools.cached_property
    def _always(self) -> dict[str, str]:
        settings = {
            "UV_FIND_LINKS": ",".join(self.pips_links),
            "SSL_CERT_FILE": self._pips.get("cert"),
            "UV_INSECURE_HOST": " ".join(self._pips.get("trusted-host", "").split()),
        }
        return {name: value for name, value in settings.items() if value}

    @functools.cached_property
    def _cache(self) -> dict[str, str]:
        return uv_cache_variables()

    @property
    def _pips(self) -> dict[str, str]:
        return _pips_settings(frozenset(os.environ.items()))


@functools.cache
def _pips_settings(env: frozenset[tuple[str, str]]) -> dict[str, str]:
    argv = [sys.executable, "-Pm", "pip", "config", "list"]
    listing = subprocess.run(argv, env=dict(env), capture_output=True, text=True).stdout
    found = re.findall(r"^(global|download|:env:)\.([\w-]+)=(.*)", listing, re.MULTILINE)
    return {
        key: ast.literal_eval(value)
        for _, key, value in sorted(found, key=lambda row: row[0], reverse=True)
    }


def uv_cache_variables() -> dict[str, str]:
    """Return variables that move uv's cache to /tmp, if it cannot lock files where it is."""
    import uv

    answer = subprocess.run(
        [uv.find_uv_bin(), "cache", "dir", "--color=never"], cwd="/", capture_output=True
    )
    usual = Path(os.fsdecode(answer.stdout).rstrip("\n")).absolute()
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(usual)) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return {"UV_CACHE_DIR": str(make_private_folder("/tmp") / "uv")}
    return {}


# MERGED ezpz.images.resolver
# Asks uv for the versions and hashes of packages that suit an image.

# What torch has required since 2.7.
TORCH_REQUIREMENTS = (
    "sympy>=1.13.3",
    "typing-extensions>=4.10",
    "networkx>=2.5.1",
    "fsspec>=0.8.5",
)
_ALSO_TORCHS = ("filelock", "jinja2", "setuptools")
_NAME = "ezpz-lock"


class ResolutionFailed(EzpzError):
    def __init__(self, failure: UvFailed, recipe: Recipe, python: str) -> None:
        self.text, self.is_unreachable = failure.text, failure.is_unreachable
        self.cause = cause = re.sub(
            rf"{_NAME}\S* depends on", "the project or ezpz needs", failure.cause
        )
        vendors = "|".join(map(re.escape, ["torch", *parse_pins(recipe.torch_lock)]))
        if failure.is_gits:
            text = (
                f"git cannot fetch a package ({cause}); check the repository's address, the "
                "network, and that git may read it"
            )
        elif self.is_unreachable:
            text = (
                f"an index does not answer ({cause}); check its address, the network or proxy, "
                "and your login in ~/.netrc"
            )
        elif built := re.search(r"Failed to (?:download and )?build `([\w.-]+)", cause):
            text = (
                f"{built[1]} has no wheel, and cannot be built here ({cause}); choose a version "
                f"that has a wheel for Python {python}, or list it under compile in {PROJECT_FILE}"
            )
        elif (
            re.search(rf"(?<![\w-])({vendors})[=<>!~]", cause)
            or "URLs for package `torch`" in cause
        ):
            text = (
                f"a requirement would replace the image's torch {recipe.torch} ({cause}); "
                f"loosen that requirement, or set torch in {PROJECT_FILE}"
            )
        elif re.search(r"Python (version|ABI|implementation)|requires Python", cause):
            text = (
                f"the packages do not suit Python {python} ({cause}); set python in {PROJECT_FILE}"
            )
        else:
            text = (
                f"cannot resolve the packages ({cause}); "
                "check their names and versions, and pip's index"
            )
        super().__init__(text)


@dataclass
class ResolutionRules:
    """What a resolution obeys, beside its requirements."""

    constraints: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """A `[tool.uv]` table, as with overrides and exclusions."""
    indexes: list[PackageIndex] = field(default_factory=list)
    ties: dict[str, PackageIndex] = field(default_factory=dict)
    """Packages that may come only from one index."""
    without_sources: list[str] = field(default_factory=list)
    """Packages for which the `[tool.uv.sources]` of local and git packages do not count."""


class ResolvedPackages(NamedTuple):
    pins: dict[str, Pin]
    origins: dict[str, str]
    """The address of the index that each came from."""


class UvResolver:
    def __init__(self, recipe: Recipe, python: str, uv: UvRunner) -> None:
        self.recipe, self.python, self.uv = recipe, python, uv
        self.vendors = {k: v for k, v in parse_pins(recipe.torch_lock).items() if k != "torch"}
        """The libraries that come with the image's torch, where ezpz has a list of them."""
        # The image has these. PyPI's torch may be another vendor's, and its ezpz is not ours.
        is_recent = not re.match(r"(1|2\.[0-6])\.", recipe.torch)
        self.torch_stub = self.stub("torch", recipe.torch, TORCH_REQUIREMENTS if is_recent else ())
        self.ezpz_stub = self.stub("ezpz", __version__, ())

    def resolve(
        self, wanted: Sequence[str], rules: ResolutionRules, preferred: Mapping[str, Pin]
    ) -> ResolvedPackages:
        """Return these with the runtime's packages, and without torch's."""
        runtime = (ENVS_DIR / "runtime.in").read_text().splitlines()
        needed = [
            *(runtime_pins(self.recipe).keys() & {*_ALSO_TORCHS}),
            *(line for line in runtime if line not in self.recipe.without),
        ]
        needed.sort()
        fixed = [pin.requirement for pin in self.vendors.values()]
        options = [
            *self._write(rules, [*wanted, *needed, self.torch_stub, self.ezpz_stub], fixed),
            *(f"--no-emit-package={name}" for name in ("torch", "ezpz", *self.vendors)),
            "--generate-hashes",
        ]
        # A file of the same name and version from another index may have been locked before.
        fresh = {k: Pin(v.requirement) for k, v in preferred.items() if k in rules.ties}
        return self.compile(options, {**runtime_pins(self.recipe), **preferred, **fresh})

    def newest(
        self, wanted: Sequence[str], rules: ResolutionRules, preferred: Mapping[str, Pin]
    ) -> dict[str, Pin]:
        """Return the versions that pip would choose for these alone, or none if they conflict."""
        options = self._write(rules, [*wanted, self.torch_stub, self.ezpz_stub])
        try:
            found = self.compile(options, preferred).pins
        except ResolutionFailed as error:
            if error.is_unreachable or "No solution found" not in error.text:
                raise
            return {}
        return {name: Pin(pin.requirement) for name, pin in found.items() if pin.version}

    def search(
        self, wanted: Sequence[str], rules: ResolutionRules, preferred: Mapping[str, Pin]
    ) -> ResolvedPackages:
        """Resolve them alone, each from the first of the rules' indexes that has it."""
        options = self._write(rules, [*wanted, self.torch_stub, self.ezpz_stub])
        has_default = any(index.is_default for index in rules.indexes)
        return self.compile(options, preferred, self.uv.pips_indexes_last(has_default))

    def closure(
        self, wanted: Sequence[str], rules: ResolutionRules | None = None
    ) -> dict[str, Pin] | None:
        """Return what pip would install for them, with its torch. None if they conflict."""
        preferred = {"torch": Pin(f"torch=={self.recipe.torch.partition('+')[0]}")}
        try:
            return self.compile(self._write(rules or ResolutionRules(), wanted), preferred).pins
        except ResolutionFailed as error:
            if error.is_unreachable:
                raise
            return None

    def find(self, requirement: str, index: str | None = None) -> Pin | None:
        """Return the best match in pip's sources, or else in `index`, whatever it requires.

        An index that does not answer is an error, since it may well have one.
        """
        for more in ([], [f"--index={index}"]) if index else ([],):
            options = [
                *self._write(ResolutionRules(), [requirement]),
                "--no-deps",
                "--generate-hashes",
            ]
            try:
                return next(iter(self.compile([*options, *more], {}).pins.values()), None)
            except ResolutionFailed as error:
                # A machine with no network may have the vendor's index as a folder.
                if error.is_unreachable and (more or not index):
                    raise
        return None

    def find_only_in(self, index: str, requirement: str) -> Pin | None:
        options = [
            *self._write(ResolutionRules(), [requirement]),
            "--no-deps",
            f"--default-index={index}",
        ]
        try:
            return next(iter(self.compile(options, {}, [{}]).pins.values()), None)
        except ResolutionFailed as error:
            if error.is_unreachable:
                raise
            return None

    def compile(
        self,
        options: Sequence[str],
        preferred: Mapping[str, Pin],
        attempts: Sequence[Mapping[str, str] | None] = (None,),
        cwd: Path | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> ResolvedPackages:
        """Run `uv pip compile`, with each of the settings of indexes until one succeeds."""
        # uv prefers the versions in its output file, and would trust its hashes too.
        output = self.uv.folder / "out.txt"
        output.write_text(
            format_pins({k: pin for k, pin in preferred.items() if k and not pin.url})
        )
        argv = [*self._command, *options, f"--output-file={output}"]
        failures = []
        for env in attempts:
            try:
                self.uv.run([*argv, "--no-annotate", "--emit-index-annotation"], cwd, env, settings)
            except UvFailed as failure:
                plain = [one for one in options if not one.startswith("--no-sources-package")]
                # Under that option, uv does not find the members of another package's workspace.
                if "is not a workspace member" in failure.text and len(plain) < len(options):
                    return self.compile(plain, preferred, attempts, cwd, settings)
                failures.append(failure)
                continue
            text = output.read_text(encoding="utf-8")
            found = re.findall(r"^(\S.*)\n(?: +--hash.*\n)* +# from (\S+)", text, re.MULTILINE)
            everything = parse_pins(text)
            pins = {k: pin for k, pin in everything.items() if pin.version or "://" in pin.url}
            if len(pins) < len(everything):  # A folder may have a name only in the other format.
                exact = (pin.requirement for pin in pins.values() if pin.version)
                (file := self.uv.folder / "exact.txt").write_text("\n".join(exact))
                again = [*self._command, *options, f"--constraints={file}", "--format=pylock.toml"]
                data = parse_toml(self.uv.run(again, cwd, env, settings), "uv's answer")
                others = with_absolute_paths(
                    read_tool_lock(data, output, self.python), cwd or self.uv.folder
                )
                pins = {k: Pin(f"{k} @ {v.place}") for k, v in others.items() if v.place} | pins
            return ResolvedPackages(pins, {pinned_package_name(line): url for line, url in found})
        raise ResolutionFailed(failures[0], self.recipe, self.python)

    @property
    def _command(self) -> list[str]:
        return [
            *("pip", "compile", "--no-header", f"--python={sys.executable}"),
            # Any patch release, since packages ask for such as >=3.12.1.
            f"--python-version={self.python}.99",
            f"--python-platform={os.uname().machine.replace('arm64', 'aarch64')}-manylinux_2_34",
        ]

    def _write(
        self, rules: ResolutionRules, wanted: Sequence[str], fixed: Sequence[str] = ()
    ) -> list[str]:
        """Write the input files, and return the options that name them."""
        indexes = list(dict.fromkeys([*rules.indexes, *rules.ties.values()]))
        names: dict[PackageIndex, str] = {}
        for n, one in enumerate(indexes):
            is_usable = re.fullmatch(r"[\w.-]+", one.name) and one.name not in names.values()
            names[one] = one.name if is_usable else f"index-{n}"
        searched = [one for one in rules.indexes if not one.is_explicit]
        links = [one.url for one in searched if one.is_page]
        tables = [
            {
                "name": names[one],
                "url": one.url,
                "format": "flat" if one.is_flat else "simple",
                "explicit": one not in searched or one.is_page,
                "default": one in searched and one.is_default,
            }
            for one in indexes
        ]
        sources = {name: {"index": names[index]} for name, index in rules.ties.items()}
        # Only a project's file can tie a package to an index.
        project = {
            "project": {"name": _NAME, "version": "0", "dependencies": list(sources)},
            "tool": {"uv": rules.settings | {"index": tables, "sources": sources, "workspace": {}}},
        }
        texts = {
            "pyproject.toml": tomlkit.dumps(project),
            "in.txt": "\n".join([*(f"--find-links {url}" for url in links), *wanted]),
            "fixed.txt": "\n".join([*rules.constraints, *fixed]),
        }
        for name, text in texts.items():
            (self.uv.folder / name).write_text(text, encoding="utf-8")
        ignored = (f"--no-sources-package={name}" for name in rules.without_sources)
        return ["pyproject.toml", "in.txt", "--constraint=fixed.txt", *ignored]

    def stub(self, name: str, version: str, requires: Iterable[str]) -> str:
        """Return a requirement for an empty wheel, which stands for what the image has already."""
        stem = f"{name.replace('-', '_')}-{version}"
        with zipfile.ZipFile(path := self.uv.folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            metadata += "".join(f"Requires-Dist: {line}\n" for line in requires)
            files = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n"}
            files["RECORD"] = "".join(f"{stem}.dist-info/{one},,\n" for one in (*files, "RECORD"))
            for file, text in files.items():
                wheel.writestr(f"{stem}.dist-info/{file}", text)
        return f"{name} @ {path.as_uri()}"
