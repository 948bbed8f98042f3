"""torch.ops.labkit.grid_sample_5d. On the CPU it is torch's operator behind the same wrapping."""

import subprocess
import sys
from functools import partial

import onnx
import pytest
import torch
from torch.nn import functional

import labkit
from labkit.models import random_grid

ours = labkit.grid_sample_5d
theirs = partial(functional.grid_sample, align_corners=False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def given(request):
    torch.manual_seed(0)
    volume = torch.randn(2, 4, 5, 6, 7, device=request.param)
    with torch.enable_grad():
        yield volume, 1.2 * random_grid((2, 1, 3, 8, 9), request.param)


class Warp(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.sample = sample

    def forward(self, volume, grid):
        return self.sample(volume * 2, grid, "bilinear", "border", True) + 1


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float16, {"mode": "nearest", "memory_format": torch.channels_last_3d}),
    ],
)
def test_it_passes_opcheck(given, dtype, options):
    tensors = given[0].to(dtype).requires_grad_(), given[1].requires_grad_()
    outcomes = torch.library.opcheck(torch.ops.labkit.grid_sample_5d.default, tensors, options)
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("sample", [ours, torch.ops.labkit.grid_sample_5d], ids=["function", "op"])
def test_it_compiles_whole_with_changing_shapes(given, sample):
    volume, grid = given
    torch.compiler.reset()
    backend = "inductor" if volume.is_cuda else "aot_eager"
    compiled = torch.compile(Warp(sample), fullgraph=True, backend=backend)
    for size in (7, 5, 4):
        smaller = volume[..., :size], grid[:, :, :size]
        torch.testing.assert_close(compiled(*smaller), Warp(functional.grid_sample)(*smaller))


@pytest.mark.parametrize("how", [("bilinear", "reflection", True), ("nearest", "zeros", False)])
@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)])
def test_its_gradients_are_torch_s(given, how, wanted):
    leaves = [given[index].requires_grad_() for index in wanted]
    found, expected = (
        torch.autograd.grad(sample(*given, *how).square().sum(), leaves)
        for sample in (ours, functional.grid_sample)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


def test_under_autocast_it_has_torch_s_type_and_does_not_round_the_grid(given):
    volume, grid = given[0].bfloat16(), given[1]
    with torch.autocast(volume.device.type, torch.bfloat16):
        torch.testing.assert_close(ours(volume, grid), theirs(volume, grid))


def test_shapes_are_known_without_data():
    volume, grid = torch.empty(2, 4, 5, 6, 7).half(), torch.empty(2, 3, 8, 9, 3)
    found = ours(volume.to("meta"), grid.to("meta"), memory_format=torch.channels_last_3d)
    assert (found.shape, found.dtype, found.stride(1)) == ((2, 4, 3, 8, 9), torch.float16, 1)


@pytest.mark.parametrize("sample", [ours, torch.ops.labkit.grid_sample_5d], ids=["function", "op"])
def test_it_exports_as_a_standard_grid_sample(tmp_path, sample):
    feed = {"volume": torch.randn(1, 2, 4, 5, 6), "grid": random_grid((1, 1, 3, 4, 5))}
    graph = onnx.load(labkit.export_onnx(Warp(sample).eval(), feed, tmp_path / "warp.onnx")).graph
    (node,) = (node for node in graph.node if node.op_type == "GridSample")
    found = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    assert not any(node.domain for node in graph.node)
    assert (found["padding_mode"], found["align_corners"]) == (b"border", 1)


@pytest.mark.slow
def test_importing_torch_and_then_labkit_registers_it():
    code = "import torch, labkit; print(torch.ops.labkit.grid_sample_5d.default)"
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.strip() == "labkit.grid_sample_5d.default"
