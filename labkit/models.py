"""The small networks that the chapters use."""

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from labkit.base.files import StrPath
from labkit.base.records.input_contract import IMAGENET as IMAGENET
from labkit.errors import UnavailableError, UsageError, summary

_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_HUB_FILE = "model.safetensors"


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        path /= _HUB_FILE
    if path.is_file():
        return path
    if path.suffix in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise UsageError(
            f"there is no file {path.absolute()}. Give a .safetensors or .pth file, or a "
            "Hugging Face repository such as timm/resnet18.a1_in1k."
        )
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(source, _HUB_FILE))
    except ImportError as error:
        raise UnavailableError(f"to download {source}: pip install huggingface_hub") from error
    except Exception as error:  # Its errors change with the release and its HTTP library.
        raise UnavailableError(
            f"could not download {_HUB_FILE} from the Hugging Face repository {source} "
            f"({summary(error)}). Check the name and the network, or give a local file."
        ) from error


def _read(path: Path) -> dict[str, torch.Tensor]:
    stored: object
    try:
        if path.suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            stored = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise UsageError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Save the model's state_dict(), not the model."
        ) from error
    for key in ("state_dict", "model"):  # Where training scripts put it, beside the optimiser.
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping) or not all(map(torch.is_tensor, stored.values())):
        raise UsageError(f"{path} does not hold a state_dict(): tensors by name")
    return {str(name).removeprefix("module."): tensor for name, tensor in stored.items()}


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
        self.register_buffer("identity", identity_grid(size))

    def forward(self, scans: torch.Tensor) -> torch.Tensor:
        features = self.encoder(scans)
        shift = 0.25 * self.flow(features).tanh().permute(0, 2, 3, 4, 1)
        return self.head(self.warp(features, self.identity + shift))


def _conv3d(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv3d(inputs, outputs, kernel_size=3, padding=1, bias=False)
    # With torch's default weights the signal fades, and any warp would give much the same output.
    nn.init.kaiming_normal_(convolution.weight)
    return [convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)]


class _Residual(nn.Module):
    """Two 3×3 convolutions, added to their input."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """He et al.'s 18-layer network, with torchvision's parameter names and initialisation."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(_Residual(64, 64), _Residual(64, 64))
        self.layer2 = nn.Sequential(_Residual(64, 128, stride=2), _Residual(128, 128))
        self.layer3 = nn.Sequential(_Residual(128, 256, stride=2), _Residual(256, 256))
        self.layer4 = nn.Sequential(_Residual(256, 512, stride=2), _Residual(512, 512))
        self.fc = nn.Linear(512, 1000)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet18(weights: StrPath = "") -> nn.Module:
    """ResNet-18 in eval mode, for normalised RGB images of any size.

    `weights` is a .safetensors or .pth file, or a Hugging Face repository such as
    timm/resnet18.a1_in1k. Without it the weights are random, from torch's generator.
    """
    model = ResNet18()
    if weights:
        tensors = _read(_locate(os.fspath(weights)))
        try:
            model.load_state_dict(tensors)
        except RuntimeError as error:
            misfits = textwrap.shorten(str(error), 300, placeholder=" …")
            raise UsageError(f"the weights in {weights} do not fit: {misfits}") from None
    return model.eval()


def random_grid(shape: Sequence[int], device: str = "cpu") -> torch.Tensor:
    """For a volume of this shape, as many points as it has voxels, anywhere in it."""
    return torch.rand(shape[0], *shape[2:], 3, device=device) * 2 - 1


def identity_grid(size: Sequence[int], device: str = "cpu") -> torch.Tensor:
    """For one volume of this depth, height and width: each point is its own voxel's centre."""
    unmoved = torch.eye(3, 4, device=device)[None]
    return functional.affine_grid(unmoved, [1, 1, *size], align_corners=False)


def smooth_grid(shape: Sequence[int], device: str = "cpu") -> torch.Tensor:
    """The identity, plus a tenth of a 4×4×4 normal field that is stretched over the volume."""
    field = torch.randn(shape[0], 3, 4, 4, 4).to(device)  # The same field on every device.
    shift = functional.interpolate(field, tuple(shape[2:]), mode="trilinear")
    return (identity_grid(shape[2:], device) + 0.1 * shift.permute(0, 2, 3, 4, 1)).contiguous()


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        three = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in three)
        x = x + self.mix(
            functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    """An encoder that takes (batch, tokens, features) and scores each sequence for ten classes."""

    def __init__(self, tokens: int, features: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.embed, self.place = (
            nn.Linear(features, width),
            nn.Parameter(torch.randn(tokens, width)),
        )
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.embed(x) + self.place)).mean(1))
