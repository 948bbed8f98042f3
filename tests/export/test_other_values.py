"""Exports that torch gets right on a tidy example, and wrong on zeros, repeats or negatives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import labkit
from labkit.engine.export import from_torch, tracing

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*nested tensors")]
SEEN, UNSEEN = [6, 4, 2], ([3, 3, 5], [1, 1, 1], [0, 5, 1])
FIFTHS = (False, False, 5)  # Of avg_pool2d: ceil_mode, count_include_pad and the divisor.
ROWS, STEPS = torch.arange(3), torch.arange(7)


def added(x, n):
    table = torch.ones(7, 8, 4)
    table.index_add_(-2, n, x.transpose(0, 1), alpha=2)
    table.index_put_((n - 2, n), x[:, 0], accumulate=True)
    return table, torch.zeros(7, 7, 4).index_add(0, n, x), x.index_put((n % 2,), x[0], True)


def averaged(x, n):
    places, values, table = n[:, None].expand(3, 7), x[..., 0], torch.ones(8, 7)
    return (
        table.scatter_reduce(0, places, values, "mean", include_self=False),
        table.clone().scatter_reduce_(0, places, values, reduce="mean"),
    )


def from_the_end(x, n):
    return x[ROWS, n - 2], x[None][..., n - 2, None, n % 4 - 1], x[n % 3 - 1, :, n % 2]


def divided(x, n):
    return (n - 2) // 2, -7 // (n + 1), x // 0.3


def listed(x, n):
    return (
        torch.as_tensor([x.max(), x.min()]),
        x.new_tensor((n[0], 2)),
        torch.tensor([[n[1], 1.5], [x.sum(), x.shape[0]]]),
    )


def cancelling(x, n):
    x = x * (n % 2 == 0)[:, None, None]
    return (n - 2).any(), (n - 1).all(), torch.atan2(x.abs(), x), F.softplus(x, 2, 1)


def losses(x, n):
    loud, target = x * (n[0] - 7) ** 3, x.flip(1).sigmoid()
    return (
        F.binary_cross_entropy_with_logits(loud, target, reduction="none"),
        F.binary_cross_entropy_with_logits(loud, target, target[0], pos_weight=target[0, 0]),
        F.multilabel_soft_margin_loss(loud[0], target[0], target[0, 0], reduction="sum"),
    )


def integers(x, n):
    rounded = n.floor(), torch.ceil(n), n.round(), n.trunc(), torch.fmax(n, n.flip(0))
    return *rounded, n.isnan(), n.isinf(), n.isfinite(), x.masked_scatter(n[:, None, None] > 2, x)


def summed(x, n):
    image = x[None] * n[0]
    return F.avg_pool2d(image, 2, divisor_override=1), F.avg_pool2d(image, (3, 2), 2, 1, *FIFTHS)


def blocks(x, n):
    a, b = x[0, :4], x[1, :4]
    return (a.reshape(4, 2, 2) @ b.reshape(4, 2, 2)).reshape(4, 4) * n[0]


def inputs(numbers):
    x = torch.randn(3, 7, 4, generator=torch.manual_seed(sum(numbers)))
    return {"x": x, "n": torch.tensor(numbers)}


def model_of(function):
    return type("Model", (nn.Module,), {"forward": lambda _, x, n: function(x, n)})().eval()


def assert_follows(model, path, unseen=UNSEEN):
    labkit.export_onnx(model, inputs(SEEN), path, trace=True)
    for given in map(inputs, unseen):
        ours = labkit.run_onnx(path, given).values()
        for one, its in zip(ours, tree_leaves(torch.no_grad()(model)(**given)), strict=True):
            torch.testing.assert_close(torch.tensor(one), its)


BOTH = [averaged, cancelling, losses, integers, summed, blocks]


@pytest.mark.parametrize("function", [added, from_the_end, divided, listed, *BOTH])
def test_a_trace_follows_torch(function, tmp_path, monkeypatch):
    monkeypatch.setattr(from_torch, "ONLY_TRACES", True)
    assert_follows(model_of(function), tmp_path / "m.onnx")


def silent(x, n):
    """The example has no row of zeros, and the other inputs do."""
    x = x * (n % 2 == 0)[:, None, None]
    return (
        (x.abs() + 1e-8).log(),
        x / (1e-9 + x.norm(dim=-1, keepdim=True)),
        (x - 1e-10).sign(),
        (1 - (x == 0).float() * 0.999999).log(),
        (1 - (x == 0).float() / 1.000004).rsqrt(),
        (x == 0).float().index_put((ROWS,), x, accumulate=True),
        (x - 9 * (x == 0)).clamp(-8, -7).clamp(-6, 0).clamp(max=-1).relu() + x,
    )


@pytest.mark.oldest
@pytest.mark.parametrize("traces", [False, True])
def test_only_what_is_idle_for_any_input_is_dropped(traces, tmp_path, monkeypatch):
    monkeypatch.setattr(from_torch, "ONLY_TRACES", traces)
    assert_follows(model_of(silent), tmp_path / "m.onnx")
    idle = model_of(lambda x, n: (((x + 0) * 1 - 0) / 1)[n % 3])
    graph = labkit.load_model(labkit.export_onnx(idle, inputs(SEEN), tmp_path / "m.onnx")).graph
    assert not any(node.op_type == "Div" or graph.inputs[0] in node.inputs for node in graph[:-1])


@pytest.mark.oldest
@pytest.mark.parametrize("traces", [False, True])
@pytest.mark.parametrize("dynamic", [None, {"x": {0: "rows"}}])
def test_results_that_are_inputs_alike_or_constant_keep_their_names(
    traces, dynamic, tmp_path, monkeypatch
):
    monkeypatch.setattr(from_torch, "ONLY_TRACES", traces)
    model = model_of(lambda x, n: (n, x * 1, x.sin(), x.sin(), n, (y := x + 2), y, ROWS + 1))
    names, path = ["sin", "val_0", "add", "mul", "e", "f", "g", "h"], tmp_path / "m.onnx"
    labkit.export_onnx(model, inputs(SEEN), path, outputs=names, dynamic=dynamic)
    graph = labkit.load_model(path).graph
    assert [value.name for value in (*graph.inputs, *graph.outputs)] == ["x", "n", *names]
    assert str(graph.inputs[0].shape[0]) == ("rows" if dynamic else "3")


@pytest.mark.tensorrt
@pytest.mark.slow
def test_an_fp16_bundle_keeps_its_epsilons(check, this_board):
    def levels(_, x):
        return (x.abs() + 1e-8).log() @ torch.eye(4), x * (x.abs().sum(-1, True) + 1e-9) ** -1

    model, silence = type("Model", (nn.Module,), {"forward": levels})().eval(), torch.zeros(3, 4)
    result = check(model, torch.randn(3, 4), precision="fp16")
    assert result.bundle and len(result.kept_fp32) >= 5, repr(result)
    if this_board.gpu:
        for ours, its in zip(labkit.load(result.bundle)(silence), model(silence), strict=True):
            torch.testing.assert_close(ours.cpu(), its, rtol=2e-3, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("function", BOTH)
def test_an_export_follows_torch(function, tmp_path):
    assert_follows(model_of(function), tmp_path / "m.onnx")


class Encoding(nn.Module):
    """The lengths 3, 3, 5 are padded at the start, where torch skips nothing."""

    def __init__(self, nested, causal):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4), nested)
        nn.init.normal_(self.encoder.norm.bias)
        self.mask = STEPS[:, None] < STEPS if causal else None

    def forward(self, x, n):
        padding = n[:, None] <= STEPS
        if self.mask is None:
            padding = torch.where(n[0] == 3, padding.flip(1).int(), padding.int()).bool()
        return self.encoder(x, self.mask, padding)


@pytest.mark.slow
@pytest.mark.parametrize(("nested", "causal"), [(True, False), (False, False), (True, True)])
def test_an_encoders_padding_is_zero_where_torch_skips_it(nested, causal, tmp_path):
    assert_follows(Encoding(nested, causal).eval(), tmp_path / "m.onnx", UNSEEN[:2])


@pytest.mark.tensorrt
@pytest.mark.slow
def test_a_check_tries_a_trace_on_integers_that_repeat(check, monkeypatch):
    monkeypatch.setattr(from_torch, "ONLY_TRACES", True)
    monkeypatch.setattr(tracing, "IN_A_TRACE", {})
    model = model_of(lambda x, n: torch.zeros(7, 7, 4).index_add(0, n, x))
    result = check(model, tuple(inputs(SEEN).values()))
    assert not result.bundle and [found.code for found in result.findings] == ["export-mismatch"]
