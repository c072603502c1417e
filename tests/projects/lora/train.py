"""A LoRA fine-tune with Accelerate and PEFT, on the lines of a file."""

import json
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import ezpz

name, rows = sys.argv[1], Path("train.jsonl").read_text().splitlines()
accelerator = Accelerator()
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(name)
adapters = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapters)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
accelerator.print("RESULT", accelerator.num_processes, accelerator.mixed_precision)
history = ezpz.History()
for step, row in enumerate(rows[accelerator.process_index :: accelerator.num_processes]):
    started = time.perf_counter()
    ids = tokenizer(json.loads(row)["text"], return_tensors="pt").input_ids
    loss = model(ids, labels=ids).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    history.update({"step": step, "loss": loss, "dt": time.perf_counter() - started})
accelerator.end_training()
