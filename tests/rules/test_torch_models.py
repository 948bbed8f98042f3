"""Whole models from torch that TensorRT refuses as they are. Each ends as one fp16 engine."""

import pytest
import torch
from torch import nn
from torch.nn import functional

pytestmark = [pytest.mark.tensorrt, pytest.mark.slow]


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(32, 32, 1)

    def forward(self, x):
        spectrum = torch.fft.rfft2(x, norm="ortho")
        mixed = self.mix(torch.cat([spectrum.real, spectrum.imag], 1)).relu()
        return x + torch.fft.irfft2(torch.complex(*mixed.chunk(2, 1)), x.shape[2:], norm="ortho")


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(48, 48, 1)

    def forward(self, x):
        columns = self.mix(functional.unfold(x, 4, stride=2)).tanh()
        return functional.fold(columns, x.shape[2:], 4, stride=2)


class SegNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in ((3, 16), (16, 32)))
        self.up = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in ((32, 16), (16, 5)))

    def forward(self, x):
        places = []
        for layer in self.down:
            x, where = functional.max_pool2d(layer(x).relu(), 2, return_indices=True)
            places.append(where)
        for layer in self.up:
            x = layer(functional.max_unpool2d(x, places.pop(), 2))
        return x


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x, edges):
        for layer in self.layers:
            x = x + torch.zeros_like(x).index_add(0, edges[1], layer(x)[edges[0]]).relu()
        return x


class Shrinking(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 8, 3, 2))

    def forward(self, x):
        return self.body(functional.interpolate(x, 224, mode="bicubic", antialias=True))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        backbone = transformers.RTDetrResNetConfig(
            layer_type="basic",
            depths=[2] * 4,
            hidden_sizes=[64, 128, 256, 512],
            out_indices=[2, 3, 4],
        )
        config = transformers.RTDetrConfig(
            backbone_config=backbone,
            encoder_in_channels=[128, 256, 512],
            decoder_layers=3,
            num_labels=80,
        )
        self.model = transformers.RTDetrForObjectDetection(config)
        # With untrained statistics its features fade to 1e-19, which no trained model's do.
        for part in self.modules():
            if isinstance(part, nn.BatchNorm2d):
                part.momentum = 1
        with torch.no_grad():
            self.train()(torch.rand(2, 3, 320, 320))

    def forward(self, x):
        found = self.model(pixel_values=x)
        return {"logits": found.logits, "boxes": found.pred_boxes}


MODELS = {
    Spectral: lambda: torch.randn(1, 16, 64, 48),
    Patches: lambda: torch.randn(2, 3, 64, 64),
    SegNet: lambda: torch.randn(2, 3, 96, 128),
    GraphNet: lambda: (torch.randn(2708, 32), torch.randint(2708, (2, 10556))),
    Shrinking: lambda: torch.rand(1, 3, 720, 1280),
    Detector: lambda: torch.rand(1, 3, 320, 320),
}


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_it_ends_as_one_verified_fp16_engine(check, this_board, model):
    torch.manual_seed(0)
    result = check(model().eval(), MODELS[model](), precision="fp16")
    assert result.status != "failed", (result.verdict, result.findings)
    assert result.usage and result.fp32_share < 0.5
    assert ("the engine matches" in result.verdict) == bool(this_board.gpu)
