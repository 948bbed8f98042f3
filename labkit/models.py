"""The small networks that the chapters experiment on."""

import torch
from torch import nn
from torch.nn import functional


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


class Warp(nn.Module):
    """grid_sample alone. On a volume, this is the guide's VolumetricWarp."""

    def __init__(
        self, mode: str = "bilinear", padding: str = "zeros", align_corners: bool = False
    ) -> None:
        super().__init__()
        self.mode, self.padding, self.align_corners = mode, padding, align_corners

    def forward(self, source: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        return functional.grid_sample(source, grid, self.mode, self.padding, self.align_corners)


class WarpNet(nn.Module):
    """A small registration network: encode two scans, predict a flow, warp the features, decode."""

    identity: torch.Tensor

    def __init__(self, size: tuple[int, int, int], channels: int = 32) -> None:
        super().__init__()
        self.encoder = nn.Sequential(*_conv3d(2, channels), *_conv3d(channels, channels))
        self.flow = nn.Conv3d(channels, 3, kernel_size=3, padding=1)
        self.warp = Warp()
        self.head = nn.Sequential(
            *_conv3d(channels, channels), nn.Conv3d(channels, 1, kernel_size=1)
        )
        unmoved = functional.affine_grid(torch.eye(3, 4)[None], [1, 1, *size], align_corners=False)
        self.register_buffer("identity", unmoved)

    def forward(self, scans: torch.Tensor) -> torch.Tensor:
        features = self.encoder(scans)
        shift = 0.25 * self.flow(features).tanh().permute(0, 2, 3, 4, 1)
        return self.head(self.warp(features, self.identity + shift))


def _conv3d(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv3d(inputs, outputs, kernel_size=3, padding=1, bias=False)
    # With torch's default weights the signal fades, and any warp would give much the same output.
    nn.init.kaiming_normal_(convolution.weight)
    return [convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)]
