import hashlib
import os
from pathlib import Path

import pytest

from ezpz.sif import squashfs_offset, write_sif
from ezpz.yeet import chunks
from ezpz.yeet.chunks import ChunkStore
from ezpz.yeet.reuse import reuse_image_chunks
from ezpz.yeet.sources import ImageSource

LAYER = b"hsqs" + os.urandom(4 << 20)


def image(name, content, metadata=""):
    Path("squashfs").write_bytes(content)
    write_sif(Path(name), Path("squashfs"), {"lock": metadata})
    return Path(name)


def fill_from(others, new):
    source = ImageSource(new, hashlib.sha256(new.read_bytes()).hexdigest(), Path("cache"))
    store = ChunkStore(Path("data"), Path("digests"), source.size)
    reuse_image_chunks(others, store, source.chunk_digests(), squashfs_offset(new))
    missing = store.missing(range(chunks.chunk_count(source.size)))
    assert all(store.put(index, source.get_chunk(index)) for index in missing)
    assert Path("data").read_bytes() == new.read_bytes()
    return missing


@pytest.mark.parametrize(("before", "after"), [("", ""), ("", "x" * 9000), ("x" * 9000, "")])
def test_only_the_headers_and_what_was_appended_are_left_to_fetch(before, after):
    others = [image("other", os.urandom(1 << 20)), Path("evicted"), image("old", LAYER, before)]
    assert fill_from(others, image("new", LAYER + os.urandom(60_000), after)) == [0, 64, 65]


def test_what_has_rotted_in_the_old_image_is_fetched():
    old = image("old", LAYER[: 1 << 20] + b"rot" + LAYER[(1 << 20) + 3 :])
    assert fill_from([old], image("new", LAYER)) == [0, 16]


def test_an_unrelated_image_gives_nothing():
    assert len(fill_from([image("other", os.urandom(5 << 20))], image("new", LAYER))) == 65
