import contextlib
import fcntl
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import platformdirs
import pytest
from ranks import free_port
from support import (
    BIN,
    CLUSTER,
    EZPZ,
    ROOT,
    STAND_INS,
    TRAINEE,
    ezpz,
    is_listening,
    need,
    run,
    serving,
    wait_for,
)

from ezpz.common.commands import find_program
from ezpz.engines import find_engine
from ezpz.store import Store


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.e2e)
            if not item.get_closest_marker("timeout"):  # Any test may have to wait for the image.
                item.add_marker(pytest.mark.timeout(1800))
            launcher = item.callspec.params.get("launcher") if hasattr(item, "callspec") else None
            if launcher in ("hydra", "openmpi") and not item.get_closest_marker("every_launcher"):
                item.add_marker(pytest.mark.heavy)


@pytest.fixture(scope="session")
def shared():
    """A folder that every test node sees. Their /tmp is their own."""
    folder = Path(tempfile.mkdtemp(prefix="ezpz-tests-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def base_flags():
    base = run(ROOT / "ci/base").stdout.strip()
    return ["--base", base] if base else []


def build_cpu_image(store, base_flags):
    """Bring the store's CPU image up to date, and drop its older images and layers."""
    ezpz("image", "build", "cpu", *base_flags, env={"EZPZ_HOME": store.home}, timeout=1500)
    for image in store.images():
        if not image.is_tagged:
            store.remove(image.sha256)
    layers = sorted((store.cache / "layers").iterdir(), key=lambda file: file.stat().st_mtime)
    for old in layers[:-2]:
        old.unlink()


@pytest.fixture(scope="session")
def store(base_flags):
    """This worker's own store, with a copy of the CPU image.

    The first worker builds the image in a store that outlasts the run, so that the next run reuses
    the dependency layer.
    """
    need(find_program("apptainer", "singularity"), "Apptainer")
    lasting = Store(platformdirs.user_cache_path("ezpz-tests"))
    lasting.home.mkdir(parents=True, exist_ok=True)  # Open, for the test cluster's ordinary user.
    own = Store(lasting.home / "workers" / CLUSTER)
    shutil.rmtree(own.home, ignore_errors=True)
    with (lasting.home / "build.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        build_cpu_image(lasting, base_flags)
        for folder in ("images", "tags", "locks"):
            shutil.copytree(lasting.home / folder, own.home / folder)
    own.cache.mkdir()
    (own.cache / "layers").symlink_to(lasting.cache / "layers")
    yield own
    shutil.rmtree(own.home, ignore_errors=True)


@pytest.fixture
def image(store, sandbox, shared):
    os.environ.update(EZPZ_HOME=str(store.home), EZPZ_STAGE_DIR=str(shared / "stage"))
    return store.resolve("ezpz:cpu").inspect_facts()


@contextlib.contextmanager
def cluster(store, nodes, *settings):
    """Start a test cluster, and yield the words that run its script."""
    need(os.getuid() == 0, "root, for the test cluster")
    need((ROOT / ".venv/slurm").exists() and Path("/usr/sbin/sshd").exists(), "Slurm and sshd")
    script = ["env", *settings, ROOT / "ci/testcluster"]
    run(*script, "down")
    try:
        shared = {"TESTCLUSTER_SHARE": f"{ROOT}:{store.home}:{sys.base_prefix}"}
        run(*script, "up", nodes, env=shared, cwd=ROOT)
        yield script
    finally:
        run(*script, "down")


@pytest.fixture(scope="session")
def cluster_script(store):
    with cluster(store, 4, f"TESTCLUSTER_NAME={CLUSTER}") as script:
        yield script


@pytest.fixture
def job_folder(image, store, shared, monkeypatch):
    # Each cluster numbers its jobs anew, so an earlier test's run could have this one's number.
    for runs in (store.runs, store.home / "submitted"):
        shutil.rmtree(runs, ignore_errors=True)
    del os.environ["EZPZ_STAGE_DIR"]
    monkeypatch.chdir(tempfile.mkdtemp(prefix="it's a job ", dir=shared))


@pytest.fixture
def on_node(request, job_folder):
    """Return the words that run a command on a node of a real Slurm and ssh cluster."""
    name = "old_slurm" if "old_slurm" in request.fixturenames else "cluster_script"
    script = request.getfixturevalue(name)
    return lambda node: [*map(str, script), "run", node]


@pytest.fixture
def old_slurm(store):
    """Gives a test two nodes with the system's own Slurm, and no cgroups."""
    with cluster(store, 2, f"TESTCLUSTER_NAME={CLUSTER}-old", "TESTCLUSTER_SLURM=system") as script:
        yield script


@pytest.fixture
def job(on_node):
    """Return the words that run a command as a job of the given kind."""

    def job(kind, nodes=2):
        if kind == "slurm":
            # While the last job's nodes are completing, Slurm would give others.
            size = [f"-N{nodes}", f"--nodelist=n[1-{nodes}]", "--mincpus=4"]
            return [*on_node("n1"), "salloc", "--quiet", *size]
        Path("nodefile").write_text("".join(f"n{number + 1}\n" for number in range(nodes)))
        path = os.environ["PATH"]
        if kind == "pbs":  # With Hydra, as the venv has it.
            path = f"{BIN}:{path}"
        nodefile = Path("nodefile").absolute()
        return [*on_node("n1"), "env", f"PATH={path}", "PBS_JOBID=1.x", f"PBS_NODEFILE={nodefile}"]

    return job


@pytest.fixture(params=["srun", "hydra", "openmpi"])
def launcher(request):
    return request.param


@pytest.fixture
def launch_in(launcher, job):
    """Return the words that launch in the CPU image, in a job of so many nodes."""

    def launch_in(nodes):
        before = job("slurm" if launcher == "srun" else "pbs", nodes)
        return [*before, EZPZ, "launch", "--launcher", launcher, "--image", "ezpz:cpu"]

    return launch_in


@pytest.fixture
def launch(launch_in):
    return [*launch_in(2), "-ppn", "2"]


@pytest.fixture(scope="session")
def docker_host(shared):
    need(os.getuid() == 0 and Path("/usr/sbin/dockerd").exists(), "root and a Docker daemon")
    host, state = f"unix://{shared}/docker.sock", shared / "docker"
    flags = ["--iptables=false", "--ip-forward=false", "--bridge=none", f"--group={TRAINEE}"]
    places = [f"--data-root={state}", f"--exec-root={state}-run", f"--pidfile={state}.pid"]
    with serving("/usr/sbin/dockerd", f"--host={host}", *flags, *places):
        wait_for(lambda: run("/usr/bin/docker", "-H", host, "ps", status=None).returncode == 0)
        yield host
    run("umount", f"{state}-run/netns/default", status=None)


@pytest.fixture
def docker(docker_host, sandbox):
    # Debian's client, which matches its daemon.
    os.environ.update(DOCKER_HOST=docker_host, PATH=f"/usr/bin:{os.environ['PATH']}")
    return lambda *arguments: run("docker", *arguments)


@pytest.fixture(scope="session")
def podman_settings(shared):
    need(os.getuid() == 0 and shutil.which("podman"), "root and Podman")
    runtime = Path("/run", shared.name)
    (shared / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{shared}/podman"\nrunroot = "{runtime}"\n'
    )
    (shared / "containers.conf").write_text(
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
    )
    yield {
        "CONTAINERS_STORAGE_CONF": f"{shared}/storage.conf",
        "CONTAINERS_CONF": f"{shared}/containers.conf",
    }
    run("umount", shared / "podman/overlay", status=None)
    shutil.rmtree(runtime, ignore_errors=True)


@pytest.fixture
def podman(podman_settings, sandbox):
    os.environ.update(podman_settings, PATH=f"{os.environ['PATH']}:/usr/sbin")
    return lambda *arguments: run("podman", *arguments)


@pytest.fixture
def registry(tmp_path, sandbox):
    need(shutil.which("docker-registry"), "a registry")
    address = ("127.0.0.1", free_port())
    (config := tmp_path / "registry.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {tmp_path}/registry}}}}\n"
        f"http: {{addr: '127.0.0.1:{address[1]}'}}\n"
    )
    os.environ["APPTAINER_NO_HTTPS"] = os.environ["APPTAINER_NOHTTPS"] = "1"
    (plain_http := tmp_path / "registries.conf").write_text(
        f'[[registry]]\nlocation = "localhost:{address[1]}"\ninsecure = true\n'
    )
    os.environ["CONTAINERS_REGISTRIES_CONF"] = str(plain_http)
    os.environ["APPTAINER_CACHEDIR"] = str(tmp_path / "cache")
    with serving("docker-registry", "serve", config):
        wait_for(lambda: is_listening(address[1]))
        yield f"localhost:{address[1]}"


@pytest.fixture(scope="session")
def small_image(shared):
    """Someone else's image, with a few of this machine's programs: a tarball, and a SIF."""
    need(find_program("apptainer", "singularity"), "Apptainer")
    root = shared / "small"
    names = "sh cat echo env grep hostname id ls setsid sleep taskset touch tty".split()  # noqa: SIM905
    programs = [shutil.which(name) for name in names]
    for file in {*programs, *re.findall(r"/\S+(?= \(0x)", run("ldd", *programs).stdout)}:
        target = root / ("bin" if file in programs else file[1:].rpartition("/")[0])
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    for name in ("etc", "tmp", "usr/bin"):
        (root / name).mkdir(parents=True, exist_ok=True)
    run("tar", "-cf", shared / "small.tar", "-C", root, ".")
    engine = find_engine("apptainer")
    env = {"PATH": f"{os.environ['PATH']}:{engine.program_dir}"}
    run(engine.program, "build", shared / "small.sif", root, env=env)
    return shared / "small"


@pytest.fixture
def second_home(store, image, tmp_path):
    """An empty store that shares the dependency layer."""
    home = tmp_path / "home"
    home.mkdir()
    (home / "cache").symlink_to(store.cache)
    os.environ.update(EZPZ_HOME=str(home), EZPZ_STAGE_DIR=str(home / "stage"))
    yield home
    shutil.rmtree(home)


@pytest.fixture(scope="session")
def image_for_xpu(store, shared):
    """The CPU image under another vendor's name, so that a launch takes it for a GPU job."""
    image = store.resolve("ezpz:cpu")
    old, new = (f'"vendor": "{vendor}"'.encode() for vendor in ("cpu", "xpu"))
    (copy := shared / "xpu.sif").write_bytes(image.path.read_bytes().replace(old, new))
    return copy


@pytest.fixture
def builds_here(store, base_flags):
    """Projects' images go into the tests' store, which the nodes see, and are removed after."""
    if base_flags:
        os.environ["EZPZ_BASE"] = base_flags[1]
    before = {image.sha256 for image in store.images()}
    yield
    for image in store.images():
        if image.sha256 not in before:
            store.remove(image.sha256)


@pytest.fixture
def pbs(on_node):
    """The stand-in for PBS, on two nodes. Returns what runs a command and gives its last word."""
    (state := Path("pbs").absolute()).mkdir()
    (state / "nodes").write_text("n1 64\nn2 64\n")
    os.environ.update(PBS_STAND_IN=str(state), PATH=f"{STAND_INS}/pbs:{os.environ['PATH']}")
    return lambda *words: run(*on_node("n1"), *words).stdout.split()[-1:]


@pytest.fixture
def elsewhere():
    """A folder that no engine shows by itself."""
    need(os.getuid() == 0, "root, to write in /srv")
    folder = Path(tempfile.mkdtemp(prefix="ezpz-tests-", dir="/srv"))
    yield folder
    shutil.rmtree(folder)
