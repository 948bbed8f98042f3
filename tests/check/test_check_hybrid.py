"""The ways through for what one engine cannot do: hybrids, data-sized outputs, noise and traces."""

import numpy as np
import onnx
import pytest
import torch
from checking import found, noise

import labkit
from labkit.base.records.bundle import read_manifest
from labkit.errors import BuildError, ExportError
from labkit.graph.analysis import flatten, narrow_floats
from labkit.graph.lowering import lower
from labkit.graph.model_file import as_file, load_model
from labkit.graph.partition import alternate
from labkit.graph.precision.tf32 import with_operands_cut
from labkit.graph.recipe import Recipe
from labkit.graph.shapes import sized_by_data

pytestmark = pytest.mark.tensorrt

DET = """g (float[n,8] x) => (float[n,8] y) <int64[3] square = {-1, 3, 3}, int64[1] last = {1}> {
    a = MatMul(x, w)  b = Reshape(a, square)  d = Det(b)  e = Unsqueeze(d, last)
    f = Mul(e, x)  y = MatMul(f, v) }"""
NMS = """g (float[1,64,8] x) => (float[k,4] boxes, int64[k] kept)
    <int64[1] most = {20}, float[1] overlap = {0.3}, int64 two = {2}, int64 zero = {0}> {
    b = MatMul(x, w)  s = MatMul(x, v)  t = Transpose<perm=[0,2,1]>(s)
    picks = NonMaxSuppression<center_point_box=1>(b, t, most, overlap)
    kept = Gather<axis=1>(picks, two)  one = Gather(b, zero)  boxes = Gather(one, kept) }"""


def flat(path):
    flatten(model := load_model(path))
    return model


def assert_runs(result, graph, inputs, board, precision="fp16"):
    if board.gpu:
        loaded = labkit.load(result.bundle)
        for _ in range(5):
            labkit.compare(loaded.run(inputs), labkit.run_onnx(graph, inputs), precision).require()
        return loaded


def test_a_node_with_no_rewrite_runs_between_two_engines(check, graph_file, this_board):
    graph = graph_file(DET, w=noise(8, 9), v=noise(8, 8))
    result = check(graph, precision="fp16", shapes="x:1x8/4x8/16x8")
    assert result.status == "hybrid" and result.outside == ["make_d"] and result.repaired is None
    assert [f.node for f in result.findings if f.outside] == [
        "make_d"
    ] and 0 < result.outside_share < 0.1
    assert read_manifest(result.bundle).parts == ["part001.plan", "part002.onnx", "part003.plan"]
    assert ("ms of each call" in result.verdict) == bool(this_board.gpu)
    assert_runs(result, graph, {"x": noise(7, 8)}, this_board)


def test_nms_is_the_tail_and_the_rest_stays_a_cuda_graph(check, graph_file, this_board):
    rng = np.random.default_rng(0)
    graph = graph_file(NMS, w=rng.random((8, 4), "f"), v=rng.random((8, 1), "f"))
    inputs = {"x": rng.random((1, 64, 8), "f")}
    result = check(graph, inputs, precision="fp16")
    assert found(result) == [("data-dependent-shape", "make_picks")] and result.fp32_share < 0.5
    assert read_manifest(result.bundle).parts == ["part001.plan", "part002.onnx"]
    if loaded := assert_runs(result, graph, inputs, this_board):
        assert loaded.program.parts[0].shapes and loaded(inputs["x"]).boxes.is_cuda


def test_where_tensorrt_builds_a_data_sized_output_it_is_no_finding(check, graph_file, this_board):
    graph = graph_file("g (float[8] x) => (int64[1,n] y) { a = Relu(x)\n y = NonZero(a) }")
    try:
        labkit.build_engine(graph)
    except BuildError:
        pytest.skip("this TensorRT has no NonZero")
    result = check(graph, {"x": noise(8)})
    assert result and read_manifest(result.bundle).parts == ["part001.plan", "part002.plan"]
    for x in (noise(8), -abs(noise(8)), abs(noise(8))):
        assert_runs(result, graph, {"x": x}, this_board)


def test_only_what_the_data_sizes_is_in_the_tail(graph_file):
    graph = graph_file(
        """g (float[n,8] x, int64[1] rows) => (float[?,8] y) <float zero = {0}, int64[1] z = {0}> {
        top = Slice(x, z, rows)  m = Greater(x, zero)  w = NonZero(m)  i = Transpose(w)
        v = GatherND(x, i)  e = Exp(v)  back = ScatterND(x, i, e)  y = Relu(back) }"""
    )
    sized = sized_by_data(flat(graph), {"x": (4, 8)}, {"rows": (2,)})
    assert {"make_w", "make_i", "make_v", "make_e", "make_back"} <= set(sized)
    assert {"make_m", "make_y"}.isdisjoint(sized)
    sliced = "g (float[8] x, int64[1] n) => (float[?] y) <int64[1] z = {0}> { y = Slice(x, z, n) }"
    assert sized_by_data(flat(graph_file(sliced)), {}, {"n": (2,)}) == []


def test_the_cut_goes_where_few_tensors_cross(check, graph_file):
    columns = range(12)
    body = " ".join(f"c{i} = Gather(a, i{i})  d{i} = Det(c{i})" for i in columns)
    graph = graph_file(
        f"g (float[12,3,3] x) => (float y) {{ a = MatMul(x, w)  {body} "
        f"y = Sum({', '.join(f'd{i}' for i in columns)}) }}",
        w=noise(3, 3),
        **{f"i{i}": np.array(i) for i in columns},
    )
    host = onnx.load(check(graph).bundle / "part002.onnx").graph
    assert len(host.input) == len(host.output) == 1


def test_a_value_that_only_a_later_engine_needs_is_made_there(graph_file):
    graph = graph_file(
        """g (float[3,3] x) => (float[3,3] y) { a = Relu(x)  p = Sin(a)  q = Cos(a)  d = Det(a)
        y = Sum(p, q, d) }"""
    )
    first, _, _ = alternate(flat(graph), {"make_d"})
    assert [value.name for value in first[1].graph.outputs] == ["a"]


@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ("Conv<strides=[2,3], pads=[1,0,2,1], dilations=[1,2]>", (2, 4, 9, 12), (6, 4, 3, 2)),
        ("Conv<group=2>", (1, 4, 9), (6, 2, 1)),
        ("Conv<strides=[1,2,2]>", (1, 2, 4, 6, 7), (6, 2, 2, 3, 3)),
        ('Conv<auto_pad="SAME_UPPER">', (1, 4, 5, 5), (6, 4, 3, 3)),
        ("ConvTranspose<strides=[2,2]>", (1, 4, 5, 5), (4, 6, 3, 3)),
        ("Gemm<transB=1, alpha=2.0>", (5, 16), (6, 16)),
    ],
)
def test_a_split_product_loses_nothing_to_tf32(graph_file, this_board, node, x, w):
    free, fixed = ",".join("?" * len(x)), ",".join(map(str, x[1:]))
    graph = graph_file(
        f"g (float[n,{fixed}] x) => (float[{free}] y) {{ y = {node}(x, w, b) }}",
        w=noise(*w),
        b=noise(6),
    )
    inputs = {"x": noise(*x, scale=1e6)}
    expected = labkit.run_onnx(graph, inputs)["y"]
    for names in ((), ("make_y",)):
        model = lower(flat(graph), Recipe().plus("exact", names))
        with as_file(with_operands_cut(model)) as file:
            assert labkit.compare(labkit.run_onnx(file, inputs)["y"], expected).passed == bool(
                names
            )
    assert not narrow_floats(model)
    with as_file(model) as file:
        engine = labkit.build_engine(file, profiles={"x": x})
    if this_board.gpu:
        labkit.compare(labkit.Runner(engine).run(inputs, convert=True)["y"], expected).require()


@pytest.mark.parametrize(
    ("node", "mean", "spread"),
    [
        ("RandomNormalLike<mean=3.0, scale=2.0>(x)", 3, 2),
        ("RandomUniform<low=1.0, high=4.0, shape=[4096]>()", 2.5, 0.866),
        ("Bernoulli(x)", 0.25, 0.433),
    ],
)
def test_a_random_node_is_compared_and_the_bundle_still_draws(
    check, graph_file, this_board, node, mean, spread
):
    graph = graph_file(f"g (float[n,4096] x) => (float[n,4096] y) {{ r = {node}\n y = Add(x, r) }}")
    x = np.full((2, 4096), 0.25, "f")
    result = check(graph, {"x": x}, precision="fp16", shapes="x:1x4096/2x4096/4x4096")
    assert result and result.comparisons and "new noise for each call" in str(result.notes)
    stored = np.load(result.bundle / "test0.npz")
    drawn = [stored["outputs/y"] - stored["inputs/x"]]
    if this_board.gpu:
        loaded = labkit.load(result.bundle)
        drawn += [loaded(x).cpu().numpy() - x for _ in range(2)]
        assert not np.array_equal(*drawn[1:])
    for each in drawn:
        assert (each.mean(), each.std()) == pytest.approx((mean, spread), abs=0.08)


class Sampling(torch.nn.Module):
    def forward(self, mean):
        return mean + torch.randn_like(mean) * mean.exp()


def test_torch_is_given_the_same_noise(check):
    result = check(Sampling(), torch.randn(2, 16))
    assert result and "against torch" not in str(result.not_checked)


class Selecting(torch.nn.Module):
    """As torchvision's detectors do, it takes another way when it is traced."""

    def __init__(self, frozen=False):
        super().__init__()
        self.mix, self.frozen = torch.nn.Linear(8, 8), frozen

    def forward(self, x):
        kept = (y := self.mix(x))[y > 0.5]
        if self.frozen:
            return torch.stack([value + 1 for value in kept])
        if not torch.jit.is_tracing() and len(kept) > 3:
            return kept * 2
        return kept + kept


def test_what_torch_export_refuses_is_traced_unless_that_freezes_something(check):
    torch.manual_seed(0)
    result = check(Selecting(), x := torch.randn(6, 8))
    assert result.bundle and "it was traced" in str(result.notes)
    with pytest.raises(ExportError, match="a loop over a selection"):
        check(Selecting(frozen=True), x)
    with pytest.raises(ExportError, match="could not export Selecting"):
        labkit.export_onnx(Selecting().eval(), {"x": x}, result.folder / "other.onnx")


class Routing(torch.nn.Module):
    def __init__(self, every):
        super().__init__()
        self.experts, self.every = torch.nn.Parameter(torch.randn(4, 8, 8)), every

    def forward(self, x):
        shares, chosen = x[:, :4].softmax(-1).topk(2)
        weights = torch.zeros_like(x[:, :4]).scatter(1, chosen, shares)
        turns = range(len(self.experts)) if self.every else weights.sum(0).nonzero()[:, 0]
        return sum(x @ self.experts[i] * weights[:, i, None] for i in turns)


def test_the_advice_for_a_loop_over_chosen_experts_gives_one_engine(check):
    torch.manual_seed(0)
    with pytest.raises(ExportError, match=r"for i in turns\)\n  Loop over every candidate"):
        check(Routing(every=False), x := torch.randn(6, 8))
    result = check(Routing(every=True), x)
    assert result.bundle and not result.outside_share


@pytest.mark.slow
def test_a_decoder_takes_its_prompt_and_twelve_steps_from_one_bundle(check, this_board):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = hf.GPT2Config(n_layer=2, n_head=2, n_embd=64, vocab_size=500, initializer_range=0.2)
    model, prompt = hf.GPT2LMHeadModel(config).eval(), torch.randint(500, (1, 6))
    with torch.no_grad():
        example = {"input_ids": prompt[:, :1], "past_key_values": model(prompt).past_key_values}
    shapes = "input_ids:1x1/1x1/1x16,past_key_values*:1x2x0x32/1x2x6x32/1x2x32x32"
    result = check(model, example, precision="fp16", shapes=shapes)
    assert result.bundle and example["past_key_values"].get_seq_length() == 6
    assert read_manifest(result.bundle).decoder["axes"]["tokens"] == [1, 1, 16 + 32]

    def greedy(decoder, cache=None):
        tokens, new = [], prompt
        for _ in range(12):
            step = decoder(input_ids=new, past_key_values=cache)
            new = step.logits[:, -1:].argmax(-1).cpu()
            cache = cache if isinstance(cache, hf.DynamicCache) else step.past_key_values
            tokens.append(int(new))
        return tokens

    if this_board.gpu:
        loaded, expected = labkit.load(result.bundle), greedy(model)
        assert len(set(expected)) > 3
        assert greedy(loaded) == greedy(loaded, hf.DynamicCache()) == expected
