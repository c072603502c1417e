"""Finds the binds that only a node can know: its scratch folders, and files of settings."""

import collections
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ezpz.engines.base import Bind
from ezpz.node.container_env import selects_host_library

# MERGED ezpz.node.path_variables
# The kinds of variable whose paths mean the same in a container as on the host.

DATA_VARIABLES = re.compile(
    r"HF_\w*(HOME|CACHE|PATH)|(HUGGINGFACE_HUB|TRANSFORMERS|KAGGLEHUB)_CACHE"
    r"|XDG_(CACHE|CONFIG|DATA|STATE)_HOME|(TORCH|TRITON|KERAS|SENTENCE_TRANSFORMERS)_HOME|NLTK_DATA"
    r"|(WANDB|TIKTOKEN|TFDS|TORCHINDUCTOR)_\w*DIR|TORCH_EXTENSIONS_DIR|MPLCONFIGDIR|P?SCRATCH"
    r"|(?!APPTAINER|SINGULARITY|LMOD)\w+_CACHE_(DIR|ROOT|PATH)|MIOPEN_USER_DB_PATH"
    r"|NCCL_(DEBUG|\w+_DUMP)_FILE|TORCH_TRACE"
    r"|(DATA(SETS?)?|MODELS?|CHECKPOINTS?|CKPT|OUTPUT|CACHE)_(DIR|ROOT|PATH|HOME)"
)
"""Data, caches and logs, which may not exist yet. The launch looks for them, once."""

JOB_FOLDER_VARIABLES = re.compile(
    r"(?!APPTAINER|SINGULARITY|TMUX|_)\w*(SCRATCH|TMP_?DIR|TEMP_?DIR|JOBFS)\w*|(SNIC_|NAISS_)?TMP|TEMP"
    r"|LOCAL(_?DIR)?|MEMFS|PFSDIR|SLURM_SUBMIT_DIR|PBS_O_WORKDIR"
)
"""The folders that schedulers and sites give a job. They may differ by node, so each node looks."""

FILE_VARIABLES = re.compile(
    r"[NR]CCL_(CONF|TOPO|GRAPH|TUNER_CONFIG)_FILE|(PBS_NODE|(SLURM_)?HOST)FILE"
    r"|\w+_(CREDENTIALS|TOKEN|KEY|SECRET)_FILE|GOOGLE_APPLICATION_CREDENTIALS|AWS_CONFIG_FILE"
    r"|BOTO_CONFIG|RCLONE_CONFIG|KUBECONFIG|NETRC|KRB5CCNAME|KRB5_CONFIG|X509_USER_(PROXY|CERT|KEY)"
    r"|MLFLOW_TRACKING_(CLIENT|SERVER)_CERT_PATH"
)
"""Single files of settings or credentials. Each node looks, and shows the file alone."""

SOFTWARE_VARIABLES = re.compile(
    r"(EZPZ|SLURMD?|SRUN|PBS|PALS|PMIX?|OMPI|HYDRA|APPTAINER\w*|SINGULARITY\w*|XDG|SSL|LD)_.*"
    r"|(NCCL|RCCL|CCL|FI|OFI|I_MPI|MPIR|UCX|ONEAPI|SYCL|ROCM|HIP|CUDA|CMAKE|PKG_CONFIG)_.*"
    r"|(_|LMOD|MODULE|CONDA|MAMBA|SPACK|EBROOT|EBDEVEL|PYTHON).*|(C|F|MAN|INFO|NLS|LOC|OLD)?(PATH|PWD)"
    r"|(BASH_|VIRTUAL_)?ENV|CC|CXX|FC|F77|F90|HOME|SHELL|MAIL|TZDIR|TERMINFO\w*"
)
"""Those of the host's shell, scheduler, package managers and compilers. They never name data."""

SYSTEM_PATH = re.compile(r":*/(bin|etc|lib|opt|run|sbin|snap|soft|sw|usr|var(?!/tmp))\b")
"""How a value begins if it names a place of the system's or of the site's software."""


def is_user_path_variable(name: str) -> bool:
    """Whether the user's value beats one that the image sets."""
    return any(
        kind.fullmatch(name) for kind in (DATA_VARIABLES, JOB_FOLDER_VARIABLES, FILE_VARIABLES)
    )


# MERGED ezpz.node.sight
# Which of the host's paths a container sees, and what to bind so that it sees one more.

_MOST_LINKS = 40
_MOST_SIBLINGS = 8


class BindFinder:
    """`roots` are bound at their own paths. `image_has` tells what must not be covered."""

    def __init__(self, roots: Iterable[str], image_has: Callable[[str], bool]) -> None:
        self._roots = {Path(root) for root in roots}
        self._image_has = image_has
        self._added: dict[Path, None] = {}
        self._siblings: collections.Counter[Path] = collections.Counter()

    @property
    def added(self) -> list[str]:
        return [str(path) for path in self._added if self._added.keys().isdisjoint(path.parents)]

    def first_unbound_path(self, path: Path) -> Path | None:
        """Follow links as the container would, and return the first path that it cannot see."""
        for _ in range(_MOST_LINKS):
            path = Path(os.path.normpath(path))
            below = []
            for step in (path, *path.parents):
                if step in self._roots:
                    break
                below.append(step)
            else:
                return path
            link = next((step for step in reversed(below) if os.path.islink(step)), None)  # noqa: PTH114 (never raises)
            if link is None:
                return None
            path = link.parent / link.readlink() / path.relative_to(link)
        return None

    def show(self, path: Path, may_be_new: bool = False) -> None:
        """Add what it takes to see `path`. For one that may be new, that is its nearest folder."""
        while (unseen := self.first_unbound_path(path)) and (
            bind := self._bind_for(unseen, may_be_new)
        ):
            self._siblings[bind.parent] += 1
            if self._siblings[bind.parent] > _MOST_SIBLINGS and self._may_bind(bind.parent):
                bind = bind.parent
            self._roots.add(bind)
            self._added[bind] = None

    def _bind_for(self, path: Path, may_be_new: bool) -> Path | None:
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            # A file's folder has its other shards, and room for what is written beside it.
            choices = [path.parent, path] if not self._image_has(str(path)) else []
        else:
            places = (path, *path.parents) if may_be_new else (path,)
            choices = [place for place in places if os.path.isdir(place)][:1]  # noqa: PTH112 (never raises)
        return next(filter(self._may_bind, choices), None)

    def _may_bind(self, path: Path) -> bool:
        return os.access(path, os.R_OK) and not self._image_has(str(path))


# MERGED ezpz.node.job_paths
# Finds the binds that only a node can know: its scratch folders, and files of settings.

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
    sight = BindFinder([*shown, *_ENGINES_OWN], _is_images_own)
    files = [_DEFAULT_TOPOLOGY]
    for name, value in sorted(env.items()):
        if FILE_VARIABLES.fullmatch(name):
            files.append(value.removeprefix("FILE:"))  # As Kerberos writes it.
        elif JOB_FOLDER_VARIABLES.fullmatch(name) and _is_folder(value):
            sight.show(Path(value))

    copies = {}
    for number, file in enumerate(nccl_settings_files(env)):
        settings = list(_read_settings(file))
        files += [file, *(v for k, v in settings if FILE_VARIABLES.fullmatch(k))]
        if left_out := [name for name, value in settings if selects_host_library(name, value)]:
            copies[file] = folder / f"nccl-{number}.conf"
            kept = (f"{name}={value}\n" for name, value in settings if name not in left_out)
            copies[file].write_bytes(os.fsencode("".join(kept)))
            notes.append(
                f"The ranks read {file} without {', '.join(left_out)}, since the image lacks the "
                "host's plugins. `-x NAME=VALUE` passes a setting."
            )

    by_target: dict[str, str] = {}
    for file in filter(_is_readable_file, files):
        unseen = sight.first_unbound_path(Path(file))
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
