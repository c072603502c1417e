"""Names that public programs for the original ezpz use."""

import importlib
import logging
import os
import socket
import sys
import types
from pathlib import Path

import pytest
import torch
from support import BIN, EZPZ, ezpz as cli, run

import ezpz


def test_setup_torchs_backend(monkeypatch):
    calls = []
    stand_in = types.SimpleNamespace(init_distributed=lambda **options: calls.append(options))
    monkeypatch.setitem(sys.modules, "deepspeed", stand_in)
    try:
        assert ezpz.setup_torch(backend="ddp") == ezpz.setup_torch(backend="DDP") == 0 and not calls
        ezpz.setup_torch(backend="DS")
        assert [call["dist_backend"] for call in calls] == ["gloo"]
        with pytest.raises(ezpz.EzpzError, match="no backend 'horovod'"):
            ezpz.setup_torch(backend="horovod")
    finally:
        ezpz.cleanup()


@pytest.mark.slow
def test_commands():
    for launch in ([BIN / "ezpz-launch"], [sys.executable, "-m", "ezpz.launch"]):
        assert run(*launch, "--launcher", "local", "-np", 2, "echo", "hi").stdout == "hi\n" * 2
    assert run(BIN / "ezpz-test", "-h").stdout == cli("test", "-h").stdout
    assert cli("yeet-env", "-h").stdout == cli("yeet", "-h").stdout


def test_dist_is_the_older_name():
    sys.modules.pop("ezpz.dist", None)
    with pytest.warns(DeprecationWarning, match=r"ezpz\.distributed"):
        importlib.import_module("ezpz.dist")
    from ezpz.dist import setup_torch, setup_wandb, timeitlogit

    assert [setup_torch, setup_wandb, timeitlogit] == [
        *(ezpz.setup_torch, ezpz.setup_wandb, ezpz.timeitlogit)
    ]


def test_the_profilers_context():
    with ezpz.profile.get_context_manager(outdir="off") as profiler:
        assert profiler is None
    with ezpz.profile.get_context_manager(rank=1, strict=False) as profiler:
        assert profiler is None
    os.environ["PYINSTRUMENT_PROFILER"] = "1"
    with ezpz.profile.get_context_manager(0, "on"):
        pass
    assert len(list(Path("on").iterdir())) == 2 and not Path("off").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", b'{"lr": 1e-4, "on": true}'),
        ("a.JSON", b'\xef\xbb\xbf{"lr": 1e-4,\r\n"on": true}\r\n'),
        ("a.json", '{"lr": 1e-4, "on": true}'.encode("utf-16")),
        ("a.yaml", b'lr: 1e-4\n"on": true'),
        ("a.yml", b'\xef\xbb\xbf---\r\nlr: 1.0e-4 # mine\r\n"on": true\r\n'),
    ],
)
def test_deepspeeds_settings(name, text):
    Path(name).write_bytes(text)
    assert ezpz.load_ds_config(name) == {"lr": 1e-4, "on": True}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"a": 1,}', "line 2"),
        ("a.yaml", "a: 1\n\tb: 2", "line 2"),
        ("a.yaml", "", "no table"),
        ("a.toml", "", "neither"),
    ],
)
def test_settings_that_cannot_be_read(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ezpz.EzpzError, match=message):
        ezpz.load_ds_config(name)


def test_hostfiles():
    ezpz.write_hostfile_from_list_of_hosts(["b", "a", "b"], "new/hosts")
    assert ezpz.get_nodes_from_hostfile("new/hosts") == ["b", "a"]
    ezpz.write_localhost_to_hostfile("new/hosts")
    assert ezpz.get_nodes_from_hostfile(Path("new/hosts")) == [socket.gethostname()]


@pytest.mark.slow
def test_shell_functions():
    Path("aux").mkdir()
    Path("aux/1.pbs").write_text("elsewhere\n")
    Path("aux/2.pbs").write_text(f"{socket.gethostname().partition('.')[0]}.example.test\n")
    script = f"""eval "$({EZPZ} shell-init)"
ezpz_get_machine_name; log_message INFO '100% $HOME'; log_message ERROR bad; log_message DEBUG no
PBS_HOME=. ezpz_get_pbs_nodefile_from_hostname
PBS_NODEFILE=aux/1.pbs ezpz_get_pbs_nodefile_from_hostname
PBS_HOME=lost ezpz_get_pbs_nodefile_from_hostname"""
    result = run("sh", "-c", script, env={"EZPZ_SITE": "perlmutter"}, status=1)
    machine, info, *files = result.stdout.splitlines()
    assert (machine, files) == ("perlmutter", ["./aux/2.pbs", "aux/1.pbs"])
    assert info.endswith("][I] 100% $HOME") and "][E] bad" in result.stderr


def test_small_names():
    assert (ezpz.tp.get_tensor_parallel_rank(), ezpz.tp.get_tensor_parallel_world_size()) == (0, 1)
    assert ezpz.models.summarize_model(torch.nn.Linear(2, 3)).total_params == 9
    assert ezpz.configs.PathLike == str | os.PathLike[str]
    ezpz.silence_noisy_loggers(silence_datasets=True, silence_transformers=False)
    assert logging.getLogger("datasets").level == logging.ERROR


def test_history(capsys):
    class Mine(ezpz.TrackerBackend):
        def log(self, metrics, step=None, commit=True): ...

        def log_config(self, config):
            self.config = config

        def log_table(self, key, columns, data):
            self.table = key, columns, data

    history = ezpz.History(tracker=ezpz.Tracker([mine := Mine()]), config={"lr": 0.1})
    for step in range(3):
        history.update({"train/loss": step})
    assert history.get_grouped_datasets(warmup=1)["train"]["loss"].values.tolist() == [1, 2]
    history.finalize("out", plot=False, save=False)
    assert mine.config == {"lr": 0.1}
    assert mine.table == ("training_history", ["train/loss"], [[0], [1], [2]])

    options = {"include_summary": False, "rank0_only_summary": True, "debug_prefixes": ("hist/",)}
    history.log_metrics({"shown": 1, "hist/hidden": 2}, **options)
    assert capsys.readouterr().out.endswith("] shown=1\n")
