import json
import os
from pathlib import Path

import pytest
import torch
from nets import Transformer, loss_on, split_over
from ranks import on_ranks
from safetensors.torch import load_file
from support import ROOT, ezpz as cli, refusal

import ezpz
from ezpz.checkpoint.export import export_weights

TOKENS = torch.arange(8)[None]


def trains():
    ezpz.setup_torch(tensor_parallel_size=2)
    split_over(model := Transformer(), ezpz.get_device_mesh()["tp"])
    model.register_buffer("count", torch.tensor(2**40 + 1))
    model = ezpz.wrap_model(model, dtype="fp32")
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    loss_on(model, 0).backward()
    optimizer.step()
    ezpz.save_checkpoint("run", model, optimizer, step=1)
    return model(TOKENS).detach()


@pytest.mark.slow
def test_an_exported_file_gives_the_sharded_models_outputs():
    expected = on_ranks(4, trains)[0]
    assert (
        "run/step-1 to w.safetensors" in cli("checkpoint", "export", "run", "w.safetensors").stdout
    )
    export_weights(Path("run"), Path("w.pt"), None, "model", None)
    for state in (load_file("w.safetensors"), torch.load("w.pt", weights_only=True)):
        assert state.pop("count") == 2**40 + 1
        (plain := Transformer()).load_state_dict(state)
        torch.testing.assert_close(plain(TOKENS), expected)

    export_weights(Path("run"), Path("half.safetensors"), 1, "model", "bf16")
    assert {x.dtype for x in load_file("half.safetensors").values()} == {torch.bfloat16, torch.long}
    with pytest.raises(ezpz.EzpzError, match="choose --part from model, optimizer"):
        export_weights(Path("run"), Path("x.pt"), None, "ema", None)


def test_a_checkpoint_of_format_1_is_exported():
    export_weights(ROOT / "tests/formats/format-1/checkpoints", Path("w.pt"), None, "model", None)
    assert torch.load("w.pt")["bias"].tolist() == [-0.5] * 4


@pytest.mark.slow
def test_the_list_has_every_state():
    for step in (9, 10):
        folder = ezpz.save_checkpoint("run", torch.nn.Linear(2, 2), step=step)
    os.truncate(next(folder.glob("*.distcp")), 10)
    Path("run/.partial-step-11").mkdir()
    rows = json.loads(cli("checkpoint", "list", "run", "--json").stdout)
    assert [(row["step"], row["state"]) for row in rows] == [
        *((9, "complete"), (10, "unusable"), (11, "unfinished"))
    ]
    lines = cli("checkpoint", "list", "run").stdout.splitlines()
    assert lines[1].endswith("1  model") and "cut short" in lines[2]

    assert "no folder" in refusal("checkpoint", "list", "lost")
    assert "cut short" in refusal("checkpoint", "export", "run", "w.pt", "--step", 10)
    exported = cli("checkpoint", "export", "run", "w.pt")
    assert "step-10 is damaged" in exported.stderr and "of run/step-9" in exported.stdout
    assert "names no format" in refusal("checkpoint", "export", "run", "w.onnx", status=2)
    Path("mine.pt").touch()
    assert "add --force" in refusal("checkpoint", "export", "run", "mine.pt", "--step", 9)
