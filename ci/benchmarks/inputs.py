"""What 100,000 data files add to a whole launch, which records its code and inputs."""

import os
from pathlib import Path

from measure import command, finish, medians, verdict

FILES, BYTES = 100_000, 1000
GIT = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]


def project(name: str, folders: int, is_ignored: bool) -> Path:
    (data := Path(name, "data")).mkdir(parents=True)
    Path(name, "train.sh").write_text("true\n")
    Path(name, ".gitignore").write_text("data\n" if is_ignored else "")
    for words in ("init", "add .", "commit -m first"):
        command(*GIT, "-C", name, *words.split())()
    for number in range(FILES if folders else 0):
        if number < folders:
            (data / str(number)).mkdir()
        (data / f"{number % folders}/{number}.txt").write_bytes(os.urandom(BYTES))
    return Path(name)


def launch_in(folder: Path):
    return command("env", "-C", folder, "ezpz", "launch", "--", "sh", "train.sh", "--data=data")


empty = launch_in(project("empty", 0, is_ignored=False))
for folders, is_ignored in ((1, False), (200, False), (200, True)):
    full = launch_in(project(f"in-{folders}-{is_ignored}", folders, is_ignored))
    os.sync()
    without, beside = medians({"without": empty, "beside": full}, rounds=15)
    where = "one folder" if folders == 1 else f"{folders} folders"
    kind = "ignored" if is_ignored else "untracked"
    what = f"Recording inputs beside 100,000 {kind} files in {where}"
    verdict(what, f"{beside:.2f} s; with no files {without:.2f} s", beside - without, 0.1, " s")
finish()
