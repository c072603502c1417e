"""Wrote the record, the archive and the lock in format-2/, on commit 97480c2.

Later releases only read that folder. Run it in an empty folder that lies in no project:

PYTHONPATH=OLD_CHECKOUT:tests EZPZ_HOME=$PWD/store python3 write_archive.py tests/formats/format-2
"""

import gzip
import os
import shutil
import sys
from pathlib import Path

from records import commit, record_in_image, write
from support import ezpz

TRAIN = """\
import sys, ezpz
history = ezpz.History(outdir="outputs", report_enabled=False)
for step, row in enumerate(open(sys.argv[1])):
    history.update({"loss": float(row)}, step=step)
"""

folder = Path(sys.argv[1]).absolute()
os.umask(0o022)
Path("work").mkdir()
os.chdir("work")
commit({"train.py": TRAIN, "notes.md": "first\n"})
write(
    {"notes.md": "edited\n", "new.py": "# new\n", "rows.txt": "3\n2\n", "../data/more.txt": "1\n"}
)
write({"model.safetensors": "weights", "mine.yaml": "a: 1\n"}, mode=0o600)
line = ["-x", "MODE=a", "python3", "train.py", "rows.txt", "../data", "model.safetensors"]
record_in_image(*line)
ezpz("image", "export", "--record", "../run.json", "--with-inputs", "-o", "../paper.tar")
(folder / "paper.tar.gz").write_bytes(gzip.compress(Path("../paper.tar").read_bytes()))
(stored,) = Path(os.environ["EZPZ_HOME"], "runs").glob("*.json")
shutil.copyfile(stored, folder / "record.json")

os.chdir("..")
write({"project/ezpz.toml": 'name = "paper"\nvendor = "cpu"\npackages = ["einops==0.8.1"]\n'})
ezpz("lock", cwd="project")
(folder / "ezpz.lock.gz").write_bytes(gzip.compress(Path("project/ezpz.lock").read_bytes()))
