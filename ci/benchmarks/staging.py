"""What a second job is spared: the bytes that did not change, and compiling. Needs root."""

import json
import os
import subprocess
from pathlib import Path

from measure import finish, verdict
from nodes import ROOT, cluster, on, traffic

BASE = subprocess.check_output([ROOT / "ci/base"], text=True).strip()
NODES = 4
TRAIN = """
import time, torch
torch.manual_seed(0)
model = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
batch, started = torch.randn(8, 32, 64), time.perf_counter()
loss = torch.compile(model)(batch).abs().mean()
loss.backward()
print([time.perf_counter() - started, loss.item(), model.linear1.weight.grad.norm().item()])
"""


def build(*packages: str) -> str:
    Path("ezpz.toml").write_text(f'name = "staging"\nvendor = "cpu"\npackages = {[*packages]}')
    for command in (["lock"], ["image", "build", *(["--base", BASE] if BASE else [])]):
        subprocess.run(["ezpz", *command], check=True, capture_output=True)
    images = json.loads(subprocess.check_output(["ezpz", "image", "list", "--json"]))
    return next(image["name"] for image in images if image["name"].startswith("staging:"))


def yeet(image: str) -> tuple[float, float]:
    """Return the largest share of the image that crossed a link, and the seconds."""
    before = [traffic(number) for number in range(1, NODES + 1)]
    result = json.loads(subprocess.check_output(on("n1", "ezpz", "yeet", image, "--json")))
    after = [traffic(number) for number in range(1, NODES + 1)]
    most = max(
        new[way] - old[way] for old, new in zip(before, after, strict=True) for way in (0, 1)
    )
    return most / result["bytes"], result["seconds"]


def first_step(image: str, host: str) -> list[float]:
    Path("hosts").write_text(host)
    launch = ["ezpz", "launch", "--image", image, "--hostfile", "hosts", "python3", "-c", TRAIN]
    return json.loads(subprocess.check_output(on("n1", *launch), stderr=subprocess.DEVNULL))


Path("staging").mkdir()
os.chdir("staging")
with cluster(NODES, "1gbit"):
    _, cold = yeet(image := build())
    subprocess.run(["ezpz", "image", "rm", "--force", image], check=True, capture_output=True)
    share, seconds = yeet(image := build("einops"))
    detail = f"{seconds:.1f} s; the first image took {cold:.1f} s"
    verdict("On the busiest link, after one more package", detail, 100 * share, 5, "%")
    (first, *numbers), (second, *again) = first_step(image, "n2"), first_step(image, "n3")
    assert numbers == again
    detail = f"{second:.1f} s, to {first:.1f} s in the first job"
    verdict("The first compiled step, on another node", detail, second / first, 0.5, "x")
subprocess.run(["ezpz", "image", "rm", "--force", image], check=True, capture_output=True)
finish()
