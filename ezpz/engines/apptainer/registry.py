"""Moves images between the store and OCI registries, through Apptainer."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ezpz.cluster.scratch import work_folder
from ezpz.engines.apptainer.engine import Apptainer
from ezpz.errors import EzpzError
from ezpz.images.sources import REMOTE
from ezpz.images.store import Image, Store


def pull(
    store: Store, engine: Apptainer, source: str, tag: str, scratch: Path, env: Mapping[str, str]
) -> Image:
    """A source with no scheme is tried as a SIF that `push` sent, then as a Docker image."""
    sources = [source] if REMOTE.fullmatch(source) else [f"oras://{source}", f"docker://{source}"]
    with work_folder("builds", parent=scratch) as folder:
        # Its cache would keep a second copy in the home directory.
        argv = ["pull", "--force", "--disable-cache", str(folder / "image.sif")]
        env = {**env, "APPTAINER_TMPDIR": str(folder), "SINGULARITY_TMPDIR": str(folder)}
        for uri in sources:
            if not (complaint := _run(engine, [*argv, uri], env)):
                return store.add(folder / "image.sif", tag)
    raise EzpzError(
        f"cannot fetch {source} ({complaint}); check the name and https_proxy, "
        "or run `apptainer registry login`"
    )


def push(engine: Apptainer, image: Image, target: str, env: Mapping[str, str]) -> str:
    """Send the file as it is, so that whoever pulls it gets the same digest."""
    if (match := REMOTE.fullmatch(target)) and match[1] != "oras":
        raise EzpzError(
            f"a SIF cannot be pushed as {match[1]}://; "
            f"write oras://{match[2]}, or add --engine docker"
        )
    uri = target if match else f"oras://{target}"
    if complaint := _run(engine, ["push", str(image.path), uri], env):
        raise EzpzError(
            f"cannot push to {uri} ({complaint}); check the name and https_proxy, "
            "or run `apptainer registry login`"
        )
    return uri


def _run(engine: Apptainer, arguments: list[str], env: Mapping[str, str]) -> str | None:
    """Return what went wrong."""
    result = subprocess.run(
        [engine.program, *arguments],
        env={**env, "PATH": f"{env.get('PATH', os.defpath)}:{engine.helper_dir}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    last = (result.stderr.strip().splitlines() or ["no message"])[-1]
    return " ".join(last.split()) if result.returncode else None
