"""Which of ONNX's tests are taken, in what form, and what becomes of each."""

import os
import re
import time
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import labkit
from labkit.base.files import ROOT
from labkit.base.records.operators import describe_operators
from labkit.engine import node_tests
from labkit.engine.operators import attempt
from labkit.errors import UnavailableError, UsageError

# onnx takes several seconds to make its tests, once in each process.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("node_tests")]


@pytest.fixture(scope="module")
def every():
    return {test.name: test for test in labkit.node_tests()}


def sides(outcomes):
    return {row.test: (row.tensorrt, row.labkit) for row in outcomes.itertuples()}


class OnArrival:
    """Calls the function in the worker, as it unpickles its test."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_only_plain_tests_are_taken_and_each_has_its_own_name(every):
    assert len(every) == len(labkit.node_tests(0)) > 800
    assert not [name for name in every if re.search("expanded|training|random|bernoulli", name)]
    arrays = [
        a for test in every.values() for a in (*test.inputs.values(), *test.expected.values())
    ]
    assert {a.dtype.name for a in arrays} == {"float32", "int32", "int64", "bool"}


def test_all_are_taken_after_onnx_was_asked_for_one_operator(every):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert {case.model.graph.node[0].op_type for case in collect_testcases("Abs")} == {"Abs"}
    node_tests._all_tests.cache_clear()
    assert [test.name for test in labkit.node_tests()] == list(every)


def test_the_spread_takes_even_steps_through_each_operator(every):
    spread, counts = labkit.node_tests(2), Counter(test.operator for test in every.values())
    own = Counter(t.operator for t in spread if not t.name.endswith("first_output_only"))
    assert own == {name: min(n, 2) for name, n in counts.items()}
    assert all(test.available == counts[test.operator] for test in spread)
    trilu = sorted(name for name, test in every.items() if test.operator == "Trilu")
    taken = [test.name for test in spread if test.operator == "Trilu"]
    assert taken == [trilu[0], trilu[len(trilu) // 2]] == ["tril", "triu"]


@pytest.mark.parametrize(
    ("name", "fed", "constant"),
    [
        ("reshape_one_dim", ["data"], ["shape"]),
        ("top_k", ["x"], ["k"]),
        ("lstm_with_initial_bias", ["X"], ["W", "R", "B"]),
        ("add", ["x", "y"], []),  # ONNX calls its second input B too.
    ],
)
def test_sizes_and_weights_become_constants(every, name, fed, constant):
    graph = every[name].model.graph
    assert list(every[name].inputs) == [value.name for value in graph.input] == fed
    assert [tensor.name for tensor in graph.initializer] == constant


def test_the_manual_lists_the_constants():
    table = (ROOT / "docs/operators.md").read_text().split("| Kind | Inputs |")[1].split("\n\n")[0]
    assert set(re.findall("`(.*?)`", table)) == node_tests._CONSTANTS | {"B", "K"}


def test_operators_are_named_in_any_case_and_a_misspelt_one_is_refused(every):
    wanted = [name for name, test in every.items() if test.operator in ("Resize", "Trilu")]
    assert [test.name for test in labkit.node_tests(operators="trilu, Resize,Trilu")] == wanted
    with pytest.raises(UsageError, match="'Resise'.*Resize"):
        labkit.node_tests(operators="Trilu,Resise")


def test_every_operator_is_tested_or_has_a_reason(every):
    reasons = node_tests.untested_operators(list(every.values()))
    tested = {test.operator for test in every.values()}
    assert sorted([*reasons, *tested]) == sorted({s.name for s in onnx.defs.get_all_schemas()})
    assert "float64" in reasons["Einsum"] and "float16" in reasons["Cast"]
    assert list(node_tests.untested_operators([every["abs"]], "Abs,Cast,Neg")) == ["Cast", "Neg"]


@pytest.mark.tensorrt
def test_an_ordinary_layer_normalization_builds_and_a_repair_has_its_cause(every):
    *_, ordinary = labkit.node_tests(1, "LayerNormalization")
    assert list(ordinary.expected) == ["Y"]
    assert attempt(ordinary, through_labkit=False, on_gpu=False).outcome == "builds"
    assert "`upper`" in attempt(every["triu"], through_labkit=True, on_gpu=False).detail


def test_an_unusable_count_or_timeout_is_refused():
    with pytest.raises(UsageError, match="0 for all; not -1"):
        labkit.node_tests(-1)
    with pytest.raises(UsageError, match="seconds that a test may take, not 0"):
        labkit.map_operators([], timeout=0)


def test_a_missing_tensorrt_is_an_error_and_not_a_refusal_of_each_test(every, monkeypatch):
    monkeypatch.setenv("LABKIT_TENSORRT", "neither")
    with pytest.raises((UnavailableError, UsageError), match="neither"):
        labkit.map_operators([every["abs"]], on_gpu=False, workers=1)


@pytest.mark.tensorrt
def test_a_crash_and_a_hang_each_cost_one_test(every):
    aborts = replace(every["abs"], name="aborts", inputs=OnArrival(os.abort))
    hangs = replace(every["abs"], name="hangs", inputs=OnArrival(time.sleep, 3600))
    tests = [aborts, every["abs"], hangs, every["triu"]]
    found = labkit.map_operators(tests, on_gpu=False, timeout=10, workers=1)
    assert sides(found) == {
        "aborts": ("crashed", "crashed"),
        "abs": ("builds", "builds"),
        "hangs": ("crashed", "crashed"),
        "triu": ("builds", "repaired"),
    }
    assert "Aborted" in found.labkit_detail[0] and "no answer in 10 s" in found.labkit_detail[2]
    assert not found.ran.any()
    assert f"Trilu: 1 of {every['triu'].available} tests" in describe_operators(found)


@pytest.mark.gpu
def test_an_engine_is_judged_by_its_outputs(every):
    right = every["abs"]
    other = replace(right, name="other", expected={"y": -np.abs(right.inputs["x"])})
    found = labkit.map_operators([right, other], workers=1)
    assert sides(found) == {"abs": ("right", "right"), "other": ("wrong", "wrong")}
    assert found.ran.all()
