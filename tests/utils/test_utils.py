import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import on_ranks
from support import run

import ezpz


def test_text():
    assert ezpz.summarize_dict({"a": 1, "b": np.float32(0.5), "c": 2}, 2, ["c"]) == "a=1 b=0.50"
    assert ezpz.normalize("My_Model v2.1") == "my-model-v2-1"


def test_grab_tensor():
    tensor = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    assert ezpz.grab_tensor([tensor, tensor]).tolist() == [[1, 1], [1, 1]]


def test_a_cpu_has_no_memory_metrics():
    assert ezpz.get_memory_metrics() == {}


def test_model_summary():
    assert ezpz.model_summary(ezpz.SequentialLinearNet(3, 2, [4])).total_params == 16 + 10


def test_timers(capsys):
    @ezpz.timeitlogit(verbose=True)
    @ezpz.StopWatch("inner")
    def double(x):
        return 2 * x

    assert (double(2), double.__name__) == (4, "double")
    assert capsys.readouterr().out.count(" took 0.") == 2


def test_deepspeed_config():
    config = ezpz.get_deepspeed_config_json(
        stage=3, fp16=True, offload_param=True, overlap_comm=True
    )
    assert json.loads(Path("ds_configs/deepspeed_config.json").read_text()) == config
    zero = {"stage": 3, "offload_param": {"device": "cpu"}, "overlap_comm": True}
    assert config["zero_optimization"] == zero
    assert (config["fp16"], config["bf16"]) == ({"enabled": True}, {"enabled": False})
    with pytest.raises(ValueError, match="stages 0 to 3"):
        ezpz.get_deepspeed_config_json(stage=4)


@pytest.mark.slow
def test_breakpoint_stops_in_the_caller():
    code = "import ezpz\nsecret = 42\nezpz.breakpoint()\nprint('went on')"
    output = run(sys.executable, "-c", code, input="p secret + 1\nc\n").stdout
    assert "43" in output and "went on" in output


def profiles(flag):
    with ezpz.profiling_context_from_args(argparse.Namespace(**{flag: True}), "traces") as profiler:
        for _ in range(6):
            torch.ones(50, 50) @ torch.ones(50, 50)
            if profiler:
                profiler.step()
    return profiler is not None


@pytest.mark.slow
def test_profilers_run_on_rank_0():
    assert on_ranks(2, profiles, "profile") == [True, False]
    (trace,) = Path("traces").glob("torch-profiler-rank0-step6-*.json")
    assert "aten::mm" in trace.read_text()
    assert profiles("pyinstrument_profiler")
    assert sorted(file.suffix for file in Path("traces").glob("pyinstrument-*")) == [
        ".html",
        ".txt",
    ]
    assert not profiles("nothing")


def compares_weights():
    from ezpz.examples.test import ranks_with_diverged_weights

    rank = ezpz.setup_torch()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    model.bias.data[3] += 1e-6 * (rank == 2)
    return ranks_with_diverged_weights(model)


@pytest.mark.slow
def test_ezpz_test_would_notice_one_different_weight():
    assert on_ranks(3, compares_weights) == [[2]] * 3
