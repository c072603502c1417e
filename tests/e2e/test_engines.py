"""Each real engine on one machine, with someone else's image."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    AWKWARD_WORDS,
    EZPZ,
    ROOT,
    TRAINEE,
    command_line,
    ezpz,
    run,
    running,
    started,
    wait_for,
    write_program,
    written,
)

from ezpz.common.commands import find_program
from ezpz.store import Store


@pytest.fixture(params=["apptainer", "docker", "podman"])
def engine(request, shared):
    os.environ["EZPZ_STAGE_DIR"] = str(shared / "stage")
    if request.param != "apptainer":
        request.getfixturevalue(request.param)
    yield request.param
    if request.param != "apptainer":
        wait_for(lambda: not run(request.param, "ps", "--all", "--quiet").stdout, 15)


@pytest.fixture
def chosen(engine, small_image):
    return ["--engine", engine, "--image", f"{small_image}.sif"]


def test_inside_is_as_outside(chosen, monkeypatch):
    Path(folder := 'it\'s a "$dir", too').mkdir()
    monkeypatch.chdir(folder)
    script = """
        printf '%s\\0' "$PWD" "$MINE" "$HOME" "${PYTHONPATH#*/hook}" "$@" >words$RANK
        echo $RANK $OMP_NUM_THREADS $(taskset -pc $$ | grep -o '[^ ]*$') $TMPDIR $(cat)
        echo $TRITON_CACHE_DIR >caches; touch $TRITON_CACHE_DIR/made"""
    env = {"MINE": " ".join(AWKWARD_WORDS), "PYTHONPATH": "/host", "TMPDIR": "/tmp/" + "x" * 80}
    cpus = sorted(os.sched_getaffinity(0))[:2]
    line = ["launch", *chosen, "-np", 2, "--cpu-bind", f"map_cpu:{cpus[-1]},{cpus[0]}"]
    result = ezpz(*line, "sh", "-c", script, "sh", *AWKWARD_WORDS, env=env, input="typed")
    expected = [f"0 1 {cpus[-1]} /tmp typed", f"1 1 {cpus[0]} /tmp"]
    assert sorted(result.stdout.splitlines()) == expected
    for rank in "01":
        words = Path(f"words{rank}").read_text().split("\0")[:-1]
        assert words == [str(Path.cwd()), env["MINE"], os.environ["HOME"], "", *AWKWARD_WORDS]
    made = Path(*written("caches"), "made")
    assert made.exists() and made.is_relative_to(os.environ["EZPZ_STAGE_DIR"])


@pytest.mark.heavy
def test_a_retry_finds_its_memory_folder(engine, chosen):
    script = """echo $EZPZ_MEMORY_DIR >folder; echo $EZPZ_NOTES >>$EZPZ_MEMORY_DIR/agents
        [ $TORCHELASTIC_RESTART_COUNT = 1 ] && cat $EZPZ_MEMORY_DIR/agents"""
    first, second = ezpz("launch", *chosen, "--retries", 1, "sh", "-c", script).stdout.split()
    assert (first == second) == (engine != "docker")  # Its ranks cannot join with nsenter.
    assert not Path(*written("folder")).exists()


@pytest.mark.parametrize("folder", ["plain", 'lr=1,"at" 12:00'])
def test_binds_and_the_error_that_names_one(chosen, monkeypatch, folder):
    Path(folder, "data").mkdir(parents=True)
    monkeypatch.chdir(folder)
    line = ["launch", *chosen, "sh", "-c", '[ -e "${0#*=}" ]', "--data=/usr/lib/../share/doc"]
    refused = ezpz(*line, status=1).stderr
    assert refused.endswith("add --bind /usr/share/doc\n") and "rank 0" not in refused
    assert "rank 0" in ezpz(line[0], "--no-auto-bind", *line[1:], status=1).stderr
    result = ezpz("launch", *chosen, "--bind", "data:/data:ro", "touch", "/data/new", status=1)
    assert "Read-only" in result.stderr and "add --bind" not in result.stderr


def test_a_result_cannot_be_written_where_it_would_end_with_the_container(chosen):
    result = ezpz("launch", *chosen, "sh", "-c", "echo weights >/etc/model.pt", status=2)
    assert "Read-only file system" in result.stderr and "[W]" not in result.stderr


def test_a_ca_bundle_is_the_hosts_file(chosen):
    hosts = Path("/etc/ssl/certs/ca-certificates.crt")
    env = {"SSL_CERT_FILE": hosts, "REQUESTS_CA_BUNDLE": hosts, "CURL_CA_BUNDLE": "/nowhere"}
    script = 'echo "$CURL_CA_BUNDLE" "$REQUESTS_CA_BUNDLE"; cat "$SSL_CERT_FILE"'
    result = ezpz("launch", *chosen, "-x", "REQUESTS_CA_BUNDLE", "sh", "-c", script, env=env)
    assert result.stdout == f"/nowhere {hosts}\n{hosts.read_text()}"


def test_a_failure_ends_the_others_gently(chosen):
    script = """
        trap 'touch saved; exit 9' TERM
        [ $RANK = 1 ] && { until [ -e up ]; do sleep 0.1; done; echo oops >&2; exit 7; }
        touch up; while :; do sleep 0.1; done"""
    result = ezpz("launch", *chosen, "-np", 2, "sh", "-c", script, status=7)
    assert result.stderr.endswith("exited with 7: oops\n") and Path("saved").exists()


@pytest.mark.parametrize("victim", ["ezpz", "agent"])
def test_kill_9_leaves_nothing_and_no_command_line_has_a_secret(chosen, victim):
    script = "(setsid sleep 6011 &); echo $EZPZ_NODE_RUN $HF_TOKEN >up$RANK; exec sleep 6011"
    line = [EZPZ, "launch", *chosen, "-np", 2, "-x", "HF_TOKEN", "sh", "-c", script]
    made_up = "hf_never_shown"
    with started(*line, env={"HF_TOKEN": made_up}) as job:
        name, token = written("up0", "up1")[1].split()
        lines = {int(p.name): " ".join(command_line(p.name)) for p in Path("/proc").glob("[0-9]*")}
        assert token == made_up and not any(token in line for line in lines.values())
        agent = int(Path(f"/tmp/ezpz-{os.getuid()}/runs/{name}/agent").read_text())
        os.kill(job.pid if victim == "ezpz" else agent, signal.SIGKILL)
        wait_for(lambda: not running("sleep", "6011"), 15)
        wait_for(lambda: not Path(f"/tmp/ezpz-{os.getuid()}/runs/{name}").exists(), 15)


def test_the_shell_has_a_terminal_and_no_rank(chosen):
    keyboard, terminal = pty.openpty()
    with subprocess.Popen([EZPZ, "shell", *chosen], stdin=terminal, stdout=terminal) as shell:
        os.write(keyboard, b"[ -t 0 ] && echo $(ls /bin) ${WORLD_SIZE-alone} >seen; exit 5\n")
        assert shell.wait(60) == 5
    assert written("seen")[0].endswith("touch tty alone")
    assert ezpz("shell", *chosen, "ls", "-d", "/bin").stdout == "/bin\n"


def test_kill_9_of_the_shell_command_leaves_nothing(chosen):
    script = "(setsid sleep 6012 &); exec sleep 6012"
    with started(EZPZ, "shell", *chosen, "sh", "-c", script) as shell:
        wait_for(lambda: len(running("sleep", "6012")) == 2)
        shell.kill()
        wait_for(lambda: not running("sleep", "6012"), 15)


@pytest.mark.parametrize("name", ["docker", "podman"])
def test_an_image_that_the_engine_has(request, name, small_image):
    changes = ["--change=ENV TOOLS=/opt/tools", "--change=ENV MODE=images", "--change=USER 77"]
    request.getfixturevalue(name)("import", *changes, f"{small_image}.tar", "theirs:1")
    line = ["launch", "--engine", name, "--image", "theirs:1", "sh", "-c", "echo $TOOLS $MODE >out"]
    ezpz(
        *line,
        env={"TOOLS": "/host/tools", "MODE": "mine", "EZPZ_STAGE_DIR": Path("new").absolute()},
    )
    assert written("out") == ["/opt/tools mine"] and Path("out").stat().st_uid == os.getuid()


@pytest.mark.parametrize("name", ["apptainer", "docker"])
def test_a_registrys_image_is_fetched_once(name, docker, registry, small_image, tmp_path):
    docker("import", f"{small_image}.tar", reference := f"{registry}/lab/small:2")
    docker("push", reference)
    docker("rmi", reference)
    line = ["launch", "--engine", name, "--image", f"docker://{reference}", "echo", "hi"]
    env = {"EZPZ_STAGE_DIR": tmp_path}
    assert ezpz(*line, env=env).stdout == "hi\n"
    assert "already" in ezpz(*line, env=env | {"EZPZ_LOG_LEVEL": "DEBUG"}).stderr
    line[4] = f"docker://{registry}/lab/absent:2"
    assert "check the" in ezpz(*line, env=env, status=1).stderr.splitlines()[-1]


def test_an_ordinary_users_files_are_their_own_under_docker(docker, small_image, shared):
    (folder := shared / "trainees").mkdir()
    os.chown(folder, TRAINEE, TRAINEE)
    docker("import", f"{small_image}.tar", "theirs:2")
    # The one capability only lets it reach this Python, which may be under /root.
    user = [f"--reuid={TRAINEE}", f"--regid={TRAINEE}", "--clear-groups"]
    reach = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    line = ["launch", "--engine", "docker", "--image", "theirs:2", "touch", "mine"]
    run("setpriv", *user, *reach, EZPZ, *line, cwd=folder, env={"HOME": folder})
    assert (folder / "mine").stat().st_uid == TRAINEE


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["docker", "podman"])
def test_the_cpu_image_trains(request, name, image):
    request.getfixturevalue(name)
    assert (
        "PASSED" in ezpz("test", "--engine", name, "--image", "ezpz", "-np", 2, timeout=550).stdout
    )


@pytest.mark.parametrize("name", ["docker", "podman"])
def test_rm_takes_the_engines_copy_but_no_name_that_the_user_gave_it(request, name, small_image):
    engine = request.getfixturevalue(name)
    image = Store().add(Path(shutil.copy(f"{small_image}.sif", "a.sif")), "Small:1")
    ezpz("shell", "--engine", name, "--image", "Small:1", "echo")
    for tag in ("small:1", "users:1"):
        engine("tag", f"localhost/ezpz-sif:{image.sha256}", tag)
    ezpz("image", "rm", "Small:1")
    left = engine("inspect", "--format={{.RepoTags}}", "users:1").stdout
    assert left.replace("localhost/", "") == "[users:1]\n"
    engine("rmi", "users:1")


def test_a_new_engine_is_one_file_and_one_line(small_image, tmp_path):
    shutil.copytree(ROOT / "ezpz", "ezpz")
    table, line = Path("ezpz/engines/__init__.py"), '"my-own": "ezpz.engines.my_own:MyOwn",'
    table.write_text(table.read_text().replace("ENGINES = {", "ENGINES = {" + line))
    Path("ezpz/engines/my_own.py").write_text(
        "from ezpz.engines.apptainer import Apptainer\n"
        "class MyOwn(Apptainer):\n"
        "    name = 'my-own'\n"
    )
    real = Path(find_program("apptainer")).resolve()
    script = f'echo "$1" >>{tmp_path}/calls; PATH=$PATH:{real.parent} exec {real} "$@"'
    write_program(tmp_path / "bin/my-own", script)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "EZPZ_STAGE_DIR": tmp_path / "stage"}
    line = ["launch", "--engine", "my-own", "--image", f"{small_image}.sif", "-np", 2, "echo", "hi"]
    assert run(sys.executable, "-m", "ezpz", *line, env=env).stdout == "hi\n" * 2
    assert "exec" in Path("calls").read_text().split()


@pytest.mark.heavy
def test_a_notice_becomes_the_signal_that_a_program_in_a_container_handles(chosen):
    script = "trap 'echo term >heard$RANK; exit' TERM; echo up >up$RANK; while sleep 1; do :; done"
    with started(EZPZ, "launch", *chosen, "-np", 2, "sh", "-c", script) as job:
        written("up0", "up1")
        job.send_signal(signal.SIGUSR1)
        assert written("heard0", "heard1") == ["term"] * 2 and job.wait(60) == 0
