"""Scatters that reduce, against ONNX Runtime and torch, on random shapes and indices."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from rewriting import assert_engine, assert_exact, assert_same, rewritten, run_as_written

import labkit
from labkit.errors import RewriteError

REDUCTIONS = ("add", "mul", "max", "min")
TYPES = {"float": np.float32, "int32": np.int32, "int64": np.int64}


def scatter(graph_file, call, x, at, more, *, fixed=False, dynamic=False, before=""):
    """A graph that ends in `call`, and its inputs. If `fixed`, the indices are a weight."""
    inputs = {"x": x, "more": more} | ({} if fixed else {"at": at})

    def declared(name, array):
        sizes = [f"{name}{i}" if dynamic and i == 0 else n for i, n in enumerate(array.shape)]
        return f"{array.dtype.name.replace('float32', 'float')}{sizes} {name}".replace("'", "")

    given = ", ".join(declared(*pair) for pair in inputs.items())
    text = f"g ({given}) => ({declared('y', x)}) {{ {before} y = {call} }}"
    return graph_file(text, **({"at": at} if fixed else {})), inputs


def with_expected(path, inputs):
    """On one thread: on several, ONNX Runtime's ScatterND loses updates that share a target."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return path, inputs, {"y": session.run(None, inputs)[0]}


def random_case(graph_file, seed):
    rng = np.random.default_rng(seed)
    reduction, dtype = REDUCTIONS[seed % 4], rng.choice([np.float32, *TYPES.values()])
    shape, many = rng.integers(1, 6, rng.integers(1, 4)), int(rng.choice([1, 7, 40, 700]))
    options = {"fixed": rng.random() < 0.4, "dynamic": rng.random() < 0.4}
    if seed % 3 == 0:
        depth, lead = rng.integers(1, len(shape) + 1), [many, 2][: rng.integers(1, 3)]
        at = rng.integers(-shape[:depth], shape[:depth], (*lead, depth))
        sizes, call = [*lead, *shape[depth:]], f'ScatterND<reduction="{reduction}">(x, at, more)'
    else:
        axis, sizes = rng.integers(-len(shape), len(shape)), rng.integers(1, shape + 1)
        sizes[axis], expanded = many, seed % 3 == 1
        own = np.where(expanded & (rng.random(len(shape)) < 0.7), 1, sizes)
        at = rng.integers(-shape[axis], shape[axis], own)
        options["before"] = "all = Shape(more) wide = Expand(at, all)" * expanded
        index = "wide" if expanded else "at"
        call = f'ScatterElements<axis={axis}, reduction="{reduction}">(x, {index}, more)'
    x, more = (rng.normal(size=size) * 9 for size in (shape, sizes))
    if reduction == "mul":
        more = np.sign(more) * (1 + rng.random(more.shape) / 300)
    x, more = x.astype(dtype), more.astype(dtype)
    return with_expected(*scatter(graph_file, call, x, at, more, **options))


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(s, marks=pytest.mark.slow) for s in range(24, 150))]
)
def test_it_is_the_scatter(graph_file, seed):
    assert_exact(*random_case(graph_file, seed))


def messages(graph_file, nodes, edges, reduction="add", **options):
    """A graph network's step in which one node has a third of all edges."""
    rng = np.random.default_rng(edges)
    at = rng.integers(0, nodes, (edges, 1)) * (rng.random((edges, 1)) < 0.67)
    x, more = (rng.uniform(-1, 1, (n, 8)).astype(np.float32) for n in (nodes, edges))
    call = f'ScatterND<reduction="{reduction}">(x, at, more)'
    return with_expected(*scatter(graph_file, call, x, at, more, **options))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("nodes", "edges"), [(3, 0), (1, 4096), (90_000, 30_000)])
def test_any_number_of_edges_may_meet_in_one_node(graph_file, nodes, edges, dynamic):
    assert_exact(*messages(graph_file, nodes, edges, dynamic=dynamic))


def test_infinities_stay_with_their_target(graph_file):
    path, inputs, _ = messages(graph_file, 50, 2000)
    inputs["more"][:3, 0] = np.inf, -np.inf, np.nan
    got, want = run_as_written(rewritten(path), inputs), with_expected(path, inputs)[2]
    np.testing.assert_allclose(got["y"], want["y"], atol=1e-3)


@pytest.mark.parametrize("dtype", TYPES.values())
def test_a_mean_counts_the_data_once_and_rounds_integers_down(graph_file, dtype):
    x, more = np.array([1, -2, 3], dtype), np.array([-4, 5, -7], dtype)
    call = 'ScatterElements<reduction="mean">(x, at, more)'
    path, inputs = scatter(graph_file, call, x, np.int64([0, 1, 0]), more)
    expected = np.float32([-10 / 3, 1.5, 3]) if dtype == np.float32 else np.array([-4, 1, 3], dtype)
    assert_exact(path, inputs, {"y": expected})


def test_too_many_indices_are_declined(graph_file):
    path = graph_file(
        """g (float[9,64] x, int64[99999,64] at, float[99999,64] more) => (float[9,64] y)
        { y = ScatterElements<reduction="add">(x, at, more) }"""
    )
    with pytest.raises(RewriteError, match="would need a sort"):
        rewritten(path)


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("seed", range(24))
def test_it_is_the_scatter_in_an_engine(graph_file, seed):
    path, inputs, expected = random_case(graph_file, seed)
    assert_engine(
        path, inputs, expected, profiles={name: array.shape for name, array in inputs.items()}
    )


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("reduction", ["add", "max"])
def test_an_engine_takes_graphs_of_any_size(graph_file, reduction, precision):
    path, inputs, expected = messages(graph_file, 2708, 10556, reduction, dynamic=True)
    most = {"x": 50_000, "at": 500_000, "more": 500_000}
    profile = {n: ((1, a.shape[1]), a.shape, (most[n], a.shape[1])) for n, a in inputs.items()}
    assert_engine(path, inputs, expected, precision=precision, profiles=profile)


class Network(torch.nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.linear = how, torch.nn.Linear(16, 16)

    def forward(self, x, edges):
        sent, zeros = self.linear(x)[edges[0]], torch.zeros_like(x)
        if self.how == "index_add":
            return zeros.index_add(0, edges[1], sent)
        index = edges[1].view(-1, 1).expand_as(sent)
        if self.how == "scatter_add":
            return zeros.scatter_add(0, index, sent)
        return zeros.scatter_reduce(0, index, sent, self.how)


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("how", ["index_add", "scatter_add", "amax"])
def test_a_graph_network_from_torch_is_repaired(check, how):
    inputs = torch.randn(2708, 16), torch.randint(2708, (2, 10556))
    result = check(Network(how), inputs, precision="fp16")
    assert [finding.code for finding in result.findings] == ["scatter-reduction"]
    assert result.status == "repaired", result.verdict


@pytest.mark.slow
def test_onnxs_own_cases_hold(tmp_path):
    cases = [
        case
        for case in labkit.node_tests()
        if case.operator in ("ScatterND", "ScatterElements") and "reduction" in str(case)
    ]
    assert cases
    for case in cases:
        onnx.save(case.model, path := tmp_path / "case.onnx")
        found = ReferenceEvaluator(str(rewritten(path))).run(None, case.inputs)
        assert_same(dict(zip(case.expected, found, strict=True)), case.expected)


def test_a_scatter_in_a_branch_is_rewritten(graph_file):
    call = """If(any) <
        then_branch = a () => (float[3] p) { p = ScatterElements<reduction="mul">(x, at, more) },
        else_branch = b () => (float[3] q) { q = Identity(x) }>"""
    before = "sum = ReduceSum<keepdims=0>(x) any = Cast<to=9>(sum)"
    x, at = np.float32([1, 2, 3]), np.int64([-1, 2, 0])
    assert_exact(*scatter(graph_file, call, x, at, x + 1, before=before))
