"""Chains of reductions over short axes, on which the builder takes exponential time."""

import numpy as np
import pytest
import torch
from rewriting import assert_engine, assert_exact

import labkit
from labkit.check.search import bench, refusals
from labkit.graph.analysis import flatten
from labkit.graph.rules.reductions import REDUCTION_HANG

STEPS = {
    "ReduceSum": "Div",
    "ReduceMean": "Div",
    "ReduceMax": "Div",
    "ReduceL2": "Div",
    "ReduceLogSumExp": "Sub",
}
X = {"x0": np.random.default_rng(0).uniform(0.5, 2, (8, 4, 4)).astype(np.float32)}


def chain(graph_file, reduction, steps=20, axes=("rows", "columns"), side=4):
    nodes = (
        f"r{i} = {reduction}(x{i}, {axes[i % 2]})  x{i + 1} = {STEPS[reduction]}(x{i}, r{i})"
        for i in range(steps)
    )
    return graph_file(
        f"""g (float[8,{side},{side}] x0) => (float[8,{side},{side}] x{steps})
        <int64[1] rows = {{1}}, int64[1] columns = {{-1}}> {{ {" ".join(nodes)} }}"""
    )


@pytest.mark.parametrize("reduction", STEPS)
def test_the_rewrite_is_exact(graph_file, reduction):
    assert_exact(chain(graph_file, reduction), X)


@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_sinkhorn_steps_build(graph_file, precision):
    assert_engine(chain(graph_file, "ReduceSum", 40), X, precision=precision)


@pytest.mark.parametrize("harmless", [{"steps": 6}, {"axes": ("rows", "rows")}, {"side": 7}])
def test_what_builds_quickly_is_left_alone(graph_file, harmless):
    flatten(model := labkit.load_model(chain(graph_file, "ReduceSum", **harmless)))
    assert REDUCTION_HANG.nodes_in(model) == []


class Least(torch.nn.Module):
    def forward(self, x):
        for step in range(30):
            x = x - x.amin(1 + step % 2, keepdim=True) / 2
        return x


@pytest.mark.slow
@pytest.mark.tensorrt
def test_a_hang_that_no_rule_knows_gets_its_line(check, monkeypatch):
    monkeypatch.setattr(bench, "_LEAST_PATIENCE", 4)
    monkeypatch.setattr(refusals, "_SECONDS_FOR_A_PIECE", 4)
    result = check(Least(), torch.randn(8, 4, 4), precision="fp32", time_budget=0)
    if result.bundle:
        pytest.skip("this TensorRT builds it")
    (found,) = result.findings
    assert found.code == "tensorrt-crashed" and "x.amin(" in found.source
