"""One awkward model through the hybrid and through the rewrite, from export to comparison."""

import pytest
import torch
from graphs import warps
from torch import nn
from torch.nn.functional import grid_sample

import labkit

SIZES = [(1, 3, 4, 4), (2, 5, 9, 11), (3, 8, 16, 20)]
AXES = {"x": {0: "n", 2: "d", 3: "h", 4: "w"}, "grid": {0: "n", 1: "d", 2: "h", 3: "w"}}


class ThreeWarps(nn.Module):
    """Two unlike 5D warps in series, a skip connection around them, and a 4D warp at the end."""

    def __init__(self):
        super().__init__()
        self.encoder, self.flow = nn.Conv3d(2, 8, 3, padding=1), nn.Conv3d(8, 3, 3, padding=1)
        self.head = nn.Conv3d(16, 4, 1)

    def forward(self, x, grid):
        features = self.encoder(x).relu()
        moved = grid + 0.1 * self.flow(features).tanh().permute(0, 2, 3, 4, 1)
        once = grid_sample(features, moved, padding_mode="border", align_corners=True)
        twice = grid_sample(once, grid, padding_mode="reflection", align_corners=False)
        volume = self.head(torch.cat([twice, features], 1))
        image = grid_sample(volume.mean(2), grid[:, 0, :, :, :2], align_corners=False)
        return {"volume": volume, "image": image}


def feed(n, *size):
    return {"x": torch.randn(n, 2, *size), "grid": torch.rand(n, *size, 3) * 2.4 - 1.2}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("route", ["hybrid", "rewrite"])
def test_it_matches_torch_at_every_corner_of_its_profile(tmp_path, route, precision):
    torch.manual_seed(0)
    model, feeds = ThreeWarps().eval(), [feed(*size) for size in SIZES]
    export = labkit.export_onnx(model, feeds[1], tmp_path / "model.onnx", dynamic=AXES)
    profile = {name: [tuple(inputs[name].shape) for inputs in feeds] for name in AXES}
    if route == "hybrid":
        built = labkit.build_hybrid(
            export, precision=precision, profiles=profile, in_torch=warps(export)[:2]
        )
        runner = labkit.HybridRunner(built)
    else:
        labkit.rewrite_grid_sample_5d(export, path := tmp_path / "rewritten.onnx")
        built = labkit.build_engine(path, precision=precision, profiles=profile, sample=feeds[1])
        runner = labkit.Runner(built)
    for inputs in feeds:
        call = runner.prepare(inputs, convert=True)
        pair = labkit.checked_contenders(route, call, model(**inputs), built.precision)
        assert [contender.comparison.problem for contender in pair.values()] == [None, None]
