"""Runs the real `ezpz` command, and decides what a missing part means."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ezpz.cluster.sites import choose_site, merge_toml_tables
from ezpz.cluster.sites.to_toml import sections_to_toml

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
EZPZ = str(BIN / "ezpz")
WORKER = os.environ.get("PYTEST_XDIST_WORKER", "main")
"""Tells apart the processes that run tests side by side. Each has its own cluster and store."""
CLUSTER = f"{os.environ.get('TESTCLUSTER_NAME', 'ezpz-test-cluster')}-{WORKER}"
TRAINEE = 4242
"""The ordinary user of the test cluster's nodes."""
STAND_INS = Path(__file__).with_name("stand_ins")
FORMAT_1_COMMIT = "a88d832"

AWKWARD_WORDS = [
    *("", ":", "--", "-n", "3", "--help", "--timeout", "--mca", "a", "b", "two words", "it's"),
    *('"quoted"', "$HOME", "`id`", "*", "a\nb", "back\\slash", "ünï", "ezpz-literal=x", ";"),
]


def need(condition, what):
    """CI has everything, so there a missing part is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def run(*argv, env=None, status=0, timeout=300, **options):
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    result = subprocess.run(
        list(map(str, argv)),
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert status in (None, result.returncode), f"{result.stdout}\n{result.stderr}"
    return result


def ezpz(*arguments, **options):
    return run(EZPZ, *arguments, **options)


def refusal(*arguments, status=1, **options):
    """Return the one line with which ezpz refuses."""
    result = ezpz(*arguments, status=status, **options)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("ezpz: error: ") and "; " in line, line
    return line


def unpack_first_release(folder):
    found = run("git", "-C", ROOT, "cat-file", "-e", FORMAT_1_COMMIT, status=None)
    need(found.returncode == 0, f"the repository's history, back to {FORMAT_1_COMMIT}")
    folder.mkdir()
    run("sh", "-c", 'git -C "$0" archive "$1" | tar -x -C "$2"', ROOT, FORMAT_1_COMMIT, folder)


def wait_for(condition, seconds=120):
    """Call `condition` until its value is true, and return that value."""
    deadline = time.monotonic() + seconds
    while True:
        asked_at = time.monotonic()
        if value := condition():
            return value
        assert asked_at < deadline, "waited in vain"
        # A condition that starts a program would otherwise take a core from what it waits for.
        time.sleep(min(0.05 + 2 * (time.monotonic() - asked_at), 1))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descends_from(pid, ancestor):
    """Whether a process is the ancestor's. A search of /proc also finds those of other workers."""
    with contextlib.suppress(OSError):
        while pid not in (0, ancestor):
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pid == ancestor


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@contextlib.contextmanager
def started(*argv, env=None):
    """Run a command in the background, with all its output in the file `output`."""
    with Path("output").open("w") as output:
        process = subprocess.Popen(
            list(map(str, argv)),
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(Path("output").read_text())


def written(*names, seconds=120):
    """Wait for files to have content, and return it."""
    files = [Path(name) for name in names]
    wait_for(lambda: all(file.exists() and file.read_text() for file in files), seconds)
    return [file.read_text().strip() for file in files]


def running(*words):
    return [pid for pid in Path("/proc").glob("[0-9]*") if command_line(pid.name) == list(words)]


def command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")[:-1]
    except OSError:
        return []


@contextlib.contextmanager
def serving(*argv):
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield
        finally:
            server.terminate()


def configure_pbs(state, **settings):
    """Change settings of the stand-in for PBS that lives in this folder."""
    file = Path(state, "settings.json")
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


def pbs_on_this_machine(state):
    """Set the stand-in for PBS up, with this machine as its one node."""
    state.mkdir()
    (state / "nodes").write_text(f"{socket.gethostname()} 4\n")
    configure_pbs(state, queues={"debug": {}}, resources=["filesystems"], notices_wall_time_after=0)
    os.environ.update(PBS_STAND_IN=str(state), PATH=f"{STAND_INS}/pbs:{os.environ['PATH']}")


def run_after(
    run_id,
    condition=lambda facts: facts["state"] not in ("queued", "running"),
    *,
    ezpz=ezpz,
    pause=0.3,
):
    """Wait for a run's end, or another condition. Return its facts, with its `log`."""

    def look():
        time.sleep(pause)
        facts = json.loads(ezpz("runs", "show", run_id, "--json").stdout)
        return condition(facts) and facts

    facts = wait_for(look, 120)
    print(log := "".join(Path(file).read_text() for file in facts["logs"]))
    return facts | {"log": log}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def heavy(*values):
    """A parametrized test's case that runs only under `ci/test --heavy`."""
    return pytest.param(*values, marks=pytest.mark.heavy)


def recipes_of(site, **changes):
    """Return a built-in site's [fabric] as TOML, with changes to every recipe. Tables merge."""
    fabric = choose_site(site, "", {}).fabric
    fabric.domain = ""
    for recipe in fabric.recipes:
        vars(recipe).update(merge_toml_tables(vars(recipe), changes))
    return sections_to_toml(fabric=fabric).replace("[fabric]", '[fabric]\ndomain = ""') + "\n"


@contextlib.contextmanager
def no_file_beyond(size):
    """As on a full disk, a write that crosses the limit is cut short, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
