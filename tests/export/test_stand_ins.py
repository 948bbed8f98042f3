"""Operators that torch alone cannot export, on inputs and sizes that the export has not seen."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labkit

_LIBRARY = torch.library.Library("stand_ins", "DEF")
_LIBRARY.define("spread(Tensor x, float gain) -> Tensor")
_LIBRARY.impl("spread", lambda x, gain: gain * (x - x.median(-1, keepdim=True).values), "CPU")
torch.library.register_fake("stand_ins::spread", lambda x, _: torch.empty_like(x), lib=_LIBRARY)
EXPERTS = torch.linspace(-1, 1, 4 * 12 * 4).reshape(4, 12, 4).sin()
MODES = torch.polar(torch.ones(12, 12), torch.arange(144.0).reshape(12, 12))


def experts(x):
    """The third expert gets no row, and the first most of them."""
    chosen, order = torch.where(x[:, 0] > 0.8, 3, (x[:, 1] > 0.5).long()).sort()
    ends = torch.histc(chosen.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
    y = F.grouped_mm(x[order], EXPERTS, offs=ends)
    return torch.empty_like(y).index_copy(0, order, y)


def inverses(x):
    matrices = x[:, :9].reshape(-1, 3, 3) * 0.1 + torch.eye(3).roll(1, 0)
    matrices = matrices * (1 - torch.eye(3))  # Without pivoting, this divides by zero.
    flagged = *torch.linalg.inv_ex(matrices), torch.linalg.inv_ex(matrices * 0).info
    return matrices.inverse(), torch.linalg.solve(matrices[0], x[0, 9:]), *flagged


def orders(x):
    tied = x.round()
    running = *tied.cummax(1), *torch.cummin(tied.T, dim=0)
    return *running, *x.median(0), x.median(), x.kthvalue(3).values, x.histc(5), x.cumprod(1)


def pools(x):
    image = x[None, None]
    return (
        F.adaptive_avg_pool2d(image, (3, None)),
        F.interpolate(x.T[None], 11, mode="area"),
        F.adaptive_max_pool2d(image, (4, 5)),
    )


def complex_values(x):
    z = torch.complex(x, x.flip(1))
    spectrum = torch.zeros(x.shape[0], 14, dtype=torch.complex64)
    spectrum[:, :12] = torch.einsum("bi,io->bo", z, MODES)
    mixed = (1 - z * 2j + x) / (z.unsqueeze(0)[0] + 9) * torch.exp(1j * x).conj()
    joined = torch.cat([spectrum, mixed, x.to(torch.complex64) @ MODES], 1)
    joined = torch.cat([joined, z**0.3, z.square(), z.sqrt(), z.log(), z.sgn()], 1)
    return torch.view_as_real(joined), joined.abs()


def waves(x):
    spectrum = torch.complex(x[:, :9], x[:, 3:]).T
    return (
        torch.istft(spectrum, 16, 4, 12, torch.hann_window(12), normalized=True),
        torch.istft(spectrum[None], 17, center=False, length=20),
    )


def logarithms(x):
    loud = x * 100
    masked = loud.masked_fill(x < 0, -torch.inf)
    return (
        F.logsigmoid(loud),
        torch.logaddexp(masked, masked.flip(1)),
        loud.logcumsumexp(0),
        masked.logcumsumexp(1),
    )


def others(x):
    torch._check_tensor_all(x < 100)
    return (
        torch.ops.stand_ins.spread(x, 2.0).squeeze(1),
        x.masked_scatter(x[:, :1] > 0, x.T),
        x.clamp(0.5, 1),
        1.0 - x.long(),
        torch.copysign(x, x.flip(1).round()),
        torch.atan2(x.round(), x.flip(1)),
        torch.complex(x, x.flip(1).round()).angle(),
        torch.cdist(x, x.flip(1), 1),
        torch.hypot(x, x.flip(1)),
        torch.fmax(x, x.flip(1).log()),
        torch.fmin(x.log(), x.flip(1)),
        x.masked_select(x[:, :1] > 0),
        x.round().argsort(dim=1, stable=True),
        torch.searchsorted(torch.arange(-2.0, 3), x.round(), side="right"),
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*window")
@pytest.mark.parametrize(
    "function", [experts, inverses, orders, pools, complex_values, waves, logarithms, others]
)
def test_it_matches_torch_at_other_sizes(function, tmp_path):
    torch.manual_seed(0)
    model = type("Model", (nn.Module,), {"forward": lambda _, x: function(x)})().eval()
    path, dynamic = tmp_path / "model.onnx", {"x": {0: "rows"}}
    labkit.export_onnx(model, {"x": torch.randn(7, 12)}, path, dynamic=dynamic, check=False)
    for rows in (2, 7, 30):
        x = torch.randn(rows, 12)
        actual = list(labkit.run_onnx(path, {"x": x}).values())
        expected = torch.utils._pytree.tree_leaves(function(x))
        for got, want in zip(actual, expected, strict=True):
            torch.testing.assert_close(torch.tensor(got), want, rtol=1e-4, atol=1e-4)


@pytest.mark.tensorrt
@pytest.mark.slow
def test_running_results_over_a_dynamic_axis_build(check, this_board):
    def running(_, x):
        return *x.cummax(1), (1 + x / 100).cumprod(1), x.logcumsumexp(1)

    model = type("Model", (nn.Module,), {"forward": running})().eval()
    result = check(model, torch.randn(2, 9, 8), shapes="x:1x2x8/2x9x8/4x300x8")
    assert result.bundle and not result.outside, repr(result)
    if this_board.gpu:
        x = torch.randn(3, 290, 8)
        for ours, its in zip(labkit.load(result.bundle)(x), model(x), strict=True):
            torch.testing.assert_close(ours.cpu(), its, rtol=1e-3, atol=1e-3)


class Causal(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def forward(self, x, mask):
        allowed = torch.ones(5, 5, dtype=torch.bool).tril() & mask[:, None, None]
        return F.scaled_dot_product_attention(x, x, x, allowed)[:, :, self.first :]


@pytest.mark.parametrize("first", [0, 4])
def test_left_padding_gives_zeros_where_a_result_shows_it(first, tmp_path):
    inputs = {"x": torch.randn(2, 2, 5, 8), "mask": torch.arange(5) >= torch.tensor([[0], [2]])}
    export = labkit.export_onnx(Causal(first).eval(), inputs, tmp_path / "model.onnx")
    assert export.check["y"].nrmse < 1e-5
    reduces = any(node.op_type.startswith("Reduce") for node in labkit.load_model(export).graph)
    assert reduces == (first == 0)


class CausalByAdding(nn.Module):
    def forward(self, x, mask):
        allowed = torch.ones(5, 5, dtype=torch.bool).tril() & mask.bool()[:, None, None]
        return F.scaled_dot_product_attention(x, x, x, torch.where(allowed, 0, -torch.inf))


@pytest.mark.parametrize("model", [Causal(0), CausalByAdding()], ids=["booleans", "infinities"])
def test_left_padding_is_right_though_the_example_has_none(model, tmp_path):
    inputs = {"x": torch.randn(2, 2, 5, 8), "mask": torch.ones(2, 5, dtype=torch.bool)}
    export = labkit.export_onnx(model.eval(), inputs, tmp_path / "model.onnx")
    inputs["mask"][1, :3] = False
    torch.testing.assert_close(torch.tensor(labkit.run_onnx(export, inputs)["y"]), model(**inputs))


class NativeLeak(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        return torch.tensor(np.where(x.numpy() > 0, x.numpy(), slope * x.numpy()))

    @staticmethod
    def symbolic(graph, x, slope):
        return graph.op("LeakyRelu", x, alpha_f=slope)


@pytest.mark.slow
def test_a_symbolic_is_preferred_to_an_imitation_of_numpy(tmp_path):
    model = type("Model", (nn.Module,), {"forward": lambda _, x: NativeLeak.apply(x, 0.2)})()
    export = labkit.export_onnx(
        model.eval(), {"x": torch.randn(8)}, tmp_path / "m.onnx", trace=True
    )
    assert [node.op_type for node in labkit.load_model(export).graph] == ["LeakyRelu"]
