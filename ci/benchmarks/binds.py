"""How long it takes to find the binds in a project of 100,000 files."""

import os
import statistics
import time
from pathlib import Path

from measure import finish, verdict

from ezpz.launch.binds import find_automatic_binds
from ezpz.launch.prepare import prepare_launch
from ezpz.launch.request import LaunchRequest
from ezpz.store import Store

FILES = 100_000
SHAPES = {"in one folder": 1, "in 100 folders": 100, "in 10,000 folders": 10_000}

# The checkout stands in for data that no container sees by itself.
data = Path(__file__).parent
top, image = Path.cwd(), Store().resolve("ezpz:cpu")
os.environ["HOME"] = str(top)
for shape, folders in SHAPES.items():
    (project := top / f"project{folders}").mkdir()
    os.chdir(project)
    for number in range(FILES):
        if number < folders:
            Path(f"folder{number}").mkdir()
        Path(f"folder{number % folders}/{number}").touch()
    Path("ezpz.toml").write_text('vendor = "cpu"')
    Path("data").symlink_to(data)
    prepared = prepare_launch(
        LaunchRequest(["true"], image=image.name, auto_bind=False), os.environ
    )
    seconds = []
    for _ in range(5):
        (Store().cache / "paths" / image.sha256).unlink(missing_ok=True)
        started = time.perf_counter()
        first = find_automatic_binds(prepared.request, image, prepared.context, project)
        middle = time.perf_counter()
        find_automatic_binds(prepared.request, image, prepared.context, project)
        seconds.append((middle - started, time.perf_counter() - middle))
    cold, warm = map(statistics.median, zip(*seconds, strict=True))
    assert str(data) in first, first
    detail = f"With an image's first launch, which lists it; later {warm:.3f} s"
    verdict(f"Finding the binds among 100,000 files {shape}", detail, cold, 0.1, " s")
finish()
