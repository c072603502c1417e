"""Weights on disk, of which each rank reads its own part: a checkpoint, safetensors or a .pt."""

import collections
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from ezpz.checkpoint.replicas import stage_prefix
from ezpz.checkpoint_io import folders, safetensors_format
from ezpz.checkpoint_io.reader import CheckpointReader
from ezpz.checkpoint_io.safetensors_format import TensorLayout
from ezpz.checkpoint_io.tensors import NAN_FILLED_MESSAGE, fill_with_nan
from ezpz.common.errors import EzpzError
from ezpz.common.text import read_json
from ezpz.log import get_logger
from ezpz.torch_private import local_shard_and_slices

T = TypeVar("T")

logger = get_logger(__name__)

_TORCH_SUFFIXES = (".pt", ".pth", ".bin")
# The keys of any stage's and any rank's weights, and of each rank's list of its own.
_WEIGHT_KEYS = re.compile(r"(rank-\d+\.)?(stage\d+\.)?model\.|rank-\d+$")


class WeightsReader(Protocol):
    layouts: dict[str, TensorLayout]

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None: ...


class _Safetensors:
    def __init__(self, files: list[Path]) -> None:
        self.layouts: dict[str, TensorLayout] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        for file in files:
            for name, (layout, offset) in safetensors_format.read_header(file).items():
                if name in self.layouts:
                    other = self._places[name][0]
                    raise EzpzError(f"both {other} and {file.name} have {name}; name one of them")
                self.layouts[name], self._places[name] = layout, (file, offset)

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        by_file = collections.defaultdict(list)
        for name in sorted(targets, key=self._places.__getitem__):
            by_file[self._places[name][0]].append(name)
        for path, names in by_file.items():
            with path.open("rb") as file:
                for name in names:
                    local, box = local_shard_and_slices(targets[name])
                    if local.numel():
                        layout, offset = self.layouts[name], self._places[name][1]
                        values = safetensors_format.read_tensor_slice(file, layout, offset, box)
                        if values.dtype == local.dtype == torch.float4_e2m1fn_x2:
                            # torch 2.9 cannot copy this type.
                            local, values = local.view(torch.uint8), values.view(torch.uint8)
                        local.copy_(values)


class _TorchFile:
    def __init__(self, file: Path) -> None:
        try:
            state = torch.load(file, "cpu", weights_only=True, mmap=True)
            self._tensors = {name: x for name, x in state.items() if torch.is_tensor(x)}
        except Exception as error:  # noqa: BLE001 (whatever unpickling meets)
            cause = str(error).partition("\n")[0]
            raise EzpzError(f"{file} is no state dict ({cause}); name a file of weights") from None
        self.layouts = {
            name: TensorLayout(tuple(x.shape), x.dtype) for name, x in self._tensors.items()
        }

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        for name, target in targets.items():
            local, box = local_shard_and_slices(target)
            if local.numel():
                local.copy_(self._tensors[name][box])


class _Checkpoint:
    """The newest step whose weights are sound, which is known only once they are read."""

    def __init__(self, directory: Path, groups: Sequence[dist.ProcessGroup]) -> None:
        self._groups, self._candidates = groups, folders.find_checkpoints(directory, None)
        if not self._candidates:
            raise EzpzError(
                f"{directory} has no checkpoint and no .safetensors file; name a folder that does"
            )
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        if len(self._candidates) > 1 and math.prod(g.size() for g in groups) < world_size:
            # Other ranks, such as other stages, cannot be told of damage, so all must see it all.
            self._candidates = [
                folders.use_first_undamaged(self._candidates, self._verify, logger.warning)
            ]
        # `read_into` warns of the steps that are skipped.
        self.layouts = folders.use_first_undamaged(self._candidates, self._open, lambda _: None)

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        def read(folder: Path) -> Path:
            if folder != (newer := self._stored.folder) and self._open(folder) != self.layouts:
                raise EzpzError(f"{newer} is damaged, and {folder} has other weights; name a step")
            self._together(folder, lambda: self._read(targets))
            return folder

        try:
            self._candidates = [folders.use_first_undamaged(self._candidates, read, logger.warning)]
        except EzpzError as error:
            fill_with_nan(targets.values())
            raise EzpzError(f"{error}. {NAN_FILLED_MESSAGE}") from None

    def _read(self, targets: Mapping[str, torch.Tensor]) -> None:
        with self._stored.explaining():
            self._stored.read_into({self._prefix + name: x for name, x in targets.items()})

    def _open(self, folder: Path) -> dict[str, TensorLayout]:
        self._stored, self._prefix = self._together(folder, lambda: _open_model(folder))
        return {
            name: TensorLayout(tuple(layout.size), layout.properties.dtype)
            for name, layout in self._stored.layouts(self._prefix).items()
        }

    def _verify(self, folder: Path) -> Path:
        """Check the weights of all ranks and stages. The ranks of the groups share the work."""
        share, shares = 0, 1
        for group in self._groups:
            share, shares = share * group.size() + group.rank(), shares * group.size()

        def verify() -> None:
            stored = CheckpointReader(folders.open_checkpoint(folder))
            chunks = [chunk for chunk in stored.chunks() if _WEIGHT_KEYS.match(chunk.fqn)]
            stored.verify(chunks[share::shares])

        self._together(folder, verify)
        return folder

    def _together(self, folder: Path, action: Callable[[], T]) -> T:
        """If the action fails on one rank of the groups, all raise its error."""
        failure: EzpzError | None = None
        try:
            result = action()
        except EzpzError as error:
            failure = error
        except OSError as error:
            failure = EzpzError(
                f"cannot read {folder} ({error}); check that every node may read it"
            )
        for group in self._groups:
            failures: list[EzpzError | None] = [None] * group.size()
            dist.all_gather_object(failures, failure, group)
            failure = next(filter(None, failures), None)
        if failure:
            raise failure
        return result


def _open_model(folder: Path) -> tuple[CheckpointReader, str]:
    """Return the checkpoint, and how the keys of this rank's model start."""
    stored = CheckpointReader(folders.open_checkpoint(folder))
    prefix = f"{stage_prefix(stored.record['stages'])}model."
    if differing := stored.per_rank(prefix + name for name in stored.layouts(prefix)):
        saved_by = stored.record["world_size"]
        if not dist.is_initialized() or dist.get_world_size() != saved_by:
            raise EzpzError(
                f"{differing[0]} differs from rank to rank in {folder}; run on "
                f"{saved_by} ranks, or take one's with `ezpz checkpoint export --rank`"
            )
        with stored.explaining():
            stored.choose_rank(dist.get_rank())
    return stored, prefix


def open_weights(path: Path, groups: Sequence[dist.ProcessGroup] = ()) -> WeightsReader:
    """`groups` span a grid of ranks that all make this call, and agree on a checkpoint's step."""
    if not path.exists():
        raise EzpzError(
            f"there are no weights at {path}; name a file or folder that every node sees. "
            "For a model on the hub, pass huggingface_hub.snapshot_download(NAME)"
        )
    if path.is_dir():
        for name in ("model.safetensors", "model.safetensors.index.json"):
            if (path / name).exists():
                return open_weights(path / name)
        files = [file for file in sorted(path.glob("*.safetensors")) if file.name[0] != "."]
        return _Safetensors(files) if files else _Checkpoint(path, groups)
    if path.suffix.lower() == ".json":
        return _Safetensors(_indexed_files(path))
    return _TorchFile(path) if path.suffix.lower() in _TORCH_SUFFIXES else _Safetensors([path])


def _indexed_files(index: Path) -> list[Path]:
    content = read_json(index)
    try:
        names = sorted(set(content["weight_map"].values()))
        files = [index.parent / name for name in names]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EzpzError(f"{index} has no weight_map; name the model's folder") from None
    if absent := [file for file in files if not file.exists()]:
        raise EzpzError(f"{absent[0]} is missing, though {index.name} lists it; download it")
    return files
