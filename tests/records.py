"""Makes checkouts, records and archives with no engine."""

import json
import struct
from pathlib import Path

from forked import ezpz
from support import run

from ezpz.store import Store

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]


def stand_in_sif(path, **metadata):
    """A SIF with ezpz's metadata and no file system. tests/e2e reads real ones."""
    data = json.dumps(metadata).encode()
    header = struct.pack("<32x10s46xqq24x", b"SIF_MAGIC", 1, 128)
    entry = struct.pack("<4x?12xqq40x128s384x", True, 128 + 585, len(data), b"ezpz.json")
    path.write_bytes(header + entry + data)
    return path


def write(files, mode=None):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        if mode:
            Path(name).chmod(mode)


def commit(files):
    write(files)
    for command in (["init"], ["add", "--force", *files], ["commit", "-m", "next"]):
        run(*GIT, *command)


def edit_record(file, **changes):
    record = json.loads(Path(file).read_text()) | changes
    Path(file).write_text(json.dumps(record))
    return record


def record_in_image(*line, file="../run.json", **options):
    """Launch on the host, and then say that it ran in a stand-in image, so that it exports."""
    result = ezpz("launch", "--record", file, *line, **options)
    image = Store().add(stand_in_sif(Path("paper.sif"), vendor="cpu"), "paper:v1")
    edit_record(file, image=image.inspect_facts())
    return result
