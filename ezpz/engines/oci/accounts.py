"""Gives names to the user and their groups, in a container that has the host's lists of them."""

import contextlib
import grp
import os
import pwd
from collections.abc import Iterator, Sequence
from pathlib import Path

from ezpz.engines.spec import Bind

USERS = "/etc/passwd"
FILES = (USERS, "/etc/group")


def with_users_entries(argv: Sequence[str], folder: Path) -> list[str]:
    """On a node: where the host's files lack the user, as under LDAP, bind copies that do not."""
    words = list(argv)
    for file, entries in zip(FILES, (_user_entries(), _group_entries()), strict=True):
        if (flag := Bind(file, file, "ro").mount_flag()) not in words:
            continue
        lines = os.fsdecode(Path(file).read_bytes()).splitlines()
        known = {line.partition(":")[0] for line in lines}
        missing = [entry for entry in entries if entry.partition(":")[0] not in known]
        is_root_inside = file == USERS and os.getuid() and "--user=0:0" in words
        first = list(_user_entries(as_root=True)) if is_root_inside else []
        if first or missing:
            copy = folder / Path(file).name
            copy.write_bytes(os.fsencode("\n".join([*first, *lines, *missing, ""])))
            words[words.index(flag)] = Bind(str(copy), file, "ro").mount_flag()
    return words


def _user_entries(as_root: bool = False) -> Iterator[str]:
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.getuid())
        ids = "0:0" if as_root else f"{user.pw_uid}:{user.pw_gid}"
        yield f"{user.pw_name}:x:{ids}::{user.pw_dir}:/bin/sh"


def _group_entries() -> Iterator[str]:
    for number in sorted({os.getgid(), *os.getgroups()}):
        with contextlib.suppress(KeyError):
            yield f"{grp.getgrgid(number).gr_name}:x:{number}:"
