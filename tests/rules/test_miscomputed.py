"""What TensorRT builds and gets wrong: build_engine, with no option, gives the right engine."""

import numpy as np
import onnx
import pytest
from checking import found
from onnx.reference import ReferenceEvaluator
from rewriting import assert_same, rewritten

import labkit
from labkit.errors import BuildError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def declared(inputs):
    kinds = {"f": "float", "i": "int32", "b": "bool"}
    return ", ".join(
        f"{'int64' if a.dtype == np.int64 else kinds[a.dtype.kind]}{list(a.shape) or ''} {name}"
        for name, a in inputs.items()
    )


def triu(rng, normal):
    inputs = {"x": normal(*rng.integers(1, 6, rng.integers(2, 5)))}
    k = {"k": np.int64(rng.integers(-2, 3))} if rng.random() < 0.7 else {}
    return f"Trilu({', '.join(['x', *k])})", inputs, k, [inputs["x"].ndim], 14


def clip(rng, normal):
    kind = rng.choice([np.float32, np.int32])
    return (
        "Clip(x, a, b)",
        {"x": (normal(9) * 4).astype(kind)},
        {"a": kind(2), "b": kind(-1)},
        [1],
        13,
    )


def space_to_depth(rng, normal):
    if onnx.defs.get_schema("SpaceToDepth").since_version < 28:
        pytest.skip("this onnx has no mode for it")
    block = int(rng.integers(2, 4))
    node = f'SpaceToDepth<blocksize={block}, mode="CRD">(x)'
    return node, {"x": normal(2, 3, 2 * block, 3 * block)}, {}, [4], 28


def recurrent(rng, normal, layout=1, batch=3, units=8):
    op, steps = rng.choice(list(GATES)), int(rng.integers(2, 6))
    order = slice(None, None, 1 if layout else -1)
    inputs = {"x": normal(*(batch, steps)[order], 4)}
    weights = {
        name: normal(1, GATES[op] * units, size) / 2 for name, size in (("w", 4), ("r", units))
    }
    return f"{op}<hidden_size={units}, layout={layout}>(x, w, r)", inputs, weights, [4, 3], 14


def tiny_recurrent(rng, normal):
    return recurrent(rng, normal, int(rng.integers(2)), 1, int(rng.integers(2, 8)))


def attention(rng, normal):
    heads, queries, causal = rng.choice([2, 4]), rng.choice([1, 3]), rng.integers(2)
    inputs = {"q": normal(2, heads, queries, 8), "k": normal(2, 2, 6, 8), "v": normal(2, 2, 6, 8)}
    node = f'Attention<is_causal={causal}>(q, k, v, "", "", "", lengths)'
    return node, inputs | {"lengths": np.int64([6, 4])}, {}, [4], 24


CASES = [triu, clip, space_to_depth, recurrent, tiny_recurrent, attention]


def case(graph_file, make, seed):
    rng = np.random.default_rng(seed)
    node, inputs, weights, ranks, opset = make(rng, lambda *s: rng.normal(size=s).astype("f"))
    kind = "int32" if next(iter(inputs.values())).dtype == np.int32 else "float"
    ends = [f"{kind}[{','.join('?' * rank)}] y{i}" for i, rank in enumerate(ranks)]
    names = [end.split()[1] for end in ends]
    text = f"g ({declared(inputs)}) => ({', '.join(ends)}) {{ {', '.join(names)} = {node} }}"
    path = graph_file(text, opset=opset, **{n: np.asarray(a) for n, a in weights.items()})
    return (
        path,
        inputs,
        dict(zip(names, ReferenceEvaluator(str(path)).run(None, inputs), strict=True)),
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("make", CASES)
def test_the_rewrite_is_what_onnx_defines(graph_file, make, seed):
    path, inputs, expected = case(graph_file, make, seed)
    actual = ReferenceEvaluator(str(rewritten(path))).run(None, inputs)
    assert_same(dict(zip(expected, actual, strict=True)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "precision"), [(0, "fp32"), (1, "fp32"), (2, "fp32"), (3, "fp16")]
)
@pytest.mark.parametrize("make", CASES)
def test_the_engine_is_right_with_no_option(graph_file, make, seed, precision):
    path, inputs, expected = case(graph_file, make, seed)
    half = precision == "fp16" and expected["y0"].dtype.kind == "f"
    outputs = labkit.build_and_run(path, inputs, precision="fp16" if half else "fp32")
    assert_same(outputs, expected, "fp16" if half else "tf32")


@pytest.mark.tensorrt
def test_the_record_lists_it_also_in_a_function_and_a_branch_and_no_guard_leaves_it(graph_file):
    path = graph_file(
        """g (float[4,4] x, bool c) => (float[4,4] y) {
            y = If(c) <then_branch = a () => (float[4,4] p) { p = local.upper(x) },
                       else_branch = b () => (float[4,4] q) { q = Neg(x) }> }
        <domain: "local", opset_import: ["" : 20]> upper (a) => (b) { [inner] b = Trilu(a) }"""
    )
    assert labkit.build_engine(path).record.repairs == ["trilu-default: rewrote the Trilu 'inner'."]
    assert labkit.build_engine(path, guard=False).record.repairs == []


@pytest.mark.tensorrt
@pytest.mark.parametrize(
    "node", ["Trilu<upper=0>(x)", "Clip(x, low, high)", "Clip(x, high, high)", 'Clip(x, "", low)']
)
def test_the_forms_that_are_right_are_left_alone(check, graph_file, node):
    text = f"g (float[4,4] x) => (float[4,4] y) <float low={{0}}, float high={{1}}> {{y={node}}}"
    assert labkit.build_engine(graph_file(text)).record.repairs == []
    assert found(check(graph_file(text))) == []


@pytest.mark.tensorrt
def test_one_that_cannot_be_rewritten_is_refused_with_its_cause(graph_file):
    path = graph_file("g (float[4,4] x) => (float[4,4] y) { a = local.Mine(x)  y = Trilu(a) }")
    with pytest.raises(BuildError, match=r"wrong engine: node 'make_y'.*lower triangle"):
        labkit.build_engine(path)


@pytest.mark.gpu
def test_on_a_gpu_a_rule_whose_example_is_right_is_silent(check, graph_file, monkeypatch):
    from dataclasses import replace

    from labkit.rules.registry import RULES

    healthy = "g (float[4] x) => (float[4] y) { y = Neg(x) }"
    monkeypatch.setitem(RULES, "trilu-default", replace(RULES["trilu-default"], example=healthy))
    result = check(graph_file("g (float[4,4] x) => (float[4,4] y) { y = Trilu(x) }"))
    assert "trilu-default" not in dict(found(result))
