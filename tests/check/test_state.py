"""A model's state becomes inputs and outputs of its graph, which the bundle carries."""

import copy
from collections import deque

import numpy as np
import pytest
import torch
from checking import as_if_from_another_gpu, found
from torch import nn

import labkit
from labkit.base.records.bundle import STATE, read_manifest, read_state
from labkit.engine.runtime.state import State
from labkit.engine.runtime.structure import bind, deliver
from labkit.errors import UsageError

pytestmark = [pytest.mark.tensorrt, pytest.mark.slow]


class Model(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.mix = function, nn.Linear(8, 8)
        self.register_buffer("mean", torch.zeros(8))
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


class OnTheCpu:
    """A bundle's graph with real fp16 rounding, fed with its own state."""

    def __init__(self, bundle):
        from onnx.reference import ReferenceEvaluator

        self.graph = ReferenceEvaluator(str(bundle / "model.onnx"))
        self.call, self.state = read_manifest(bundle).call, read_state(bundle)

    def __call__(self, *given):
        arguments, tensors = bind(self.call, given, {})
        feeds = {name: x.numpy() for name, x in tensors.items()} | self.state
        outputs = dict(zip(self.graph.output_names, self.graph.run(None, feeds), strict=True))
        self.state = {name: outputs[new] for name, new in self.call["state"].items()}
        outputs = {name: torch.tensor(array) for name, array in outputs.items()}
        return deliver(self.call, arguments, tensors, outputs)


class Causal(nn.Conv1d):
    def __init__(self):
        super().__init__(2, 2, 3)
        self.past = torch.zeros(1, 2, 2)

    def forward(self, x):
        x = torch.cat([self.past, x], -1)
        self.past = x[..., -2:]
        return super().forward(x)


def layers(self, x):
    y, self.hidden = self.lstm(self.causal(x), self.hidden)
    self.frames.append(y)
    self.shown = y.softmax(-1)
    return y + self.frames[0]


def slow_mean(self, x):
    self.mean.mul_(0.9999).add_(0.0001 * self.mix(x).mean((0, 1)))
    return x - 100 * self.mean


def difference(self, x):
    before = x if self.last is None else self.last
    self.last = x
    self.total = self.mix(x - before) + (0 if self.total is None else self.total / 2)
    return self.total


def another_first_call(self, x):
    y = self.mix(x) if self.last is None else x + self.last
    self.last = x / 2
    return y


def ring(self, x):
    self.rows[self.position % 4] = self.mix(x)
    self.position += 1
    return self.rows.sum(0)


def attend(self, x):
    self.rows.index_copy_(0, self.position, self.mix(x)[None])
    filled = torch.arange(len(self.rows)) <= self.position
    self.position += 1
    scores = (self.rows * x).sum(-1, keepdim=True).masked_fill(~filled[:, None, None, None], -1e4)
    return (scores.softmax(0) * self.rows).sum(0)


def average(self, x):
    self.mean += x.mean((0, 1)).abs() * 100
    self.count += 1
    return self.mix(self.mean / self.count)


FRAMES = deque([torch.zeros(1, 2, 8)] * 3, maxlen=3)
CARRIED = {
    "layers": (
        lambda: Model(
            layers,
            causal=Causal(),
            lstm=nn.LSTM(8, 8, batch_first=True),
            hidden=None,
            frames=FRAMES.copy(),
        ),
        {"causal.past", "hidden.0", "hidden.1", "frames.1", "frames.2"},
    ),
    "slow mean": (lambda: Model(slow_mean), {"mean"}),
    "difference": (lambda: Model(difference, last=None, total=None), {"last", "total", "started"}),
    "first call": (lambda: Model(another_first_call, last=None), {"last", "started"}),
    "ring": (lambda: Model(ring, rows=torch.zeros(4, 1, 2, 8), position=0), {"rows", "position"}),
    "cache": (
        lambda: Model(attend, rows=torch.zeros(40, 1, 2, 8), position=torch.tensor([0])),
        {"rows", "position"},
    ),
    "average": (lambda: Model(average, count=0), {"mean", "count"}),
}


@pytest.mark.parametrize("case", CARRIED)
def test_the_graph_follows_the_model_over_a_long_sequence(check, case):
    make, names = CARRIED[case]
    model = make()
    result = check(model, torch.randn(1, 2, 8), precision="fp16")
    assert not found(result) and not model.mean.any()
    shipped = OnTheCpu(result.bundle)
    assert shipped.state.keys() == {STATE + name for name in names}
    assert not any(array.any() for array in shipped.state.values())
    if case == "difference":  # Only the first frame is selected, and the layer runs once.
        assert [node.op_type for node in shipped.graph.rt_nodes_].count("MatMul") == 1
    with torch.no_grad():
        inputs = torch.randn({"slow mean": 1000, "average": 1000}.get(case, 40), 1, 2, 8) + 1
        got, want = (torch.stack(list(map(each, inputs))) for each in (shipped, model))
    for part in (slice(1), slice(-10, None)):
        labkit.compare(got[part], want[part], "fp16").require()


def test_drift_through_a_product_is_seen_and_cured(check):
    def turn(self, x):
        self.mean = self.mix(self.mean) + x / 100
        return self.mean * 2

    model = Model(turn, mix=nn.Linear(8, 8, bias=False))
    angle = torch.tensor([[0, -0.7], [0.7, 0]])
    model.mix.weight.data, model.mean = torch.block_diag(*[angle.matrix_exp()] * 4), torch.ones(8)
    result = check(model, torch.rand(8), precision="fp16")
    assert [row["move"] for row in result.moves].count("keep the recurrence in fp32") == 1
    assert any("200 calls" in row["name"] and not row["problem"] for row in result.comparisons)


def test_inputs_are_written_back(check):
    def step(self, x):
        x["hidden"] = x["hidden"] + self.mix(x["frame"].relu_())
        return x["hidden"] * 2

    model, example = Model(step), {"frame": torch.randn(8), "hidden": torch.zeros(8)}
    shipped = OnTheCpu(check(model, {"x": example}).bundle)
    assert not example["hidden"].any() and example["frame"].min() < 0
    ours, theirs = copy.deepcopy(example), copy.deepcopy(example)
    for _ in range(2):
        assert labkit.compare(shipped(ours), model(theirs)) and labkit.compare(ours, theirs)


def test_state_that_calls_have_left_is_stored_only_on_request(check):
    model, x = Model(difference, last=None, total=None), torch.randn(1, 2, 8)
    model(x)
    with pytest.raises(UsageError, match="'self.last'.* is not blank.*keep.samples"):
        check(model, x)
    state = read_state(check(model, x, keep_samples=True).bundle)
    assert np.array_equal(state[f"{STATE}last"], x)


def growing(self, x):
    self.last = x if self.last is None else torch.cat([self.last, x])
    return self.last.mean(0)


def branching(self, x):
    self.count += 1
    return x * (2 if self.count > 500 else 1)


@pytest.mark.parametrize(
    ("function", "reason"), [(growing, "shape of self.last changes"), (branching, "as an input")]
)
def test_what_cannot_be_carried_is_a_finding(check, function, reason):
    result = check(Model(function, last=None, count=0), torch.randn(2, 8))
    assert found(result) == [("hidden-state", None)] and reason in result.findings[0].message
    assert result.bundle is None


def test_a_copy_has_its_own_state_and_reset_restores_the_first():
    state = State({"a": torch.zeros(2), "n": torch.tensor(0)}, {"a": "new a", "n": "new n"})
    state.take({"new a": torch.ones(2), "new n": torch.tensor(1)})
    twin = state.copy()
    state.reset()
    assert [x.tolist() for x in twin.tensors.values()] == [[1, 1], 1]
    assert [x.tolist() for x in state.tensors.values()] == [[0, 0], 0]


@pytest.mark.gpu
@pytest.mark.parametrize("rebuilt", [False, True])
def test_two_streams_share_an_engine_and_follow_torch(check, rebuilt):
    model, inputs = CARRIED["layers"][0](), torch.randn(20, 1, 2, 8)
    bundle = check(model, inputs[0], precision="fp16").bundle
    if rebuilt:
        as_if_from_another_gpu(bundle)
    first = labkit.load(bundle)
    assert (first.folder != bundle) == rebuilt
    second = copy.deepcopy(first)
    with torch.no_grad():
        expected = torch.stack(list(map(model, inputs)))
    for _ in range(2):
        got = torch.stack([[first(x), second(-x)][0] for x in inputs.cuda()])
        labkit.compare(got, expected, "fp16").require()
        first.reset()
