"""What lets a check with a GPU go straight to its engine. Here a copy on the CPU is the twin."""

import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from labkit.base.records.check import Finding
from labkit.base.worker import Worker
from labkit.check.problem.opening import open_model
from labkit.check.problem.reference import Judged, Sample
from labkit.check.problem.torch_model import TorchModel, _copy_of
from labkit.check.problem.workdir import Workdir
from labkit.check.search.bench import Bench
from labkit.check.search.graph_moves import keep_refused_wide
from labkit.check.search.history import ENGINE, Asked, Compared, History
from labkit.check.search.loop import Case
from labkit.check.search.number_moves import accept_like_torch
from labkit.check.search.unseen import close_call, unseen_sample
from labkit.engine.inquiry import ask
from labkit.graph.recipe import Recipe

FP16 = Recipe("fp16")


class Cancels(torch.nn.Module):
    """fp16 holds `x + offset` only roughly, so its error grows with the offset."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return (x + self.offset) - self.offset


def bench_of(model, inputs):
    problem = open_model(model, inputs, None, Workdir())
    return Bench(replace(problem, samples=[Sample(problem.feeds, problem.reference)]), 60)


def off_by(bench, error):
    (sample,) = bench.samples
    outputs = {name: array * (1 + error) for name, array in sample.reference.outputs.items()}
    return Compared(FP16, ENGINE, [Judged(sample, sample.reference.judge(outputs, "fp16"))])


@pytest.mark.parametrize(("offset", "limit"), [(1, None), (48, 0.0135), (3000, 0.03)])
def test_the_tolerance_follows_torchs_half_up_to_a_cap(offset, limit):
    torch.manual_seed(0)
    bench = bench_of(Cancels(offset).eval(), torch.randn(64, 64))
    bench.problem.torch._twins = [_copy_of(bench.problem.torch)]
    steps = list(accept_like_torch(SimpleNamespace(bench=bench, recipe=FP16), off_by(bench, 0.1)))
    assert [step.recipe.tolerance.nrmse for step in steps] == (
        [pytest.approx(limit, rel=0.1)] if limit else []
    )


def test_a_model_that_cannot_be_pickled_is_still_copied():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4)).eval()
    model, feeds = TorchModel(layer, torch.ones(2, 4)), {"input": np.ones((2, 4), np.float32)}
    twin = _copy_of(model)
    assert twin.watch.model is twin.model is not layer
    assert np.array_equal(twin.answer(feeds), model.answer(feeds))


def test_a_close_call_is_tried_on_new_values_with_the_same_mask(graph_file):
    text = "g (float[1,3,16] x, float[1,1,16] mask) => (float[1,3,16] y) { y = Mul(x, mask) }"
    feeds = {"x": torch.rand(1, 3, 16).numpy(), "mask": np.float32([[[1] * 9 + [0] * 7]])}
    bench = bench_of(graph_file(text), feeds)
    assert close_call(History(FP16, (off_by(bench, 0.008),))) is not None
    assert close_call(History(FP16, (off_by(bench, 0.005),))) is None
    unseen = unseen_sample(bench, 0)
    assert np.array_equal(unseen.feeds["mask"], feeds["mask"])
    assert not np.isclose(unseen.feeds["x"], feeds["x"]).any()
    assert np.array_equal(unseen.reference.outputs["y"], unseen.feeds["x"] * feeds["mask"])


def test_no_trial_is_begun_that_would_overrun_and_a_hang_is_cut_short(graph_file, monkeypatch):
    bench = bench_of(graph_file("g (float[2] x) => (float[2] y) { y = Neg(x) }"), None)
    now, worker = [0.0], bench.workdir.worker
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    usual = worker.timeout
    with bench.clock():
        for late in (False, True):  # Of 60 s, 35 are left, and then 10.
            with bench.trial():
                now[0] += 25
            assert bench.is_late() == late
        with bench.trial():
            assert worker.timeout == 125
    assert worker.timeout == usual


@pytest.mark.tensorrt
def test_a_rewrite_on_which_the_builder_hangs_runs_outside(check, graph_file, monkeypatch):
    """The worker is given a call that outlasts its patience whenever the rewrite is inside."""
    call = Worker.call

    def hanging(worker, function, *arguments, **options):
        if function is ask and b"make_v/" in arguments[0].read_bytes():
            return call(worker, time.sleep, 60, timeout=0.1)
        return call(worker, function, *arguments, **options)

    monkeypatch.setattr(Worker, "call", hanging)
    text = """g (float[1,2,3] x) => (float[1,4,4,2] y) { r = Relu(x)
        size = Constant <value_ints = [1, 1, 4, 4]> ()  v = AffineGrid(r, size)  y = Neg(v) }"""
    result = check(graph_file(text))
    assert result.status == "hybrid"
    assert [row["move"] for row in result.moves] == ["rewrite", "go outside"]


def test_a_refused_cast_of_the_conversions_takes_its_neighbours_outside(graph_file):
    """As in MobileViTv2, whose norm does not build beside a cast, in either precision."""
    text = "g (float[2,4] x) => (float[2,4] y) { a = Relu(x)  b = Sin(a)  y = Neg(b) }"
    bench, recipe = bench_of(graph_file(text), None), Recipe("fp16").plus("fp32", ["make_b"])
    (cast,) = bench.lowered(recipe).graph.node("make_b").predecessors()
    asked = Asked(recipe, None, [Finding("build-failed", cast.name, "", "")])
    steps = keep_refused_wide(Case(bench, History(recipe), None, None), asked)
    step = next(step for step in steps if step.recipe != recipe)
    assert cast.op_type == "Cast" and step.recipe.outside >= {"make_a", "make_b"}
