"""`ezpz.lock`: a project's packages at exact versions, resolved by uv around the vendor's torch."""

import ast
import contextlib
import dataclasses
import hashlib
import os
import re
import subprocess
import sys
import urllib.parse
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ezpz._version import __version__
from ezpz.cluster.scratch import work_folder
from ezpz.errors import EzpzError
from ezpz.files import atomic_write
from ezpz.images.checkout import FILE, source_files
from ezpz.images.pins import Pin, canonical, name_of, read_pins, runtime_pins, write_pins
from ezpz.images.project import Project, find_project
from ezpz.images.recipe import ENVS, Recipe, digest_of, load_recipe
from ezpz.images.store import sha256_of

LOCK_FORMAT = 1

_HEADER = "# Made by `ezpz lock`; commit it.\n# format: {format}\n# inputs: {inputs}\n"
_BUILT = "\n# What the first build found:\n"
_PINNED_GIT = re.compile(r"git\+.+@[0-9a-f]{40}(#.*)?")
_URL_USER = re.compile(r"(?<=://)(?!git@)[^/@\s]+@")


class Lock(NamedTuple):
    text: str
    """Without what the first build added, so that it is the same before and after."""
    built: dict[str, str]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def pins(self) -> dict[str, Pin]:
        return read_pins(self.text)


def read_lock(project: Project) -> Lock:
    if not project.lock.exists():
        raise EzpzError(f"{project.root} has no ezpz.lock; run `ezpz lock`")
    text, _, built = project.lock.read_text(encoding="utf-8-sig", errors="replace").partition(
        _BUILT
    )
    header = dict(re.findall(r"^# (format|inputs): (\w+)", text, re.MULTILINE))
    if not header.get("format", "").isdecimal() or re.search(r"^(<{7}|-)", text, re.MULTILINE):
        raise EzpzError(f"{project.lock} is damaged; restore it, or run `ezpz lock`")
    if int(header["format"]) > LOCK_FORMAT:
        raise EzpzError(f"{project.lock} was written by a newer ezpz; upgrade this one")
    if header.get("inputs") != project.identity:
        raise EzpzError(f"{project.lock} is out of date with {FILE}; run `ezpz lock`")
    return Lock(text, dict(re.findall(r"^# (\S+) (\S+)$", built, re.MULTILINE)))


def why_stale(name: str, metadata: Mapping[str, Any]) -> str | None:
    """Say why one of ezpz's images lacks the packages of the project here, if it does."""
    try:
        project = find_project()
    except EzpzError:
        return None  # `ezpz lock` says what is wrong with it.
    if not (built_for := metadata.get("project")):
        return f"{name} lacks the packages of {project.root / FILE}; `ezpz image build` adds them"
    if (built_for["name"], metadata["vendor"]) != (project.name, project.vendor):
        return None
    with contextlib.suppress(EzpzError):
        if read_lock(project).sha256 == metadata["lock_sha256"]:
            return None
    return f"{name} is older than {FILE} or its lock; `ezpz lock && ezpz image build` updates it"


def locked_recipe(project: Project, lock: Lock) -> Recipe:
    """The lock's torch stays, even when a later ezpz has another default."""
    return load_recipe(project.vendor, _torch_in(lock.text) or project.torch)


def _torch_in(text: str) -> str | None:
    match = re.search(r"^# torch: (\S+)", text, re.MULTILINE)
    return match[1] if match else None


def _vendor_of(torch: str) -> str:
    """PyPI's build, which has no suffix, is for CUDA."""
    suffix = torch.partition("+")[2]
    return next((name for name in ("cpu", "rocm", "xpu") if suffix.startswith(name)), "cuda")


def record_build(project: Project, lock: Lock, found: Mapping[str, str]) -> None:
    lines = "".join(f"# {name} {value}\n" for name, value in sorted(found.items()))
    with atomic_write(project.lock) as partial:
        partial.write_text(lock.text + _BUILT + lines, encoding="utf-8")


def hash_of(path: Path) -> str:
    if not path.exists():
        raise EzpzError(f"{path} does not exist; check its path in {FILE}")
    if path.is_file():
        return f"sha256:{sha256_of(path)}"
    parts = (os.fsencode(name) + b"\0" + (path / name).read_bytes() for name in source_files(path))
    return f"sha256:{digest_of(parts)}"


def local_path(project: Project, pin: Pin) -> Path | None:
    is_local = pin.url.startswith("file:")
    return project.root / urllib.parse.unquote(pin.url.removeprefix("file:")) if is_local else None


def cpu_twin(project: Project, folder: Path) -> Project:
    """Return the project as for the CPU, locked to the same versions. That lock is in `folder`."""
    lock = read_lock(project)
    if project.vendor == "cpu":
        return project
    commits = {name: pin.requirement for name, pin in lock.pins.items() if "git+" in pin.url}
    twin = dataclasses.replace(
        project,
        vendor="cpu",
        torch=locked_recipe(project, lock).torch.partition("+")[0],
        packages=[commits.get(name_of(line), line) for line in project.packages],
        compile=(),
        lock_elsewhere=folder / f"{lock.sha256}.lock",
    )
    if not twin.lock.exists():
        make_lock(twin, preferred=lock.pins)
    return twin


def make_lock(
    project: Project,
    upgrade: bool = False,
    preferred: Mapping[str, Pin] | None = None,
    first_torch: Callable[[str], str | None] = lambda _: None,
) -> bool:
    """Return whether the lock changed. Versions stay as they were, unless they must move.

    `first_torch` chooses a vendor's torch, if neither the project nor its lock names one.
    """
    old = (
        project.lock.read_text(encoding="utf-8-sig", errors="replace")
        if project.lock.exists()
        else ""
    )
    locked = _torch_in(old)
    if locked and _vendor_of(locked) != project.vendor:
        locked = None
    recipe = load_recipe(project.vendor, project.torch or locked or first_torch(project.vendor))
    unresolved = {}
    wanted = [line for line in project.packages if name_of(line) != "ezpz"]
    for line in project.compile:
        # Asking these for their dependencies would run their setup.py, which needs torch.
        if _is_path(line) or "git+" in line:
            pin = _pin_source(project, line)
            unresolved[name_of(pin.requirement)] = pin
        else:
            wanted.append(line)
    kept = {} if upgrade else preferred or read_pins(old)
    pins = _resolve(project, recipe, [_as_url(project, line) for line in wanted], kept) | unresolved
    text = _HEADER.format(format=LOCK_FORMAT, inputs=project.identity)
    text += f"# torch: {recipe.torch}\n{write_pins(pins)}"
    if text == old.partition(_BUILT)[0]:
        return False
    with atomic_write(project.lock) as partial:
        partial.write_text(text, encoding="utf-8")
    return True


def _is_path(line: str) -> bool:
    return line.startswith((".", "/")) or (line.endswith((".whl", ".tar.gz")) and ":" not in line)


def _as_url(project: Project, line: str) -> str:
    if not _is_path(line):
        return line
    hash_of(path := Path(os.path.normpath(project.root / line)))
    return path.as_uri()


def _relative(project: Project, name: str, path: Path) -> Pin:
    url = urllib.parse.quote(os.path.relpath(path, project.root))
    return Pin(f"{name} @ file:{url}", (hash_of(path),))


def _pin_source(project: Project, line: str) -> Pin:
    if _is_path(line):
        path = Path(os.path.normpath(project.root / line))
        return _relative(project, canonical(re.sub(r"[^\w.-]", "_", path.name)), path)
    name, _, url = (part.strip() for part in line.partition("@"))
    if not (name_of(line) and _PINNED_GIT.fullmatch(url)):
        raise EzpzError(
            f"{name_of(line) or 'a git package'} under compile has no whole commit; "
            "write NAME @ git+URL@COMMIT"
        )
    return Pin(f"{canonical(name)} @ {_URL_USER.sub('', url)}")


def _resolve(
    project: Project, recipe: Recipe, wanted: list[str], kept: Mapping[str, Pin]
) -> dict[str, Pin]:
    import uv

    shared = runtime_pins(recipe)
    torchs = {k: v for k, v in read_pins(recipe.torch_lock).items() if k != "torch"}
    runtime = (ENVS / "runtime.in").read_text().splitlines()
    given = {"torch": recipe.torch, "ezpz": __version__}
    with work_folder("locks") as folder:
        # The image has these. PyPI's torch may be another vendor's, and its ezpz is not ours.
        stubs = [f"{name} @ {_stub_wheel(folder, name, v).as_uri()}" for name, v in given.items()]
        needed = [*shared, *(line for line in runtime if line not in recipe.without)]
        (folder / "in.txt").write_text("\n".join([*wanted, *needed, *stubs]), encoding="utf-8")
        (folder / "fixed.txt").write_text("\n".join(pin.requirement for pin in torchs.values()))
        # uv prefers the versions in its output file.
        preferred = {
            name: pin for name, pin in (shared | dict(kept)).items() if name and not pin.url
        }
        (output := folder / "out.txt").write_text(write_pins(preferred))
        argv = [
            *(uv.find_uv_bin(), "pip", "compile", "in.txt", "--constraint=fixed.txt"),
            *("--output-file=out.txt", "--generate-hashes", "--no-header", "--no-annotate"),
            *("--quiet", "--color=never", f"--python={sys.executable}"),
            f"--python-version={recipe.python}",
            f"--python-platform={os.uname().machine.replace('arm64', 'aarch64')}-manylinux_2_34",
            *(f"--no-emit-package={name}" for name in (*given, *torchs)),
        ]
        result = subprocess.run(
            argv,
            cwd=folder,
            env=_uv_env(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if result.returncode:
            raise _unresolvable(result.stderr, recipe, [*torchs])
        pins = read_pins(output.read_text(encoding="utf-8"))
    for name, pin in pins.items():
        if pin.url.startswith("file://"):
            path = Path(urllib.parse.unquote(pin.url.removeprefix("file://")))
            pins[name] = _relative(project, name, path)
        elif pin.url:
            pins[name] = pin._replace(requirement=_URL_USER.sub("", pin.requirement))
    return pins


def _stub_wheel(folder: Path, name: str, version: str) -> Path:
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n"}
        info = f"{name}-{version}.dist-info"
        files["RECORD"] = "".join(f"{info}/{file},,\n" for file in (*files, "RECORD"))
        for file, text in files.items():
            wheel.writestr(f"{info}/{file}", text)
    return path


def _uv_env() -> dict[str, str]:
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


def _unresolvable(output: str, recipe: Recipe, torchs: list[str]) -> EzpzError:
    cause = _URL_USER.sub("", " ".join(re.sub(r"[×╰─▶│├]", "", output).split()))[:900]
    vendors = "|".join(map(re.escape, ["torch", *torchs]))
    if re.search(rf"(?<![\w-])({vendors})[=<>!~]", cause) or "URLs for package `torch`" in cause:
        return EzpzError(
            f"a requirement would replace the image's torch {recipe.torch} ({cause}); "
            f"loosen that requirement, or set torch in {FILE}"
        )
    return EzpzError(
        f"cannot resolve the packages ({cause}); check their names and versions, and pip's index"
    )
