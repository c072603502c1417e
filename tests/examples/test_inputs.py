"""The examples' flags and data, in this process."""

import gzip
import importlib
import json
import struct
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import refusal

from ezpz.common.errors import EzpzError
from ezpz.examples.common.images import load_images
from ezpz.examples.common.language_models import ByteTokenizer, split_held_out, token_sequences
from ezpz.examples.common.text import read_documents
from ezpz.models.llama import Llama


@pytest.fixture
def parse(monkeypatch):
    def parse(line):
        name, *flags = line.split()
        monkeypatch.setattr(sys, "argv", [name, *flags])
        return importlib.import_module(f"ezpz.examples.{name}").parse_arguments()

    return parse


def test_a_given_flag_beats_the_size_which_beats_a_variable(parse, monkeypatch):
    args = parse("fsdp_tp --dim 96 --model small")
    assert (args.dim, args.n_layers, args.model) == (96, 4, "s")
    monkeypatch.setenv("HIDDEN", "32")
    assert [parse(f"diffusion {flags}").hidden for flags in ("", "--model m")] == [32, 256]
    assert parse("test --model debug").layer_sizes == [128, 64]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("vit --fsdp-sharding-strategy no-shard", "needs --fsdp"),
        ("vit --max_iters 0", "'0' is no count"),
        ("fsdp --compile-mode default", "needs --compile"),
        ("fsdp --rank-zero-only", "needs a profiler"),
        ("fsdp --dtype int8", "use bf16"),
        ("fsdp_tp --save-interval 5", "need --ckpt-dir"),
        ("vit --no-resume", "need --ckpt-dir"),
        ("fsdp_tp --epochs 1 --train-iters 5", "exclude each other"),
        ("diffusion --hidden 30", "does not divide"),
        ("inference --flops-every-n-steps 2", "needs --flops"),
        ("inference --mode benchmark --dataset a.txt", "random tokens"),
        ("hf --save_steps 5", "unrecognized"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(parse, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("--run vitt", 2, "did you mean vit?"),
        ("--model huge", 2, "is no size"),
        ("--run hf --model m", 2, "has no sizes"),
        ("--run vit --hf-model gpt2", 2, "loads no Hugging Face model"),
        ("--image nothing:cpu", 1, "unknown image"),
    ],
)
def test_benchmark_refuses_bad_input_before_it_runs_anything(line, status, message):
    assert message in refusal("benchmark", *line.split(), status=status)
    assert not list(Path().glob("outputs/*/*"))


def test_mnist_is_read_from_its_own_files(parse):
    Path("MNIST/raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        pixels = struct.pack(">4I", 2051, 2, 28, 28) + bytes([0] * 784 + [255] * 784)
        Path(f"MNIST/raw/{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        Path(f"MNIST/raw/{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 2049, 2, 3, 9))
    data = load_images(parse("fsdp --dataset MNIST --data-prefix ."))
    image, label = data.held_out[1]
    assert (data.shape, data.classes, label) == ((1, 28, 28), 10, 9) and image.min() == 1
    assert load_images(parse("vit --dataset mnist --data-prefix . --img-size 8")).shape == (1, 8, 8)

    Path("MNIST/raw/train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 2))
    with pytest.raises(EzpzError, match="labels-idx1-ubyte is damaged"):
        load_images(parse("test --dataset mnist --dataset-root ."))


@pytest.mark.parametrize(("parts", "sizes"), [([""], (8, 2)), (["train", "val"], (10, 10))])
def test_pictures_are_labelled_by_their_folder(parse, parts, sizes):
    for part in parts:
        for color in ("blue", "red"):
            (folder := Path("pictures", part, color)).mkdir(parents=True)
            for number in range(5):
                Image.new("RGB", (30, 20), color).save(folder / f"{number}.png")
    data = load_images(parse("vit --dataset ImageNet --data-prefix pictures --img-size 16"))
    assert (len(data.train), len(data.held_out)) == sizes and data.shape == (3, 16, 16)
    assert {(image[0].mean().item(), label) for image, label in data.held_out} == {(0, 0), (1, 1)}


def test_pictures_as_cameras_and_macs_leave_them(parse):
    for folder in ("train/a/.ipynb_checkpoints", "train/__MACOSX", "val/a"):
        Path(folder).mkdir(parents=True)
        for number in range(2):
            Image.new("I;16", (2, 2), 0x8000).save(f"{folder}/{number}.png")
    Path("train/a/._0.png").write_bytes(b"no picture")
    Image.new("L", (2, 2)).save("train/a/0.gif")
    (exif := Image.Exif())[0x0112] = 3  # Upside down.
    Image.frombytes("L", (2, 2), bytes([255, 255, 0, 0])).save("train/a/1.png", exif=exif)
    flags = parse("vit --dataset folder --data-prefix . --img-size 2")
    data = load_images(flags)
    assert (len(data.train), data.classes) == (2, 1)
    assert data.train[1][0][0].tolist() == [[0, 0], [1, 1]]
    assert data.held_out[0][0].mean() == pytest.approx(0.5, abs=0.01)
    Path("val/b").mkdir()
    with pytest.raises(EzpzError, match="lacks the class b"):
        load_images(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset mnist", "is not downloaded"),
        ("--dataset mnist --data-prefix .", "has no train-images"),
        ("--dataset folder --data-prefix .", "too few pictures"),
        ("--data-prefix .", "reads no files"),
    ],
)
def test_absent_images_are_explained(parse, flags, message):
    with pytest.raises(EzpzError, match=message):
        load_images(parse(f"fsdp {flags}"))


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", "one\n\ntwo ü\n", None),
        ("a.jsonl", '{"text": "one"}\n\n{"text": "two ü"}\n', None),
        ("a.json", json.dumps([{"body": "one"}, {"body": "two ü"}], indent=1), "body"),
        ("a.CSV", " \ntext ,id\none,1\n   \n,\ntwo ü,2\n", None),
        ("a.csv.gz", "text,id\none,1\ntwo ü,2\n", None),
        ("a.csv", 'id;Text\n1,5; "one"\n2;two ü\n', None),
        ("a.tsv", 'id\ttext\n1,5\t"one"\n2\ttwo ü\n', None),
        ("a.ndjson", '{"text": "one"}\n{"text": null}\n{"text": "two ü"}', None),
    ],
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_documents_are_read_from_each_kind_of_file(name, content, column, encoding, newline):
    raw = content.replace("\n", newline).encode(encoding)
    Path(name).write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
    assert list(read_documents(name, None, column)) == ["one", "two ü"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "a.csv",
            'text\n"Hello, world"\n"a ""b""\nc"\n5" tall',
            ["Hello, world", 'a "b"\nc', '5" tall'],
        ),
        (
            "a.tsv",
            'text\nHello, world\n"Hi," I said\n"open',
            ["Hello, world", '"Hi," I said', '"open'],
        ),
    ],
)
def test_commas_and_quotes_in_a_text_are_kept(name, content, texts):
    Path(name).write_text(content)
    assert list(read_documents(name, None, None)) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            b"text\nfine\nHello, world\n",
            "line 3 of a.csv has 2 cells, but the header has 1",
        ),
        ("a.csv", b"text,id\ntwo\nlines,1\n", "line 2 of a.csv has 1 cells"),
        ("a.csv", b'text\nfine\n"open\nnext\n', "row at line 3 of a.csv has a quote"),
        ("a.csv", b'text\n"open\nnext\n"last"\n', "row at line 2 of a.csv has a quote"),
        ("a.csv", b"text,text\na,b\n", "needs one column 'text'"),
        ("a.tsv", b"id\tbody\n1\ta\n", "has id, body; name the column"),
        ("a.ndjson", b'{"text": "a"}\n{"text": "b', "line 2 of a.ndjson is not JSON"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half a character"),
        ("a.txt", b"caf\xe9", "is not UTF-8"),
    ],
)
def test_a_row_that_would_be_misread_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(EzpzError, match=message):
        list(read_documents(name, None, None))


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.txt", "cannot read"), ("./absent", "cannot read"), ("a.jsonl", "only body; name")],
)
def test_absent_text_is_explained(name, message):
    Path("a.jsonl").write_text('{"body": "one"}')
    with pytest.raises(EzpzError, match=message):
        list(read_documents(name, None, None))


def test_sequences_read_no_more_than_they_need_and_hold_out_the_end():
    documents = iter(["abc", "def", "ghi", "jkl"])
    train, held_out = split_held_out(token_sequences(documents, ByteTokenizer(), 3, limit=3), 5)
    assert [bytes(row) for row in train.tolist() + held_out.tolist()] == [b"abc", b"\nde", b"f\ng"]
    assert len(held_out) == 1 and list(documents) == ["jkl"]
    with pytest.raises(EzpzError, match="only 4 tokens"):
        token_sequences(["abc"], ByteTokenizer(), 3)


def test_llama_sees_only_earlier_tokens_and_their_order():
    torch.manual_seed(0)
    logits = Llama(8, 16, 1, 4, 2)(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5], [2, 1, 3, 4]]))
    assert torch.allclose(logits[0, :3], logits[1, :3])
    assert (logits[0, 3] - logits[2, 3]).abs().max() > 1e-6
