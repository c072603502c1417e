"""Asks uv for the versions and hashes of packages that suit an image."""

import os
import re
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from ezpz._version import __version__
from ezpz.common.errors import EzpzError
from ezpz.common.text import parse_toml
from ezpz.images.checkout import FILE
from ezpz.images.indexes import Index
from ezpz.images.pins import Pin, name_of, read_pins, runtime_pins, write_pins
from ezpz.images.project.pinned import anchored, read_pinned
from ezpz.images.recipe import ENVS, Recipe
from ezpz.images.uv_process import Uv, UvFailed

# What torch has required since 2.7.
TORCH_NEEDS = ("sympy>=1.13.3", "typing-extensions>=4.10", "networkx>=2.5.1", "fsspec>=0.8.5")
_ALSO_TORCHS = ("filelock", "jinja2", "setuptools")
_NAME = "ezpz-lock"


class Unresolvable(EzpzError):
    def __init__(self, failure: UvFailed, recipe: Recipe, python: str) -> None:
        self.text, self.is_unreachable = failure.text, failure.is_unreachable
        self.cause = cause = re.sub(
            rf"{_NAME}\S* depends on", "the project or ezpz needs", failure.cause
        )
        vendors = "|".join(map(re.escape, ["torch", *read_pins(recipe.torch_lock)]))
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
                f"that has a wheel for Python {python}, or list it under compile in {FILE}"
            )
        elif (
            re.search(rf"(?<![\w-])({vendors})[=<>!~]", cause)
            or "URLs for package `torch`" in cause
        ):
            text = (
                f"a requirement would replace the image's torch {recipe.torch} ({cause}); "
                f"loosen that requirement, or set torch in {FILE}"
            )
        elif re.search(r"Python (version|ABI|implementation)|requires Python", cause):
            text = f"the packages do not suit Python {python} ({cause}); set python in {FILE}"
        else:
            text = (
                f"cannot resolve the packages ({cause}); "
                "check their names and versions, and pip's index"
            )
        super().__init__(text)


@dataclass
class Rules:
    """What a resolution obeys, beside its requirements."""

    constraints: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """A `[tool.uv]` table, as with overrides and exclusions."""
    indexes: list[Index] = field(default_factory=list)
    ties: dict[str, Index] = field(default_factory=dict)
    """Packages that may come only from one index."""
    without_sources: list[str] = field(default_factory=list)
    """Packages for which the `[tool.uv.sources]` of local and git packages do not count."""


class Resolution(NamedTuple):
    pins: dict[str, Pin]
    origins: dict[str, str]
    """The address of the index that each came from."""


class Resolver:
    def __init__(self, recipe: Recipe, python: str, uv: Uv) -> None:
        self.recipe, self.python, self.uv = recipe, python, uv
        self.vendors = {k: v for k, v in read_pins(recipe.torch_lock).items() if k != "torch"}
        """The libraries that come with the image's torch, where ezpz has a list of them."""
        # The image has these. PyPI's torch may be another vendor's, and its ezpz is not ours.
        is_recent = not re.match(r"(1|2\.[0-6])\.", recipe.torch)
        self.torch_stub = self.stub("torch", recipe.torch, TORCH_NEEDS if is_recent else ())
        self.ezpz_stub = self.stub("ezpz", __version__, ())

    def resolve(
        self, wanted: Sequence[str], rules: Rules, preferred: Mapping[str, Pin]
    ) -> Resolution:
        """Return these with the runtime's packages, and without torch's."""
        runtime = (ENVS / "runtime.in").read_text().splitlines()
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
        self, wanted: Sequence[str], rules: Rules, preferred: Mapping[str, Pin]
    ) -> dict[str, Pin]:
        """Return the versions that pip would choose for these alone, or none if they conflict."""
        options = self._write(rules, [*wanted, self.torch_stub, self.ezpz_stub])
        try:
            found = self.compile(options, preferred).pins
        except Unresolvable as error:
            if error.is_unreachable or "No solution found" not in error.text:
                raise
            return {}
        return {name: Pin(pin.requirement) for name, pin in found.items() if pin.version}

    def search(
        self, wanted: Sequence[str], rules: Rules, preferred: Mapping[str, Pin]
    ) -> Resolution:
        """Resolve them alone, each from the first of the rules' indexes that has it."""
        options = self._write(rules, [*wanted, self.torch_stub, self.ezpz_stub])
        has_default = any(index.is_default for index in rules.indexes)
        return self.compile(options, preferred, self.uv.pips_indexes_last(has_default))

    def closure(self, wanted: Sequence[str], rules: Rules | None = None) -> dict[str, Pin] | None:
        """Return what pip would install for them, with its torch. None if they conflict."""
        preferred = {"torch": Pin(f"torch=={self.recipe.torch.partition('+')[0]}")}
        try:
            return self.compile(self._write(rules or Rules(), wanted), preferred).pins
        except Unresolvable as error:
            if error.is_unreachable:
                raise
            return None

    def find(self, requirement: str, index: str | None = None) -> Pin | None:
        """Return the best match in pip's sources, or else in `index`, whatever it requires.

        An index that does not answer is an error, since it may well have one.
        """
        for more in ([], [f"--index={index}"]) if index else ([],):
            options = [*self._write(Rules(), [requirement]), "--no-deps", "--generate-hashes"]
            try:
                return next(iter(self.compile([*options, *more], {}).pins.values()), None)
            except Unresolvable as error:
                # A machine with no network may have the vendor's index as a folder.
                if error.is_unreachable and (more or not index):
                    raise
        return None

    def find_only_in(self, index: str, requirement: str) -> Pin | None:
        options = [*self._write(Rules(), [requirement]), "--no-deps", f"--default-index={index}"]
        try:
            return next(iter(self.compile(options, {}, [{}]).pins.values()), None)
        except Unresolvable as error:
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
    ) -> Resolution:
        """Run `uv pip compile`, with each of the settings of indexes until one succeeds."""
        # uv prefers the versions in its output file, and would trust its hashes too.
        output = self.uv.folder / "out.txt"
        output.write_text(write_pins({k: pin for k, pin in preferred.items() if k and not pin.url}))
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
            everything = read_pins(text)
            pins = {k: pin for k, pin in everything.items() if pin.version or "://" in pin.url}
            if len(pins) < len(everything):  # A folder may have a name only in the other format.
                exact = (pin.requirement for pin in pins.values() if pin.version)
                (file := self.uv.folder / "exact.txt").write_text("\n".join(exact))
                again = [*self._command, *options, f"--constraints={file}", "--format=pylock.toml"]
                data = parse_toml(self.uv.run(again, cwd, env, settings), "uv's answer")
                others = anchored(read_pinned(data, output, self.python), cwd or self.uv.folder)
                pins = {k: Pin(f"{k} @ {v.place}") for k, v in others.items() if v.place} | pins
            return Resolution(pins, {name_of(line): url for line, url in found})
        raise Unresolvable(failures[0], self.recipe, self.python)

    @property
    def _command(self) -> list[str]:
        return [
            *("pip", "compile", "--no-header", f"--python={sys.executable}"),
            # Any patch release, since packages ask for such as >=3.12.1.
            f"--python-version={self.python}.99",
            f"--python-platform={os.uname().machine.replace('arm64', 'aarch64')}-manylinux_2_34",
        ]

    def _write(self, rules: Rules, wanted: Sequence[str], fixed: Sequence[str] = ()) -> list[str]:
        """Write the input files, and return the options that name them."""
        indexes = list(dict.fromkeys([*rules.indexes, *rules.ties.values()]))
        names: dict[Index, str] = {}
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
