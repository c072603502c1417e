"""Makes the user's environment variables mean the same in a container as on the host.

Many name files that images lack, such as locales, time zones and certificates. The host's are
copied before the container starts, and used if the image turns out to have none. Others would break
the image's libraries, and must stay outside.

`host_env` is the node's own environment. `env` adds the plan's variables, which may come from
someone else's record, and so never choose the folders that files are copied from. Each `prepare_`
function returns another, which gives the ranks' variables once the container has started.
"""

import collections
import contextlib
import functools
import os
import pwd
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from shlex import join, quote

from ezpz.common.files import atomic_write, make_private_folder
from ezpz.engines.base import HOST_ONLY_VARIABLES, STARTUP_SCRIPT

Env = Mapping[str, str]
Changes = dict[str, str | None]
"""New values for environment variables. None unsets one."""

CA_BUNDLE_VARIABLES = re.compile(
    r"\w*(CA_BUNDLE|CA_CERTS(_FILE)?|SSL_CERT_FILE|SSL_CAINFO|SSL_ROOTS_FILE_PATH)|PIP_CERT"
)
"""Variables that name a file of certificate authorities. The image often has another there."""
ONLY_TCP = r"(tcp|sockets)(;\w+)?(,(tcp|sockets|shm)(;\w+)?)*"

# Most patterns here are left uncompiled, since a launch without an image needs none of them.
# The variables that select a part of the collectives, each with the values that any image honours.
_FABRIC_SELECTORS = {
    "NCCL_NET": "Socket|IB",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_(TUNER|PROFILER|GIN|ENV)_PLUGIN": "none|/.*",
    "FI_PROVIDER|I_MPI_OFI_PROVIDER": rf"{ONLY_TCP}|shm|\^.*",
    "CCL_PROCESS_LAUNCHER": "none|torchrun",
    "CCL_ATL_TRANSPORT": "ofi",
    "CCL_KVS_MODE": "pmi",
    "I_MPI_FABRICS": "shm|ofi|shm:ofi",
    "(CCL|I_MPI|ONEAPI)_ROOT|(FI_PROVIDER|CCL_KERNEL|CCL_.*_LIBRARY|CCL_CONFIGURATION)_PATH": "",
    "I_MPI_PMI|I_MPI_(OFI|PMI)_LIBRARY.*": "",
}
# These describe the job or the shell, and a launcher gives each task its own.
_ALWAYS_KEPT = (
    r"(EZPZ|SLURMD?|SRUN|PBS|PALS|PMIX?|OMPI|HYDRA|I_MPI_HYDRA|(APPTAINER|SINGULARITY)(ENV)?)_.*"
    r"|HOME|PWD|OLDPWD|TMPDIR|PATH|_"
)
# But a job that cannot see its scratch folder must not go on in silence.
_JOB_SCRATCH = r"(SLURM|PBS)_\w*(TMPDIR|SCRATCH|JOBFS)"
_COMPILERS = r"CC|CXX|FC|F77|F90|CUDACXX|CUDAHOSTCXX|NVCC_CCBIN|CMAKE_\w+_COMPILER"
_LIBRARY_SETTINGS = r"(NCCL|RCCL|CCL|FI|OFI|I_MPI|MPIR|UCX|ONEAPI|SYCL|ROCM|HIP|CUDA)_.*"
_LONGEST_PATH = 1024
# A socket's path may have 107 bytes, and multiprocessing adds up to 40.
_LONGEST_TMPDIR = 64
_SEARCH_PATHS = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH"),
    *("CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "LD_PRELOAD"),
)
_APPTAINER_DRIVER = "/.singularity.d/libs"
# Names of these forms cannot lead to a file outside the system's folders.
_SAFE_NAME = r"(?a)\w[\w.@+-]{0,99}"
_SAFE_ZONE = r"(?a)\w[\w+-]{0,30}(/[\w+-]{1,30}){0,3}"
_ZONES = "/usr/share/zoneinfo"
_TERMINFO = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo")
_LOCALES = "/usr/lib/locale"
_BUILT_IN_LOCALES = ("C", "POSIX", "C.UTF-8", "C.utf8")
# In the order of glibc's numbers. LC_ALL has a number, but no file.
_CATEGORIES = (
    *("LC_CTYPE", "LC_NUMERIC", "LC_TIME", "LC_COLLATE", "LC_MONETARY", "LC_MESSAGES", None),
    *("LC_PAPER", "LC_NAME", "LC_ADDRESS", "LC_TELEPHONE", "LC_MEASUREMENT", "LC_IDENTIFICATION"),
)
_LOCALE_VARIABLES = ("LANG", "LC_ALL", *filter(None, _CATEGORIES))
_LOCALE_ARCHIVE_MAGIC = 0xDE020109
# LOCPATH turns the image's own archive off. A glibc of another age may refuse the host's files.
_TRY_LOCALE = """
loads() { [ -z "$(env LC_ALL="$1" LOCPATH="$2" locale 2>&1 >/dev/null)" ]; }
try_locale() {
  command -v locale >/dev/null && has_tool=1 || has_tool=
  if [ "$has_tool" ] && loads "$1" "$2"; then echo own
  elif [ "$3" ] && [ ! -e /usr/lib/locale/locale-archive ] &&
    { [ ! "$has_tool" ] || loads "$1" "$3"; }; then echo copy
  elif [ "$has_tool" ]; then echo none
  fi
}
"""
_DEBIAN_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# Where administrators add an authority, and the bundle that then has it: Debian, Red Hat, SUSE.
_CA_STORES = {
    "usr/local/share/ca-certificates": "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/ca-trust/source/anchors": "etc/pki/tls/certs/ca-bundle.crt",
    "etc/pki/trust/anchors": "etc/ssl/ca-bundle.pem",
}


def is_fabric_plugin_variable(name: str) -> bool:
    """Whether a variable selects a network provider, plugin or launcher for the collectives."""
    return bool(re.fullmatch("|".join(_FABRIC_SELECTORS), name))


def selects_host_net_plugin(name: str, value: str) -> bool:
    """Whether a variable selects a network plugin of the host's, which would break an image's."""
    if not (value and is_fabric_plugin_variable(name)):
        return False
    honoured = next(ok for names, ok in _FABRIC_SELECTORS.items() if re.fullmatch(names, name))
    return not re.fullmatch(honoured, value, re.IGNORECASE)


def paths_needed_by_variable(name: str, value: str) -> dict[str, str]:
    """Map an environment variable's value, or each item in it, to the path or program it needs."""
    is_kept = re.fullmatch(_ALWAYS_KEPT, name) and not re.fullmatch(_JOB_SCRATCH, name)
    if is_kept or not value.strip():
        return {}
    if re.fullmatch(_COMPILERS, name):
        program = value.split()[0]
        return {value: program} if re.fullmatch(r"/.*|[A-Za-z][\w.+-]*", program) else {}
    items = [value] if os.path.lexists(value) else value.split(":")
    if not all(item.startswith("/") for item in items if item) and not name.endswith("PATH"):
        return {}
    needs = {}
    for item in items:
        if not item.startswith("/") or len(item) > _LONGEST_PATH:
            continue
        if os.path.exists(item):  # noqa: PTH110 (any text)
            needs[item] = item
        elif re.fullmatch(_LIBRARY_SETTINGS, name):
            # It may be a log that is yet to be written, or a folder of another machine's.
            needs[item] = str(Path(item).parent)
    return needs


def write_shell_script(path: Path, lines: list[str]) -> None:
    """Write the lines of a shell script atomically, so that no rank can run half of it."""
    with atomic_write(path, is_durable=False) as partial:
        partial.write_bytes(os.fsencode("\n".join(lines) + "\n"))


class ContainerStartup:
    """Shell commands that a container runs as it starts, such as those that print its search paths.

    Entering it again only to ask would cost up to half a second with Docker or a setuid Apptainer.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "answers"
        self._lines = [f"exec >{quote(str(self._file))}"]
        for name in _SEARCH_PATHS:
            self.add_query(name, f'printf %s "${name}"')

    def add_command(self, command: str) -> None:
        """Add a command for the container to run as it starts. It must print nothing."""
        self._lines.append(command)

    def add_query(self, key: str, command: str) -> None:
        """Add a command whose output is in `answers[key]` once the container has started."""
        self._lines += [f"printf %s= {quote(key)}", command, r"printf '\0'"]

    def write(self) -> None:
        """Write all the commands into the container's start-up script."""
        write_shell_script(self.folder / STARTUP_SCRIPT, self._lines)

    @functools.cached_property
    def answers(self) -> dict[str, str]:
        """The output of each `add_query` command, by name. Read it once the container is up."""
        text = os.fsdecode(self._file.read_bytes()) if self._file.exists() else ""
        pairs = (entry.rstrip("\n").partition("=")[::2] for entry in text.split("\0"))
        return collections.defaultdict(str, pairs)


def merged_search_path_env(given: Env, host_env: Env, queries: ContainerStartup) -> Changes:
    """Return the ranks' search paths: those that the user gives with `-x`, and the container's own.

    To replace them would lose the GPU's driver, which a container finds through LD_LIBRARY_PATH.
    """
    changes: Changes = {}
    for name in _SEARCH_PATHS:
        own = queries.answers[name]
        if name not in ("PATH", *HOST_ONLY_VARIABLES) and own == host_env.get(name):
            own = ""  # The engine passed the host's on.
        if name in given:
            changes[name] = merge_search_paths(given[name], own)
        elif name in HOST_ONLY_VARIABLES:  # The agent may put more in front of it.
            changes[name] = own or None
    return changes


def merge_search_paths(users: str, containers: str) -> str:
    """Merge the user's search path with the container's, keeping the order of each.

    So the host's /usr/bin, at the end of the user's PATH, does not come before the image's Python.
    """
    own = list(dict.fromkeys(filter(None, containers.split(":"))))
    if not users:
        return _APPTAINER_DRIVER if _APPTAINER_DRIVER in own else ""
    merged = users.split(":")
    for number, entry in enumerate(own):
        if entry not in merged:
            later = [merged.index(other) for other in own[number:] if other in merged]
            merged.insert(min(later, default=len(merged)), entry)
    return ":".join(merged)


def prepare_locale(
    env: Env, host_env: Env, queries: ContainerStartup, warnings: list[str]
) -> Callable[[], Changes]:
    """Give a container the user's locales, from the image or else as copies of the host's."""
    copies, wanted, is_copied = queries.folder / "locale", {}, {}
    for variable in _LOCALE_VARIABLES:
        name = env.get(variable, "")
        if name not in _BUILT_IN_LOCALES and re.fullmatch(_SAFE_NAME, name):
            wanted[variable] = name
    queries.add_command(_TRY_LOCALE)
    for name in set(wanted.values()):
        is_copied[name] = _copy_locale(name, copies / name, host_env)
        fallback = str(copies) if is_copied[name] else ""
        queries.add_query(name, join(["try_locale", name, env.get("LOCPATH", ""), fallback]))

    def variables() -> Changes:
        changes: Changes = {}
        if any(queries.answers[name] == "copy" for name in is_copied):
            changes["LOCPATH"] = f"{copies}:{env['LOCPATH']}" if env.get("LOCPATH") else str(copies)
        if env.get("LANG"):  # An image's LC_ALL would overrule it.
            changes |= {name: env.get(name) for name in _LOCALE_VARIABLES}
        for variable, name in wanted.items():
            if queries.answers[name] == "none":
                changes[variable] = "C.UTF-8" if re.search("utf-?8", name.lower()) else "C"
                if is_copied[name]:
                    warnings.append(
                        f"The image cannot load the host's locale {name}, so {variable} is "
                        f"{changes[variable]} there, and text may sort differently."
                    )
        return changes

    return variables


def _copy_locale(name: str, target: Path, host_env: Env) -> bool:
    """Copy a compiled locale in the form that LOCPATH takes, and return whether that worked."""
    # glibc stores en_US.UTF-8 as en_US.utf8.
    normal = re.sub(r"(?<=\.)[^@]*", lambda part: re.sub(r"\W|_", "", part[0]).lower(), name)
    files: dict[str, bytes] = {}
    for top in filter(None, [*host_env.get("LOCPATH", "").split(":"), _LOCALES]):
        files = files or _read_locale(Path(top, name)) or _read_locale(Path(top, normal))
    if not files:
        archive = host_env.get("LOCALE_ARCHIVE") or f"{_LOCALES}/locale-archive"
        files = _read_archived_locale(Path(archive), normal)
    try:
        for category, content in files.items():
            target.mkdir(parents=True, exist_ok=True)
            (target / category).write_bytes(content)
    except OSError:
        return False
    return bool(files)


def _read_locale(folder: Path) -> dict[str, bytes]:
    files = {category: folder / category for category in filter(None, _CATEGORIES)}
    try:
        if files["LC_MESSAGES"].is_dir():
            files["LC_MESSAGES"] /= "SYS_LC_MESSAGES"
        return {category: file.read_bytes() for category, file in files.items()}
    except OSError:
        return {}


def _read_archived_locale(archive: Path, name: str) -> dict[str, bytes]:
    """The format is that of glibc's locarchive.h. No tool extracts from it."""
    import mmap

    wanted = name.encode() + b"\0"
    with (
        contextlib.suppress(OSError, ValueError, struct.error),
        archive.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        magic, _, table, _, slots = struct.unpack_from("=5I", data)
        entries = data[table : table + 12 * slots] if magic == _LOCALE_ARCHIVE_MAGIC else b""
        for _, text, record in struct.iter_unpack("=3I", entries):
            if record and data[text : text + len(wanted)] == wanted:
                spans = data[record + 4 : record + 4 + 8 * len(_CATEGORIES)]
                parts = zip(_CATEGORIES, struct.iter_unpack("=2I", spans), strict=True)
                return {kind: data[at : at + size] for kind, (at, size) in parts if kind}
    return {}


def prepare_time_zone(env: Env, host_env: Env, queries: ContainerStartup) -> Callable[[], Changes]:
    """Give a container the user's time zone or the node's, as a copy if the image lacks it."""
    tz, copies = env.get("TZ"), queries.folder / "zoneinfo"
    zone = "/etc/localtime" if tz is None else tz.removeprefix(":")
    file, is_path = Path(host_env.get("TZDIR") or _ZONES, zone), zone.startswith("/")
    if is_path:
        link = str(file.readlink()) if os.path.islink(file) else zone  # noqa: PTH114 (never raises)
        zone = link.rpartition("zoneinfo/")[2]
    name = zone if re.fullmatch(_SAFE_ZONE, zone) else ""
    copy = copies / (name or "localtime")
    is_copied = (is_path or name) and _copy_if_format(file, copy, b"TZif")
    queries.add_query("zone", f"[ -f {_ZONES}/{name} ] && echo own")
    queries.add_query("zones", f"[ -f {_ZONES}/UTC ] && echo own")
    queries.add_query("TZ", 'echo "$TZ"')

    def variables() -> Changes:
        if not is_copied or (tz is None and queries.answers["TZ"]):
            return {} if tz is None else {"TZ": tz}
        # A name is best: Java and ICU have tables of their own, and take no path.
        by_name: Changes = {"TZ": name if is_path else tz}
        if queries.answers["zone"]:
            return by_name
        if name and not queries.answers["zones"]:
            return by_name | {"TZDIR": str(copies)}
        return {"TZ": f":{copy}"}

    return variables


def prepare_terminfo(env: Env, host_env: Env, queries: ContainerStartup) -> Callable[[], Changes]:
    """Give a container a copy of the terminfo entry for the user's TERM, if the image lacks it."""
    name, copies = env.get("TERM", ""), queries.folder / "terminfo"
    if not re.fullmatch(_SAFE_NAME, name):
        return dict
    entry = f"{name[0]}/{name}"
    users = f"{host_env.get('TERMINFO', '')}:{host_env.get('TERMINFO_DIRS', '')}".split(":")
    files = (Path(top, entry) for top in (*users, *_TERMINFO) if top)
    if not any(_copy_if_format(file, copies / entry, b"\x1a\x01", b"\x1e\x02") for file in files):
        return dict
    tests = " || ".join(f"[ -f {quote(f'{top}/{entry}')} ]" for top in _TERMINFO)
    queries.add_query("terminal", f"{tests} && echo own")
    # With TERMINFO set, ncurses still searches its usual folders.
    return lambda: {} if queries.answers["terminal"] else {"TERMINFO": str(copies)}


def _copy_if_format(file: Path, target: Path, *magic_numbers: bytes) -> bool:
    if not is_readable_file(file):
        return False
    with file.open("rb") as source:
        start = source.read(4)
        if not start.startswith(magic_numbers):
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(start + source.read())
    return True


def is_readable_file(path: str | Path) -> bool:
    """Whether a path is a regular file that this user may read. It never raises."""
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113


def site_ca_bundle_env(root: Path = Path("/")) -> dict[str, str]:
    """Return SSL_CERT_FILE set to the host's bundle, if the site has added an authority to it."""
    for additions, bundle in _CA_STORES.items():
        if any((root / additions).glob("*")) and os.access(root / bundle, os.R_OK):
            return {"SSL_CERT_FILE": str(root / bundle)}
    return {}


def copy_certificates(env: Env, folder: Path) -> dict[str, str]:
    """Copy the certificates that `env` names into a folder, and return variables for the copies."""
    copies: dict[str, Path] = {}
    variables = {}
    for name, value in env.items():
        if CA_BUNDLE_VARIABLES.fullmatch(name) and is_readable_file(value):
            if value not in copies:
                copies[value] = folder / f"{name}.pem"
                copies[value].write_bytes(Path(value).read_bytes())
            variables[name] = str(copies[value])
    # Debian's folder holds the certificates of its bundle again, in a hundred files.
    has_debian_bundle = "SSL_CERT_FILE" in variables and env["SSL_CERT_FILE"] == _DEBIAN_BUNDLE
    for top in env.get("SSL_CERT_DIR", "").split(":"):
        if not top or (has_debian_bundle and top == str(Path(_DEBIAN_BUNDLE).parent)):
            continue
        # OpenSSL opens only the files that are named by a subject's hash.
        for file in filter(is_readable_file, Path(top).glob("*.[0-9]")):
            (folder / "certs").mkdir(exist_ok=True)
            (folder / "certs" / file.name).write_bytes(file.read_bytes())
            variables["SSL_CERT_DIR"] = str(folder / "certs")
    return variables


def short_tmpdir(tmpdir: str) -> str:
    """Return a TMPDIR, through a short link if its own path leaves no room for a socket's name."""
    if len(tmpdir) <= _LONGEST_TMPDIR:
        return tmpdir or "/tmp"
    import hashlib  # Slow to import, and seldom needed.

    # The name is the same on every node, since ranks may tell each other of a shared folder.
    digest = hashlib.sha256(os.fsencode(tmpdir)).hexdigest()[:12]
    link = make_private_folder("/tmp") / f"tmp-{digest}"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(Path(tmpdir).absolute())
    return str(link)


def command_to_rename_root_user(argv: Sequence[str], env: Env, host_env: Env) -> str:
    """Return a shell command that gives the container's root account the user's name and home.

    Rootless Podman and `--fakeroot` make the user root, so `whoami`, NCCL and ssh would answer for
    root. The command changes the engine's copy of /etc/passwd, so it is empty if that is bound.
    """
    bind_variable = r"(APPTAINER|SINGULARITY)_(BIND|MOUNT)"
    binds = [value for name, value in host_env.items() if re.match(bind_variable, name)]
    if os.getuid() == 0 or any("/etc/passwd" in word for word in (*argv, *binds)):
        return ""
    try:
        user = pwd.getpwuid(os.getuid())
    except KeyError:
        return ""
    entry = quote(f"{user.pw_name}:x:0:0::{env.get('HOME', user.pw_dir)}:/bin/sh")
    return (
        '[ "$(id -u)" = 0 ] && [ -w /etc/passwd ] && others=$(cat /etc/passwd) &&'
        f""" printf '%s\\n' {entry} "$others" >/etc/passwd"""
    )
