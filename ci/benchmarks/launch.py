"""What a launch costs, beside torchrun, bare Apptainer and the host's own venv."""

import json
import os
import subprocess
import sys
from pathlib import Path

from measure import command, finish, medians, verdict

IN_IMAGE = ("ezpz", "launch", "--image", "ezpz:cpu")
LINES = 1_000_000
IMPORT = ("python3", "-c", "import torch")


def peak_megabytes(*argv: str) -> float:
    """Return the peak resident size of the command's own process."""
    peak = 0
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                peak = int(line.split()[1]) if line.startswith("VmHWM") else peak
    assert process.returncode == 0
    return peak * 1024 / 1e6


os.environ["EZPZ_STAGE_DIR"] = str(Path("stage").absolute())
peak = peak_megabytes(*IN_IMAGE, "-np", "4", "true")
verdict("The CLI's peak memory", "Staging the image and running 4 ranks", peak, 100, " MB")

ours, torchrun = medians(
    {
        "ezpz": command("ezpz", "launch", "-np", 2, "--", "true"),
        "torchrun": command("torchrun", "--nproc-per-node=2", "--no-python", "true"),
    },
    rounds=9,
)
detail = f"{ours:.2f} s; torchrun {torchrun:.2f} s"
verdict("`ezpz launch -np 2 -- true`", detail, ours / torchrun, 0.15, "x", headline="launch")

# Each rank's lines are its own, so none folds. With more than 16 ranks, each is looked at.
PRINTS = """
import os, sys
stream, rank = open(int(sys.argv[1]), "w", buffering=1), os.environ["RANK"]
for step in range(int(sys.argv[2])):
    stream.write(f"[12:00:00][I][train] rank={rank} step={step} loss=0.123456 dt=0.251\\n")
"""
for ranks in (2, 20):
    line = ("ezpz", "launch", "-np", ranks, "--", sys.executable, "-S", "-c", PRINTS)
    idle, stdout, stderr = medians(
        {
            "no lines": command(*line, 1, 0),
            "stdout": command(*line, 1, LINES // ranks),
            "stderr": command(*line, 2, LINES // ranks),
        },
        rounds=5,
    )
    stdout, stderr = stdout - idle, stderr - idle
    detail = f"{LINES:,} lines add {stderr:.2f} s; on stdout {stdout:.2f} s"
    verdict(f"stderr, to stdout, on {ranks} ranks", detail, stderr / stdout, 2, "x")

names = (
    f"x4{n // 64:03}c{n // 8 % 8}s{n % 8}b0n0.hsn.cm.aurora.alcf.anl.gov" for n in range(10_000)
)
Path("hosts").write_text("".join(f"{name}\n" * 12 for name in names))
(seconds,) = medians({"plan": command(*IN_IMAGE, "--dry-run", "--hostfile", "hosts", "true")}, 5)
verdict("Planning for 10,000 hosts", "The whole command, 120,000 lines", seconds, 1, " s")

plan = json.loads(subprocess.check_output([*IN_IMAGE, "--dry-run", "--json", "true"]))
apptainer = plan["container_argv"]
os.environ["PATH"] += f":{Path(apptainer[0]).resolve().parent}"
ours, bare = medians(
    {"ezpz": command(*IN_IMAGE, "-np", 2, "--", "true"), "bare": command(*apptainer, "true")},
    rounds=9,
)
detail = f"{ours:.2f} s; `apptainer exec` {bare:.2f} s"
verdict("2 ranks in a staged image, over one bare container", detail, ours - bare, 1, " s")

ours, host, each = medians(
    {
        "image": command(*IN_IMAGE, "-np", 4, "--", *IMPORT),
        "host": command("mpiexec", "-n", 4, *IMPORT),
        "a container each": command("mpiexec", "-n", 4, *apptainer, *IMPORT),
    },
    rounds=7,
)
detail = f"{ours:.2f} s; the host's venv under mpiexec {host:.2f} s; a container each {each:.2f} s"
verdict("4 ranks `import torch` in a staged image", detail, ours / host, 1.25, "x")
finish()
