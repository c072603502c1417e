"""Reports each node's torch, GPUs and libraries for `ezpz doctor`, and times its links.

Every rank runs this file's text as `python3 -c TEXT [--connect] LIBRARY...`, so it needs no ezpz.
"""

import ctypes
import datetime
import json
import os
import platform
import socket
import sys
import time
from pathlib import Path
from typing import Any

RANK, SIZE, LOCAL_RANK, PER_NODE = (
    int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
)
ROUNDS = 3


def _report(**facts: object) -> None:
    if LOCAL_RANK == 0:
        print("ezpz-doctor", json.dumps({"node": RANK // PER_NODE, **facts}), flush=True)


def _load(name: str) -> "str | None":
    try:
        ctypes.CDLL(name)
    except OSError as error:
        return str(error)
    return None


def _transport(backend: str) -> str:
    """Return the network whose devices this process has open, whatever its variables say."""
    files = " ".join(os.path.realpath(link) for link in Path("/proc/self/fd").glob("*"))
    if SIZE == PER_NODE:
        return f"{backend} within one node"
    for device, name in (("/dev/cxi", "Slingshot"), ("/dev/infiniband", "InfiniBand or EFA")):
        if device in files:
            return f"{backend} over {name}"
    return f"{backend} over TCP"


def _seconds(action: Any, finish: Any) -> float:
    times = []
    for _ in range(ROUNDS + 1):  # The first makes the connections.
        started = time.perf_counter()
        action()
        finish()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def _connect(torch: Any, kind: str) -> None:
    dist, backend = torch.distributed, {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}[kind]
    module, device = getattr(torch, kind), torch.device("cpu")
    if kind != "cpu":
        device = torch.device(kind, LOCAL_RANK % module.device_count())
        module.set_device(device)
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=10))
    data = torch.ones((1 if kind == "cpu" else 32) << 20, device=device)
    size = data.numel() * data.element_size()
    dist.all_reduce(data)
    is_right = bool((data == SIZE).all())
    elapsed = _seconds(lambda: dist.all_reduce(data.zero_()), module.synchronize)
    # As nccl-tests counts it, so that it can be held against the link's speed.
    bandwidth = 2 * (SIZE - 1) / SIZE * size / elapsed
    _report(is_right=is_right, bandwidth=bandwidth, transport=_transport(backend))

    # Each node with the next, all pairs of a turn at once. A slow node is slow with both partners.
    nodes, node, rates = SIZE // PER_NODE, RANK // PER_NODE, []
    pairs = [(n, (n + 1) % nodes) for n in ((node - 1) % nodes, node)] if nodes > 2 else []
    for first, second in sorted(pairs, key=lambda pair: 2 if pair[1] == 0 else pair[0] % 2):
        if LOCAL_RANK == 0:
            other = (second if node == first else first) * PER_NODE
            steps = (dist.send, dist.recv) if node == first else (dist.recv, dist.send)
            elapsed = _seconds(lambda: [step(data, other) for step in steps], module.synchronize)  # noqa: B023
            rates.append(2 * size / elapsed)
    if rates:
        _report(link=max(rates))
    dist.all_reduce(data[:1])
    module.synchronize()
    dist.destroy_process_group()


def main() -> None:
    """Print this node's torch, GPUs and libraries, and with `--connect` time an all-reduce."""
    names = [name for name in sys.argv[1:] if name != "--connect"]
    try:
        import torch
    except (ImportError, OSError) as error:
        return _report(no_torch=str(error), libraries={name: _load(name) for name in names})
    kinds = [kind for kind in ("xpu", "cuda") if hasattr(torch, kind)]
    kinds = [kind for kind in kinds if getattr(torch, kind).is_available()]
    kind = kinds[0] if kinds and os.environ.get("TORCH_DEVICE") != "cpu" else "cpu"
    module, driver = getattr(torch, kind), Path("/sys/module/nvidia/version")
    count = 0 if kind == "cpu" else module.device_count()
    facts = {
        "torch": torch.__version__,
        "GPUs": f"{count} x {module.get_device_name(0)}" if count else "none",
        "driver": driver.read_text().strip() if driver.exists() else "none",
        "kernel": platform.release(),
        "CPUs": os.cpu_count(),
    }
    # After torch, whose wheels bring the GPU libraries that a plugin needs.
    _report(host=socket.gethostname(), facts=facts, libraries={name: _load(name) for name in names})
    if "--connect" in sys.argv:
        _connect(torch, kind)


if __name__ == "__main__":
    main()
