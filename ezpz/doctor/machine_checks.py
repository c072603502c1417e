"""The checks of `ezpz doctor` that look at this machine and start no job."""

import importlib.metadata
import netrc
import os
import platform
import resource
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path

from ezpz._version import __version__
from ezpz.cluster import allocation as allocations
from ezpz.cluster.allocation import Allocation
from ezpz.cluster.gpus import VENDOR_NAMES, NodeGpus, detect_gpus, gpu_device_files
from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.network import detect_fast_network
from ezpz.cluster.schedulers import installed_scheduler
from ezpz.cluster.sites import job_has_directive
from ezpz.common.commands import run_command
from ezpz.common.errors import EzpzError
from ezpz.common.files import free_bytes, is_on_network_filesystem, nearest_existing_path
from ezpz.common.secrets import redact_command
from ezpz.doctor import DoctorCheck as Check
from ezpz.engines import find_site_engine
from ezpz.engines.base import Engine
from ezpz.launch.request import LaunchRequest

_ANSWER_SECONDS = 10


def check_machine(request: LaunchRequest, env: Mapping[str, str]) -> Iterator[Check]:
    """Check this machine's scheduler, launcher, container runtime, GPUs, disk, W&B and more."""
    versions = f"{__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield Check("ezpz", "ok", versions)
    try:
        job = allocations.discover_allocation(env, request.hostfile, request.site, request.gpu)
    except EzpzError as error:
        is_of_site = "site" in str(error) or ".toml" in str(error)
        yield Check.from_error("site" if is_of_site else "hostfile", error)
    else:
        yield from _site_and_job(job)
        yield _launcher(job, request)
        try:
            engine = find_site_engine(job.site, request.engine, job.gpus.vendor)
        except EzpzError as error:
            is_needed = request.image or request.engine
            yield Check.from_error("engine", error, "error" if is_needed else "warning")
        else:
            yield from _engine(engine)
        yield _gpus(job)
        yield from _locked_memory(job)
        yield _staging(job)
    yield _package("torch", "torch", "runtime", bool(request.image))
    yield _package("mpi", "mpi4py", "mpi", bool(request.image))
    yield _wandb(bool(request.image), env)
    yield _mlflow(env)


def _site_and_job(job: Allocation) -> Iterator[Check]:
    site, missing = job.site, allocations.find_missing_site_paths(job, job.env)
    yield Check("site", "ok", site.name if site else "no known site, so the defaults apply")
    directives = site.directives if site and job.scheduler else ()
    lacking = [d.text for d in directives if not job_has_directive(d, job.env, missing)]
    if lacking:
        remedy = "add that to the job script; `ezpz submit` does"
        yield Check("scheduler", "warning", f"this job lacks {', '.join(lacking)}", remedy)
    elif job.scheduler:
        yield Check("scheduler", "ok", f"in a {job.scheduler} job")
    elif installed := installed_scheduler():
        message = f"not in a job, though {installed.submitter} is here"
        yield Check("scheduler", "warning", message, "run inside a job, or use `ezpz submit`")
    else:
        yield Check("scheduler", "ok", "none, so jobs run on this machine")
    hosts, origin = job.hosts, job.hostfile or job.scheduler or "this machine"
    yield Check("hostfile", "ok", f"{len(hosts)} from {origin}: {abbreviate_hosts(hosts)}")


def _launcher(job: Allocation, request: LaunchRequest) -> Check:
    try:
        launcher = allocations.find_launcher(job, job.hosts, request.launcher, bool(request.image))
    except EzpzError as error:
        return Check.from_error("launcher", error)
    program = launcher.program or "ezpz's own, for one machine"
    return Check("launcher", "ok", f"{launcher.name} ({program})")


def _try_command(*argv: str) -> tuple[bool, str]:
    """Return whether a command succeeds, with its first line of output or else its complaint."""
    try:
        result = run_command(argv, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    if result.returncode:
        return False, " ".join((result.stdout + result.stderr).split())[:200]
    return True, result.stdout.strip().partition("\n")[0]


def _engine(engine: Engine) -> Iterator[Check]:
    works, version = _try_command(engine.program, engine.version_argument)
    remedy = None if works else "reinstall it, or choose another with --engine"
    yield Check("engine", "ok" if works else "error", f"{version} ({engine.program})", remedy)
    if not engine.needs_user_namespaces:
        return
    works, complaint = _try_command("unshare", "--user", "--map-root-user", "--mount", "true")
    if works:
        yield Check("userns", "ok", "user namespaces work")
    else:
        remedy = (
            "ask for user.max_user_namespaces above 0 (on Ubuntu, an AppArmor profile for the "
            "engine); a setuid Apptainer works without, with a container for each rank"
        )
        yield Check("userns", "warning", f"no user namespaces ({complaint})", remedy)
    for name, message, advice in engine.doctor_checks():
        yield Check(name, "warning" if advice else "ok", message, advice)


def _gpus(job: Allocation) -> Check:
    gpus = job.gpus
    seen = detect_gpus(job.env, wanted=gpus.vendor) if job.local_host else NodeGpus()
    if not (gpus.count and gpus.vendor):
        if not job.local_host:
            return Check("gpus", "ok", "only the nodes can show theirs, and --nodes asks them")
        if gpus.count:
            message = f"the job has {gpus.count} per node, but this node shows none"
            return Check("gpus", "warning", message, "check that the driver is loaded")
        if seen.masked:
            message = f"a mask hides all {VENDOR_NAMES[str(seen.vendor)]} GPUs"
            return Check("gpus", "warning", message, "unset *_VISIBLE_DEVICES and ZE_AFFINITY_MASK")
        return Check("gpus", "ok", "none, so jobs run on the CPU")
    message = f"{gpus.count} {VENDOR_NAMES[gpus.vendor]} per node"
    if gpus.driver:
        message += f", driver {gpus.driver}"
    if gpus.masked:
        message += ", masked"
    if job.local_host and not seen.count:
        remedy = "ask the scheduler for GPUs, and check that the driver is loaded"
        return Check("gpus", "warning", f"{message} expected, but this node shows none", remedy)
    files = gpu_device_files(gpus.vendor)
    if files and not any(os.access(file, os.R_OK | os.W_OK) for file in files):
        remedy = "ask to join its group (render, or video)"
        return Check("gpus", "error", f"{message}, but {files[0]} is closed to you", remedy)
    return Check("gpus", "ok", message)


def _locked_memory(job: Allocation) -> Iterator[Check]:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    network = detect_fast_network()[1]
    if network and job.local_host and 0 <= limit < 1 << 30:
        message = f"a process may lock {limit >> 20} MiB, which is too little for {network}"
        yield Check("memlock", "warning", message, "ask for `ulimit -l unlimited` on the nodes")


def _staging(job: Allocation) -> Check:
    folder = Path(allocations.find_image_stage_dir(job))
    existing = nearest_existing_path(folder)
    remedy = "point EZPZ_STAGE_DIR at a local disk of yours"
    if not job.local_host:
        return Check("staging", "ok", f"{folder}, which only a node of the job can look at")
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Check("staging", "error", f"cannot write to {existing}", remedy)
    if is_on_network_filesystem(str(existing)):
        return Check("staging", "warning", f"{folder} is on a shared file system", remedy)
    free = free_bytes(existing)
    message = f"{folder} has {free / 1e9:,.1f} GB free"
    if free < 10e9:  # Room for a GPU image.
        return Check("staging", "warning", message, f"run `ezpz yeet --clean`, or {remedy}")
    return Check("staging", "ok", message)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package(name: str, package: str, extra: str, has_image: bool) -> Check:
    if version := _version(package):
        return Check(name, "ok", f"{package} {version} on the host")
    if has_image:
        return Check(name, "ok", f"no {package} on the host, where an image needs none")
    remedy = f"launch with --image, or install ezpz's `{extra}` extra"
    return Check(name, "warning", f"no {package} on the host", remedy)


def _server(name: str, url: str, other_remedy: str, env: Mapping[str, str]) -> Check:
    parts = urllib.parse.urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    try:
        urllib.request.urlopen(bare, timeout=_ANSWER_SECONDS).close()
    except urllib.error.HTTPError:
        pass  # Even an error status shows that the server answers.
    except (OSError, ValueError) as error:
        cause = redact_command([str(getattr(error, "reason", error))], env)[0]
        remedy = f"set https_proxy, or {other_remedy}"
        return Check(name, "warning", f"{bare} does not answer ({cause})", remedy)
    return Check(name, "ok", f"{bare} answers")


def _wandb(has_image: bool, env: Mapping[str, str]) -> Check:
    is_disabled = env.get("WANDB_DISABLED", "").lower() in ("1", "true")
    mode = "disabled" if is_disabled else env.get("WANDB_MODE")
    if mode in ("offline", "disabled"):
        return Check("wandb", "ok", mode)
    if not has_image and not _version("wandb"):
        return _package("wandb", "wandb", "wandb", has_image)
    url = env.get("WANDB_BASE_URL", "https://api.wandb.ai")
    try:
        login = netrc.netrc(env.get("NETRC")).authenticators(urllib.parse.urlsplit(url).netloc)
    except (OSError, netrc.NetrcParseError):
        login = None
    if not (login or env.get("WANDB_API_KEY")):
        remedy = "run `wandb login`, or set WANDB_MODE=offline"
        return Check("wandb", "warning", "no credentials", remedy)
    return _server("wandb", url, "WANDB_MODE=offline", env)


def _mlflow(env: Mapping[str, str]) -> Check:
    uri = env.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith(("http://", "https://")):
        return _server("mlflow", uri, "correct MLFLOW_TRACKING_URI", env)
    if _version("mlflow-skinny") and not (_version("sqlalchemy") and _version("alembic")):
        found = "no server is named, and the host's MLflow can keep no local store"
        remedy = "set MLFLOW_TRACKING_URI, launch with --image, or install ezpz's `mlflow` extra"
        return Check("mlflow", "warning", found, remedy)
    return Check("mlflow", "ok", "no server is named in MLFLOW_TRACKING_URI, so runs stay local")
