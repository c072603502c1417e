"""Opens a node's container with whichever engine, and sets the variables that it needs."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ezpz.cluster import processes
from ezpz.control.messages import HoldContainer
from ezpz.engines import engine_kind
from ezpz.engines.entrance import Entrance
from ezpz.engines.spec import without_bind
from ezpz.node import cores
from ezpz.node.kernels import cache_folder
from ezpz.yeet.cache import in_use, on_this_node

# Most default to the home directory, where thousands of ranks would fight over locks.
_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "CUDA_CACHE_PATH": "cuda",
    "MIOPEN_USER_DB_PATH": "miopen",
    "MIOPEN_CUSTOM_CACHE_DIR": "miopen",
    "SYCL_CACHE_DIR": "sycl",
    "NEO_CACHE_DIR": "neo",
}
_CA_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_NETWORK_FILE_SYSTEMS = ("lustre", "nfs", "gpfs", "dvs", "beegfs", "ceph", "cifs", "panfs", "weka")
# A socket's path may have 107 bytes, and multiprocessing adds up to 40.
_LONGEST_TMPDIR = 64


@contextlib.contextmanager
def open_container(order: HoldContainer, folder: Path, ranks: int) -> Iterator[Entrance]:
    # First, since it makes the folder that the container binds.
    local = _node_local_variables(order.scratch, order.cache_name)
    with contextlib.ExitStack() as stack:
        engine, name = engine_kind(order.engine)(order.program), order.name
        if not engine.has_store:
            name = str(on_this_node(Path(name)))
            stack.enter_context(in_use(Path(name)))
        with cores.on_all_cores():
            entrance = stack.enter_context(engine.hold(_usable_argv(order), name, folder, ranks))
        yield entrance._replace(env={**_copy_ca_bundles(folder), **entrance.env, **local})


def _usable_argv(order: HoldContainer) -> list[str]:
    """What was found on the first node may be on a disk of its own."""
    argv = list(order.argv)
    for path in order.optional_binds:
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            argv = without_bind(argv, path)
    return argv


def _copy_ca_bundles(folder: Path) -> dict[str, str]:
    """Inside, a host's path is missing or holds the image's bundle, which lacks the site's CA."""
    copies = {}
    for name in _CA_BUNDLES:
        try:
            bundle = Path(os.environ[name]).read_bytes()
        except (KeyError, OSError):  # A bad path is as bad inside as outside.
            continue
        (copy := folder / f"{name}.pem").write_bytes(bundle)
        copies[name] = str(copy)
    return copies


def _node_local_variables(scratch: str, image: str) -> dict[str, str]:
    caches = cache_folder(scratch, image)
    variables = {k: str(caches / name) for k, name in _CACHES.items() if k not in os.environ}
    for folder in variables.values():
        Path(folder).mkdir(parents=True, exist_ok=True)
    clear_dead_locks(caches / _CACHES["TORCH_EXTENSIONS_DIR"])
    tmpdir = os.environ.get("TMPDIR", "")
    if not tmpdir or len(tmpdir) > _LONGEST_TMPDIR or is_on_network(tmpdir):
        variables["TMPDIR"] = "/tmp"
    return variables


def clear_dead_locks(extensions: Path) -> None:
    """torch holds a lock file open while it compiles, and waits for ever on one that was left."""
    for lock in extensions.glob("*/lock"):
        if processes.nobody_has_open(lock):
            lock.unlink(missing_ok=True)


def is_on_network(path: str, mounts: Path = Path("/proc/self/mounts")) -> bool:
    if not mounts.exists():
        return False
    real = Path(path).resolve()
    rows = [line.split() for line in mounts.read_text(errors="replace").splitlines()]
    above = [(len(row[1]), n, row[2]) for n, row in enumerate(rows) if real.is_relative_to(row[1])]
    return bool(above) and max(above)[2].removeprefix("fuse.").startswith(_NETWORK_FILE_SYSTEMS)


def has_image(engine: str, program: str, name: str) -> bool:
    return engine_kind(engine)(program).has_image(name)


def load_image(
    engine: str, program: str, name: str, unpack: list[str] | None, staged: str | None, scratch: str
) -> None:
    """`staged` is the word of `unpack` that names a copy in the node's cache, if one does."""
    if unpack and staged:
        unpack = [str(on_this_node(Path(word))) if word == staged else word for word in unpack]
    engine_kind(engine)(program).load_image(name, unpack, scratch)
