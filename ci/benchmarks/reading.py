"""What it costs to resume a long run, to log ever new keys, and to refuse oversized input."""

import json
import os
import random
import resource
import shutil
import sys
import time
from pathlib import Path

from measure import finish, verdict

import ezpz

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from oversized import CASES, refuse

STEPS, REPEATED, KEYS = 1_000_000, 500, 800


def train(history: ezpz.History, steps: range) -> None:
    row = {f"metric{n}": random.random() for n in range(10)}
    for step in steps:
        history.update(row, step=step, summarize=False)
        if step % 100 == 0:
            history.update({"eval/accuracy": 0.5}, step=step, summarize=False)


def seconds_to_resume(folder: str, start: int) -> float:
    """Up to and with its first evaluation, which supersedes rows too."""
    started = time.process_time()
    history = ezpz.History(outdir=folder, backends="csv")
    train(history, range(start, start + 101))
    seconds = time.process_time() - started
    history.tracker.finish()
    (journal,) = Path(folder).glob("*.jsonl")
    with journal.open("rb") as lines:
        assert sum(b'"metric0"' in line for line in lines) == start + 101
    return seconds


def resuming() -> None:
    train(ezpz.History(outdir="run"), range(STEPS))
    (journal,) = Path("run").glob("*.jsonl")
    size = f"{journal.stat().st_size / 1e6:.0f} MB"
    Path("copied").mkdir()
    shutil.copy(journal, "copied")
    what = f"Resuming a million rows, and repeating {REPEATED}"
    detail = f"CPU time; 10 metrics and an evaluation every 100 steps, {size}"
    verdict(what, detail, seconds_to_resume("run", STEPS - REPEATED), 2, " s")
    seconds = seconds_to_resume("copied", STEPS - REPEATED)
    verdict("The same for a file that has no index yet", "CPU time, once", seconds, 2, " s")
    for folder in ("run", "copied"):
        shutil.rmtree(folder)


def bytes_written() -> int:
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["wchar"])


def new_keys() -> None:
    backend, before, started = ezpz.CSVBackend("keys"), bytes_written(), time.process_time()
    for number in range(KEYS):
        backend.log({f"key{number}": 1.0}, step=number)
    backend.finish()
    seconds, written = time.process_time() - started, bytes_written() - before
    size = Path("keys/metrics.csv").stat().st_size
    what = f"Bytes that the CSV tracker writes for {KEYS} new keys, to its file's size"
    verdict(what, f"{seconds:.2f} CPU s", written / size, 4, "x")


def refusals() -> None:
    """A command that loads torch or xarray is compared with one that refuses an empty file."""

    def seconds(case, content) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        refuse(case, content)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    found, top = {}, Path.cwd()
    for name, case in CASES.items():
        for form, content in case.contents.items():
            os.chdir(top)
            (folder := top / "refusals" / name / form).mkdir(parents=True)
            os.chdir(folder)
            os.environ["EZPZ_HOME"] = str(folder / "store")
            found[f"{name}, {form}"] = seconds(case, content)
            found[f"{name}, {form}"] -= seconds(case, None) if case.loads_runtime else 0
    slowest = max(found, key=found.get)
    print(json.dumps({name: round(value, 2) for name, value in found.items()}, indent=2))
    what = f"The slowest of {len(found)} refusals of oversized or nested input, in 500 MB"
    verdict(what, f"CPU time; {slowest}", found[slowest], 2, " s")


os.environ["EZPZ_LOG_LEVEL"] = "WARNING"
resuming()
new_keys()
refusals()
finish()
