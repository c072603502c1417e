"""A multilayer perceptron."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn

__all__ = ["SequentialLinearNet"]


class SequentialLinearNet(nn.Module):
    """A multilayer perceptron: a Linear and a ReLU for each of `sizes`, then a last Linear."""

    def __init__(self, input_dim: int, output_dim: int, sizes: Sequence[int] | None) -> None:
        super().__init__()
        widths = [input_dim, *(sizes or ())]
        self.layers = nn.Sequential()
        for inputs, outputs in itertools.pairwise(widths):
            self.layers.append(nn.Linear(inputs, outputs)).append(nn.ReLU())
        self.layers.append(nn.Linear(widths[-1], output_dim))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.layers(x)
        return output
