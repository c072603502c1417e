"""A step of the fsdp_tp example, beside the same example with the ezpz of an earlier commit.

Both jobs run at once and take turns, a step each, so that they meet the same machine.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import finish, verdict

BASELINE = "97480c2"
STEPS, WARM_UP = 160, 10
CASES = {
    f"A step of `fsdp_tp --model s`, against {BASELINE}": (2, "--model s --tp 1"),
    "- With tensor parallelism, on 4 ranks": (4, "--model s --tp 2"),
}


def take_turns(name: str, other: str) -> None:
    """Run the example in this rank, and wait for the turn after each `History.update`."""
    import torch.distributed as dist

    import ezpz
    from ezpz.examples import fsdp_tp

    is_first = os.environ["RANK"] == "0"
    update, seconds, started = ezpz.History.update, [], [0.0]
    turn, others_turn = (os.open(f"{each}.turn", os.O_RDWR) for each in (name, other))

    def update_and_wait(*args: object, **options: object) -> object:
        line = update(*args, **options)
        dist.barrier()
        seconds.append(time.perf_counter() - started[0])
        if is_first:
            if len(seconds) > 1 or name == "old":
                os.write(others_turn, b".")
            Path(f"{name}.json").write_text(json.dumps(seconds[WARM_UP:]))
            if len(seconds) < STEPS:
                os.read(turn, 1)
        dist.barrier()
        if len(seconds) == STEPS:
            os._exit(0)  # Its report would slow the other's last step.
        started[0] = time.perf_counter()
        return line

    ezpz.History.update = update_and_wait
    fsdp_tp.main()


if "RANK" in os.environ:
    take_turns(sys.argv.pop(1), sys.argv.pop(1))

root, old = Path(__file__).parents[2], Path("baseline").absolute()
old.mkdir()
archive = subprocess.check_output(["git", "-C", root, "archive", BASELINE, "ezpz"])
subprocess.run(["tar", "-xC", old], input=archive, check=True)
for what, (ranks, flags) in CASES.items():
    jobs = []
    for name in ("new", "old"):
        Path(f"{name}.turn").unlink(missing_ok=True)
        os.mkfifo(f"{name}.turn")
    for name, other, source in (("new", "old", root), ("old", "new", old)):
        launch = ["ezpz", "launch", "-np", str(ranks), "-x", f"PYTHONPATH={source}", "--"]
        program = [sys.executable, __file__, name, other, *flags.split(), "--train-iters", "999"]
        environment = {**os.environ, "EZPZ_LOG_LEVEL": "ERROR"}
        jobs.append(subprocess.Popen([*launch, *program, "--outdir", name], env=environment))
    if any([job.wait() for job in jobs]):  # noqa: C419 (it must wait for both)
        sys.exit("a job failed")
    ours, theirs = (json.loads(Path(f"{name}.json").read_text()) for name in ("new", "old"))
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    detail = (
        f"{statistics.median(ours) * 1e3:.0f} ms; then {statistics.median(theirs) * 1e3:.0f} ms"
    )
    verdict(what, detail, ratio, 1.03, "x")
finish()
