"""The small networks that the chapters experiment on."""

import torch
from torch import nn


class TinyBlock(nn.Sequential):
    """Three rounds of 3×3 convolution, batch norm and ReLU, as Qualiteg's guide specifies."""

    def __init__(self, channels: int = 64, depth: int = 3) -> None:
        super().__init__()
        for _ in range(depth):
            self.append(nn.Conv2d(channels, channels, kernel_size=3, padding=1))
            self.append(nn.BatchNorm2d(channels))
            self.append(nn.ReLU(inplace=True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)
