"""Finds which of the host's paths must be bound into a container.

The CLI uses `BindFinder` for the project and its data. Each node then adds what only it can know:
its scratch folders, and its files of settings.
"""

import collections
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ezpz.common.text import read_bytes
from ezpz.engines.base import Bind
from ezpz.node.container_env import Env, is_readable_file, selects_host_net_plugin

DATA_VARIABLES = re.compile(
    r"HF_\w*(HOME|CACHE|PATH)|(HUGGINGFACE_HUB|TRANSFORMERS|KAGGLEHUB)_CACHE"
    r"|XDG_(CACHE|CONFIG|DATA|STATE)_HOME|(TORCH|TRITON|KERAS|SENTENCE_TRANSFORMERS)_HOME|NLTK_DATA"
    r"|(WANDB|TIKTOKEN|TFDS|TORCHINDUCTOR)_\w*DIR|TORCH_EXTENSIONS_DIR|MPLCONFIGDIR|P?SCRATCH"
    r"|(?!APPTAINER|SINGULARITY|LMOD)\w+_CACHE_(DIR|ROOT|PATH)|MIOPEN_USER_DB_PATH"
    r"|NCCL_(DEBUG|\w+_DUMP)_FILE|TORCH_TRACE"
    r"|(DATA(SETS?)?|MODELS?|CHECKPOINTS?|CKPT|OUTPUT|CACHE)_(DIR|ROOT|PATH|HOME)"
)
"""Variables that name data, caches and logs, which may not exist yet. The CLI binds them."""

_JOB_FOLDER_VARIABLES = re.compile(
    r"(?!APPTAINER|SINGULARITY|TMUX|_)\w*(SCRATCH|TMP_?DIR|TEMP_?DIR|JOBFS)\w*|(SNIC_|NAISS_)?TMP|TEMP"
    r"|LOCAL(_?DIR)?|MEMFS|PFSDIR|SLURM_SUBMIT_DIR|PBS_O_WORKDIR"
)
"""Variables that name a job's scratch folders. Each node binds its own, as they may differ."""

_FILE_VARIABLES = re.compile(
    r"[NR]CCL_(CONF|TOPO|GRAPH|TUNER_CONFIG)_FILE|(PBS_NODE|(SLURM_)?HOST)FILE"
    r"|\w+_(CREDENTIALS|TOKEN|KEY|SECRET)_FILE|GOOGLE_APPLICATION_CREDENTIALS|AWS_CONFIG_FILE"
    r"|BOTO_CONFIG|RCLONE_CONFIG|KUBECONFIG|NETRC|KRB5CCNAME|KRB5_CONFIG|X509_USER_(PROXY|CERT|KEY)"
    r"|MLFLOW_TRACKING_(CLIENT|SERVER)_CERT_PATH"
)
"""Variables that name a file of settings or credentials. Each node binds the file alone."""

SOFTWARE_VARIABLES = re.compile(
    r"(EZPZ|SLURMD?|SRUN|PBS|PALS|PMIX?|OMPI|HYDRA|APPTAINER\w*|SINGULARITY\w*|XDG|SSL|LD)_.*"
    r"|(NCCL|RCCL|CCL|FI|OFI|I_MPI|MPIR|UCX|ONEAPI|SYCL|ROCM|HIP|CUDA|CMAKE|PKG_CONFIG)_.*"
    r"|(_|LMOD|MODULE|CONDA|MAMBA|SPACK|EBROOT|EBDEVEL|PYTHON).*|(C|F|MAN|INFO|NLS|LOC|OLD)?(PATH|PWD)"
    r"|(BASH_|VIRTUAL_)?ENV|CC|CXX|FC|F77|F90|HOME|SHELL|MAIL|TZDIR|TERMINFO\w*"
)
"""Variables of the host's shell, scheduler, package managers and compilers. None names data."""

SYSTEM_PATH = re.compile(r":*/(bin|etc|lib|opt|run|sbin|snap|soft|sw|usr|var(?!/tmp))\b")
"""Matches the start of a value that names a folder of the system or of the site's software."""

_MAX_LINKS = 40
# With more binds than this in one folder, the folder is bound instead.
_MAX_SIBLINGS = 8
_SYSTEM_NCCL_FILES = ("/etc/nccl.conf", "/etc/rccl.conf")
_DEFAULT_TOPOLOGY = "/var/run/nvidia-topologyd/virtualTopology.xml"
_BOUND_BY_ENGINE = ("/dev", "/proc", "/sys")
# To bind these would hide the image's own programs.
_SYSTEM_TREES = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr", "/venv", "/env", "/ezpz")
_SYSTEM_FOLDERS = ("/", "/opt", "/run", "/var", "/var/lib", "/var/run")


def is_data_path_variable(name: str) -> bool:
    """Whether a variable names the user's own data, so that it beats the image's value."""
    kinds = (DATA_VARIABLES, _JOB_FOLDER_VARIABLES, _FILE_VARIABLES)
    return any(kind.fullmatch(name) for kind in kinds)


class BindFinder:
    """Collects the host folders to bind so that a container can see given paths.

    `roots` are bound already, at their own paths. `image_has` tells which paths must not be
    covered.
    """

    def __init__(self, roots: Iterable[str], image_has: Callable[[str], bool]) -> None:
        self._roots = {Path(root) for root in roots}
        self._image_has = image_has
        self._added: dict[Path, None] = {}
        self._siblings: collections.Counter[Path] = collections.Counter()

    @property
    def binds(self) -> list[str]:
        """The host paths to bind into the container, without those inside another of them."""
        return [str(path) for path in self._added if self._added.keys().isdisjoint(path.parents)]

    def first_unbound_path(self, path: Path) -> Path | None:
        """Follow symlinks as the container would, and return the first path that no bind covers."""
        for _ in range(_MAX_LINKS):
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

    def make_visible(self, path: Path, may_be_new: bool = False) -> None:
        """Add binds so that the container sees a path, or if it `may_be_new` its nearest folder."""
        while unbound := self.first_unbound_path(path):
            bind = self._bind_for(unbound, may_be_new)
            if not bind:
                return
            self._siblings[bind.parent] += 1
            if self._siblings[bind.parent] > _MAX_SIBLINGS and self._may_bind(bind.parent):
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


def find_node_binds(
    env: Env, shown: Sequence[str], folder: Path, warnings: list[str]
) -> list[Bind]:
    """Return the binds for the scratch folders and settings files that a node's variables name.

    `shown` are the paths that are bound already. Edited copies of NCCL's settings go to `folder`.
    """
    finder = BindFinder([*shown, *_BOUND_BY_ENGINE], _is_system_path)
    files = [_DEFAULT_TOPOLOGY]
    for name, value in sorted(env.items()):
        if _FILE_VARIABLES.fullmatch(name):
            files.append(value.removeprefix("FILE:"))  # As Kerberos writes it.
        elif _JOB_FOLDER_VARIABLES.fullmatch(name) and value[:1] == "/" and os.path.isdir(value):  # noqa: PTH112 (never raises)
            finder.make_visible(Path(value))

    copies = {}
    for number, file in enumerate(nccl_settings_files(env)):
        lines = os.fsdecode(read_bytes(Path(file))).splitlines()
        settings = [line.split("=", 1) for line in lines if "=" in line and line[0] != "#"]
        files += [file, *(v for k, v in settings if _FILE_VARIABLES.fullmatch(k))]
        if left_out := [name for name, value in settings if selects_host_net_plugin(name, value)]:
            copies[file] = folder / f"nccl-{number}.conf"
            kept = (f"{name}={value}\n" for name, value in settings if name not in left_out)
            copies[file].write_bytes(os.fsencode("".join(kept)))
            warnings.append(
                f"The ranks read {file} without {', '.join(left_out)}, since the image lacks the "
                "host's plugins. `-x NAME=VALUE` passes a setting."
            )

    by_target: dict[str, str] = {}
    for file in filter(_is_bindable_file, files):
        unbound = finder.first_unbound_path(Path(file))
        if unbound or file in copies:
            source = copies.get(file) or Path(file).resolve()
            by_target.setdefault(str(unbound or file), str(source))
    folders = [Bind(path) for path in finder.binds]
    return folders + [Bind(source, target, "ro") for target, source in by_target.items()]


def nccl_settings_files(env: Env) -> list[str]:
    """Return the files of settings that NCCL and RCCL would read on the host."""
    in_home = [f"{env.get('HOME', '')}/.{name}.conf" for name in ("nccl", "rccl")]
    users = [env["NCCL_CONF_FILE"]] if env.get("NCCL_CONF_FILE") else in_home
    return list(filter(_is_bindable_file, dict.fromkeys([*users, *_SYSTEM_NCCL_FILES])))


def _is_bindable_file(path: str) -> bool:
    return path.startswith("/") and is_readable_file(path)


def _is_system_path(path: str) -> bool:
    return path in _SYSTEM_FOLDERS or any(map(Path(path).is_relative_to, _SYSTEM_TREES))
