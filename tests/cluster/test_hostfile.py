import random

import pytest

from ezpz.cluster.hosts import read_hostfile
from ezpz.common.errors import EzpzError


def read(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    return read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    "content",
    [
        b"b\nb\na\na\n",
        b"b\na\nb\na",
        b"b:2\na : 2\n",
        b"b,a slots=2",
        b"b 2\na\t2",
        b"b:2, a:2,\n",
        b"b:2 ifhn=b-ib\na:2:binding=user:0,1\n",
        b"# the job\n\nb slots=2  # first\n\ta   slots = 2 max_slots=8 \n\n",
        b"\xef\xbb\xbfb slots=2\r\na slots=2\r\n",
        "b:2\r\na:2\r\n".encode("utf-16"),
    ],
)
def test_ordinary_forms_agree(tmp_path, content):
    assert list(read(tmp_path, content).slots.items()) == [("b", 2), ("a", 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb slots=many\n", "line 2: cannot read 'b slots=many'"),
        (b"a b c\n", "line 1"),
        (b"a:0\n", "line 1"),
        (b"a\n\n$(id)\n", "line 3: .* is not a host name"),
        (b"a[1-999999]\nb[1-999999]\n", "over 1,000,000 hosts"),
        (b"# nothing\n", "names no host"),
        (b"caf\xe9\n", "not UTF-8"),
        (b"a" + b"[1]" * 101, "over 100 ranges"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(EzpzError, match=message):
        read(tmp_path, content)


def test_any_mix_of_forms_gives_the_same_hosts(tmp_path):
    rng = random.Random(0)
    forms = ["{0}:{1}", "{0} slots={1}", " {0}\t{1} # note", "{0} slots = {1} max_slots=9"]
    for _ in range(200):
        slots = {
            f"n{n:0{rng.choice([1, 3])}}": rng.randrange(1, 5) for n in rng.sample(range(99), 6)
        }
        lines = [
            rng.choice([*forms, "\n".join(["{0}"] * count)]).format(host, count)
            for host, count in slots.items()
        ]
        text = rng.choice(["\n", "\r\n", "\n\n"]).join(lines)
        assert list(read(tmp_path, text.encode()).slots.items()) == list(slots.items())


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "hosts").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(EzpzError, match="over 128 MiB"):
        read_hostfile(tmp_path / "hosts")
