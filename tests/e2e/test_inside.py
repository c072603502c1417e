"""What a user's shell and job set means the same in an image, under each real engine."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import EZPZ, ROOT, TRAINEE, ezpz, need, run, write_program

from ezpz.engines import find_engine

PROGRAMS = "sh cat date env id locale ls sort stat touch tput wc"
ZONES = Path("/usr/share/zoneinfo")


def make_image(top, fill=lambda root: None):
    """Someone else's image, with this machine's programs and none of its data."""
    root = top / "root"
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS.split()]
    libraries = [word for word in run("ldd", *programs).stdout.split() if word.startswith("/lib")]
    for file in {*programs, *libraries}:
        target = root / ("bin" if file in programs else file[1:].rpartition("/")[0])
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    for name in ("etc", "tmp", "usr/bin", ".singularity.d/env"):
        (root / name).mkdir(parents=True, exist_ok=True)
    shutil.copytree("/usr/lib/locale/C.utf8", root / "usr/lib/locale/C.utf8")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nservice:x:77:77::/:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    fill(root)
    engine = find_engine("apptainer")
    env = {"PATH": f"{os.environ['PATH']}:{engine.program_dir}"}
    run(engine.program, "build", top / "image.sif", root, env=env)
    return top / "image.sif"


@pytest.fixture(scope="module")
def bare(shared):
    need(ZONES.exists() and Path("/usr/share/i18n/locales").exists(), "tzdata and locales")
    return make_image(shared / "bare")


@pytest.fixture(scope="module")
def furnished(shared, bare):
    """It has time zones and variables of its own, as Docker's Python images do."""

    def fill(root):
        for zone in ("UTC", "Asia/Tokyo", "America/Chicago"):
            (root / "usr/share/zoneinfo" / zone).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ZONES / zone, root / "usr/share/zoneinfo" / zone)
        (root / "etc/localtime").symlink_to(ZONES / "UTC")
        (root / "usr/lib/locale/locale-archive").touch()
        write_program(
            root / ".singularity.d/env/90-environment.sh",
            "export LC_ALL=C https_proxy=http://builder:1 HF_HOME=/cache\n"
            "export SSL_CERT_FILE=/etc/ca.pem\n"
            "export PATH=/opt/python/bin:/bin LD_LIBRARY_PATH=/opt/python/lib",
        )

    return make_image(shared / "furnished", fill)


@pytest.fixture(scope="module")
def german(shared):
    """Variables under which the host has this locale, wherever the tests run."""
    (folder := shared / "locales").mkdir()
    (folder / "usr/lib/locale").mkdir(parents=True)
    run("localedef", f"--prefix={folder}", "-i", "de_DE", "-f", "UTF-8", "de_DE.UTF-8")
    return folder / "usr/lib/locale"


@pytest.fixture(params=["apptainer", "docker", "podman"])
def engine(request, shared):
    os.environ["EZPZ_STAGE_DIR"] = str(shared / "stage")
    if request.param != "apptainer":
        request.getfixturevalue(request.param)
    return request.param


def on_host_with(files, setup=":"):
    """Return the words that run a command on a host where these paths are covered by others."""
    need(os.getuid() == 0, "root, to mount")
    layer = Path(tempfile.mkdtemp(dir="."), "etc").absolute()
    (layer / "upper").mkdir(parents=True)
    (layer / "work").mkdir()
    lines = [
        f"mount -t overlay -o lowerdir=/etc,upperdir={layer}/upper,workdir={layer}/work x /etc"
    ]
    for path, source in files.items():
        is_folder = Path(source).is_dir()
        lines.append(f"mount --bind {source} {path}" if is_folder else f"ln -sf {source} {path}")
    return ["unshare", "--mount", "sh", "-ec", "\n".join([*lines, setup, 'exec "$@"']), "sh"]


def test_locale_zone_terminal_umask_and_limits(engine, bare, german):
    script = """
        printf 'größe' | wc -m; printf 'b\\nA\\na\\nÄ\\n' | sort; locale decimal_point
        date -d @0 '+%H %Z %B'; tput colors; touch made$$; stat -c %a made$$
        ulimit -s; ulimit -c; ulimit -t; echo $LANG $TERM"""
    files = {"/etc/localtime": ZONES / "America/Chicago", "/usr/lib/locale": german}
    host = on_host_with(files, "umask 002; ulimit -S -s 4000; ulimit -S -c 0; ulimit -S -t 9000")
    env = {"LANG": "de_DE.UTF-8", "TERM": "tmux-256color"}
    outside = run(*host, EZPZ, "launch", "sh", "-ec", script, env=env).stdout
    assert outside.startswith("5\na\nA\nÄ\nb\n,\n18 CST Dezember\n256\n664\n4000\n")
    line = [EZPZ, "launch", "--engine", engine, "--image", bare, "sh", "-ec", script]
    inside = run(*host, *line, env=env)
    assert inside.stdout == outside and "[W]" not in inside.stderr


def test_a_locale_that_cannot_be_had_keeps_its_encoding(bare, furnished, german):
    script = "printf 'größe' | wc -m; locale 2>&1 >/dev/null"
    absent = ezpz("launch", "--image", bare, "sh", "-c", script, env={"LC_ALL": "xx_XX.UTF-8"})
    assert absent.stdout == "5\n"
    line = [EZPZ, "launch", "--image", furnished, "sh", "-c", script]
    refused = run(*on_host_with({"/usr/lib/locale": german}), *line, env={"LANG": "de_DE.UTF-8"})
    assert refused.stdout == "5\n" and "cannot load the host's locale de_DE" in refused.stderr


def test_the_users_values_beat_the_images(engine, furnished):
    Path("ca.pem").write_text("the site's\n")
    env = {"https_proxy": "http://site:2", "HF_HOME": Path.cwd(), "LANG": "C.UTF-8"}
    env["SSL_CERT_FILE"] = Path("ca.pem").absolute()
    script = """
        echo $https_proxy $HF_HOME $(printf ö | wc -m) $(cat $SSL_CERT_FILE)
        date -d @0 +%H; TZ=UTC date -d @0 +%H"""
    host = on_host_with({"/etc/localtime": ZONES / "America/Chicago"})
    line = [*host, EZPZ, "launch", "--engine", engine, "--image", furnished, "sh", "-c", script]
    assert run(*line, env=env).stdout == f"http://site:2 {Path.cwd()} 1 the site's\n18\n00\n"
    for zone, hour in (("Asia/Tokyo", "09"), ("Asia/Dubai", "04")):
        assert run(*line, env=env | {"TZ": zone}).stdout.split()[-2:] == [hour, "00"]


@pytest.mark.parametrize("can_join", [True, False], ids=["joined", "as if setuid"])
def test_a_search_path_that_is_given_keeps_the_drivers_and_the_images(furnished, can_join):
    if not can_join:
        write_program(Path("bin/nsenter").absolute(), "exit 1")
        os.environ["PATH"] = f"{Path('bin').absolute()}:{os.environ['PATH']}"
    given = ["-x", "LD_LIBRARY_PATH=/mine/lib", "-x", "PATH=/mine/bin:/bin"]
    result = ezpz("launch", "--image", furnished, *given, "sh", "-c", "echo $LD_LIBRARY_PATH $PATH")
    assert result.stdout.split() == [
        "/mine/lib:/opt/python/lib:/.singularity.d/libs",
        "/mine/bin:/opt/python/bin:/bin",
    ]


def test_scratch_folders_and_named_files_and_nothing_beside_them(engine, bare, elsewhere):
    tmpdir = elsewhere / ("long" * 20)
    for folder in (elsewhere / "job", tmpdir, elsewhere / "keys"):
        folder.mkdir()
        (folder / "data").write_text(f"{folder.name[:4]}\n")
    (elsewhere / "keys/other").touch()
    env = {"SLURM_TMPDIR": elsewhere / "job", "TMPDIR": tmpdir}
    env["GOOGLE_APPLICATION_CREDENTIALS"] = elsewhere / "keys/data"
    script = f"""
        cat $SLURM_TMPDIR/data $TMPDIR/data $GOOGLE_APPLICATION_CREDENTIALS; ls {elsewhere}/keys
        touch $SLURM_TMPDIR/result $TMPDIR/result; [ ${{#TMPDIR}} -le 64 ]
        ! touch $GOOGLE_APPLICATION_CREDENTIALS"""
    line = ["launch", "--engine", engine, "--image", bare]
    assert ezpz(*line, "sh", "-ec", script, env=env).stdout.split() == [
        *("job", "long", "keys", "data")
    ]
    assert (elsewhere / "job/result").exists() and (tmpdir / "result").exists()

    closed = ezpz(*line, "--no-auto-bind", "ls", elsewhere, env=env, status=2).stderr
    assert "GOOGLE_APPLICATION_CREDENTIALS, SLURM_TMPDIR" in closed


def test_a_variable_of_the_users_own_keeps_its_data(bare, elsewhere):
    (elsewhere / "text").write_text("the corpus")
    line = ["launch", "--image", bare, "sh", "-c", "cat ${CORPUS:-default}/text"]
    assert ezpz(*line, env={"CORPUS": elsewhere}).stdout == "the corpus"


def test_nccl_finds_its_settings_and_the_topology_that_they_name(engine, bare, elsewhere):
    for name in ("site.xml", "mine.xml"):
        (elsewhere / name).write_text(f"{name}\n")
    settings = f"NCCL_TOPO_FILE={elsewhere}/site.xml\n"
    (elsewhere / "nccl.conf").write_text(f"NCCL_NET=AWS Libfabric\n{settings}")
    script = f"cat /etc/nccl.conf {elsewhere}/site.xml $NCCL_TOPO_FILE"
    host = on_host_with({"/etc/nccl.conf": elsewhere / "nccl.conf"})
    line = [EZPZ, "launch", "--engine", engine, "--image", bare, "sh", "-ec", script]
    result = run(*host, *line, env={"NCCL_TOPO_FILE": elsewhere / "mine.xml"})
    assert result.stdout == f"{settings}site.xml\nmine.xml\n"
    assert "read /etc/nccl.conf without NCCL_NET" in result.stderr


def test_each_node_has_its_own_scratch_folder(job, on_node, bare):
    """A task prolog, as sites have, names a folder that no other node has."""
    prolog = 'echo "export SLURM_TMPDIR=/run/scratch-$SLURMD_NODENAME"'
    write_program(Path("prolog").absolute(), prolog)
    for node in ("n1", "n2"):
        folder = f"/run/scratch-{node}"
        run(*on_node(node), "sh", "-c", f"mkdir -p {folder} && echo {node} >{folder}/data")
    line = [EZPZ, "launch", "--image", bare, "-ppn", 1, "sh", "-c", "cat $SLURM_TMPDIR/data"]
    try:
        result = run(*job("slurm"), *line, env={"SLURM_TASK_PROLOG": Path("prolog").absolute()})
    finally:
        for node in ("n1", "n2"):
            run(*on_node(node), "rm", "-rf", f"/run/scratch-{node}")
    assert sorted(result.stdout.split()) == ["n1", "n2"]


@pytest.mark.parametrize(("name", "flags"), [("podman", []), ("apptainer", ["--fakeroot"])])
def test_a_user_who_is_root_inside_keeps_their_name(bare, shared, monkeypatch, name, flags):
    need(os.getuid() == 0 and shutil.which("podman"), "root and Podman")
    monkeypatch.chdir(folder := tempfile.mkdtemp(dir=shared))
    os.chown(folder, TRAINEE, TRAINEE)
    Path("site.toml").write_text(f"[container]\nflags = {flags}\n")
    script = """
        export XDG_RUNTIME_DIR=$HOME EZPZ_HOME=$HOME/store PATH=$PATH:/usr/sbin
        trap 'podman system migrate' EXIT # Ends the process that Podman keeps for a user.
        id -un; "$@" """
    env = {"TESTCLUSTER_SHARE": f"{ROOT}:{sys.base_prefix}"}
    env["TESTCLUSTER_SUBUIDS"] = f"{TRAINEE}:300000:65536"
    line = [EZPZ, "launch", "--site", "site.toml", "--engine", name, "--image", bare]
    inside = ["sh", "-c", "id -un; id -u; id -u service; ! touch /etc/model.pt"]
    user = [ROOT / "ci/testcluster", "as-user", "sh", "-c", script, "sh"]
    outside, *found = run(*user, *line, *inside, env=env).stdout.split()
    assert found == [outside, "0", "77"] and outside != "root"


def test_red_hats_function_for_which_stays_outside(image):
    function = '() { /usr/bin/which --tty-only --read-alias "$@"; }'
    env = {"BASH_FUNC_which%%": function, "BASH_FUNC_mine%%": "() { echo mine; }"}
    result = ezpz("launch", "--image", "ezpz:cpu", "bash", "-c", "which python3; mine", env=env)
    assert result.stdout == "/venv/bin/python3\nmine\n"
