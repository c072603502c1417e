"""Runs uv to resolve the versions and hashes of packages for an image.

A build downloads with pip, so uv is set to look in the places where pip does.
"""

import functools
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from uv import find_uv_bin

from ezpz._version import __version__
from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.common.files import file_lock, make_private_folder, nearest_existing_path
from ezpz.common.text import parse_toml, read_text
from ezpz.images import recipe as recipes
from ezpz.images.download import read_pip_config
from ezpz.images.recipe import ImageRecipe, PinnedPackage, Pins, parse_pins, runtime_pins
from ezpz.project.dependencies import PackageIndex
from ezpz.project.tool_locks import absolute_lock_paths, read_tool_lock

# torch has required these versions since 2.7.
TORCH_NEEDS = ("sympy>=1.13.3", "typing-extensions>=4.10", "networkx>=2.5.1", "fsspec>=0.8.5")
_TORCH_NEEDS_IN_ANY_VERSION = {"filelock", "jinja2", "setuptools"}
_SCRATCH_PROJECT = "ezpz-lock"
_Attempts = Sequence[Mapping[str, str] | None]
_NO_ANSWER = re.compile(
    r"Failed to fetch|error sending request|could not be queried|Request failed|\b40[13] [UF]"
)
# These would make uv pass over the files that it is given here.
_UNSET_VARIABLES = (
    *("UV_NO_CONFIG", "UV_CONFIG_FILE", "UV_PROJECT", "UV_WORKING_DIR", "UV_NO_SOURCES"),
    *("UV_LOCKED", "UV_FROZEN", "UV_NO_DEV", "UV_NO_GROUP", "UV_TORCH_BACKEND"),
)


class UvFailed(EzpzError):
    """A uv command failed. `text` is all of its error output, and `cause` a summary for users."""

    def __init__(self, status: int, output: str) -> None:
        output = recipes.without_credentials(re.sub(r"[×╰─▶│├]", "", output))
        self.status, self.text = status, " ".join(output.split())
        self.is_from_git = "Git operation failed" in output
        # An index or a repository gave no answer, as opposed to lacking a package.
        self.is_unreachable = self.is_from_git or _NO_ANSWER.search(output) is not None
        # uv's hints name flags of its own, but only a hint tells of a refused login.
        cause, *hints = re.split(r"\bhint:", output)
        lines = [one.strip().removeprefix("error: ") for one in cause.splitlines() if one.strip()]
        if "No solution found" not in cause:  # The first line says what failed, and the last why.
            lines[1:-1] = []
        cause = " ".join(" ".join([*lines, *filter(_NO_ANSWER.search, hints)]).split())
        cause = re.sub(r"No solution found when resolving dependencies:? (cause: )?", "", cause)
        self.cause = cause if len(cause) <= 900 else f"{cause[:500]} … {cause[-400:]}"
        super().__init__(f"uv failed ({self.cause})")


class UvRunner:
    """Runs the uv program in a scratch folder, with pip's indexes and the user's uv cache."""

    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        self.folder, self.env = folder, env

    def run(
        self,
        arguments: Sequence[str | Path],
        cwd: Path | None = None,
        index_variables: Mapping[str, str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> str:
        """Run uv and return its output. By default it searches all of pip's indexes, as pip does.

        `settings` are added to the `[tool.uv]` of the project in `cwd`.
        """
        pip, forced = read_pip_config(self.env), dict(self._cache_variables)
        if settings:  # They pose as the system's, since uv reads only one file of the project's.
            file = self.folder / "system/uv/uv.toml"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(tomlkit.dumps(settings), encoding="utf-8")
            forced["XDG_CONFIG_DIRS"] = str(file.parents[1])
        if index_variables is None:
            index_variables = {
                "UV_DEFAULT_INDEX": pip.get("index-url", ""),
                "UV_INDEX": " ".join(pip.get("extra-index-url", "").split()),
                "UV_INDEX_STRATEGY": "unsafe-best-match",
            }
        defaults = {
            "UV_FIND_LINKS": ",".join(pip.get("find-links", "").split()),
            "SSL_CERT_FILE": pip.get("cert", ""),
            "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
            **index_variables,
        }
        env = {name: value for name, value in defaults.items() if value} | self.backend_env | forced
        argv = [find_uv_bin(), "--quiet", "--color=never", "--no-python-downloads", *arguments]
        result = run_command(argv, cwd=cwd or self.folder, env=env)
        if result.returncode:
            raise UvFailed(result.returncode, result.stderr)
        return result.stdout

    def index_variables_to_try(self, indexes: Iterable[PackageIndex]) -> list[dict[str, str]]:
        """Return sets of uv's index variables to try in turn, with a project's `indexes` first.

        uv takes a package only from the first index that has it. An extra index of pip's
        may hold just a few of its versions, so those are the last resort.
        """
        pip = read_pip_config(self.env)
        has_default = any(index.is_default for index in indexes)
        first = {} if has_default else {"UV_INDEX_URL": pip.get("index-url", "")}
        extra = " ".join(pip.get("extra-index-url", "").split())
        return [first, first | {"UV_EXTRA_INDEX_URL": extra}] if extra else [first]

    @functools.cached_property
    def backend_env(self) -> dict[str, str]:
        """The environment for build backends, in which they write nothing into the project."""
        eggs, settings = self.folder / "eggs", self.folder / "setuptools.cfg"
        eggs.mkdir(exist_ok=True)
        settings.write_text(f"[egg_info]\negg_base={eggs}\n")
        env = {name: value for name, value in self.env.items() if name not in _UNSET_VARIABLES}
        return {**env, "DIST_EXTRA_CONFIG": str(settings), "PYTHONDONTWRITEBYTECODE": "1"}

    @functools.cached_property
    def _cache_variables(self) -> dict[str, str]:
        """Move uv's cache to /tmp if its file system cannot lock files, as NERSC's homes cannot."""
        argv = [find_uv_bin(), "cache", "dir", "--color=never"]
        usual = Path(run_command(argv, cwd="/", env=self.env).stdout.rstrip("\n")).absolute()
        try:
            probe = tempfile.NamedTemporaryFile(dir=nearest_existing_path(usual))  # noqa: SIM115
            with probe, file_lock(Path(probe.name), wait=False):
                return {}
        except OSError:
            return {"UV_CACHE_DIR": str(make_private_folder("/tmp") / "uv")}


class ResolutionFailed(EzpzError):
    """uv could not resolve a set of requirements. The message says what the user can change."""

    def __init__(self, failure: UvFailed, recipe: ImageRecipe, python: str) -> None:
        self.text, self.is_unreachable = failure.text, failure.is_unreachable
        self.is_conflict = not self.is_unreachable and "No solution found" in self.text
        ours = rf"{_SCRATCH_PROJECT}\S* depends on"
        self.cause = cause = re.sub(ours, "the project or ezpz needs", failure.cause)
        fixed = "|".join(map(re.escape, ["torch", *parse_pins(recipe.torch_lock)]))
        if failure.is_from_git:
            problem = "git cannot fetch a package"
            remedy = "check the repository's address, the network, and that git may read it"
        elif self.is_unreachable:
            problem = "an index does not answer"
            remedy = "check its address, the network or proxy, and your login in ~/.netrc"
        elif built := re.search(r"Failed to (?:download and )?build `([\w.-]+)", cause):
            problem = f"{built[1]} has no wheel, and cannot be built here"
            remedy = f"choose a version that has a wheel for Python {python}, "
            remedy += "or list it under compile in ezpz.toml"
        elif re.search(rf"(?<![\w-])({fixed})[=<>!~]|URLs for package `torch`", cause):
            problem = f"a requirement would replace the image's torch {recipe.torch}"
            remedy = "loosen that requirement, or set torch in ezpz.toml"
        elif re.search(r"Python (version|ABI|implementation)|requires Python", cause):
            problem, remedy = f"the packages do not suit Python {python}", "set python in ezpz.toml"
        else:
            problem = "cannot resolve the packages"
            remedy = "check their names and versions, and pip's index"
        super().__init__(f"{problem} ({cause}); {remedy}")


@dataclass
class ResolutionRules:
    """The constraints, indexes and uv settings that a resolution of packages must obey."""

    constraints: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # A `[tool.uv]` table.
    indexes: list[PackageIndex] = field(default_factory=list)
    ties: dict[str, PackageIndex] = field(default_factory=dict)  # Each package's only index.
    without_sources: list[str] = field(default_factory=list)
    """Packages for which the `[tool.uv.sources]` of local and git packages do not count."""

    def constrained(self, more: Iterable[str]) -> "ResolutionRules":
        """Return a copy of these rules for resolving packages, with more version constraints."""
        return replace(self, constraints=[*self.constraints, *more])


class ResolvedPackages(NamedTuple):
    """The packages that uv chose, and the URL of the index that each came from."""

    pins: Pins
    origins: dict[str, str]


class UvResolver:
    """Resolves requirements with `uv pip compile`, keeping an image's Python and torch fixed."""

    def __init__(self, recipe: ImageRecipe, python: str, uv: UvRunner) -> None:
        self.recipe, self.python, self.uv = recipe, python, uv
        self.torch_libraries = parse_pins(recipe.torch_lock)  # Empty unless ezpz ships their lock.
        self.torch_libraries.pop("torch", None)
        # The image has these two. PyPI's torch may be another vendor's, and its ezpz is not ours.
        is_recent = not re.match(r"(1|2\.[0-6])\.", recipe.torch)
        self.torch_stub = self.stub_wheel("torch", recipe.torch, TORCH_NEEDS if is_recent else ())
        self._stubs = [self.torch_stub, self.stub_wheel("ezpz", __version__, ())]

    def resolve(
        self, wanted: Sequence[str], rules: ResolutionRules, preferred: Pins
    ) -> ResolvedPackages:
        """Pin requirements and ezpz's own dependencies, leaving out torch and its GPU libraries."""
        runtime = runtime_pins(self.recipe)
        needed = read_text(recipes.ENVS_DIR / "runtime.in").splitlines()
        needed = [line for line in needed if line not in self.recipe.without]
        needed += runtime.keys() & _TORCH_NEEDS_IN_ANY_VERSION
        fixed = rules.constrained(pin.requirement for pin in self.torch_libraries.values())
        options = self._write_inputs(fixed, [*wanted, *sorted(needed), *self._stubs])
        options += (f"--no-emit-package={one}" for one in ("torch", "ezpz", *self.torch_libraries))
        # A file of the same name and version from another index may have been locked before.
        unhashed = {k: pin._replace(hashes=()) for k, pin in preferred.items() if k in rules.ties}
        return self.compile([*options, "--generate-hashes"], runtime | preferred | unhashed)

    def pins_like_pip(self, wanted: Sequence[str], rules: ResolutionRules, preferred: Pins) -> Pins:
        """Return the versions that pip would choose for `wanted` alone, or `{}` on a conflict."""
        try:
            found = self.compile(self._write_inputs(rules, [*wanted, *self._stubs]), preferred).pins
        except ResolutionFailed as error:
            if not error.is_conflict:
                raise
            return {}
        return {name: pin._replace(hashes=()) for name, pin in found.items() if pin.version}

    def resolve_in_indexes(
        self, wanted: Sequence[str], rules: ResolutionRules, indexes: list[PackageIndex], kept: Pins
    ) -> ResolvedPackages:
        """Resolve the `wanted` requirements alone, each from the first of `indexes` that has it."""
        options = self._write_inputs(replace(rules, indexes=indexes), [*wanted, *self._stubs])
        return self.compile(options, kept, self.uv.index_variables_to_try(indexes))

    def all_dependencies(self, wanted: Sequence[str], rules: ResolutionRules) -> Pins:
        """Return all that pip would install for `wanted`, torch included, or `{}` on a conflict."""
        torch = PinnedPackage(f"torch=={self.recipe.torch.partition('+')[0]}")
        return self._try_compile(self._write_inputs(rules, wanted), {"torch": torch})

    def pin_package(self, requirement: str, index: str | None = None) -> PinnedPackage | None:
        """Return one package's best match in pip's sources, or else in `index`, if there is one."""
        options = self._write_inputs(ResolutionRules(), [requirement])
        options += ["--no-deps", "--generate-hashes"]
        found: Pins = {}
        try:
            found = self._try_compile(options, {})
        except ResolutionFailed:
            if not index:  # A machine with no network may have the vendor's index as a folder.
                raise
        if index and not found:
            found = self._try_compile([*options, f"--index={index}"], {})
        return next(iter(found.values()), None)

    def find_in_index(self, index: str, requirement: str) -> PinnedPackage | None:
        """Return one package's best match in this index alone, if there is one."""
        options = self._write_inputs(ResolutionRules(), [requirement])
        found = self._try_compile([*options, "--no-deps", f"--default-index={index}"], {}, [{}])
        return next(iter(found.values()), None)

    def _try_compile(self, options: list[str], pins: Pins, attempts: _Attempts = (None,)) -> Pins:
        try:
            return self.compile(options, pins, attempts).pins
        except ResolutionFailed as error:
            if error.is_unreachable:  # An index that does not answer may well have the package.
                raise
            return {}

    def compile(
        self,
        options: Sequence[str],
        preferred: Pins,
        attempts: _Attempts = (None,),
        cwd: Path | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> ResolvedPackages:
        """Run `uv pip compile` with each of `attempts` as its index variables, until one works."""
        # uv prefers the versions in its output file, and would trust its hashes too.
        output = self.uv.folder / "out.txt"
        from_indexes = {name: pin for name, pin in preferred.items() if name and not pin.url}
        output.write_text(recipes.format_pins(from_indexes))
        argv = ["pip", "compile", "--no-header", f"--python={sys.executable}"]
        argv.append(f"--python-version={self.python}.99")  # Packages ask for such as >=3.12.1.
        argv += [f"--python-platform={recipes.IMAGE_MACHINE}-manylinux_2_34", *options]
        as_pins = [f"--output-file={output}", "--no-annotate", "--emit-index-annotation"]
        failures = []
        for variables in attempts:
            try:
                self.uv.run([*argv, *as_pins], cwd, variables, settings)
            except UvFailed as failure:
                plain = [one for one in options if not one.startswith("--no-sources-package")]
                # Under that option, uv does not find the members of another package's workspace.
                if "is not a workspace member" in failure.text and len(plain) < len(options):
                    return self.compile(plain, preferred, attempts, cwd, settings)
                failures.append(failure)
                continue
            text = read_text(output)
            origins = re.findall(r"^(\S.*)\n(?: +--hash.*\n)* +# from (\S+)", text, re.MULTILINE)
            everything = parse_pins(text)
            pins = {k: pin for k, pin in everything.items() if pin.version or "://" in pin.url}
            if len(pins) < len(everything):  # uv may name a folder's package only in a pylock.toml.
                exact = self.uv.folder / "exact.txt"
                exact.write_text("\n".join(pin.requirement for pin in pins.values() if pin.version))
                as_pylock = [f"--constraints={exact}", "--format=pylock.toml"]
                answer = self.uv.run([*argv, *as_pylock], cwd, variables, settings)
                entries = read_tool_lock(parse_toml(answer, "uv's answer"), output, self.python)
                for name, entry in absolute_lock_paths(entries, cwd or self.uv.folder).items():
                    if entry.url:
                        pins.setdefault(name, PinnedPackage(f"{name} @ {entry.url}"))
            return ResolvedPackages(pins, {recipes.pinned_package_name(k): v for k, v in origins})
        raise ResolutionFailed(failures[0], self.recipe, self.python)

    def _write_inputs(self, rules: ResolutionRules, wanted: Sequence[str]) -> list[str]:
        """Write uv's input files, and return the options that name them."""
        searched = [index for index in rules.indexes if not index.is_explicit]
        names: dict[PackageIndex, str] = {}
        for index in (*rules.indexes, *rules.ties.values()):
            is_usable = re.fullmatch(r"[\w.-]+", index.name) and index.name not in names.values()
            names.setdefault(index, index.name if is_usable else f"index-{len(names)}")
        tables = [
            {
                "name": name,
                "url": index.url,
                "format": "flat" if index.is_flat else "simple",
                "explicit": index not in searched or index.is_find_links_page,
                "default": index in searched and index.is_default,
            }
            for index, name in names.items()
        ]
        sources = {name: {"index": names[index]} for name, index in rules.ties.items()}
        project = {  # Only a pyproject.toml can tie a package to an index.
            "project": {"name": _SCRATCH_PROJECT, "version": "0", "dependencies": list(sources)},
            "tool": {"uv": rules.settings | {"index": tables, "sources": sources, "workspace": {}}},
        }
        links = [f"--find-links {index.url}" for index in searched if index.is_find_links_page]
        texts = {
            "pyproject.toml": tomlkit.dumps(project),
            "in.txt": "\n".join([*links, *wanted]),
            "fixed.txt": "\n".join(rules.constraints),
        }
        for name, text in texts.items():
            (self.uv.folder / name).write_text(text, encoding="utf-8")
        ignored = (f"--no-sources-package={name}" for name in rules.without_sources)
        return ["pyproject.toml", "in.txt", "--constraint=fixed.txt", *ignored]

    def stub_wheel(self, name: str, version: str, requires: Iterable[str]) -> str:
        """Write an empty wheel that stands in for a package, and return a requirement for it."""
        stem = f"{name.replace('-', '_')}-{version}"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        metadata += "".join(f"Requires-Dist: {line}\n" for line in requires)
        files = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n"}
        files["RECORD"] = "".join(f"{stem}.dist-info/{one},,\n" for one in (*files, "RECORD"))
        path = self.uv.folder / f"{stem}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for file, text in files.items():
                wheel.writestr(f"{stem}.dist-info/{file}", text)
        return f"{name} @ {path.as_uri()}"
