"""Lets a container trust the certificate authorities that the host trusts.

Inside, a host's path is missing or holds the image's bundle, which lacks the site's authority. So
the variables name copies.
"""

import contextlib
import functools
import mmap
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote

from ezpz.common.files import atomic_write
from ezpz.engines.base import HOST_ONLY_VARIABLES, STARTUP_SCRIPT

# MERGED ezpz.node.choosers
# The variables that choose a provider, plugin, launcher or installation for the collectives.
#
# A site sets them for the host's libraries, and an image's libraries abort on most of their values.

ONLY_TCP = r"(tcp|sockets)(;\w+)?(,(tcp|sockets|shm)(;\w+)?)*"
# Each with the values that any image honours.
_CHOOSERS = {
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
_ANY_CHOOSER = re.compile("|".join(_CHOOSERS))


def is_fabric_selector(name: str) -> bool:
    """A recipe's value for one of these replaces an inherited one. Any other is the user's."""
    return bool(_ANY_CHOOSER.fullmatch(name))


def selects_host_library(name: str, value: str) -> bool:
    if not (value and is_fabric_selector(name)):
        return False
    honoured = next(values for names, values in _CHOOSERS.items() if re.fullmatch(names, name))
    return not re.fullmatch(honoured, value, re.IGNORECASE)


# MERGED ezpz.node.survey
# Questions for a container, which it answers as it starts.
#
# Entering it only to ask would cost a launch up to half a second, under Docker or a setuid Apptainer.


class ContainerQueries:
    def __init__(self, folder: Path) -> None:
        self._script, self._file = folder / STARTUP_SCRIPT, folder / "answers"
        self._lines = [f"exec >{quote(str(self._file))}"]

    def run(self, command: str) -> None:
        self._lines.append(command)

    def ask(self, key: str, command: str) -> None:
        """The answer is what `command` prints."""
        self._lines += [f"printf %s= {quote(key)}", command, r"printf '\0'"]

    def write(self) -> None:
        write_script(self._script, self._lines)

    def answer(self, key: str) -> str:
        """It is empty if the container gave none."""
        return self._answers.get(key, "")

    @functools.cached_property
    def _answers(self) -> dict[str, str]:
        text = os.fsdecode(self._file.read_bytes()) if self._file.exists() else ""
        return dict(entry.rstrip("\n").partition("=")[::2] for entry in text.split("\0"))


# MERGED ezpz.node.search_paths
# Adds the search paths that the user gives with `-x` to the container's own.
#
# On the host, `LD_LIBRARY_PATH=/mine` leaves the GPU's driver and the system's libraries in reach.
# In a container the same variable is what leads to them.

_SEARCH_PATHS = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH"),
    *("CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "LD_PRELOAD"),
)
_APPTAINERS_DRIVER = "/.singularity.d/libs"


class SearchPaths:
    def __init__(self, given: Mapping[str, str], survey: ContainerQueries) -> None:
        self._given, self._survey = given, survey
        for name in _SEARCH_PATHS:
            survey.ask(name, f'printf %s "${name}"')

    def variables(self) -> dict[str, str | None]:
        changes: dict[str, str | None] = {}
        for name in _SEARCH_PATHS:
            own = self._survey.answer(name)
            if name != "PATH" and name not in HOST_ONLY_VARIABLES and own == os.environ.get(name):
                own = ""  # The engine passed the host's on.
            if name in self._given:
                changes[name] = merge_search_paths(self._given[name], own)
            elif name in HOST_ONLY_VARIABLES:  # The agent may put more in front of it.
                changes[name] = own or None
        return changes


def merge_search_paths(users: str, containers: str) -> str:
    """Return the user's entries in their order, and each of the container's where it ranks.

    So the host's /usr/bin, at the end of the user's PATH, does not come before the image's Python.
    """
    own = list(dict.fromkeys(filter(None, containers.split(":"))))
    if not users:
        return _APPTAINERS_DRIVER if _APPTAINERS_DRIVER in own else ""
    merged = users.split(":")
    for number, entry in enumerate(own):
        if entry not in merged:
            later = [merged.index(other) for other in own[number:] if other in merged]
            merged.insert(min(later, default=len(merged)), entry)
    return ":".join(merged)


# MERGED ezpz.node.locales
# Copies one of the host's compiled locales, in the form that glibc finds through LOCPATH.

SYSTEMS_LOCALES = Path("/usr/lib/locale")

# In the order of glibc's numbers. LC_ALL has a number, and no file.
_CATEGORIES = (
    *("LC_CTYPE", "LC_NUMERIC", "LC_TIME", "LC_COLLATE", "LC_MONETARY", "LC_MESSAGES", None),
    *("LC_PAPER", "LC_NAME", "LC_ADDRESS", "LC_TELEPHONE", "LC_MEASUREMENT", "LC_IDENTIFICATION"),
)
LOCALE_VARIABLES = ("LANG", "LC_ALL", *filter(None, _CATEGORIES))
_ARCHIVE_MAGIC = 0xDE020109


def copy_locale(name: str, target: Path) -> bool:
    """Return whether the host has it, and there was room for the copy."""
    # glibc stores en_US.UTF-8 as en_US.utf8.
    normal = re.sub(r"(?<=\.)[^@]*", lambda part: re.sub(r"\W|_", "", part[0]).lower(), name)
    users = [Path(top) for top in os.environ.get("LOCPATH", "").split(":") if top]
    folders = (top / one for top in (*users, SYSTEMS_LOCALES) for one in (name, normal))
    archive = Path(os.environ.get("LOCALE_ARCHIVE") or SYSTEMS_LOCALES / "locale-archive")
    files = next(filter(None, map(_read_folder, folders)), None) or _read_archive(archive, normal)
    try:
        for category, content in files.items():
            target.mkdir(parents=True, exist_ok=True)
            (target / category).write_bytes(content)
    except OSError:
        return False
    return bool(files)


def _read_folder(folder: Path) -> dict[str, bytes]:
    files = {category: folder / category for category in filter(None, _CATEGORIES)}
    try:
        if files["LC_MESSAGES"].is_dir():
            files["LC_MESSAGES"] /= "SYS_LC_MESSAGES"
        return {category: file.read_bytes() for category, file in files.items()}
    except OSError:
        return {}


def _read_archive(archive: Path, name: str) -> dict[str, bytes]:
    """The format is that of glibc's locarchive.h. No tool extracts from it."""
    wanted = name.encode() + b"\0"
    with (
        contextlib.suppress(OSError, ValueError, struct.error),
        archive.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        magic, _, table, _, slots = struct.unpack_from("=5I", data)
        entries = data[table : table + 12 * slots] if magic == _ARCHIVE_MAGIC else b""
        for _, text, record in struct.iter_unpack("=3I", entries):
            if record and data[text : text + len(wanted)] == wanted:
                spans = data[record + 4 : record + 4 + 8 * len(_CATEGORIES)]
                parts = zip(_CATEGORIES, struct.iter_unpack("=2I", spans), strict=True)
                return {
                    category: data[at : at + size] for category, (at, size) in parts if category
                }
    return {}


# MERGED ezpz.node.system_data
# Gives the user's locale, time zone and terminal type the meaning that they have on the host.
#
# Each names a file of the system's, which images seldom have. The host's is copied before the
# container starts, and used if the survey finds that the image has none.

LOCAL_TIME = Path("/etc/localtime")

_ZONES = "/usr/share/zoneinfo"
_TERMINFO = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo")
_BUILT_IN_LOCALES = ("C", "POSIX", "C.UTF-8", "C.utf8")
# The values may come from someone else's record, and must not lead to another file.
_NAME = re.compile(r"\w[\w.@+-]{0,99}", re.ASCII)
_ZONE_NAME = re.compile(r"\w[\w+-]{0,30}(/[\w+-]{1,30}){0,3}", re.ASCII)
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


class Locale:
    def __init__(self, env: Mapping[str, str], folder: Path, survey: ContainerQueries) -> None:
        self._env, self._copies, self._survey = env, folder / "locale", survey
        self._wanted = {
            name: value
            for name in LOCALE_VARIABLES
            if (value := env.get(name, "")) not in _BUILT_IN_LOCALES and _NAME.fullmatch(value)
        }
        self._on_host = {
            name: copy_locale(name, self._copies / name) for name in {*self._wanted.values()}
        }
        survey.run(_TRY_LOCALE)
        for name, is_copied in self._on_host.items():
            copies = str(self._copies) if is_copied else ""
            survey.ask(name, join(["try_locale", name, env.get("LOCPATH", ""), copies]))

    def variables(self, notes: list[str]) -> dict[str, str | None]:
        found = {name: self._survey.answer(name) for name in self._on_host}
        changes: dict[str, str | None] = {}
        if "copy" in found.values():
            changes["LOCPATH"] = ":".join(
                filter(None, [str(self._copies), self._env.get("LOCPATH")])
            )
        if self._env.get("LANG"):  # An image's LC_ALL would overrule it.
            changes |= {name: self._env.get(name) for name in LOCALE_VARIABLES}
        for variable, name in self._wanted.items():
            if found[name] == "none":
                changes[variable] = "C.UTF-8" if re.search("utf-?8", name.lower()) else "C"
                if self._on_host[name]:
                    notes.append(
                        f"The image cannot load the host's locale {name}, so {variable} is "
                        f"{changes[variable]} there, and text may sort differently."
                    )
        return changes


class TimeZone:
    def __init__(self, env: Mapping[str, str], folder: Path, survey: ContainerQueries) -> None:
        self._users, self._copies, self._survey = env.get("TZ"), folder / "zoneinfo", survey
        zone = str(LOCAL_TIME) if self._users is None else self._users.removeprefix(":")
        file = Path(os.environ.get("TZDIR") or _ZONES, zone)
        self._is_path = zone.startswith("/")
        if self._is_path:
            link = str(file.readlink()) if os.path.islink(file) else zone  # noqa: PTH114 (never raises)
            zone = link.rpartition("zoneinfo/")[2]
        self._name = zone if _ZONE_NAME.fullmatch(zone) else ""
        self._copy = self._copies / (self._name or "localtime")
        self._is_file = (self._is_path or bool(self._name)) and _copy(file, self._copy, b"TZif")
        survey.ask("zone", f"[ -f {_ZONES}/{self._name} ] && echo own")
        survey.ask("zones", f"[ -f {_ZONES}/UTC ] && echo own")
        survey.ask("TZ", 'echo "$TZ"')

    def variables(self) -> dict[str, str | None]:
        survey = self._survey
        if not self._is_file or (self._users is None and survey.answer("TZ")):
            return {} if self._users is None else {"TZ": self._users}
        # A name is best: Java and ICU have tables of their own, and take no path.
        name = self._name if self._is_path else self._users
        if survey.answer("zone"):
            return {"TZ": name}
        if self._name and not survey.answer("zones"):
            return {"TZ": name, "TZDIR": str(self._copies)}
        return {"TZ": f":{self._copy}"}


class Terminal:
    def __init__(self, env: Mapping[str, str], folder: Path, survey: ContainerQueries) -> None:
        self._copies, self._survey, self._is_copied = folder / "terminfo", survey, False
        if not _NAME.fullmatch(name := env.get("TERM", "")):
            return
        entry = f"{name[0]}/{name}"
        users = f"{os.getenv('TERMINFO', '')}:{os.getenv('TERMINFO_DIRS', '')}".split(":")
        self._is_copied = any(
            _copy(Path(top, entry), self._copies / entry, b"\x1a\x01", b"\x1e\x02")
            for top in filter(None, [*users, *_TERMINFO])
        )
        tests = " || ".join(f"[ -f {quote(f'{top}/{entry}')} ]" for top in _TERMINFO)
        survey.ask("terminal", f"{tests} && echo own")

    def variables(self) -> dict[str, str | None]:
        # ncurses goes on to its usual folders for any other terminal.
        is_needed = self._is_copied and not self._survey.answer("terminal")
        return {"TERMINFO": str(self._copies)} if is_needed else {}


def _copy(file: Path, target: Path, *magic_numbers: bytes) -> bool:
    """Copy a file of the right format, and return whether there was one."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):  # noqa: PTH113 (never raises)
        return False
    with file.open("rb") as source:
        if not (start := source.read(4)).startswith(magic_numbers):
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(start + source.read())
    return True


# MERGED ezpz.node.certificates
# Lets a container trust the certificate authorities that the host trusts.
#
# Inside, a host's path is missing or holds the image's bundle, which lacks the site's authority. So
# the variables name copies.

_DEBIANS_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# Where administrators add an authority, and the bundle that then has it: Debian, Red Hat, SUSE.
_SYSTEM_STORES = {
    "usr/local/share/ca-certificates": "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/ca-trust/source/anchors": "etc/pki/tls/certs/ca-bundle.crt",
    "etc/pki/trust/anchors": "etc/ssl/ca-bundle.pem",
}


def sites_bundle(root: Path = Path("/")) -> dict[str, str]:
    """Return a variable that names the host's own bundle, if the site has added to it."""
    for additions, bundle in _SYSTEM_STORES.items():
        if any((root / additions).glob("*")) and os.access(root / bundle, os.R_OK):
            return {"SSL_CERT_FILE": str(root / bundle)}
    return {}


def copy_certificates(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Return the variables that name the copies. A bad path is as bad inside as outside."""
    copies: dict[str, Path] = {}
    variables = {}
    for name, value in env.items():
        if CA_BUNDLE_VARIABLES.fullmatch(name) and _can_read(value):
            if value not in copies:
                copies[value] = folder / f"{name}.pem"
                copies[value].write_bytes(Path(value).read_bytes())
            variables[name] = str(copies[value])
    # Debian's folder holds the certificates of its bundle again, in a hundred files.
    has_all = "SSL_CERT_FILE" in variables and env["SSL_CERT_FILE"] == _DEBIANS_BUNDLE
    skipped = ("", str(Path(_DEBIANS_BUNDLE).parent) if has_all else "")
    stores = [top for top in env.get("SSL_CERT_DIR", "").split(":") if top not in skipped]
    # OpenSSL opens only the files that are named by a subject's hash.
    if hashed := [file for top in stores for file in Path(top).glob("*.[0-9]") if _can_read(file)]:
        (store := folder / "certs").mkdir()
        for file in hashed:
            (store / file.name).write_bytes(file.read_bytes())
        variables["SSL_CERT_DIR"] = str(store)
    return variables


def _can_read(file: str | Path) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK)  # noqa: PTH113 (never raises)


# MERGED from ezpz.node.path_variables

CA_BUNDLE_VARIABLES = re.compile(
    r"\w*(CA_BUNDLE|CA_CERTS(_FILE)?|SSL_CERT_FILE|SSL_CAINFO|SSL_ROOTS_FILE_PATH)|PIP_CERT"
)
"""Files of certificate authorities. The image often has another file at the same path."""


# MERGED from ezpz.node.scripts


def write_script(path: Path, lines: list[str]) -> None:
    with atomic_write(path, is_durable=False) as partial:
        partial.write_bytes(os.fsencode("\n".join(lines) + "\n"))
