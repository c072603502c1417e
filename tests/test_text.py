import io
import json
import os
import threading
import tomllib
from pathlib import Path

import pytest

from ezpz.common import text

READERS = {"json": text.read_json, "toml": text.read_toml, "yaml": text.read_yaml}
SAMPLES = {"json": '{"a":\n["λ", 1e-4]}', "toml": 'a = [\n"λ", 1e-4]', "yaml": "a:\n- λ\n- 1e-4"}


def read(kind, content):
    (file := Path(f"file.{kind}")).write_bytes(
        content.encode() if type(content) is str else content
    )
    return READERS[kind](file)


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_end_gives_the_same(kind, encoding, end):
    assert read(kind, SAMPLES[kind].replace("\n", end).encode(encoding)) == {"a": ["λ", 1e-4]}


@pytest.mark.parametrize("kind", READERS)
def test_what_cannot_be_read_is_named(kind):
    with pytest.raises(text.InputError, match=rf"file\.{kind} is not UTF-8"):
        read(kind, b"\xe9t\xe9")
    with pytest.raises(text.InputError, match=rf"file\.{kind}.*(line|document).*correct"):
        read(kind, "[a = ")
    with pytest.raises(text.InputError, match="digits"):
        read(kind, ("a = " if kind == "toml" else "") + "1" * 5000)
    with pytest.raises(text.InputError, match="cannot read absent: No such file"):
        READERS[kind](Path("absent"))


@pytest.mark.parametrize("kind", READERS)
def test_the_limit_of_nesting(kind):
    def lists(depth):
        inner = "[" * (depth - 1) + "]" * (depth - 1)
        return f"a = {inner}" if kind == "toml" else f'{{"a": {inner}}}'

    assert json.dumps(read(kind, lists(100))).count("[") == 99
    for depth in (101, 10_000):
        with pytest.raises(text.InputError, match="nest"):
            read(kind, lists(depth))


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("toml", "a." * 100_000 + "a = 1"),
        ("toml", "[" + "a." * 60 + "a]\n" + "a." * 60 + "a = 1"),
        ("yaml", "&a [*a]"),
        ("yaml", "- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(101))),
    ],
    ids=["key", "table and key", "itself", "aliases"],
)
def test_nesting_with_few_brackets(kind, content):
    with pytest.raises(text.LimitError, match="nested over 100 deep"):
        read(kind, content)


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("json", "[" + "[]," * 600 + "1]"),
        ("toml", "a = [" + "1," * 1001 + "]"),
        ("toml", "[" + "a." * 50 + "a]\n" + "".join(f"a{n} = 1\n" for n in range(20))),
        ("yaml", "- &a0 [1]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))),
        ("yaml", "1" + ":1" * 1001),
    ],
    ids=["json", "toml", "keys of a deep table", "aliases", "base 60"],
)
def test_the_limit_of_values(kind, content, monkeypatch):
    monkeypatch.setattr(text, f"MAX_{kind.upper()}_VALUES", 1000)
    with pytest.raises(text.LimitError, match="over 1,000 values"):
        read(kind, content)


def test_strings_and_comments_hold_no_values_or_nesting(monkeypatch):
    monkeypatch.setattr(text, "MAX_JSON_VALUES", 100)
    marks = "[{.,:" * 200
    assert read("json", json.dumps(value := [f'\\"{marks}\\', marks])) == value
    toml = (
        f'a = "\\"{marks}" # {marks}\nb = \'{marks}\\\'\nc = """"\n{marks}""""\n'
        f"d = '''\n'{marks}'''''\ne = [{'1.5, ' * 200}]\n"
    )
    assert read("toml", toml) == tomllib.loads(toml)


def test_yaml_keeps_its_aliases_and_its_nodes_their_text():
    merged = read("yaml", "a: &a {x: 3.10}\nb: {<<: *a, y: 1}")
    assert merged["b"] == {"x": 3.1, "y": 1}
    assert text.read_yaml_nodes(Path("file.yaml")).value[0][1].value[0][1].value == "3.10"


def test_the_limit_of_size():
    Path("file").write_text("1234\n12345\n")
    assert len(text.read_text(Path("file"), 11)) == 11
    for file in ("file", "/dev/zero"):
        with pytest.raises(text.LimitError, match=f"{file} is over 10 bytes"):
            text.read_text(Path(file), 10)
    with Path("file").open("rb") as stream:
        lines = text.read_lines(stream, "file", 5)
        assert next(lines) == b"1234\n"
        with pytest.raises(text.LimitError, match="a line of file is over 5 bytes"):
            next(lines)


def test_a_pipe_is_read_if_something_writes_to_it():
    os.mkfifo("pipe")
    with pytest.raises(text.InputError, match="nothing writes to"):
        text.read_text(Path("pipe"))
    source, sink = os.pipe()
    threading.Timer(0.05, lambda: (os.write(sink, b"late"), os.close(sink))).start()
    assert text.read_text(Path(f"/dev/fd/{source}")) == "late"
    os.close(source)


def test_any_text_can_be_written():
    text.write_text(Path("file"), "λ \udce9 \ud800")
    assert Path("file").read_bytes() == "λ ".encode() + b"\xe9 \\ud800"


@pytest.mark.parametrize(
    ("stored", "number"), [(1, 1), ("1", 1), (2.0, 2), ("one", None), (True, None), ([1], None)]
)
def test_the_number_of_a_format(stored, number):
    assert text.read_format_number({"format": stored}) == number


@pytest.mark.parametrize("items", [[], [1], [{"a": ['\\"],', {}]}, "x" * 50, None, []] * 9])
def test_a_json_list_is_read_in_pieces(items, monkeypatch):
    monkeypatch.setattr(text, "MIB", 7)
    whole = f" {json.dumps(items, indent=1)}\n"
    assert list(text.read_json_list(io.StringIO(whole), "file")) == items
    for bad in (whole[:-2], whole + "[]", whole[:-2] + ",]", whole[:-2] + "}"):
        with pytest.raises(text.InputError, match="file"):
            list(text.read_json_list(io.StringIO(bad), "file"))
