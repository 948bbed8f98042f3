"""The search for a right engine. The CPU judges each recipe here, with a fault put in its way."""

from contextlib import nullcontext

import onnx_ir as ir
import pytest
from checking import chain, noise

import labkit
from labkit.check.problem.reference import Judged, runnable
from labkit.check.search.history import History, Step
from labkit.check.search.judges import Gpu, Judge
from labkit.check.ship.told import findings_in
from labkit.errors import RunError
from labkit.graph.analysis import OUTSIDE, SPLITS, marked, nodes_inside
from labkit.graph.precision.tf32 import with_operands_cut
from labkit.graph.recipe import Recipe

LIMIT = labkit.Tolerance(2e-3, "a few layers of TF32")


def misreading(graph, cured_by_a_cut=False, slope=0.1):
    cut = {value.name for value in graph.graph.outputs} >= {"v4", "v5"}
    if "make_v5" not in marked(graph.graph, OUTSIDE) and not (cut and cured_by_a_cut):
        for node in graph.graph:
            if node.name == "make_v5":
                node.attributes["alpha"] = ir.AttrFloat32("alpha", slope)
    return graph


@pytest.fixture
def search(graph_file, one_worker, this_board):
    def run(spoil, seconds=600, start=None, limit=LIMIT):
        class Spoilt(Gpu):
            def ready(self, recipe):
                return self.bench.lowered(recipe), None

            def trying(self, graph):
                return nullcontext()

            def hold(self, graph, folder, original, sample, tolerance):
                outputs = self.workdir.run(spoil(runnable(graph)), sample.feeds).outputs
                return Judged(sample, sample.reference.judge(outputs, limit))

        text, weights = chain(10)
        given = graph_file(text, **weights), {"x": noise(1, 16, 16, 16)}
        options = {"worker": one_worker, "board": this_board, "time_budget": seconds}
        with labkit.ModelCheck(*given, **options) as check:
            stages = check._stages
            stages.gpu = Spoilt(stages.bench, stages.builder)
            history = stages.search(History(start or stages.start), stages.gpu, on_engine=True)
            assert history.stuck is None and history.engine()
            found = findings_in(history, stages.bench, "fp32")
        levels = {name: getattr(history.recipe, name) for name in ("exact", "outside", "cuts")}
        levels = {name: sorted(nodes) for name, nodes in levels.items() if nodes}
        return [(each.code, each.node) for each in found], levels, history.last(Step)

    return run


def test_rounding_that_adds_up_gets_true_fp32(search):
    found, levels, _ = search(with_operands_cut)
    assert [code for code, _ in found] == ["precision-loss"]
    assert levels == {"exact": [f"make_v{index}" for index in range(0, 10, 2)]}


@pytest.mark.parametrize("cure", ["cuts", "outside"])
def test_a_wrong_kernel_gets_the_cheapest_cure_at_its_node(search, cure):
    found, levels, _ = search(lambda graph: misreading(graph, cure == "cuts"))
    assert found == [("engine-mismatch", "make_v5")]
    assert list(levels) == [cure] and levels[cure][-1] == "make_v5" and len(levels[cure]) <= 3


@pytest.mark.parametrize("cure", ["cuts", "outside"])
def test_an_engine_that_does_not_run_is_bisected_and_cured_alike(search, cure, monkeypatch):
    monkeypatch.setattr(Gpu, "failure", Judge.failure)  # That spares a new worker for each.

    def without_a_context(graph):
        names = [node.name for node in nodes_inside(graph)]
        cut = cure == "cuts" and {value.name for value in graph.graph.outputs} >= {"v4", "v5"}
        if "make_v5" in names and not cut:
            raise RunError("TensorRT's create_execution_context failed")
        return graph

    found, levels, _ = search(without_a_context)
    assert found == [("engine-failed", "make_v5")]
    assert list(levels) == [cure] and levels[cure][-1] == "make_v5" and len(levels[cure]) <= 3


def test_a_broken_16_bit_engine_first_has_its_fp32_products_made_exact(search):
    def broken_unless_split(graph):
        return graph if marked(graph.graph, SPLITS) else misreading(graph, slope=-1)

    start, limit = Recipe("fp16").plus("fp32", ["make_v4"]), labkit.Tolerance(1e-2, "fp16")
    _, levels, step = search(broken_unless_split, start=start, limit=limit)
    assert (step.move, levels) == ("avoid TF32", {"exact": ["make_v4"]})


def test_with_no_time_it_still_ends_in_something_right(search):
    found, levels, step = search(misreading, seconds=0)
    assert len(levels["outside"]) == 10 and step.late and found == [("engine-mismatch", None)]
