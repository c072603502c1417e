import json
import os
import sys

import pytest
from records import stand_in_sif
from support import ezpz, refusal, run, write_program

from ezpz.cli.options import split_launch_arguments, split_test_arguments
from ezpz.store import Store

OPTIONS = {"-np": True, "-x": True, "--image": True, "--filter": True, "--dry-run": False}


@pytest.mark.parametrize(
    ("line", "own", "launcher", "command"),
    [
        ("-np 2 sh a.sh -np 3 -- x", "-np 2", "", "sh a.sh -np 3 -- x"),
        ("-np 2 -- sh --image -- x", "-np 2", "", "sh --image -- x"),
        ("--depth 8 -np=2 --label -- sh", "-np=2", "--depth 8 --label", "sh"),
        ("-np 2 -- --depth 8 -x A=1 -- sh -- y", "-np 2 -x A=1", "--depth 8", "sh -- y"),
        ("--depth 8 --label sh a.sh", "", "--depth 8 --label", "sh a.sh"),
        ("--filter a b --dry-run -- sh", "--filter a --filter b --dry-run", "", "sh"),
        ("--filter a sh x -- y", "--filter a", "", "sh x -- y"),
        ("-np4 sh", "-np 4", "", "sh"),
        ("--dry-run -m pkg.train -np 3", "--dry-run", "", "-m pkg.train -np 3"),
        ("-- -m pkg.train -- x", "", "", "-m pkg.train -- x"),
    ],
)
def test_the_forms_of_a_launch_line(line, own, launcher, command):
    words = split_launch_arguments(line.split(), OPTIONS)
    assert [words.own, words.launcher, words.command] == [
        s.split() for s in (own, launcher, command)
    ]


def test_other_options_of_ezpz_test_are_the_scripts():
    words = split_test_arguments(["--train-iters", "5", "-np", "2", "--", "--help"], OPTIONS)
    assert (words.own, words.command) == (["-np", "2"], ["--train-iters", "5", "--help"])


def test_a_dry_run_prints_the_plan_and_runs_nothing(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\nb slots=2\n")
    line = ["launch", "--dry-run", "--hostfile", "hosts", "--line-buffer", "-x", "A=b"]
    plan = json.loads(ezpz(*line, "--json", "--", "touch", "ran").stdout)
    assert (plan["hosts"], plan["ranks"], plan["ranks_per_node"]) == (["a", "b"], 4, 2)
    assert plan["argv"][-2:] == ["touch", "ran"] and plan["argv"][0].endswith("mpiexec")
    assert plan["env"].items() >= {"WORLD_SIZE": "4", "MASTER_ADDR": "a", "A": "b"}.items()
    assert "4 ranks, 2 per node, on a,b" in ezpz(*line, "--", "touch", "ran").stdout
    assert [file.name for file in tmp_path.iterdir()] == ["hosts"]


def test_a_launch_never_goes_without_the_projects_binds_and_variables(tmp_path):
    Store().add(stand_in_sif(tmp_path / "a.sif"), "a:1")
    write_program(tmp_path / "bin/apptainer", "exit 1")
    line = ["launch", "--dry-run", "--engine", "apptainer", "--image", "a:1"]
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert "start it with /" in refusal(*line, "--bind", "/:x", "true", env=env)
    (tmp_path / "ezpz.toml").write_text('vendor = "cpu"\nenv = { SPLIT = "test }\n')
    assert "ezpz.toml" in refusal(*line, "true", env=env)


def test_dash_m_runs_a_module():
    assert ezpz("launch", "-m", "json.tool", "--compact", input="[1, 2]").stdout == "[1,2]\n"


@pytest.mark.parametrize(
    ("line", "env", "status", "message"),
    [
        ("", {}, 1, "no command"),
        ("--image ezpz:cpu true", {}, 1, "`ezpz image build cpu` builds ezpz:cpu"),
        ("true", {"EZPZ_IMAGE": "lost.sif"}, 1, "no image file lost.sif"),
        ("--hostfile lost true", {}, 1, "cannot read the hostfile lost"),
        ("-np 3 -ppn 2 true", {}, 1, "multiple of -ppn"),
        ("true", {"WORLD_SIZE": "many"}, 1, "WORLD_SIZE='many'"),
        (
            "true",
            {"SLURM_JOB_ID": "1", "SLURM_NODELIST": "a", "PATH": ""},
            1,
            "srun is not on PATH",
        ),
        ("--launcher pals true", {}, 1, "no pals mpiexec"),
        ("--bind /no/such true", {}, 1, "--bind /no/such"),
        ("--imgae ezpz:cpu -- true", {}, 2, "did you mean --image"),
        ("-N 1 -- true", {}, 2, "use -np, -ppn"),
        ("--bind /tmp:/data true", {}, 2, "only in a container; add --image"),
        ("--bind /tmp:/tmp:ro true", {}, 2, "only in a container; add --image"),
        ("--image ~nobody2/x.sif true", {}, 1, "no image file"),
        ("-x 1=2 true", {}, 2, "not a variable's name"),
        ("--gpu nvidia true", {}, 1, "choose cuda, rocm, xpu or none"),
        ("--fabric fast true", {}, 2, "add --image, or choose auto, tcp, require"),
        ("--engine dokcer --image x true", {}, 1, "did you mean docker"),
        ("--cpu-bind tight true", {}, 1, "no CPU binding 'tight'"),
        ("--auto-retry true", {}, 1, "add -nh or -np"),
        ("-np 1 --auto-retry --retries 1 true", {}, 1, "exclude each other"),
        ("--spare-nodes 2 true", {}, 2, "need --auto-retry"),
        ("--log-dir /proc/x true", {}, 1, "cannot write to --log-dir"),
        ("--image ezpz --gpu xpu true", {}, 1, "unknown image 'ezpz:xpu'"),
        ("-np -- true", {}, 2, "-np needs a value"),
    ],
)
def test_bad_input_gets_one_line(line, env, status, message):
    assert message in refusal("launch", *line.split(), env=env, status=status)


def test_the_cli_loads_nothing_heavy():
    code = "import sys, ezpz.cli as c; c.make_app(c._FILES.values())\n"
    code += "print({'torch', 'numpy', 'mpi4py', 'rich'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).stdout == "set()\n"


@pytest.mark.parametrize(
    ("flag", "remedy"), [("--master-port=1", "leave it out"), ("--max_restarts=2", "--retries")]
)
def test_a_flag_of_torchruns_is_translated(flag, remedy):
    assert remedy in refusal("launch", flag, "--", "true", status=2)
