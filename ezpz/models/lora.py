"""Low-rank adapters (LoRA): a frozen linear layer, plus a product of two thin ones."""

from collections.abc import Collection

import torch
from torch import nn


class LoraLinear(nn.Module):
    """A linear layer with a low-rank adapter added to its output."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.narrow = nn.Linear(base.in_features, rank, bias=False)
        self.widen = nn.Linear(rank, base.out_features, bias=False)
        zero_init_lora(self)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.base(x) + self.widen(self.narrow(x))
        return output


def zero_init_lora(module: nn.Module) -> None:
    """Zero a LoRA layer's up-projection, so that it starts out as its base layer does."""
    if isinstance(module, LoraLinear):
        nn.init.zeros_(module.widen.weight)


def add_lora_adapters(model: nn.Module, names: Collection[str], rank: int) -> None:
    """Freeze the model, and add a LoRA adapter to each linear layer that has one of `names`."""
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if name in names and isinstance(child, nn.Linear):
                setattr(parent, name, LoraLinear(child, rank))
