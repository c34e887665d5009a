"""The small convolutional networks of the `images` task."""

import torch
from torch import nn


class Normalize(nn.Module):
    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        centre, spread = (torch.tensor(values).view(1, -1, 1, 1) for values in (mean, std))
        self.register_buffer("scale", 1 / (255 * spread), persistent=False)
        self.register_buffer("shift", -centre / spread, persistent=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.shift, pixels.to(self.scale.dtype, memory_format=torch.channels_last), self.scale)


def small_cnn(channels: int, size: int, classes: int, dropout: float, width: int | None, depth: int) -> nn.Module:
    """Stages of `depth` convolutions, each of which halves the maps: to 4 pixels, or without a `width` to 8."""
    halvings = max((size - 1).bit_length() - (2 if width else 3), 2)
    widths = [width * min(2 * at + 1, 4) if width else min(32 * 2**at, 256) for at in range(halvings)]
    hidden, layers = 4 * width if width else 128, list[nn.Module]()
    for own in widths:
        for at in range(depth):
            # Pooling first leaves the normalisation and the activation a quarter of the work.
            layers += [nn.Conv2d(channels, own, 3, padding=1, bias=False)]
            layers += [nn.MaxPool2d(2, ceil_mode=True)] * (at == 0) + [nn.BatchNorm2d(own), nn.ReLU(inplace=True)]
            channels = own
        size = -(-size // 2)
    head = [nn.Linear(channels * size * size, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, classes)]
    return nn.Sequential(*layers, nn.Flatten(), *head)
