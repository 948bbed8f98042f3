"""export_onnx refuses what would differ from the model, and leaves the model as it was."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import labkit
from labkit.errors import ExportError


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.lock = function, threading.Lock()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("peak", torch.tensor(50.0))
        self.count, self.history, self.memo, self.last = 0, [], {}, None
        self.helper = SimpleNamespace(steps=np.zeros(1))
        self.eval()

    def forward(self, x):
        return self.function(self, x)

    def state(self):
        tensors = self.weight.tolist(), self.mean.tolist(), self.peak.tolist()
        return repr((tensors, self.count, self.history, self.memo, self.last, self.helper))


def slow_mean(self, x):
    self.mean.lerp_(x.mean(0), 1e-7)
    return x - self.mean


def running_peak(self, x):
    self.peak = torch.maximum(self.peak, x.max())
    return x / self.peak


def decaying_weight(self, x):
    self.weight.data.mul_(0.5)
    return x * self.weight


def warming_up(self, x):
    self.count += 1
    return x * (1 if self.count < 100 else 2)


def listing(self, x):
    self.history.append(x)
    return torch.stack(self.history).mean(0)


def first_frame(self, x):
    self.last = x if self.last is None else self.last
    return x - self.last / 2


def stepping(self, x):
    self.helper.steps += 1
    return x * 2


def table(self, x):
    if "table" not in self.memo:
        self.memo["table"] = torch.arange(4.0).cos()
    return x * self.memo["table"]


def growing_mask(self, x):
    if self.last is None or self.last.shape[0] < x.shape[0]:
        self.last = torch.ones(x.shape[0], 4).tril()
    return x * self.last[: x.shape[0]]


def remembering(self, x):
    self.last = x.softmax(-1)
    return self.last + 1


@pytest.fixture
def export(tmp_path):
    def run(model, x, **options):
        return labkit.export_onnx(model, {"x": x}, tmp_path / "model.onnx", **options)

    return run


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (slow_mean, "mean"),
        (running_peak, "peak"),
        (decaying_weight, "weight"),
        (warming_up, "count"),
        (listing, "history"),
        (first_frame, "last"),
        (stepping, "helper.steps"),
    ],
)
def test_state_is_named_and_put_back(export, function, name):
    model = Model(function)
    before = model.state()
    with pytest.raises(ExportError, match=f"'self.{name}"):
        export(model, torch.rand(2, 4))
    assert model.state() == before


def test_state_in_a_closure_is_refused(export):
    steps = iter(range(1, 100))
    with pytest.raises(ExportError, match="has state"):
        export(Model(lambda _, x: x * next(steps)), torch.rand(2, 4))


@pytest.mark.parametrize("function", [table, growing_mask, remembering])
def test_what_no_result_depends_on_is_no_state(export, function):
    model, x = Model(function), torch.rand(5, 4)
    before = model.state()
    done = export(model, torch.rand(2, 4), dynamic={"x": {0: "rows"}})
    assert model.state() == before
    assert labkit.compare(labkit.run_onnx(done, {"x": x}), model(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_model_that_cannot_be_copied_is_exported(export):
    model, features = Model(lambda self, x: self.mix(x) + features["mix"]), {}
    model.mix = nn.utils.weight_norm(nn.Linear(4, 4)).eval()
    model.mix.register_forward_hook(lambda _, __, y: features.update(mix=y))
    assert export(model, torch.rand(2, 4)).check["y"].nrmse < 1e-6


def through_a_copy(x):
    total = torch.zeros(1)
    total[0] = x.sum()
    return total[0] > 0


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: torch.equal(x.abs(), x),
        lambda x: torch.ones(2, 4).allclose(other=x),
        lambda x: np.asarray(x).max() > 1,
        lambda x: x.data.max() > 1,
        lambda x: 7 in x,
        lambda x: len(x[x > 1]) > 0,
        lambda x: (x > 1).nonzero().numel() > 0,
        lambda x: sum(1 for _ in (x > 1).nonzero()),
        lambda x: dict.fromkeys("01234567")[f"{x.argmax()}"],
        through_a_copy,
    ],
)
def test_a_trace_takes_no_branch_on_a_value(export, condition):
    with pytest.raises(ExportError, match="reads a tensor's value"):
        export(Model(lambda _, x: x * 2 if condition(x) else x + 1), torch.rand(2, 4), trace=True)


@pytest.mark.parametrize(
    "condition",
    [
        lambda rows, columns: rows > 3000,
        lambda rows, columns: rows == 1,
        lambda rows, columns: (rows + columns) % 11 == 3,
        lambda rows, columns: rows == columns,
    ],
)
def test_a_branch_on_a_dynamic_size_is_refused(export, condition):
    model = Model(lambda _, x: x * 2 if condition(*x.shape) else x + 1)
    with pytest.raises(ExportError, match="assumed another size"):
        export(model, torch.rand(4, 4), dynamic={"x": {0: "rows", 1: "columns"}})


def test_a_trace_takes_no_branch_on_a_size(export):
    def traced_only(_, x):
        assert torch.jit.is_tracing() or type(x.shape[0]) is int
        return x * 2 if x.shape[0] > 300 else x + 1

    with pytest.raises(ExportError, match="assumed another size"):
        export(Model(traced_only), torch.rand(4, 4), dynamic={"x": {0: "rows"}}, trace=True)


def test_what_the_model_needs_of_a_size_is_no_branch(export):
    model, x = Model(lambda _, x: x.reshape(-1, 3, 4).sum(1)), torch.rand(12, 4)
    done = export(model, torch.rand(6, 4), dynamic={"x": {0: "rows"}})
    assert labkit.compare(labkit.run_onnx(done, {"x": x}), model(x))
