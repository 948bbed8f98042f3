"""labkit check's comparison, timing and bisection. Bisection's logic is tested without a GPU."""

import numpy as np
import pytest
import torch
from checking import chain, found, noise
from torch.nn import functional

import labkit
from labkit.check.problem.reference import Reference
from labkit.check.problem.sizes import breaks_a_sum
from labkit.check.problem.workdir import Workdir
from labkit.check.search import refusals
from labkit.check.search.bisection import first_wrong
from labkit.graph.analysis import flatten
from labkit.graph.model_file import load_model


def flat(path):
    flatten(model := load_model(path))
    return model


@pytest.mark.parametrize("place", [0, 1, 24, 48, 49])
def test_bisection_marks_only_the_cut_and_takes_few_trials(graph_file, place):
    text, weights = chain(50, place, "{y} = Softsign({x})")

    def judge(_, part):
        assert len(part.graph.outputs) == 1
        return all(node.op_type != "Softsign" for node in part.graph)

    boundary = first_wrong(flat(graph_file(text, **weights)), False, judge)
    assert boundary.node.name == f"make_v{place}" and not boundary.doubt
    assert len(boundary.trials) <= 7


def test_bisection_steps_around_cuts_that_cannot_be_judged(graph_file):
    text, weights = chain(20)

    def judge(_, part):
        return None if len(part.graph) in (9, 10) else len(part.graph) < 10

    boundary = first_wrong(flat(graph_file(text, **weights)), False, judge)
    assert (boundary.good, boundary.bad) == (8, 11) and "2 node(s)" in boundary.doubt


def test_only_a_close_call_is_excused(graph_file, one_worker):
    model = graph_file(
        """g (float[1,4] x) => (int64[1] best, bool[1,4] above, float[1,4] masked) {
            best = ArgMax<axis=1, keepdims=0>(x)
            above = Greater(x, one)
            masked = Where(above, x, low)
        }""",
        one=np.float32(1),
        low=np.float32(-np.inf),
    )
    reference = Reference.of(
        flat(model), {"x": np.float32([[2, 1.999, 1.001, 0]])}, Workdir(one_worker)
    )
    for name, close, wrong in [
        ("best", [1], [2]),
        ("best", [0], [7]),
        ("above", [[True, True, False, False]], [[False, True, True, False]]),
        ("masked", [[2, 2, 1, -np.inf]], [[2, 2, 1, 0]]),
    ]:
        assert reference.judge(reference.outputs | {name: np.array(close)}, "fp16")
        assert not reference.judge(reference.outputs | {name: np.array(wrong)}, "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("place", [7, 33])
def test_a_fault_planted_among_fifty_nodes_is_traced_to_its_node(
    graph_file, tmp_path, place, precision
):
    text, weights = chain(50, place, '{y} = GridSample<mode="linear">({x}, grid)')
    model = graph_file(text, grid=noise(1, 16, 16, 2), **weights)
    if not labkit.find_misreadings(model):
        pytest.skip("this parser reads the planted node rightly")
    with labkit.ModelCheck(model, precision=precision, out=tmp_path / "out") as steps:
        trials = steps.trace()
    assert list(trials[trials.first_wrong]["last"]) == [f"make_v{place}"] and len(trials) <= 7


@pytest.mark.gpu
def test_a_fault_that_only_the_engine_shows_is_a_finding_at_its_node(
    check, graph_file, monkeypatch
):
    """With the parser's misreading kept from the check, only the GPU's numbers can reveal it."""
    monkeypatch.setattr("labkit.check.search.refusals.Inquiry._note_misreading", lambda *_: None)
    text, weights = chain(50, 21, '{y} = GridSample<mode="linear">({x}, grid)')
    model = graph_file(text, grid=noise(1, 16, 16, 2), **weights)
    if not labkit.find_misreadings(model):
        pytest.skip("this parser reads the planted node rightly")
    result = check(model, precision="fp16")
    assert found(result) == [("engine-mismatch", "make_v21")] and result.status == "hybrid"
    assert result.outside == ["make_v21"] and result.outside_ms > 0
    x = noise(1, 16, 16, 16, scale=2)
    (expected,) = labkit.run_onnx(model, {"x": x}).values()
    labkit.compare(labkit.load(result.bundle)(x), expected, "fp16").require()

    hurried = check(model, precision="fp16", time_budget=0)
    assert "make_v21" in hurried.outside and "time budget ran out" in str(hurried.notes)


@pytest.mark.gpu
def test_tf32_that_adds_up_over_many_layers_is_no_finding(check, graph_file):
    text, weights = chain(30)
    result = check(graph_file(text, **weights))
    assert result.status == "passed"
    assert all(row["tolerance"] < 0.02 for row in result.comparisons)


@pytest.mark.gpu
def test_a_range_is_compared_at_both_ends_and_the_baseline_names_its_device(
    check, graph_file, this_board
):
    model = graph_file("g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    result = check(model, shapes="x:1x64/4x64/32x64")
    assert result.status == "passed"
    ends = {"engine, smallest shapes", "engine, largest shapes", "engine, shapes between"}
    assert {row["name"] for row in result.comparisons} == {"engine", *ends}
    rows = {row["name"]: row for row in result.timings}
    assert rows["engine + graph"]["gpu_ms"] > 0 and rows["engine"]["over"] == "ONNX Runtime"
    assert (rows["ONNX Runtime"]["device"] == "CPU") == bool(this_board.onnxruntime.cpu_nodes)


@pytest.mark.gpu
def test_a_torch_model_is_timed_beside_torch_and_stays_on_the_cpu(check, this_board):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU())
    result = check(model, torch.randn(8, 64), precision="fp16")
    timed = {row["name"]: row["device"] for row in result.timings if row["gpu_ms"]}
    names = ["engine", "engine + graph", "torch", "torch + graph"]
    assert timed == dict.fromkeys(names, this_board.gpu.name)
    assert result.status == "passed" and not model[0].weight.is_cuda


class Wide(torch.nn.Module):
    """Large enough for its reference to be taken on the GPU, with a 5D warp in the middle."""

    def __init__(self):
        super().__init__()
        self.flow = torch.nn.Conv3d(4, 3, 3, padding=1)
        self.head = torch.nn.Linear(64, 32)

    def forward(self, x):
        grid = self.flow(x).tanh().permute(0, 2, 3, 4, 1) / 8
        return functional.gelu(self.head(functional.grid_sample(x, grid, align_corners=True)))


@pytest.mark.gpu
def test_a_large_warp_runs_between_engines_in_one_cuda_graph(check):
    torch.manual_seed(0)
    model, x = (
        Wide().eval(),
        functional.interpolate(torch.rand(2, 4, 4, 4, 4), 64, mode="trilinear"),
    )
    result = check(model, x, precision="fp16")
    assert result.status == "hybrid" and result.outside_share < 0.1
    assert sum(row["share"] for row in result.profile) == pytest.approx(1)
    loaded = labkit.load(result.bundle)
    (whole,) = loaded.program.parts
    assert whole.shapes and not any(getattr(part, "waits", False) for part in loaded.program.opened)
    assert labkit.compare(loaded(x.flip(2).cuda()), model(x.flip(2)), "fp16")


@pytest.mark.gpu
def test_a_plain_model_takes_one_build_and_no_simulation(check, monkeypatch):
    builds, ask = [], refusals.ask_whole
    monkeypatch.setattr(refusals, "ask_whole", lambda *a, **k: builds.append(1) or ask(*a, **k))
    monkeypatch.setattr("labkit.check.search.stages.is_in_doubt", lambda *_: False)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
    result = check(model, torch.randn(8, 64), precision="fp16")
    assert result.status == "passed" and len(builds) == 1
    assert {row["name"] for row in result.comparisons} == {"engine"}


@pytest.mark.gpu
def test_auto_ships_the_fastest_that_meets_the_metric(check):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU()).eval()
    samples = [{"input": torch.randn(64, 256)} for _ in range(4)]
    result = check(model, samples, precision="auto", metric="cosine")
    assert result.status == "passed" and result.precision in ("fp16", "int8", "fp8")
    assert any("int8" in note and "fp8" in note for note in result.notes)
    assert labkit.compare(
        labkit.load(result.bundle)(samples[0]["input"].cuda()), model(**samples[0]), "fp8"
    )


@pytest.mark.tensorrt
@pytest.mark.parametrize("metric", [None, "cosine"])
def test_auto_stays_in_fp16_where_nothing_shows_another_to_be_faster(check, graph_file, metric):
    model = graph_file("g (float[8,8] x) => (float[8,8] y) { y = MatMul(x, w) }", w=noise(8, 8))
    result = check(model, {"x": noise(8, 8)}, precision="auto", metric=metric)
    assert (result.precision, result.applied, result.quantized) == ("fp16", "fp16", None)


@pytest.mark.parametrize("other", [(2, 16), (2, 17)])
def test_inputs_of_one_range_need_not_run_at_different_sizes(other):
    three = (1, 8), (1, 16), (2, 32)
    ranges = {"ids": three, "mask": three}
    assert breaks_a_sum(ranges, {"ids": (2, 16), "mask": other}) == (other != (2, 16))
