"""Someone else's record: what it asks for, what of that needs consent, and how it runs without."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.common.files import is_home_or_above
from ezpz.common.secrets import HIDDEN, redact_command, redact_variables
from ezpz.launch.request import LaunchRequest
from ezpz.runs import hf_revisions
from ezpz.runs.inputs import paths_named
from ezpz.runs.rerun import RecordedRun

# They decide what is loaded into every program, or where the reader's requests go.
_STEERING = re.compile(
    r"LD_(PRELOAD|AUDIT)|BASH_ENV|ENV|(APPTAINER|SINGULARITY)\w*|NCCL_\w+_PLUGIN|\w+_PROXY",
    re.IGNORECASE,
)


def asks(again: RecordedRun) -> list[str]:
    record = again.record
    image = record["image"]
    lines = [f"command: {shlex.join(redact_command(record['command'], {}))}"]
    if not image:
        lines.append("image: none")
    else:
        digest = f"@sha256:{image['sha256'][:12]}" if image["sha256"] else ""
        lines.append(f"image: {image['name']}{digest}")
    lines.append(f"folder: {again.imported or again.root}")
    lines += [f"bind: {bind}" for bind in record["binds"]]
    variables = redact_variables(again.arithmetic(is_own=False) | record["exports"], {})
    if variables:
        lines.append(
            "variables: " + " ".join(f"{k}={shlex.quote(v)}" for k, v in variables.items())
        )
    return lines + [f"download: {hf_revisions.title(name)}" for name in again.hub_use]


def reaches(
    again: RecordedRun,
    source: Path,
    has_command: bool,
    exports: Mapping[str, str],
    binds: Sequence[str],
) -> Iterator[str]:
    """Yield what goes beyond the image and the code's folder, unless the user typed it."""
    record, folder = again.record, again.imported or again.root
    if not record["image"]:
        yield "it runs on the host, in no image"
    elif not record["image"]["sha256"]:
        yield f"its image, {record['image']['name']}, is pinned to no digest"
    nearby = (Path.cwd(), again.imported or source.resolve().parent)
    is_near = any(place.is_relative_to(folder) for place in nearby)
    if is_home_or_above(folder) or not is_near:
        yield f"it runs in {folder}"
    for bind in again.binds(binds):
        if not Path(bind.source).resolve().is_relative_to(folder):
            yield f"it binds {bind.source}"
    variables = {name: value for name, value in record["exports"].items() if name not in exports}
    for name, value in variables.items():
        if HIDDEN in value and name in os.environ:
            yield f"it takes your own {name}"
        elif _STEERING.fullmatch(name):
            yield f"it sets {name}"
    words = [*([] if has_command else record["command"]), *variables.values()]
    shown = [Path(bind.partition(":")[0]).resolve() for bind in binds]
    for path in paths_named([again.moved(word) for word in words], again.directory()):
        if not any(path.resolve().is_relative_to(place) for place in (folder, *shown)):
            yield f"it names {path.resolve()}"


def confine(again: RecordedRun, request: LaunchRequest, is_dry_run: bool) -> LaunchRequest:
    """The container then sees the guest's folder, and neither the user's home nor their secrets."""
    folder = again.imported or again.root
    home, lent = folder / ".ezpz-home", []
    if not is_dry_run:
        try:
            if home.is_symlink():
                home.unlink()
            home.mkdir(exist_ok=True)
            (home / ".gitignore").unlink(missing_ok=True)
            (home / ".gitignore").write_text("*\n")
            lent = hf_revisions.link_revisions(again.hub_use, os.environ, home)
        except OSError as error:
            raise EzpzError(
                f"cannot make {home} ({error.strerror}); copy the folder, or add --trust"
            ) from None
    binds = [*(f"{path}:{path}:ro" for path in lent), *request.binds]
    return request._replace(binds=binds, auto_bind=False, untrusted_home=str(home))
