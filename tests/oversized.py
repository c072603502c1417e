"""Each kind of file that ezpz reads, oversized and deeply nested, with the command that reads it.

test_limits.py checks the refusals, and ci/benchmarks/reading.py times them.
"""

import gzip
import io
import json
import os
import resource
import struct
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from support import EZPZ, run

MEMORY_CAP = 500_000_000
GIGABYTE = 1 << 30
DEEP = "[" * 10_000 + "]" * 10_000
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


class Case(NamedTuple):
    file: str
    command: list[str]
    contents: dict[str, Callable[[Path], object]]
    """By their names, the functions that write the file."""
    loads_runtime: bool = False


def holding(text, times=1, start="", end=""):
    return lambda file: file.write_text(start + text * times + end)


def huge(file, start=b""):
    """One line of 1 GiB, which takes no room on the disk."""
    file.write_bytes(start)
    os.truncate(file, GIGABYTE)


def endless(file):
    file.symlink_to("/dev/zero")


def with_header(text, length=None):
    start = struct.pack("<Q", length or len(text)) + text.encode()
    return lambda file: huge(file, start)


def sif_with(text, length=None):
    header = struct.pack("<32x10s46xqq24x", b"SIF_MAGIC", 1, 128)
    entry = struct.pack("<4x?12xqq40x128s384x", True, 713, length or len(text), b"ezpz.json")
    return lambda file: huge(file, header + entry + text.encode())


def tar_with(text):
    def write(file):
        with tarfile.open(file, "w") as archive:
            (entry := tarfile.TarInfo("ezpz-archive.json")).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))

    return write


def tar_with_a_huge_name(file):
    entry = tarfile.TarInfo("name")
    entry.type, entry.size = tarfile.GNUTYPE_LONGNAME, GIGABYTE - 1024
    huge(file, entry.tobuf())


def gzip_of_zeros(start):
    return lambda file: file.write_bytes(
        gzip.compress(start) + gzip.compress(bytes(1 << 20)) * 1024
    )


def python(code):
    """A program's error ends it with a traceback, whose last line is checked."""
    return [sys.executable, "-c", f"import ezpz, pathlib\n{code}"]


def documents(name, contents):
    code = "from ezpz.examples.common.text import read_documents\n"
    return Case(name, python(f"{code}list(read_documents({name!r}, None, None))"), contents, True)


TOML = {
    "huge": huge,
    "deep": holding(f"a = {DEEP}"),
    "dotted": holding("a.", 400_000, end="a = 1"),
    "wide": holding("1,", 7_000_000, "a = [", "]"),
}
JSON = {"huge": huge, "deep": holding(DEEP), "wide": holding("[],", 10_000_000, "[", "1]")}
YAML = {
    "huge": huge,
    "deep": holding(f"a: {DEEP}"),
    "aliases": holding(ALIASES),
    "wide": holding("1,", 500_000, "a: [", "]"),
}
METRICS = JSON | {"lines": holding("x\n", 20_000_000)}
STREAMS = {"endless": endless, "pipe": os.mkfifo}
HOSTS = {
    "huge": huge,
    "lines": holding("\n", 20_000_000),
    "commas": holding("1,", 2_000_000),
    "ranges": holding("[1-9]", 500_000, "n"),
}
LAUNCH = [EZPZ, "launch", "--dry-run"]
LOAD = "from ezpz.checkpoint_io.weights import open_weights\nopen_weights(pathlib.Path({!r}))"
RESUME = "ezpz.History(jsonl_path='m.jsonl').update({'loss': 1}, step=5)"
MNIST = "from ezpz.examples.common.images import _mnist\n_mnist(pathlib.Path(), 'train', None)"
DOTENV = {
    "huge": huge,
    "lines": holding("A=1\n", 200_000),
    "doubling": holding("A=${A}${A}\n", 60, "A=x\n"),
}

CASES = {
    "site": Case("lab.toml", [EZPZ, "site", "show", "lab.toml"], TOML | STREAMS),
    "hostfile": Case("hosts", [*LAUNCH, "--hostfile", "hosts", "true"], HOSTS | STREAMS),
    "ezpz.toml": Case("ezpz.toml", [EZPZ, "lock"], TOML),
    "pyproject.toml": Case("pyproject.toml", [EZPZ, "init"], TOML),
    "requirements": Case("requirements.txt", [EZPZ, "init"], {"huge": huge}),
    "conda": Case("environment.yml", [EZPZ, "init"], YAML),
    "lock": Case("ezpz.lock", [EZPZ, "image", "build"], {"huge": huge}),
    "job script": Case(
        "job.sh", [EZPZ, "submit", "--scheduler=slurm", "--dry-run", "job.sh"], {"huge": huge}
    ),
    "record": Case("run.json", [EZPZ, "rerun", "run.json"], JSON | {"endless": endless}),
    "archive": Case(
        "paper.tar",
        [EZPZ, "image", "import", "paper.tar"],
        {"deep": tar_with(DEEP), "huge": tar_with(" " * (33 << 20)), "name": tar_with_a_huge_name},
    ),
    "image": Case(
        "x.sif",
        [EZPZ, "image", "inspect", "x.sif"],
        {"deep": sif_with(DEEP), "huge": sif_with("", GIGABYTE - 1000)},
    ),
    "tag": Case("store/tags/a/b.json", [EZPZ, "image", "inspect", "a:b"], JSON),
    "checkpoint": Case(
        "run/step-1/.complete", [EZPZ, "checkpoint", "export", "run", "x.pt"], JSON, True
    ),
    "safetensors": Case(
        "x.safetensors",
        python(LOAD.format("x.safetensors")),
        {"deep": with_header(DEEP), "huge": with_header("", 90_000_000)},
        True,
    ),
    "weights' index": Case("index.json", python(LOAD.format("index.json")), JSON, True),
    "metrics": Case("m.jsonl", [EZPZ, "report", "m.jsonl"], METRICS, True),
    "resumed metrics": Case("m.jsonl", python(RESUME), METRICS, True),
    "run_info.json": Case("run_info.json", [EZPZ, "report", "m.jsonl"], JSON, True),
    ".env": Case(".env", python("ezpz.MLflowBackend._prepare({})"), DOTENV, True),
    "JSON settings": Case("ds.json", python("ezpz.configs.load_ds_config('ds.json')"), JSON),
    "YAML settings": Case(
        "ds.yaml", python("ezpz.configs.load_ds_config('ds.yaml')"), YAML | STREAMS
    ),
    "JSON data": documents("a.json", JSON | {"wide": holding("[],", 5_000_000, "[[")}),
    "JSONL data": documents("a.jsonl", {"deep": holding(f'{{"text": {DEEP}}}'), "huge": huge}),
    "CSV data": documents("a.csv", {"huge": lambda file: huge(file, b"text\n")}),
    "text data": documents("a.txt.gz", {"huge": gzip_of_zeros(b"text")}),
    "MNIST": Case(
        "train-images-idx3-ubyte.gz",
        python(MNIST),
        {"huge": gzip_of_zeros(struct.pack(">4I", 0x803, 2_000_000, 28, 28))},
        True,
    ),
}
_BESIDE = {
    "ezpz.lock": {"ezpz.toml": 'name = "paper"\nvendor = "cpu"\n'},
    "run_info.json": {"m.jsonl": json.dumps({"metrics": {"loss": 1}})},
}


def refuse(case, write):
    """Return the command's result, with its memory capped. Without `write`, the file is empty."""
    (file := Path(case.file)).parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    (write or Path.touch)(file)
    for name, text in _BESIDE.get(case.file, {}).items():
        Path(name).write_text(text)

    def cap():
        # Unlike the address space, this leaves out the code of torch's libraries.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

    env = {"EZPZ_HOME": Path("store").absolute(), "OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1}
    try:
        return run(*case.command, env=env, status=None, preexec_fn=cap)
    finally:
        file.unlink(missing_ok=True)
