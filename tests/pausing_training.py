"""A training program in which one rank does something else at one step, for good or for a while.

It knows nothing of the observer. `--loop` picks plain DDP, Lightning, Trainer or ezpz's runtime.
"""

import argparse
import ctypes
import os
import random
import re
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--loop", default="ddp")
parser.add_argument("--device", default="cpu")
parser.add_argument("--event", default="nothing")
parser.add_argument("--rank", type=int, default=1)
parser.add_argument("--at", type=int, default=5)
parser.add_argument("--seconds", type=float, default=3600)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--step-seconds", type=float, default=0.02, help="The most; they are uneven.")
parser.add_argument("--warns", action="store_true", help="The other ranks print warnings.")
parser.add_argument("--once", action="store_true", help="A later attempt has no event.")
options, RANK = parser.parse_args(), int(os.environ["RANK"])


def for_a_while():
    end = time.monotonic() + options.seconds
    return iter(lambda: time.monotonic() < end, False)


def sleep():
    time.sleep(options.seconds)


def poll():
    for _ in for_a_while():
        time.sleep(0.5)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def lock_with_the_gil():
    ctypes.PyDLL(None).sleep(int(options.seconds))


def spin_with_the_gil():
    re.match("(a*)*b", "a" * 100)


def barrier():
    dist.barrier()


def lone_barrier():
    barrier() if RANK == 1 else sleep()


def stuck_loader():
    class Stuck(torch.utils.data.IterableDataset):
        def __iter__(self):
            sleep()

    next(iter(torch.utils.data.DataLoader(Stuck(), num_workers=1)))


def write_slowly():
    with Path(f"written{RANK}").open("wb", buffering=0) as file:
        for _ in for_a_while():
            file.write(b"x" * 100)
            time.sleep(0.3)


def save():
    for _ in for_a_while():
        torch.save(torch.zeros(1 << 18), f"saved{RANK}")
        time.sleep(0.3)


def load():
    for _ in for_a_while():
        Path(sys.executable).resolve().read_bytes(), Path(torch.__file__).read_bytes()
        time.sleep(0.3)


def evaluate():
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).eval()
    with torch.no_grad():
        for _ in for_a_while():
            model(torch.randn(256, 256))


def compute():
    for _ in for_a_while():
        sorted(map(str, range(1000)))


def compile_():
    for number, _ in enumerate(for_a_while()):
        torch.compiler.reset()
        torch.compile(lambda x: x.sin() * number, backend="aot_eager")(torch.ones(2))  # noqa: B023


def warn_for_ever():
    while True:
        print(f"warning: still here at step={time.time():.0f}", file=sys.stderr)
        time.sleep(1)


def before_step(step):
    time.sleep(random.Random(step * 100 + RANK).uniform(0, options.step_seconds))
    is_again = options.once and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    if step == options.at and options.rank in (RANK, -1) and not is_again:
        Path("paused-at").write_text(str(time.time()))
        globals().get(options.event, lambda: None)()


def train_by_hand(model, after_step=lambda step, loss: None):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(options.steps):
        before_step(step)
        loss = model(torch.randn(4, 8, device=next(model.parameters()).device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step, loss.item())


def ddp():
    device = torch.device(options.device, int(os.environ["LOCAL_RANK"]))
    if options.device == "cpu":
        device = torch.device("cpu")
    else:
        torch.accelerator.set_device_index(device.index)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    train_by_hand(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device)))
    dist.destroy_process_group()


def alone():
    train_by_hand(torch.nn.Linear(8, 1))


def runtime():
    import ezpz

    ezpz.setup_torch()
    model, history = ezpz.wrap_model(torch.nn.Linear(8, 1), dtype="fp32"), ezpz.History()
    train_by_hand(model, lambda step, loss: history.update({"step": step, "loss": loss}))
    ezpz.cleanup()


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            before_step(self.global_step)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    ranks, data = int(os.environ["WORLD_SIZE"]), torch.utils.data.DataLoader(torch.randn(999, 8))
    settings = {"accelerator": "cpu", "strategy": "ddp", "max_steps": options.steps}
    lightning.Trainer(devices=ranks, logger=False, **settings).fit(Model(), data)


def trainer():
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, rows):
            return {"loss": super().forward(rows).square().mean()}

    class Pause(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            before_step(state.global_step)

    settings = transformers.TrainingArguments("out", max_steps=options.steps, use_cpu=True)
    data = [{"rows": row} for row in torch.randn(999, 8)]
    transformers.Trainer(Model(8, 1), settings, train_dataset=data, callbacks=[Pause()]).train()


if options.warns and options.rank != RANK:
    threading.Thread(target=warn_for_ever, daemon=True).start()
globals()[options.loop]()
