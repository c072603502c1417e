"""transformers and PEFT after wrap_model, beside one plain process."""

import os

import pytest
import torch
from ranks import on_ranks
from support import heavy
from torch.distributed.fsdp import FSDPModule

import ezpz

pytestmark = pytest.mark.slow

TOKENS = torch.randint(3, 200, (4, 12), generator=torch.Generator().manual_seed(0))


def save_tiny(name):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(name)


def make(folder, how):
    import transformers

    if how == "loaded" or (how == "on rank 0" and ezpz.get_rank() == 0):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def adapted(model, **options):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))


def tune(model, rank=0, ranks=1):
    model.eval()  # No dropout.
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    tokens, losses = TOKENS.chunk(ranks)[rank], []
    for _ in range(2):
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(ezpz.all_reduce(loss.item(), "mean") if ranks > 1 else loss.item())
    return losses


@torch.no_grad()
def outputs(model, rank):
    """Each rank has its own prompt, and generates for another time."""
    prompt = TOKENS[rank : rank + 1]
    text = model.generate(input_ids=prompt, max_new_tokens=3 + rank, do_sample=False)
    return model(input_ids=prompt).logits, text[0, : 15 + rank].tolist()


def fine_tunes(folder):
    import peft

    rank = ezpz.setup_torch()
    if folder == "tiny":
        if rank == 0:
            save_tiny(folder)
        ezpz.barrier()
    plain = make(folder, "loaded")
    flops = ezpz.try_estimate(plain, TOKENS.shape)
    with ezpz.FlopCounter() as counter:
        plain(TOKENS).logits.sum().backward()
    assert flops == pytest.approx(counter.total, rel=1e-3)
    plain.zero_grad()
    expected = tune(plain)

    for how in ("loaded", "on rank 0", "meta"):
        weights = folder if how == "meta" else None
        model = ezpz.wrap_model(make(folder, how), dtype="fp32", weights=weights)
        units = [m for m in model.modules() if isinstance(m, FSDPModule)]
        assert len(units) > model.config.num_hidden_layers
        assert tune(model, rank, 2) == pytest.approx(expected, rel=1e-4), how
    model.gradient_checkpointing_enable()
    assert ezpz.try_estimate(model.train(), TOKENS.shape) == flops
    model.eval()
    if rank == 0:
        model.save_pretrained("by one")
    ezpz.barrier()
    (model.module if rank else model).save_pretrained("by all")
    for name in ("by one", "by all"):
        reloaded = type(plain).from_pretrained(name)
        torch.testing.assert_close(outputs(reloaded, rank), outputs(model, rank))
    blocks = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    blocks[0] = torch.compile(block := blocks[0])
    ezpz.save_pretrained(model, "tuned")
    blocks[0] = block
    reloaded = type(plain).from_pretrained("tuned")
    assert reloaded.config.architectures == [type(plain).__name__]
    torch.testing.assert_close(outputs(reloaded, rank), outputs(model, rank))

    expected = tune(adapted(make(folder, "loaded")))
    model = ezpz.wrap_model(adapted(make(folder, "loaded")), dtype="fp32")
    outputs(model, rank)  # Before any forward pass too.
    assert tune(model, rank, 2) == pytest.approx(expected, rel=1e-4)
    ezpz.save_pretrained(model, "adapter")
    reloaded = peft.PeftModel.from_pretrained(make(folder, "loaded"), "adapter")
    torch.testing.assert_close(outputs(reloaded, rank), outputs(model, rank))
    assert not torch.equal(outputs(reloaded, rank)[0], outputs(make(folder, "loaded"), rank)[0])

    # A new adapter changes nothing, so the first loss is the same.
    model = adapted(make(folder, "meta"), modules_to_save=["lm_head"])
    model = ezpz.wrap_model(model, dtype="fp32", weights=folder)
    losses = tune(model, rank, 2)
    assert losses[0] == pytest.approx(expected[0], rel=1e-4) and losses[1] < losses[0]


@pytest.mark.parametrize(
    "name", ["tiny", heavy("HuggingFaceTB/SmolLM2-135M-Instruct"), heavy("distilbert/distilgpt2")]
)
def test_a_model_and_an_adapter_train_generate_and_are_saved(name):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if name != "tiny":
        from huggingface_hub import snapshot_download

        name = snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"])
    on_ranks(2, fine_tunes, name, timeout=120 if name == "tiny" else 500)
