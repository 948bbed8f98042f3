"""What a check finds may be padded or split, and that a padded call gives the model's answer."""

import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

import labkit
from labkit.base.records.bundle import FreeAxis
from labkit.check.problem.opening import open_model
from labkit.check.problem.workdir import Workdir
from labkit.check.search.padding import free_axes
from labkit.check.search.preparing import choose
from labkit.engine.runtime.padding import Padding

RANGE = "batch=1/2/8,tokens=2/6/32"
MASKED_MEAN = """m = Cast<to=1>(mask)
    e = Einsum<equation="btd,bt->bd">(x, m)
    n = ReduceSum(m, one)
    y = Div(e, n)"""


@pytest.fixture
def problem_of(graph_file, one_worker, this_board):
    workdir = Workdir(one_worker, this_board)

    def make(body, inputs=None):
        takes = "float[batch,tokens,4] x" + (", int64[batch,tokens] mask" if "mask" in body else "")
        text = f"g ({takes}) => (float[] y) {{ {body} }}"
        axes = {
            "zero": np.array([0]),
            "one": np.array([1]),
            "first": np.array(0),
            "next": np.array(1),
        }
        graph = graph_file(text, **{name: a for name, a in axes.items() if name in body})
        return open_model(graph, inputs, RANGE, workdir)

    yield make
    workdir.close()


@pytest.mark.parametrize(
    ("body", "padded", "splits"),
    [
        ("y = Relu(x)", [0, 1], True),
        ("y = Softmax<axis=1>(x)", [0], True),
        ("y = CumSum(x, next)", [0, 1], True),
        ("y = CumSum(x, first)", [0, 1], False),  # Later rows depend on earlier ones.
        ("p = ReduceMax(x, zero)\n y = Sub(x, p)", [1], False),  # Repeated rows would not show it.
        ("p = ReduceMin(x)\n y = Sub(x, p)", [], False),
        ("y = Flatten<axis=2>(x)", [], False),
        (MASKED_MEAN, [0, 1], True),
    ],
)
def test_only_an_axis_that_changes_nothing_is_free(problem_of, body, padded, splits):
    axes = list(free_axes(problem_of(body)))
    assert [axis.inputs["x"] for axis in axes] == padded
    assert any(axis.splits for axis in axes) == splits
    assert [axis.fills for axis in axes if axis.fills] == ([{"mask": 0}] if "mask" in body else [])


def test_a_table_that_an_input_indexes_is_not_padded(graph_file, one_worker, this_board):
    """Padding would move the row that -2 stands for, and hide an index past the end."""
    graph = graph_file("g (float[n,4] x, int64[2] i) => (float[2,4] y) { y = Gather(x, i) }")
    inputs = {"x": np.eye(4, dtype=np.float32), "i": np.zeros(2, np.int64)}
    with closing(Workdir(one_worker, this_board)) as workdir:
        assert not list(free_axes(open_model(graph, inputs, "n=1/4/8", workdir)))


def test_an_example_of_zeros_does_not_pass_for_proof(problem_of):
    zeros = {"x": np.zeros((2, 6, 4), np.float32)}
    axes = free_axes(problem_of("y = ReduceMax(x, one)", zeros))
    assert [axis.inputs["x"] for axis in axes] == [0]


def test_shapes_follow_the_samples_and_the_cost(problem_of):
    samples = [{"x": np.ones((8, tokens, 4), np.float32) / tokens} for tokens in (11, 12, 10)]
    problem = problem_of("y = Relu(x)", samples)
    axes = list(free_axes(problem))
    by_size = [shapes["x"] for shapes in choose(problem, axes, lambda s: np.prod(s["x"]))]
    assert by_size[:2] == [(8, 32, 4), (2, 6, 4)] and (8, 12, 4) in by_size and len(by_size) <= 8
    assert len(choose(problem, axes, lambda _: 1.0)) == 2


@pytest.mark.parametrize("rows", [2, 3, 8, 9, 21])
@pytest.mark.parametrize("tokens", [2, 7, 16])
def test_a_call_runs_only_shapes_that_are_ready(rows, tokens):
    axes = [
        FreeAxis({"x": 0, "mask": 0}, {"mean": [0], "pairs": [0]}, splits=True),
        FreeAxis({"x": 1, "mask": 1}, {"pairs": [1, 2]}, {"mask": 0}),
    ]
    ranges = dict.fromkeys(("x", "mask"), ([2, 2], [4, 8], [8, 16]))
    ready, ran = [dict.fromkeys(ranges, shape) for shape in ([8, 16], [4, 8])], set()

    def model(given):
        x, mask = given["x"], given["mask"]
        ran.add(tuple(x.shape))
        return {"mean": (x * mask).sum(1) / mask.sum(1), "pairs": x[:, None] * x[..., None]}

    given = {"x": torch.randn(rows, tokens), "mask": torch.ones(rows, tokens)}
    actual = Padding(axes, ranges, ready, torch.device("cpu"))(model, given)
    assert ran <= {(8, 16), (4, 8)} and ((8, 16) in ran) == (rows > 4 or tokens > 8)
    torch.testing.assert_close(actual, model(given))
    assert actual["pairs"].is_contiguous()


@pytest.mark.parametrize("shapes", [((3, 17), (3, 17)), ((3, 5), (3, 6)), ((1, 4), (1, 4))])
def test_a_call_that_no_shape_holds_goes_on_as_it_is(shapes):
    axes = [FreeAxis({"x": axis, "mask": axis}) for axis in (0, 1)]
    ranges = dict.fromkeys(("x", "mask"), ([2, 2], [4, 8], [8, 16]))
    padding = Padding(axes, ranges, [dict.fromkeys(ranges, (8, 16))], torch.device("cpu"))
    given = dict(zip(ranges, map(torch.ones, shapes), strict=True))
    assert tuple(x.shape for x in padding(dict, given).values()) == shapes


@pytest.mark.gpu
def test_a_picture_size_that_recurs_is_prepared_on_another_thread(check):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1))
    shapes = "batch=1/2/4,height=8/16/32,width=8/16/32"
    result = check(model.eval(), torch.randn(2, 3, 16, 16), precision="fp16", shapes=shapes)
    loaded = labkit.load(result.bundle)
    assert [axis["splits"] for axis in loaded.manifest.padding] == [True]
    shapes, deadline = loaded.program.parts[0].shapes, time.monotonic() + 30
    assert {"input": (4, 3, 16, 16)} in shapes and loaded.manifest.static
    while {"input": (2, 3, 9, 21)} not in shapes and time.monotonic() < deadline:
        for x in (torch.randn(2, 3, 9, 21), torch.randn(7, 3, 16, 16)):
            assert labkit.compare(loaded(x), model(x), "fp16")
    assert {"input": (2, 3, 9, 21)} in shapes
    assert any(thread.name.startswith("labkit-shapes") for thread in threading.enumerate())
    assert labkit.compare(loaded(x := torch.randn(2, 3, 9, 21)), model(x), "fp16")
