"""Checks of this machine, which start no job."""

import importlib.metadata
import netrc
import os
import platform
import resource
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from ezpz._version import __version__
from ezpz.cluster.allocation import (
    Allocation,
    discover_allocation,
    find_launcher,
    find_missing_site_paths,
    find_stage_dir,
)
from ezpz.cluster.gpus import VENDOR_NAMES, NodeGpus, detect_gpus, gpu_device_files
from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.launchers import LocalLauncher
from ezpz.cluster.schedulers import installed_scheduler
from ezpz.cluster.sites import job_has_directive
from ezpz.common.errors import EzpzError
from ezpz.common.files import free_bytes, is_on_network_filesystem, nearest_existing
from ezpz.common.secrets import redact_command
from ezpz.doctor import DoctorCheck
from ezpz.engines import find_site_engine
from ezpz.engines.base import Engine
from ezpz.fabric.default_recipes import fabric_of_this_node
from ezpz.launch.request import LaunchRequest

# Room for a GPU image.
_ENOUGH_BYTES = 10e9
_ENOUGH_LOCKED_BYTES = 1 << 30
_ANSWER_SECONDS = 10


def check_machine(request: LaunchRequest) -> Iterator[DoctorCheck]:
    versions = f"{__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield DoctorCheck("ezpz", "ok", versions)
    try:
        allocation = discover_allocation(os.environ, request.hostfile, request.site, request.gpu)
    except EzpzError as error:
        yield DoctorCheck.of(
            "site" if "site" in str(error) or ".toml" in str(error) else "hostfile", error
        )
        allocation = None
    if allocation:
        yield from _place(allocation)
        yield _launcher(allocation, request)
        try:
            engine = find_site_engine(allocation.site, request.engine, allocation.gpus.vendor)
        except EzpzError as error:
            yield DoctorCheck.of(
                "engine", error, "error" if request.image or request.engine else "warning"
            )
        else:
            yield from _engine(engine)
        yield _gpus(allocation)
        yield from _locked_memory(allocation)
        yield _staging(allocation)
    for name, package, extra in (("torch", "torch", "runtime"), ("mpi", "mpi4py", "mpi")):
        yield _package(name, package, extra, bool(request.image))
    yield _wandb(bool(request.image))
    yield _mlflow()


def _place(allocation: Allocation) -> Iterator[DoctorCheck]:
    site, missing = allocation.site, find_missing_site_paths(allocation, os.environ)
    yield DoctorCheck("site", "ok", site.name if site else "no known site, so the defaults apply")
    directives = site.directives if site and allocation.scheduler else ()
    lacking = [d.text for d in directives if not job_has_directive(d, os.environ, missing)]
    if lacking:
        remedy = "add that to the job script; `ezpz submit` does"
        yield DoctorCheck("scheduler", "warning", f"this job lacks {', '.join(lacking)}", remedy)
    elif allocation.scheduler:
        yield DoctorCheck("scheduler", "ok", f"in a {allocation.scheduler} job")
    elif installed := installed_scheduler():
        message = f"not in a job, though {installed.submitter} is here"
        yield DoctorCheck("scheduler", "warning", message, "run inside a job, or use `ezpz submit`")
    else:
        yield DoctorCheck("scheduler", "ok", "none, so jobs run on this machine")
    hosts, origin = allocation.hosts, allocation.hostfile or allocation.scheduler or "this machine"
    yield DoctorCheck("hostfile", "ok", f"{len(hosts)} from {origin}: {abbreviate_hosts(hosts)}")


def _launcher(allocation: Allocation, request: LaunchRequest) -> DoctorCheck:
    try:
        launcher = find_launcher(
            allocation, allocation.hosts, request.launcher, bool(request.image)
        )
    except EzpzError as error:
        return DoctorCheck.of("launcher", error)
    detail = (
        "ezpz's own, for one machine" if isinstance(launcher, LocalLauncher) else launcher.program
    )
    return DoctorCheck("launcher", "ok", f"{launcher.name} ({detail})")


def _output(*argv: str) -> tuple[bool, str]:
    try:
        result = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    if result.returncode:
        return False, " ".join((result.stdout + result.stderr).split())[:200]
    return True, result.stdout.strip().partition("\n")[0]


def _engine(engine: Engine) -> Iterator[DoctorCheck]:
    works, version = _output(engine.program, engine.version_argument)
    remedy = None if works else "reinstall it, or choose another with --engine"
    yield DoctorCheck("engine", "ok" if works else "error", f"{version} ({engine.program})", remedy)
    if not engine.needs_user_namespaces:
        return
    works, complaint = _output("unshare", "--user", "--map-root-user", "--mount", "true")
    if works:
        yield DoctorCheck("userns", "ok", "user namespaces work")
    else:
        remedy = (
            "ask for user.max_user_namespaces above 0 (on Ubuntu, an AppArmor profile for the "
            "engine); a setuid Apptainer works without, with a container for each rank"
        )
        yield DoctorCheck("userns", "warning", f"no user namespaces ({complaint})", remedy)
    for name, message, advice in engine.findings():
        yield DoctorCheck(name, "warning" if advice else "ok", message, advice)


def _gpus(allocation: Allocation) -> DoctorCheck:
    gpus = allocation.gpus
    seen = detect_gpus(os.environ, wanted=gpus.vendor) if allocation.local_host else NodeGpus()
    if not (gpus.count and gpus.vendor):
        if not allocation.local_host:
            return DoctorCheck(
                "gpus", "ok", "only the nodes can show theirs, and --nodes asks them"
            )
        if gpus.count:
            message = f"the job has {gpus.count} per node, but this node shows none"
            return DoctorCheck("gpus", "warning", message, "check that the driver is loaded")
        if seen.masked:
            message = f"a mask hides all {VENDOR_NAMES[str(seen.vendor)]} GPUs"
            return DoctorCheck(
                "gpus", "warning", message, "unset *_VISIBLE_DEVICES and ZE_AFFINITY_MASK"
            )
        return DoctorCheck("gpus", "ok", "none, so jobs run on the CPU")
    message = f"{gpus.count} {VENDOR_NAMES[gpus.vendor]} per node"
    if gpus.driver:
        message += f", driver {gpus.driver}"
    if gpus.masked:
        message += ", masked"
    if allocation.local_host and not seen.count:
        remedy = "ask the scheduler for GPUs, and check that the driver is loaded"
        return DoctorCheck(
            "gpus", "warning", f"{message} expected, but this node shows none", remedy
        )
    files = gpu_device_files(gpus.vendor)
    if files and not any(os.access(file, os.R_OK | os.W_OK) for file in files):
        remedy = "ask to join its group (render, or video)"
        return DoctorCheck("gpus", "error", f"{message}, but {files[0]} is closed to you", remedy)
    return DoctorCheck("gpus", "ok", message)


def _locked_memory(allocation: Allocation) -> Iterator[DoctorCheck]:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    network = fabric_of_this_node(allocation.gpus.vendor).name
    if network and allocation.local_host and 0 <= limit < _ENOUGH_LOCKED_BYTES:
        message = f"a process may lock {limit >> 20} MiB, which is too little for {network}"
        yield DoctorCheck(
            "memlock", "warning", message, "ask for `ulimit -l unlimited` on the nodes"
        )


def _staging(allocation: Allocation) -> DoctorCheck:
    folder = Path(find_stage_dir(allocation))
    existing = nearest_existing(folder)
    remedy = "point EZPZ_STAGE_DIR at a local disk of yours"
    if not allocation.local_host:
        return DoctorCheck("staging", "ok", f"{folder}, which only a node of the job can look at")
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return DoctorCheck("staging", "error", f"cannot write to {existing}", remedy)
    if is_on_network_filesystem(str(existing)):
        return DoctorCheck("staging", "warning", f"{folder} is on a shared file system", remedy)
    message = f"{folder} has {(free := free_bytes(existing)) / 1e9:,.1f} GB free"
    if free < _ENOUGH_BYTES:
        return DoctorCheck("staging", "warning", message, f"run `ezpz yeet --clean`, or {remedy}")
    return DoctorCheck("staging", "ok", message)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package(name: str, package: str, extra: str, has_image: bool) -> DoctorCheck:
    if version := _version(package):
        return DoctorCheck(name, "ok", f"{package} {version} on the host")
    if has_image:
        return DoctorCheck(name, "ok", f"no {package} on the host, where an image needs none")
    remedy = f"launch with --image, or install ezpz's `{extra}` extra"
    return DoctorCheck(name, "warning", f"no {package} on the host", remedy)


def _server(name: str, url: str, other_remedy: str) -> DoctorCheck:
    parts = urllib.parse.urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    try:
        urllib.request.urlopen(bare, timeout=_ANSWER_SECONDS).close()
    except urllib.error.HTTPError:
        pass  # An answer, too.
    except (OSError, ValueError) as error:
        cause = redact_command([str(getattr(error, "reason", error))], os.environ)[0]
        return DoctorCheck(
            name,
            "warning",
            f"{bare} does not answer ({cause})",
            f"set https_proxy, or {other_remedy}",
        )
    return DoctorCheck(name, "ok", f"{bare} answers")


def _wandb(has_image: bool) -> DoctorCheck:
    env = os.environ
    mode = (
        "disabled"
        if env.get("WANDB_DISABLED", "").lower() in ("1", "true")
        else env.get("WANDB_MODE")
    )
    if mode in ("offline", "disabled"):
        return DoctorCheck("wandb", "ok", mode)
    if not has_image and not _version("wandb"):
        return _package("wandb", "wandb", "wandb", has_image)
    url = env.get("WANDB_BASE_URL", "https://api.wandb.ai")
    try:
        login = netrc.netrc(env.get("NETRC")).authenticators(urllib.parse.urlsplit(url).netloc)
    except (OSError, netrc.NetrcParseError):
        login = None
    if not (login or env.get("WANDB_API_KEY")):
        return DoctorCheck(
            "wandb", "warning", "no credentials", "run `wandb login`, or set WANDB_MODE=offline"
        )
    return _server("wandb", url, "WANDB_MODE=offline")


def _mlflow() -> DoctorCheck:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith(("http://", "https://")):
        return _server("mlflow", uri, "correct MLFLOW_TRACKING_URI")
    if _version("mlflow-skinny") and not (_version("sqlalchemy") and _version("alembic")):
        found = "no server is named, and the host's MLflow can keep no local store"
        remedy = "set MLFLOW_TRACKING_URI, launch with --image, or install ezpz's `mlflow` extra"
        return DoctorCheck("mlflow", "warning", found, remedy)
    return DoctorCheck(
        "mlflow", "ok", "no server is named in MLFLOW_TRACKING_URI, so runs stay local"
    )
