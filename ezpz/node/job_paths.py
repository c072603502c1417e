"""Finds the binds that only a node can know: its scratch folders, and files of settings."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ezpz.engines.base import Bind
from ezpz.node import path_variables
from ezpz.node.choosers import chooses_hosts_part
from ezpz.node.sight import Sight

SYSTEMS_NCCL_SETTINGS = ("/etc/nccl.conf", "/etc/rccl.conf")

_DEFAULT_TOPOLOGY = "/var/run/nvidia-topologyd/virtualTopology.xml"
_ENGINES_OWN = ("/dev", "/proc", "/sys")
# The host's would hide the image's programs.
_SYSTEM_TREES = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr", "/venv", "/env", "/ezpz")
_SYSTEM_FOLDERS = ("/", "/opt", "/run", "/var", "/var/lib", "/var/run")


def find_node_binds(
    env: Mapping[str, str], shown: Sequence[str], folder: Path, notes: list[str]
) -> list[Bind]:
    """`shown` are the paths that the container sees already. `folder` takes the copies."""
    sight = Sight([*shown, *_ENGINES_OWN], _is_images_own)
    files = [_DEFAULT_TOPOLOGY]
    for name, value in sorted(env.items()):
        if path_variables.FILES.fullmatch(name):
            files.append(value.removeprefix("FILE:"))  # As Kerberos writes it.
        elif path_variables.JOB_FOLDERS.fullmatch(name) and _is_folder(value):
            sight.show(Path(value))

    copies = {}
    for number, file in enumerate(nccl_settings_files(env)):
        settings = list(_read_settings(file))
        files += [file, *(v for k, v in settings if path_variables.FILES.fullmatch(k))]
        if left_out := [name for name, value in settings if chooses_hosts_part(name, value)]:
            copies[file] = folder / f"nccl-{number}.conf"
            kept = (f"{name}={value}\n" for name, value in settings if name not in left_out)
            copies[file].write_bytes(os.fsencode("".join(kept)))
            notes.append(
                f"The ranks read {file} without {', '.join(left_out)}, since the image lacks the "
                "host's plugins. `-x NAME=VALUE` passes a setting."
            )

    by_target: dict[str, str] = {}
    for file in filter(_is_readable_file, files):
        unseen = sight.leaves_at(Path(file))
        if unseen or file in copies:
            source = copies.get(file) or Path(file).resolve()
            by_target.setdefault(str(unseen or file), str(source))
    folders = [Bind(path) for path in sight.added]
    return folders + [Bind(source, target, "ro") for target, source in by_target.items()]


def nccl_settings_files(env: Mapping[str, str]) -> list[str]:
    """Return the files that NCCL and RCCL would read on the host."""
    in_home = [f"{env.get('HOME', '')}/.{name}.conf" for name in ("nccl", "rccl")]
    users = [env["NCCL_CONF_FILE"]] if env.get("NCCL_CONF_FILE") else in_home
    return list(filter(_is_readable_file, dict.fromkeys([*users, *SYSTEMS_NCCL_SETTINGS])))


def _read_settings(file: str) -> Iterator[tuple[str, str]]:
    for line in os.fsdecode(Path(file).read_bytes()).splitlines():
        name, sign, value = line.partition("=")
        if sign and not name.startswith("#"):
            yield name, value


def _is_folder(path: str) -> bool:
    return path.startswith("/") and os.path.isdir(path)  # noqa: PTH112 (never raises)


def _is_readable_file(path: str) -> bool:
    return path.startswith("/") and os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 (never raises)


def _is_images_own(path: str) -> bool:
    return path in _SYSTEM_FOLDERS or any(map(Path(path).is_relative_to, _SYSTEM_TREES))
