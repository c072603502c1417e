"""Chooses the parts of a model that FSDP gathers one at a time.

Units are the repeated blocks and other large parts. The rest stays with the root, which is whole
throughout a call. The choice bears on memory and speed, and never on the result.
"""

import collections
import fnmatch
from collections.abc import Iterable, Iterator

from torch import nn
from torch.nn.utils import parametrize

from ezpz.common.errors import EzpzError

Unit = type | str | nn.Module

_LARGE_PARAMETER_COUNT = 1 << 20


def sharding_units(
    model: nn.Module, chosen: Iterable[Unit] | Unit | None = None
) -> list[nn.Module]:
    """Return the units below the root, each before any that contains it."""
    uses = _parameter_uses(model)

    def is_tied_outside(unit: nn.Module) -> bool:
        return any(uses[key] != count for key, count in _parameter_uses(unit).items())

    if chosen is not None:
        units = _chosen_units(model, chosen)
        if tied := [name for name, unit in units.items() if is_tied_outside(unit)]:
            raise EzpzError(f"{tied[0]} shares weights with another module; leave it out of units")
        return list(reversed(units.values()))
    blocks = _named_blocks(model)
    # Beside blocks, a small child is not worth collectives of its own.
    has_blocks = bool(list(_units_below(model, blocks, smallest=None)))
    found = _units_below(model, blocks, _LARGE_PARAMETER_COUNT if has_blocks else 1)
    return [unit for unit in dict.fromkeys(found) if not is_tied_outside(unit)]


def _named_blocks(model: nn.Module) -> set[str]:
    """Hugging Face's models name their blocks' classes."""
    return {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}


def _chosen_units(model: nn.Module, chosen: Iterable[Unit] | Unit) -> dict[str, nn.Module]:
    is_one = isinstance(chosen, str | type) or (
        isinstance(chosen, nn.Module) and _is_called(chosen)
    )
    modules = {
        name: module for name, module in model.named_modules() if name and _is_called(module)
    }
    names = set()
    for wanted in [chosen] if is_one else chosen:  # type: ignore[union-attr]
        if not (matches := {name for name in modules if _matches(wanted, name, modules[name])}):
            shown = wanted if isinstance(wanted, str | type) else type(wanted)
            raise EzpzError(
                f"units has {shown!r}, which is no module of this model that has a forward; "
                "give a class, its name, or a path such as 'layers.*'"
            )
        names |= matches
    return {name: module for name, module in modules.items() if name in names}


def _matches(wanted: object, name: str, module: nn.Module) -> bool:
    if isinstance(wanted, str):
        is_as_deep = name.count(".") == wanted.count(".")
        return wanted in _class_names(module) or (is_as_deep and fnmatch.fnmatchcase(name, wanted))
    return isinstance(module, wanted) if isinstance(wanted, type) else module is wanted


def _class_names(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def _parameter_uses(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _units_below(module: nn.Module, named: set[str], smallest: int | None) -> Iterator[nn.Module]:
    """Yield the blocks, and with `smallest`, the other children that are at least so large."""
    in_stack, is_sequence = _is_stack(module), isinstance(module, nn.Sequential)
    for child in module.children():
        # Removing a parametrization needs the class that FSDP would replace.
        if not _size(child) or parametrize.is_parametrized(child):
            continue
        is_named = _is_called(child) and not named.isdisjoint(_class_names(child))
        if is_named or (in_stack and _is_block(child)):
            yield child
        elif blocks := list(_units_below(child, named, None)):
            yield from blocks
        elif smallest and _is_called(child) and (is_sequence or _size(child) >= smallest):
            yield child


def _is_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict):
        return all(key.isdecimal() for key in module)
    if isinstance(module, nn.Sequential):
        kinds = collections.Counter(type(child) for child in module if _is_block(child))
        return max(kinds.values(), default=0) > 1
    return isinstance(module, nn.ModuleList)


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_block(module: nn.Module) -> bool:
    return _is_called(module) and any(map(_size, module.children()))
