"""Reads this rank's shards of a model's weights from a checkpoint, safetensors or a `.pt`."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from ezpz.checkpoint_io import folders, safetensors_format
from ezpz.checkpoint_io.reader import CheckpointReader
from ezpz.checkpoint_io.safetensors_format import TensorLayout
from ezpz.checkpoint_io.tensors import NAN_FILLED_MESSAGE, fill_with_nan
from ezpz.common.errors import EzpzError
from ezpz.common.text import read_json
from ezpz.log import get_logger
from ezpz.torch_private import local_shard_and_slices

T = TypeVar("T")
_Groups = Sequence[dist.ProcessGroup]

logger = get_logger(__name__)

_TORCH_SUFFIXES = (".pt", ".pth", ".bin")
# The keys of the weights of any stage and any rank, and of each rank's entry.
_WEIGHT_KEYS = re.compile(r"(rank-\d+\.)?(stage\d+\.)?model\.|rank-\d+$")


class WeightsReader(Protocol):
    """Reads a model's saved weights in any file format. `layouts` has their shapes and dtypes."""

    layouts: dict[str, TensorLayout]

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Load each tensor in `targets`, or this rank's shard of it, from the saved weights."""


class _SafetensorsWeights:
    def __init__(self, files: list[Path]) -> None:
        self.layouts: dict[str, TensorLayout] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        for file in files:
            for name, (layout, offset) in safetensors_format.read_safetensors_header(file).items():
                if name in self.layouts:
                    other = self._places[name][0]
                    raise EzpzError(f"both {other} and {file.name} have {name}; name one of them")
                self.layouts[name], self._places[name] = layout, (file, offset)

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        in_file_order = sorted(targets, key=self._places.__getitem__)
        for path, names in itertools.groupby(in_file_order, lambda name: self._places[name][0]):
            with path.open("rb") as file:
                for name in names:
                    local, slices = local_shard_and_slices(targets[name])
                    if not local.numel():
                        continue
                    layout, offset = self.layouts[name], self._places[name][1]
                    values = safetensors_format.read_tensor_slice(file, layout, offset, slices)
                    if values.dtype == local.dtype == torch.float4_e2m1fn_x2:
                        # torch 2.9 cannot copy this type.
                        local, values = local.view(torch.uint8), values.view(torch.uint8)
                    local.copy_(values)


class _TorchFileWeights:
    def __init__(self, file: Path) -> None:
        try:
            state = torch.load(file, "cpu", weights_only=True, mmap=True)
            self._tensors = {name: x for name, x in state.items() if torch.is_tensor(x)}
        except Exception as error:  # noqa: BLE001 (whatever unpickling meets)
            cause = str(error).partition("\n")[0]
            raise EzpzError(f"{file} is no state dict ({cause}); name a file of weights") from None
        self.layouts = {k: TensorLayout(tuple(x.shape), x.dtype) for k, x in self._tensors.items()}

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        for name, target in targets.items():
            local, slices = local_shard_and_slices(target)
            if local.numel():
                local.copy_(self._tensors[name][slices])


class _CheckpointWeights:
    """The weights of the newest undamaged step. Which that is shows only once they are read."""

    def __init__(self, directory: Path, groups: _Groups, stage: int | None) -> None:
        self._groups, self._stage = groups, stage
        # The ranks of the groups share the work of checking the files.
        self._share, self._shares = 0, 1
        for group in groups:
            self._share = self._share * group.size() + group.rank()
            self._shares *= group.size()
        self._steps = folders.find_checkpoints(directory, None)
        if not self._steps:
            raise EzpzError(
                f"{directory} has no checkpoint and no .safetensors file; name a folder that does"
            )
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        if len(self._steps) > 1 and self._shares < world_size:
            # Ranks outside the groups cannot be told of damage, so all must check all weights.
            self._steps = [folders.use_intact_checkpoint(self._steps, self._verify, logger.warning)]
        # `read_into` warns of the steps that are skipped.
        self.layouts = folders.use_intact_checkpoint(self._steps, self._open, lambda _: None)

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        def read(folder: Path) -> Path:
            newer = self._reader.folder
            if folder != newer and self._open(folder) != self.layouts:
                raise EzpzError(f"{newer} is damaged, and {folder} has other weights; name a step")
            self._on_all_ranks(folder, lambda: self._read(targets))
            return folder

        try:
            self._steps = [folders.use_intact_checkpoint(self._steps, read, logger.warning)]
        except EzpzError as error:
            fill_with_nan(targets.values())
            raise EzpzError(f"{error}. {NAN_FILLED_MESSAGE}") from None

    def _read(self, targets: Mapping[str, torch.Tensor]) -> None:
        with self._reader.translate_errors():
            self._reader.read_into({self._prefix + name: x for name, x in targets.items()})

    def _open(self, folder: Path) -> dict[str, TensorLayout]:
        files = self._read_manifest(folder)
        self._reader = self._on_all_ranks(folder, lambda: _open_model(files, self._stage))
        self._prefix = f"{self._reader.pipeline_key_prefix}model."
        return {
            name: TensorLayout(tuple(layout.size), layout.properties.dtype)
            for name, layout in self._reader.layouts(self._prefix).items()
        }

    def _read_manifest(self, folder: Path) -> folders.CheckpointFiles:
        return self._on_all_ranks(
            folder, lambda: folders.read_checkpoint_manifest(folder, self._share, self._shares)
        )

    def _verify(self, folder: Path) -> Path:
        """Check the weights of all ranks and stages."""
        files = self._read_manifest(folder)

        def verify() -> None:
            CheckpointReader(files).stored.verify(_WEIGHT_KEYS.match, self._share, self._shares)

        self._on_all_ranks(folder, verify)
        return folder

    def _on_all_ranks(self, folder: Path, action: Callable[[], T]) -> T:
        """Run an action. If it fails on one rank of the groups, all raise its error."""
        failure: EzpzError | None = None
        try:
            result = action()
        except EzpzError as error:
            failure = error
        except OSError as error:
            remedy = "check that every node may read it"
            failure = EzpzError(f"cannot read {folder} ({error}); {remedy}")
        for group in self._groups:
            failures: list[EzpzError | None] = [None] * group.size()
            dist.all_gather_object(failures, failure, group)
            failure = next(filter(None, failures), None)
        if failure:
            raise failure
        return result


def _open_model(files: folders.CheckpointFiles, stage: int | None) -> CheckpointReader:
    """Return a checkpoint's reader, set to this rank's values where the ranks' weights differ."""
    folder, reader = files.folder, CheckpointReader(files, stage or 0)
    stages, saved_by = reader.record["stages"], reader.record["world_size"]
    if stages and stage is None:
        raise EzpzError(f"{folder} has {stages} pipeline stages; load it with as many")
    prefix = f"{reader.pipeline_key_prefix}model."
    if differing := reader.rank_specific_names(prefix + name for name in reader.layouts(prefix)):
        if not dist.is_initialized() or dist.get_world_size() != saved_by:
            raise EzpzError(
                f"{differing[0]} differs from rank to rank in {folder}; run on "
                f"{saved_by} ranks, or take one's with `ezpz checkpoint export --rank`"
            )
        with reader.translate_errors():
            reader.read_as_saved_rank(dist.get_rank())
    return reader


def open_weights(path: Path, groups: _Groups = (), stage: int | None = None) -> WeightsReader:
    """Return a reader of the weights in a file, a Hugging Face folder or a checkpoint.

    All ranks of `groups` must make this call, to agree on a checkpoint's step. `stage` is the
    caller's pipeline rank, or None if there are no parallel groups.
    """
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
        return _SafetensorsWeights(files) if files else _CheckpointWeights(path, groups, stage)
    if path.suffix.lower() == ".json":
        return _SafetensorsWeights(_indexed_files(path))
    if path.suffix.lower() in _TORCH_SUFFIXES:
        return _TorchFileWeights(path)
    return _SafetensorsWeights([path])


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
