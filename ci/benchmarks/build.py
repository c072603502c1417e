"""A cold build of the CPU image, beside rebuilds after a small change."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from measure import finish, verdict

ROOT = Path(__file__).parents[2]
BASE = subprocess.check_output([ROOT / "ci/base"], text=True).strip()
EZPZ = [sys.executable, "-m", "ezpz"]


def build(*packages: str) -> float:
    Path("ezpz.toml").write_text(f'name = "benchmark"\nvendor = "cpu"\npackages = {[*packages]}')
    started = time.perf_counter()
    for command in (["lock"], ["image", "build", *(["--base", BASE] if BASE else [])]):
        subprocess.run([*EZPZ, *command], check=True, capture_output=True)
    return time.perf_counter() - started


# A copy of ezpz, which may be edited.
Path("build").mkdir()
os.chdir("build")
for folder in ("ezpz", "containers", "envs"):
    shutil.copytree(ROOT / folder, folder)
os.environ["EZPZ_HOME"] = str(Path("home").absolute())

cold = build()
(image,) = json.loads(subprocess.check_output([*EZPZ, "image", "list", "--json"]))
verdict("The CPU image", f"A cold build took {cold:.0f} s", image["size"] / 1e6, 600, " MB")
seconds = build("einops")
verdict("A lock and a rebuild with one more package", f"{seconds:.1f} s", seconds / cold, 0.25, "x")
with Path("ezpz/common/errors.py").open("a") as file:
    file.write("# A change.\n")
seconds = build("einops")
verdict("The same after a change to ezpz", f"{seconds:.1f} s", seconds / cold, 0.25, "x")
finish()
