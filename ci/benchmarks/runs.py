"""How long `ezpz runs` takes with 10,000 records, which are copies of a real launch's."""

import json
import os
import subprocess
from pathlib import Path

from measure import command, finish, medians, verdict

RECORDS = 10_000

(home := Path("runs-store").absolute()).mkdir()
os.environ["EZPZ_HOME"] = str(home)
command("ezpz", "launch", "--", "true")()
(first,) = (home / "runs").iterdir()
record = json.loads(first.read_text())
for number in range(1, RECORDS):
    copy = record | {"id": f"{number:08x}", "command": ["python3", "train.py", f"--seed={number}"]}
    first.with_name(f"{first.stem}-{number}.json").write_text(json.dumps(copy, indent=2))
assert len(json.loads(subprocess.check_output(["ezpz", "runs", "--json"]))) == RECORDS


def list_without_index() -> None:
    (home / f"cache/runs-2-{os.getuid()}.json").unlink()
    command("ezpz", "runs")()


os.sync()  # Or the disk is still busy with what was set up.
cold, warm = medians({"cold": list_without_index, "warm": command("ezpz", "runs")}, 5)
verdict("`ezpz runs` with 10,000 records", f"With no index; later {warm:.2f} s", cold, 1, " s")
finish()
