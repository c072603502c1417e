"""Labelled images: the bundled digits, MNIST's files, a folder per class, or noise."""

import argparse
import gzip
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import interpolate
from torch.utils.data import Dataset

from ezpz.common.errors import EzpzError, missing_extra_error
from ezpz.examples.common.flags import ExampleParser, positive_int

_FOLDER_NAMES = ("folder", "imagenet", "imagenet1k", "openimages")
_LARGEST_IDX_BYTES = 1 << 30
_PICTURE_ENDINGS = (
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"),
    *(".tif", ".tiff", ".webp"),
)
_HELD_OUT_EVERY = 5


class ImageDataset(Dataset[tuple[torch.Tensor, int]]):
    """`sources` holds tensors, or the paths of pictures, which are read when they are needed."""

    def __init__(self, sources: Any, labels: list[int], size: int) -> None:
        self.sources, self.labels, self.size = sources, labels, size

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.sources[index]
        if isinstance(image, Path):
            image = _read_picture(image, self.size)
        elif image.shape[1:] != (self.size, self.size):
            image = interpolate(image[None], self.size, mode="bilinear")[0]
        return image, self.labels[index]

    def select(self, indices: list[int]) -> "ImageDataset":
        labels = [self.labels[index] for index in indices]
        return ImageDataset([self.sources[index] for index in indices], labels, self.size)


class ImageSplits(NamedTuple):
    train: ImageDataset
    held_out: ImageDataset
    shape: tuple[int, int, int]
    classes: int


def add_image_flags(parser: ExampleParser) -> None:
    names = ("digits", "mnist", *_FOLDER_NAMES, "fake")
    parser.add("--dataset", type=str.lower, choices=names, default="digits")
    parser.add("--data-prefix", "--dataset-root", help="MNIST's files, or a folder per class")
    parser.add(
        "--img-size", type=positive_int, help="default: the data's own; 64 for folders and fake"
    )


def load_images(args: argparse.Namespace) -> ImageSplits:
    is_local = args.dataset not in ("digits", "fake")
    if args.data_prefix and not is_local:
        raise EzpzError(f"--dataset {args.dataset} reads no files; add --dataset folder or mnist")
    if is_local and not (args.data_prefix and Path(args.data_prefix).is_dir()):
        raise EzpzError(
            f"--dataset {args.dataset} is not downloaded; name its folder with --data-prefix"
            + (f" ({args.data_prefix} is none)" if args.data_prefix else "")
        )
    if args.dataset == "digits":
        train, held_out = _split(_digits(args.img_size or 8))
    elif args.dataset == "fake":
        train, held_out = _split(_noise(args.img_size or 64))
    elif args.dataset == "mnist":
        train, held_out = (
            _mnist(Path(args.data_prefix), p, args.img_size) for p in ("train", "t10k")
        )
    else:
        train, held_out = _folders(Path(args.data_prefix), args.img_size or 64)
    shape = (len(train[0][0]), train.size, train.size)
    return ImageSplits(train, held_out, shape, max(train.labels + held_out.labels) + 1)


def _split(images: ImageDataset) -> tuple[ImageDataset, ImageDataset]:
    train = [index for index in range(len(images)) if index % _HELD_OUT_EVERY]
    return images.select(train), images.select(list(range(0, len(images), _HELD_OUT_EVERY)))


def _digits(size: int) -> ImageDataset:
    file = Path(__file__).parents[1] / "data" / "digits.csv.gz"
    table = torch.from_numpy(np.loadtxt(file, delimiter=",", dtype=np.float32))
    return ImageDataset(table[:, :-1].reshape(-1, 1, 8, 8) / 16, table[:, -1].long().tolist(), size)


def _noise(size: int) -> ImageDataset:
    pictures = torch.rand(64, 3, size, size, generator=torch.Generator().manual_seed(0))
    return ImageDataset(list(pictures) * 200, [index % 64 % 10 for index in range(64 * 200)], size)


def _mnist(root: Path, part: str, size: int | None) -> ImageDataset:
    pixels = _read_idx(root, f"{part}-images-idx3-ubyte")
    labels = _read_idx(root, f"{part}-labels-idx1-ubyte").tolist()
    if len(pixels) != len(labels):
        raise EzpzError(
            f"{root} has {len(pixels)} {part} pictures but {len(labels)} labels; fetch them again"
        )
    return ImageDataset(pixels[:, None] / 255, labels, size or pixels.shape[-1])


def _read_idx(root: Path, name: str) -> torch.Tensor:
    places = (root / f / (name + end) for f in ("", "raw", "MNIST/raw") for end in ("", ".gz"))
    if not (file := next(filter(Path.is_file, places), None)):
        raise EzpzError(f"{root} has no {name}[.gz]; put MNIST's four files there")
    try:
        with gzip.open(file) if file.suffix else file.open("rb") as stream:
            if not 0 < (dimensions := stream.read(4)[3]) <= 3:
                raise ValueError(f"it has {dimensions} dimensions")
            shape = np.frombuffer(stream.read(4 * dimensions), ">u4", dimensions).tolist()
            if (size := math.prod(shape)) > _LARGEST_IDX_BYTES:
                raise ValueError("it claims to be over 1 GiB, the limit")
            # One byte more, so that gzip comes to its checksum.
            values = np.frombuffer(stream.read(size + 1), np.uint8, size)
    except (OSError, EOFError, IndexError, ValueError, zlib.error) as error:
        raise EzpzError(f"{file} is damaged ({error}); fetch it again") from None
    return torch.tensor(values.reshape(shape))


def _is_hidden(name: str) -> bool:
    """macOS and Jupyter leave copies of pictures under such names."""
    return name.startswith(".") or name == "__MACOSX"


def _class_names(folder: Path) -> list[str]:
    return sorted(f.name for f in folder.iterdir() if f.is_dir() and not _is_hidden(f.name))


def _folders(root: Path, size: int) -> tuple[ImageDataset, ImageDataset]:
    train = root / "train" if (root / "train").is_dir() else root
    classes = _class_names(train)

    def pictures(folder: Path) -> ImageDataset:
        if unknown := sorted({*_class_names(folder)} - {*classes}):
            raise EzpzError(f"{train} lacks the class {unknown[0]}, which {folder} has; add it")
        found = [
            (file, label)
            for label, name in enumerate(classes)
            for file in sorted((folder / name).rglob("*"))
            if file.suffix.lower() in _PICTURE_ENDINGS
            and not any(map(_is_hidden, file.relative_to(folder).parts))
        ]
        if len(found) < 2:
            raise EzpzError(f"{folder} has too few pictures; arrange them as CLASS/NAME.jpg")
        return ImageDataset([file for file, _ in found], [label for _, label in found], size)

    if train != root and (root / "val").is_dir():
        return pictures(train), pictures(root / "val")
    return _split(pictures(train))


def _read_picture(file: Path, size: int) -> torch.Tensor:
    try:
        from PIL import Image, ImageOps  # It comes with matplotlib.
    except ImportError as error:
        raise missing_extra_error(error, "runtime") from None
    try:
        with Image.open(file) as picture:
            upright = ImageOps.exif_transpose(picture)
            if upright.mode.startswith("I;16"):  # Converting it would clip each value to 255.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            square = ImageOps.fit(upright.convert("RGB"), (size, size))
    except (OSError, Image.DecompressionBombError) as error:
        raise EzpzError(f"cannot read the picture {file} ({error}); remove it") from None
    return torch.tensor(np.asarray(square)).permute(2, 0, 1) / 255
