"""The search for a right engine. The CPU judges each variant here, with a fault put in its way."""

import time

import onnx_ir as ir
import pytest
from checking import chain, noise

import labkit
from labkit.check.engine_repair import EngineRepair
from labkit.check.reference import runnable
from labkit.check.ties import Judged
from labkit.check.tracing import Tracer
from labkit.graph.marks import EXACT, OUTSIDE, UNFUSED, marked
from labkit.graph.precision.tf32 import with_operands_cut

pytestmark = pytest.mark.tensorrt
LIMIT = labkit.Tolerance(2e-3, "a few layers of TF32")


def misreading(unless):
    def spoil(graph):
        for node in graph.graph:
            if node.name == "make_v5" and not node.metadata_props.keys() & unless:
                node.attributes["alpha"] = ir.AttrFloat32("alpha", 0.1)
        return graph

    return spoil


@pytest.fixture
def search(graph_file, monkeypatch, one_worker, this_board):
    def run(spoil, seconds=600):
        def hold(self, folder, graph, original, sample, tolerance=None):
            outputs = self.tested.workdir.run(spoil(runnable(graph)), sample.feeds).outputs
            return Judged(sample, sample.reference.judge(outputs, LIMIT))

        monkeypatch.setattr(Tracer, "hold", hold)
        text, weights = chain(10)
        given = graph_file(text, **weights), {"x": noise(1, 16, 16, 16)}
        with labkit.ModelCheck(*given, worker=one_worker, board=this_board) as check:
            candidate, tested = check._candidate, check._tested
            tracer = Tracer(tested.model, tested, "fp32", ())
            wrong = tracer.judge_part(tested.model, tested.feeds, LIMIT)
            repair = EngineRepair(candidate, time.monotonic() + seconds)
            assert not wrong and repair.run(wrong) and candidate.built.folder
        marks = {kind: marked(candidate.repaired.graph, kind) for kind in (EXACT, OUTSIDE, UNFUSED)}
        return repair, {kind: names for kind, names in marks.items() if names}

    return run


def test_rounding_that_adds_up_gets_true_fp32(search):
    repair, marks = search(with_operands_cut)
    assert [found.code for found in repair.findings] == ["precision-loss"]
    assert marks == {EXACT: [f"make_v{index}" for index in range(0, 10, 2)]}


@pytest.mark.parametrize("cure", [UNFUSED, OUTSIDE])
def test_a_wrong_kernel_gets_the_cheapest_cure_at_its_node(search, cure):
    repair, marks = search(misreading({cure, OUTSIDE}))
    assert [(found.code, found.node) for found in repair.findings] == [
        ("engine-mismatch", "make_v5")
    ]
    assert list(marks) == [cure] and marks[cure][-1] == "make_v5" and len(marks[cure]) <= 3


def test_with_no_time_it_still_ends_in_something_right(search):
    repair, marks = search(misreading({OUTSIDE}), seconds=0)
    assert len(marks[OUTSIDE]) == 10 and "time budget ran out" in repair.notes[0]
