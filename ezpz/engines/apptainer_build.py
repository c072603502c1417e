"""Builds, pulls and pushes images with Apptainer alone, and without root."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError, is_zstd_error
from ezpz.common.files import remove_tree, work_folder
from ezpz.engines import spython_call
from ezpz.engines.base import ContainerSpec, PushPullSettings
from ezpz.images.bases import REGISTRY_REMEDY, BaseImage
from ezpz.images.builder import RECIPE_COMMAND, ImageBuilder
from ezpz.images.steps import VERBOSE_REMEDY, BuildProgress
from ezpz.sif import unsquashfs_command
from ezpz.store import REGISTRY_URI, SifImage, Store

if TYPE_CHECKING:
    from ezpz.engines.apptainer import Apptainer

# A site's default binds and variables are meant for jobs, and break a writable build.
_FOR_JOBS = re.compile(r"(APPTAINER|SINGULARITY)(ENV_|_(BIND|MOUNT|CONTAINLIBS|NV|ROCM))")
_ISOLATED = ("--cleanenv", "--no-mount=home,cwd,tmp,bind-paths", "--pwd=/")
# So do these flags, which mount something or set the job's variables.
_JOB_OPTIONS = (
    *("--bind", "-B", "--mount", "--overlay", "-o", "--home", "-H", "--scratch", "-S"),
    *("--fusemount", "--env", "--env-file", "--pwd", "--cwd"),
)
_JOB_SWITCHES = ("--nv", "--nvccli", "--rocm", "--writable-tmpfs")
# The flags of `apptainer exec` that `apptainer build` has too.
_BUILD_TAKES = ("--fakeroot", "-f", "--ignore-subuid", "--ignore-fakeroot-command")
_LOGIN_REMEDY = "check the name and https_proxy, or run `apptainer registry login`"


def drop_flags_unfit_for_builds(site_flags: Sequence[str]) -> list[str]:
    """Return a site's Apptainer flags without those, such as binds, that would break a build."""
    kept, words = [], iter(site_flags)
    for word in words:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if word in _JOB_OPTIONS:
            next(words, None)
        elif name not in (*_JOB_OPTIONS, *_JOB_SWITCHES):
            kept.append(word)
    return kept


class SandboxBuilder(ImageBuilder):
    """An image builder that changes the files in an Apptainer sandbox, a writable folder."""

    def __init__(
        self, folder: Path, engine: Apptainer, progress: BuildProgress, site_flags: Sequence[str]
    ) -> None:
        super().__init__(folder, "apptainer", progress)
        self._site_flags = drop_flags_unfit_for_builds(site_flags)
        self._engine, self._mksquashfs = engine, engine.require_squashfs_tool("mksquashfs")
        self._root = self._current = folder / "root"
        (folder / "tmp").mkdir()
        path = [*os.get_exec_path(engine.env), engine.program_dir, "/usr/sbin"]
        self._env = {k: v for k, v in engine.env.items() if not _FOR_JOBS.match(k)}
        self._env["PATH"] = os.pathsep.join([str(_name_it_singularity(engine, folder)), *path])
        for tool in ("APPTAINER", "SINGULARITY"):  # The defaults are in home, which may be small.
            self._env |= {f"{tool}_TMPDIR": f"{folder}/tmp", f"{tool}_CACHEDIR": f"{folder}/cache"}

    def can_run_zstd(self) -> bool:
        """Whether this Apptainer can run a zstd-compressed image, found by trying a tiny one."""
        empty = self.folder / "empty"
        empty.mkdir()
        image = self.folder / "empty.sqfs"
        packed = run_command([self._mksquashfs, empty, image, "-comp", "zstd"])
        if packed.returncode:
            return "not supported" not in packed.stderr
        argv = [*self._engine.argv(ContainerSpec(flags=self._site_flags)), str(image), "true"]
        return not is_zstd_error(run_command(argv, env=self._env).stderr)

    def _spython(self, method: str, remedy: str, **arguments: object) -> list[str]:
        call = [sys.executable, "-P", spython_call.__file__, method, json.dumps(arguments)]
        return self.run(call, remedy)

    def open_base_image(self, base: BaseImage) -> str:
        if base.kind == "sif":
            # Not `apptainer build`: as root, it needs capabilities that many machines withhold.
            unsquashfs = self._engine.require_squashfs_tool("unsquashfs")
            self.run(unsquashfs_command(unsquashfs, Path(base.source), str(self._root)))
        elif base.kind == "tarball":
            self._convert(self._unpack_tarball(base.source))
        elif base.kind == "uri":
            self._convert(base.source, REGISTRY_REMEDY)
        else:
            self._convert(f"{base.kind}:{base.source}")
        for name in ("mnt", "etc/hosts", "etc/resolv.conf"):  # The steps' binds cover these.
            if not os.path.lexists(path := self._root / name):
                if name == "mnt":
                    path.mkdir()
                else:
                    path.touch()
        fetched = self.folder / "cache/cache/blob/index.json"
        if base.kind != "uri" or not fetched.exists():
            return ""
        return str(json.loads(fetched.read_bytes())["manifests"][0]["digest"])

    def _convert(self, source: str, remedy: str = "check that it is a whole Linux image") -> None:
        where = {"recipe": source, "image": str(self._root)}
        options = ["--fix-perms", *(flag for flag in self._site_flags if flag in _BUILD_TAKES)]
        self._spython("build", remedy, **where, sandbox=True, options=options)

    def _unpack_tarball(self, tarball: str) -> str:
        plain = self.folder / "plain"
        plain.mkdir()
        # Only root can make device nodes, and the engine brings its own /dev.
        skip_devices = ["--anchored", "--exclude=./dev/*", "--exclude=dev/*"]
        argv = ["tar", "-xpf", tarball, "-C", str(plain), "--no-same-owner", *skip_devices]
        self.run(argv, "name a whole tarball of a root file system")
        if not (plain / "etc").is_dir():
            raise EzpzError(f"{tarball} has no /etc; name a tarball of a root file system")
        return str(plain)

    def open_layer_copy(self, layer: Path) -> None:
        flags = ["-no-xattrs", "-no-progress", "-dest", str(self._root)]
        unsquashfs = self._engine.require_squashfs_tool("unsquashfs")
        self.run([unsquashfs, *flags, "-excludes", layer, "dev/*"])
        self._current = self._root

    def run_step_as_root(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> None:
        flags = ["--writable"]
        if arguments[0] in ("apt-source", "system") and not self._engine.as_root:
            flags.append("--fakeroot")
        self._execute(arguments, remedy, *flags)

    def run_recipe_step(self, arguments: Sequence[str], remedy: str = VERBOSE_REMEDY) -> list[str]:
        return self._execute(arguments, remedy)

    def _execute(self, arguments: Sequence[str], remedy: str, *flags: str) -> list[str]:
        return self._spython(
            "execute",
            remedy,
            image=str(self._current),
            command=[*RECIPE_COMMAND, *arguments],
            bind=[f"{self.context}:/mnt", "/etc/hosts"],
            options=[*self._engine.namespace_flags, *self._site_flags, *_ISOLATED, *flags],
        )

    def pack_squashfs(self, flags: Sequence[str], layer: Path) -> Path:
        # The engine's notes on the base name this machine's scratch folder.
        (self._root / ".singularity.d/labels.json").write_text("{}\n")
        (self._root / ".singularity.d/Singularity").unlink(missing_ok=True)
        # Bootstrap tools copy these from the host; the engine binds the node's own over them.
        for name in ("hostname", "hosts", "resolv.conf"):
            (self._root / "etc" / name).unlink(missing_ok=True)
            (self._root / "etc" / name).touch()
        squashfs = self.folder / "layer.squashfs"
        self.run([self._mksquashfs, self._root, squashfs, *flags])
        remove_tree(self._root)
        return squashfs

    def use_layer(self, layer: Path) -> None:
        self._current = layer

    def add_to_squashfs(self, addition: Path, squashfs: Path, flags: Sequence[str]) -> None:
        self.run([self._mksquashfs, addition, squashfs, *flags])

    def use_image(self, sif: Path, metadata: Mapping[str, object]) -> None:
        self._current = sif


def _name_it_singularity(engine: Apptainer, folder: Path) -> Path:
    """Return a folder for PATH in which the engine is called `singularity`, as spython needs.

    The engine writes to spython's own output: spython would hold back a build's messages until
    its end, and fail on a byte that is not UTF-8.
    """
    wrapper = folder / "bin/singularity"
    wrapper.parent.mkdir()
    wrapper.write_text(
        "#!/bin/sh\n"
        '[ "$1" = --version ] || exec >"/proc/$PPID/fd/1" 2>&1\n'
        f'exec {shlex.quote(engine.program)} "$@"\n'
    )
    wrapper.chmod(0o700)
    return wrapper.parent


def pull_sif(
    store: Store, engine: Apptainer, source: str, tag: str, transfer: PushPullSettings
) -> SifImage:
    """Pull an image into ezpz's image store. A bare name is tried as oras://, then docker://."""
    has_scheme = REGISTRY_URI.fullmatch(source)
    with work_folder("builds", parent=transfer.scratch) as folder:
        # Apptainer's cache would keep a second copy in the home directory.
        argv = ["pull", "--force", "--disable-cache", str(folder / "image.sif")]
        env = {**transfer.env, "APPTAINER_TMPDIR": str(folder), "SINGULARITY_TMPDIR": str(folder)}
        for uri in [source] if has_scheme else [f"oras://{source}", f"docker://{source}"]:
            if not (complaint := _run(engine, [*argv, uri], env)):
                return store.add(folder / "image.sif", tag)
    raise EzpzError(f"cannot fetch {source} ({complaint}); {_LOGIN_REMEDY}")


def push_sif(engine: Apptainer, image: SifImage, target: str, env: Mapping[str, str]) -> str:
    """Push a SIF unchanged, so that it keeps its digest. Return a line that says where it went."""
    if (match := REGISTRY_URI.fullmatch(target)) and match[1] != "oras":
        remedy = f"write oras://{match[2]}, or add --engine docker"
        raise EzpzError(f"a SIF cannot be pushed as {match[1]}://; {remedy}")
    uri = target if match else f"oras://{target}"
    if complaint := _run(engine, ["push", str(image.path), uri], env):
        raise EzpzError(f"cannot push to {uri} ({complaint}); {_LOGIN_REMEDY}")
    return f"{uri} has sha256:{image.sha256}"


def _run(engine: Apptainer, arguments: list[str], env: Mapping[str, str]) -> str | None:
    """Run Apptainer, and return the last line of its error if it fails."""
    path = f"{env.get('PATH', os.defpath)}:{engine.program_dir}"
    result = run_command([engine.program, *arguments], env={**env, "PATH": path})
    last = (result.stderr.strip().splitlines() or ["no message"])[-1]
    return " ".join(last.split()) if result.returncode else None
