import random

import pytest

from ezpz.cluster.hosts import compress_hostlist, expand_hostlist, read_hostfile
from ezpz.common.errors import EzpzError


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a,b", ["a", "b"]),
        ("a[001-003,007],b5", ["a001", "a002", "a003", "a007", "b5"]),
        ("n[9-10]", ["n9", "n10"]),
        ("r[1-2]n[08-09]-ib", ["r1n08-ib", "r1n09-ib", "r2n08-ib", "r2n09-ib"]),
    ],
)
def test_expand(text, hosts):
    assert expand_hostlist(text) == hosts


@pytest.mark.parametrize("text", ["n[1-", "n]1[", "n[3-1]", "n[a-c]", "n[]", "-oProxy", "a;b"])
def test_nonsense_is_refused(text):
    with pytest.raises(EzpzError):
        expand_hostlist(text)


def test_a_huge_list_is_refused_without_expanding_it():
    with pytest.raises(EzpzError, match="limit is 1,000,000"):
        expand_hostlist("r[1-999999]n[1-999999]")


def test_fold():
    assert compress_hostlist(["n3", "n7", "n8", "n9", "login", "gpu01"]) == "n[3,7-9],login,gpu01"


def test_expand_undoes_fold():
    rng = random.Random(0)
    for _ in range(500):
        hosts = [
            f"{rng.choice(['n', 'n', 'x1c'])}{rng.randrange(7, 13):0{rng.choice([1, 2, 3])}}"
            for _ in range(rng.randrange(1, 30))
        ]
        assert expand_hostlist(compress_hostlist(hosts)) == hosts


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
