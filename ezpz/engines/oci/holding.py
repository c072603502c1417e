"""Holds a Docker or Podman container open."""

import contextlib
import glob
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from ezpz.cluster.programs import node_program
from ezpz.engines.entrance import (
    Entrance,
    changes_inside,
    hold_command,
    holding,
    join_argv,
    main_complaint,
)
from ezpz.engines.oci import accounts

# An image that came from a SIF sets its variables in scripts.
_ENTER = """
[ -x /.singularity.d/actions/exec ] && exec /.singularity.d/actions/exec /bin/sh -c "$0" "$1"
exec /bin/sh -c "$0" "$1"
"""
_REMOVE_SECONDS = 30
_WRITABLE = (
    "The image could not be made read-only ({}), so what the ranks write outside the bound folders "
    "ends with the job. Give each folder of results to --bind."
)


def container_name(folder: Path) -> str:
    return f"ezpz-{folder.name}"


def client_env() -> dict[str, str]:
    # podman-hpc would pass on the descriptor, which its process does not have.
    env = {name: value for name, value in os.environ.items() if name != "PMI_FD"}
    if not os.path.isdir(env.get("TMPDIR", "/")):  # noqa: PTH112 (the login node's, perhaps)
        del env["TMPDIR"]
    return env


def device_pattern(device: str) -> str:
    """Return a flag that `hold` expands on each node, since nodes differ, and login nodes more."""
    return f"--device={device}" if "*" in device else f"--device={device}*"


def _is_device(path: Path) -> bool:
    """A folder of them counts. One of links to them, as udev makes, does not."""
    files = list(path.iterdir()) if path.is_dir() else [path]
    return any(file.is_char_device() and not file.is_symlink() for file in files)


def expand_devices(argv: Sequence[str]) -> list[str]:
    expanded = []
    for word in argv:
        if word.startswith("--device=/") and "*" in word:
            files = sorted(glob.glob(word.removeprefix("--device=")))  # noqa: PTH207
            expanded += [f"--device={file}" for file in files if _is_device(Path(file))]
        else:
            expanded.append(word)
    return expanded


@contextlib.contextmanager
def hold(engine: str, argv: Sequence[str], folder: Path, can_be_joined: bool) -> Iterator[Entrance]:
    program, name, environ = argv[0], container_name(folder), folder / "environ"
    idle = f'cat /proc/$$/environ >"$0" && {{ {hold_command(folder)}; }}'
    command = ["-c", _ENTER, idle, str(environ)]
    remedy = f"check that `{engine} run` works on the node, and that the image has /bin/sh"
    flags = accounts.with_users_entries(expand_devices(argv[2:]), folder)
    whole = [*argv[:2], f"--name={name}", *flags, *command]
    try:
        with holding(whole, client_env(), folder / "log", remedy) as pid:
            env = changes_inside(environ)
            if can_be_joined and _is_on_this_kernel(pid, environ) and (join := join_argv(pid)):
                yield Entrance(join, env, notes=_make_read_only(pid, join))
            else:
                enter = ["env", "-u", "PMI_FD", program, "exec", "--interactive", name]
                notes = [] if "--read-only" in argv else [_WRITABLE.format("nsenter failed")]
                yield Entrance(enter, env, is_remote=True, notes=notes)
    finally:
        remove_container(program, folder)


def _make_read_only(pid: int, join: Sequence[str]) -> list[str]:
    """Remount the container's root, where a result would vanish with it. Return any warning.

    Podman's own `--read-only` is no use: a site's hooks, and `FIRST_SCRIPT`, write there first.
    """
    as_its_owner = [word for word in join if word not in ("--mount", "--root")]
    remount = [*node_program("ezpz.engines.oci.read_only"), str(pid)]
    result = subprocess.run([*as_its_owner, *remount], capture_output=True, errors="replace")
    return [_WRITABLE.format(main_complaint(result.stderr))] if result.returncode else []


def _is_on_this_kernel(pid: int, environ: Path) -> bool:
    """On a laptop, the engine may be in a virtual machine, whose pids are not ours."""
    try:
        return os.fsencode(environ) in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def remove_container(program: str, folder: Path) -> None:
    """For when the engine's client, which would have done it, was killed."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            [program, "rm", "--force", container_name(folder)],
            env=client_env(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_REMOVE_SECONDS,
        )
