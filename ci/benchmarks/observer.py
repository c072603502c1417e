"""What the observer adds to a program's steps and to its start."""

import statistics
import subprocess
import sys

from measure import command, finish, medians, verdict

STEPS = 40_000
# The step is as small as can be, so that microseconds show. Its time includes the sampling thread.
TRAIN = f"""
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
weight = torch.zeros(1, requires_grad=True)
weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], lr=0.1)
dist.all_reduce(weight.grad)
optimizer.step()
began = time.perf_counter()
for _ in range({STEPS}):
    optimizer.step()
print((time.perf_counter() - began) / {STEPS})
began = time.process_time()
time.sleep(4)
print((time.process_time() - began) / 4)
"""
# torch takes seconds to import, and unevenly, so it is timed by the program and subtracted.
START = """
import importlib.machinery, time
seconds, load = [], importlib.machinery.SourceFileLoader.exec_module
def timed(self, module):
    began = time.perf_counter()
    load(self, module)
    if module.__name__ == "torch":
        print(time.perf_counter() - began, flush=True)
importlib.machinery.SourceFileLoader.exec_module = timed
began = float(open("began").read())
import torch
print(time.time() - began, flush=True)
"""
SIDES = {"on": [], "off": ["--no-observer"]}


def printed(flags: list[str], program: str) -> list[float]:
    line = ["ezpz", "launch", "-np", "1", *flags, sys.executable, "-c", program]
    begin = ["sh", "-c", 'date +%s.%N >began && exec "$@"', "sh"]
    output = subprocess.run([*begin, *line], check=True, capture_output=True).stdout
    return list(map(float, output.split()))


def in_turns(program: str, rounds: int) -> list[list[list[float]]]:
    pairs = [[printed(flags, program) for flags in SIDES.values()] for _ in range(rounds)]
    return [list(side) for side in zip(*pairs, strict=True)]


on, off = in_turns(TRAIN, 7)
ours, plain = (statistics.median(run[0] for run in side) * 1e6 for side in (on, off))
verdict("Added to a step", f"{ours:.1f} µs; without {plain:.1f} µs", ours - plain, 20, " µs")
ours, plain = (statistics.median(run[1] for run in side) * 100 for side in (on, off))
detail = f"{ours:.2f}% of a core in an idle rank; without {plain:.2f}%"
verdict("The sampling thread's CPU time", detail, ours - plain, 0.5, "%")

on, off = in_turns(START, 11)
ours, plain = (statistics.median(run[1] - run[0] for run in side) * 1e3 for side in (on, off))
detail = f"{ours:.0f} ms from the command to an imported torch, less torch's own time; without "
verdict("Added to a start", f"{detail}{plain:.0f} ms", ours - plain, 50, " ms")

lines = {name: ["ezpz", "launch", "-np", 2, *flags] for name, flags in SIDES.items()}
ours, plain = medians({k: command(*v, sys.executable, "-c", "") for k, v in lines.items()}, 15)
detail = f"{ours * 1e3:.0f} ms for 2 ranks; without {plain * 1e3:.0f} ms"
verdict("Added to a whole launch of an empty Python", detail, (ours - plain) * 1e3, 50, " ms")
finish()
