"""Asks uv for versions and hashes, from the indexes that pip is set to use."""

import ast
import functools
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ezpz._version import __version__
from ezpz.cluster.scratch import work_folder
from ezpz.errors import EzpzError
from ezpz.images.checkout import FILE
from ezpz.images.pins import URL_USER, Pin, read_pins, runtime_pins, write_pins
from ezpz.images.recipe import ENVS, Recipe

# What torch has required since 2.7.
TORCH_NEEDS = ("sympy>=1.13.3", "typing-extensions>=4.10", "networkx>=2.5.1", "fsspec>=0.8.5")


class Unresolvable(EzpzError):
    def __init__(self, output: str, recipe: Recipe, python: str, torchs: Iterable[str]) -> None:
        cause = URL_USER.sub("", " ".join(re.sub(r"[×╰─▶│├]", "", output).split()))
        # uv's hints name flags of its own.
        self.cause = cause = re.split(r"\bhint:", cause)[0].strip()[:900]
        vendors = "|".join(map(re.escape, ["torch", *torchs]))
        if (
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


class Resolver:
    def __init__(self, recipe: Recipe, python: str) -> None:
        self._recipe, self._python = recipe, python
        self._torchs = {k: v for k, v in read_pins(recipe.torch_lock).items() if k != "torch"}

    def resolve(
        self, wanted: Sequence[str], constraints: Sequence[str], preferred: Mapping[str, Pin]
    ) -> dict[str, Pin]:
        """Return these with the runtime's packages, and without torch's."""
        recipe, shared = self._recipe, runtime_pins(self._recipe)
        runtime = (ENVS / "runtime.in").read_text().splitlines()
        needed = [*shared, *(line for line in runtime if line not in recipe.without)]
        with work_folder("locks") as folder:
            # The image has these. PyPI's torch may be another vendor's, and its ezpz is not ours.
            is_recent = not re.match(r"(1|2\.[0-6])\.", recipe.torch)
            stubs = [
                _stub(folder, "torch", recipe.torch, TORCH_NEEDS if is_recent else ()),
                _stub(folder, "ezpz", __version__, ()),
            ]
            fixed = [*constraints, *(pin.requirement for pin in self._torchs.values())]
            (folder / "fixed.txt").write_text("\n".join(fixed), encoding="utf-8")
            # uv prefers the versions in its output file.
            kept = {k: pin for k, pin in (shared | dict(preferred)).items() if k and not pin.url}
            (folder / "out.txt").write_text(write_pins(kept))
            left_out = (f"--no-emit-package={name}" for name in ("torch", "ezpz", *self._torchs))
            options = ["--constraint=fixed.txt", *left_out]
            return self._compile(folder, [*wanted, *needed, *stubs], options)

    def find(self, requirement: str, index: str | None = None) -> Pin | None:
        """Return the best match in pip's sources, or else in `index`, whatever it requires."""
        for options in ([], [f"--index={index}"]) if index else ([],):
            with work_folder("locks") as folder:
                try:
                    found = self._compile(folder, [requirement], ["--no-deps", *options])
                except Unresolvable:
                    continue
            return next(iter(found.values()), None)
        return None

    def _compile(
        self, folder: Path, lines: Sequence[str], options: Sequence[str]
    ) -> dict[str, Pin]:
        import uv

        (folder / "in.txt").write_text("\n".join(lines), encoding="utf-8")
        argv = [
            *(uv.find_uv_bin(), "pip", "compile", "in.txt", *options),
            *("--output-file=out.txt", "--generate-hashes", "--no-header", "--no-annotate"),
            *("--quiet", "--color=never", f"--python={sys.executable}"),
            # Any patch release, since packages ask for such as >=3.12.1.
            f"--python-version={self._python}.99",
            f"--python-platform={os.uname().machine.replace('arm64', 'aarch64')}-manylinux_2_34",
        ]
        result = subprocess.run(
            argv,
            cwd=folder,
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if result.returncode:
            raise Unresolvable(result.stderr, self._recipe, self._python, self._torchs)
        return read_pins((folder / "out.txt").read_text(encoding="utf-8"))

    @functools.cached_property
    def _env(self) -> dict[str, str]:
        """A build downloads with pip, so uv must look where pip does."""
        listing = subprocess.run(
            [sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True
        )
        found = re.findall(r"^(global|download|:env:)\.([\w-]+)=(.*)", listing.stdout, re.MULTILINE)
        pips = {
            key: ast.literal_eval(value)
            for _, key, value in sorted(found, key=lambda row: row[0], reverse=True)
        }
        settings = {
            "UV_DEFAULT_INDEX": pips.get("index-url"),
            "UV_INDEX": " ".join(pips.get("extra-index-url", "").split()),
            "UV_FIND_LINKS": ",".join(pips.get("find-links", "").split()),
            "SSL_CERT_FILE": pips.get("cert"),
            "UV_INDEX_STRATEGY": "unsafe-best-match",  # As pip does.
        }
        return {name: value for name, value in settings.items() if value} | dict(os.environ)


def _stub(folder: Path, name: str, version: str, requires: Iterable[str]) -> str:
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        metadata += "".join(f"Requires-Dist: {line}\n" for line in requires)
        files = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n"}
        info = f"{name}-{version}.dist-info"
        files["RECORD"] = "".join(f"{info}/{file},,\n" for file in (*files, "RECORD"))
        for file, text in files.items():
            wheel.writestr(f"{info}/{file}", text)
    return f"{name} @ {path.as_uri()}"
