"""TopK past TensorRT's limit, against ONNX Runtime and torch. Indices have to be equal."""

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from rewriting import assert_engine, rewritten, run_as_written

from labkit.graph.model_file import rewrite_file
from labkit.graph.precision.convert import convert_to_fp16

SORT = """g (float[n] x) => (float[n] y, int64[n] i)
    { k = Shape(x) v, i = TopK(x, k) y = Neg(v) }"""


def random_case(graph_file, seed):
    rng = np.random.default_rng(seed)
    name, shape = ("float", "int32", "float", "int64")[seed % 4], rng.integers(1, 4, 1 + seed % 3)
    axis, largest = rng.integers(-len(shape), len(shape)), rng.integers(2)
    shape[axis] = rng.integers(3841, 6000)
    if name == "float":
        pool = np.float32(rng.normal(size=2000) * 30)
    else:
        limits = np.iinfo(name)
        pool = rng.integers(limits.min, limits.max, 2000, name) >> rng.integers(0, 30, 2000, name)
        pool[:2] = limits.min, limits.max
    kept = shape.copy()
    kept[axis] = rng.integers(3841, shape[axis] + 1)
    text = f"""g ({name}{shape.tolist()} x) => ({name}{kept.tolist()} y, int64{kept.tolist()} i)
        {{ y, i = TopK<axis={axis}, largest={largest}>(x, k) }}"""
    return graph_file(text, k=kept[[axis]]), {"x": rng.choice(pool, shape)}  # With many ties.


@pytest.mark.parametrize("seed", range(12))
def test_it_is_topk(graph_file, seed):
    path, inputs = random_case(graph_file, seed)
    np.testing.assert_equal(run_as_written(rewritten(path), inputs), run_as_written(path, inputs))


def awkward_floats():
    """Each power of two with its neighbours, both zeros, the infinities, NaN, and random bits."""
    powers = np.arange(1, 255, dtype=np.int32)[:, None] << 23
    bits = np.append(powers + np.int32([-2, -1, 0, 1]), np.int32([0, 1, 2, 0x7F7FFFFF, 0x7F800000]))
    rng = np.random.default_rng(0)
    x = np.append(bits, rng.integers(0, 0x7F800000, 3000, np.int32)).view(np.float32)
    return rng.permutation(np.concatenate([x, -x, np.float32([np.nan] * 2)]))


def test_every_float_finds_its_place(graph_file):
    x = awkward_floats()
    found = run_as_written(rewritten(graph_file(SORT)), {"x": x})["i"]
    np.testing.assert_equal(found, torch.tensor(x).argsort(descending=True, stable=True).numpy())


def test_an_fp16_graph_sorts_by_the_unrounded_values(graph_file):
    x, path = awkward_floats(), rewritten(graph_file(SORT))
    rewrite_file(path, half := path.with_name("half.onnx"), convert_to_fp16)
    with np.errstate(all="ignore"):  # Unlike ONNX Runtime, this evaluator does round.
        found = ReferenceEvaluator(str(half)).run(["i"], {"x": x})[0]
    np.testing.assert_equal(found, run_as_written(path, {"x": x})["i"])


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("seed", range(6))
def test_it_is_topk_in_an_engine(graph_file, seed):
    assert_engine(*random_case(graph_file, seed))


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_engine_sorts_any_length_by_the_unrounded_values(graph_file, precision):
    x = np.random.default_rng(0).random(25200, np.float32)
    profile = {"x": ((1,), (25200,), (100_000,))}
    assert_engine(graph_file(SORT), {"x": x}, precision=precision, profiles=profile)


class Ranking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def forward(self, x):
        return self.linear(x).flatten().sort(descending=True)


@pytest.mark.slow
@pytest.mark.tensorrt
def test_a_sort_from_torch_is_repaired(check):
    result = check(Ranking(), torch.randn(25200, 8), precision="fp16")
    assert [finding.code for finding in result.findings] == ["topk-too-large"]
    assert result.status == "repaired", result.verdict
