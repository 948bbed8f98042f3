"""Lists of tensors, against ONNX Runtime, on random edits."""

import numpy as np
import pytest
import torch
from rewriting import assert_engine, assert_exact, rewritten

from labkit.errors import RewriteError

INPUTS = {"x": np.random.default_rng(0).normal(size=(3, 6)).astype(np.float32)}
NUMBERS = {f"n{i}".replace("-", "_"): np.array(i) for i in range(-12, 13)}
# How a list begins, its length, and an item that fits it.
STARTS = [
    ("SequenceEmpty()", 0, "Relu(x)"),
    ("SequenceConstruct(x, x)", 2, "Relu(x)"),
    ("SplitToSequence<axis=1>(x)", 6, "Relu(x)"),
    ("SplitToSequence<axis=-1, keepdims=0>(x)", 6, "Gather<axis=1>(x, n1)"),
    ("SplitToSequence<axis=1>(x, n4)", 2, "Relu(x)"),
    ("SplitToSequence<axis=1>(x, sizes)", 3, "Relu(x)"),
]


def graph(graph_file, body, outputs="float[a,b] y"):
    text = f"g (float[n,6] x) => ({outputs}) {{ {body} }}"
    return graph_file(text, sizes=np.int64([1, 3, 2]), flat=np.int64([-1]), **NUMBERS)


def random_case(graph_file, seed):
    rng, (start, length, item) = np.random.default_rng(seed), STARTS[seed % 6]
    lines = [f"s0 = {start} t0 = {item}"]
    for i in range(4):
        erase = length > 1 and rng.random() < 0.4
        at = f", n{rng.integers(-length, length + (not erase))}".replace("-", "_") * rng.integers(2)
        edit = f"SequenceErase(s{i}{at})" if erase else f"SequenceInsert(s{i}, t{i}{at})"
        lines.append(f"s{i + 1} = {edit} t{i + 1} = Cos(t{i})")
        length += -1 if erase else 1
    stack = seed % 6 in (0, 1, 3) and rng.random() < 0.7
    lines.append(
        f"""all = ConcatFromSequence<axis=-1, new_axis={int(stack)}>(s4) y = Reshape(all, flat)
        count = SequenceLength(s4) last = Sub(count, n1) end = SequenceAt(s4, last)
        z = Reshape(end, flat)"""
    )
    return graph(graph_file, "\n".join(lines), "float[a] y, float[b] z")


@pytest.mark.parametrize("seed", range(18))
def test_it_is_the_list(graph_file, seed):
    assert_exact(random_case(graph_file, seed), INPUTS)


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("seed", range(6))
def test_it_is_the_list_in_an_engine(graph_file, seed):
    profile, precision = {"x": ((1, 6), (3, 6), (9, 6))}, ("fp32", "fp16")[seed % 2]
    assert_engine(random_case(graph_file, seed), INPUTS, precision=precision, profiles=profile)


def test_a_split_along_a_dynamic_axis_gives_items_and_its_length(graph_file):
    body = "s = SplitToSequence(x, n2) y = SequenceAt(s, n1) count = SequenceLength(s)"
    assert_exact(graph(graph_file, body, "float[a,b] y, int64 count"), INPUTS)


def test_a_branch_may_read_a_list(graph_file):
    body = """s = SplitToSequence<axis=1>(x, n3) sum = ReduceSum<keepdims=0>(x) c = Cast<to=9>(sum)
        y = If(c) <then_branch = a () => (float[n,3] p) { p = SequenceAt(s, n_1) },
                   else_branch = b () => (float[n,3] q) { q = SequenceAt(s, n0) }>"""
    assert_exact(graph(graph_file, body), INPUTS)


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        ("y = ConcatFromSequence<axis=1>(s)", "float[a,b] y", "needs the length"),
        ("i = Size(x) y = SequenceAt(s, i)", "float[a,b] y", "needs a constant position"),
        ("", "seq(float[a,b]) s", "only read as tensors"),
    ],
)
def test_what_is_not_known_is_declined(graph_file, body, outputs, reason):
    with pytest.raises(RewriteError, match=reason):
        rewritten(graph(graph_file, f"s = SplitToSequence(x) {body}", outputs))


class Rows(torch.nn.Module):
    def forward(self, x):
        rows = []
        for row in x.split(2, 1):
            rows.append(row.tanh())
        return torch.stack(rows)


@pytest.mark.slow
@pytest.mark.tensorrt
def test_a_list_from_torch_is_one_finding_and_is_repaired(check, tmp_path):
    x, path = torch.randn(3, 6), tmp_path / "rows.onnx"
    torch.onnx.export(Rows().eval(), (x,), path, dynamo=True, optimize=False, verbose=False)
    result = check(path, precision="fp16")
    assert [finding.code for finding in result.findings] == ["sequence"]
    assert result.status == "repaired", result.verdict
