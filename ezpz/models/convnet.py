"""A small convolutional classifier, for images of any size."""

from torch import nn


def make_convnet(channels: int, classes: int, width: int, hidden: int) -> nn.Module:
    """Return a classifier with two convolutions and two linear layers."""
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(4),
        nn.Flatten(),
        nn.Linear(2 * width * 4 * 4, hidden),
        nn.ReLU(),
        nn.Linear(hidden, classes),
    )
