"""How a check tells its result: on one screen, in the model's terms, and with one way to use it."""

import logging

import pytest
import torch

import labkit
from labkit.base.advice import errors_for_the_caller, for_the_caller
from labkit.base.progress import announce
from labkit.base.records.check import CheckResult, Finding
from labkit.check.search.history import Timed
from labkit.check.ship.profile import profile_rows
from labkit.check.ship.tables import timing_rows
from labkit.check.ship.verdict import _keep_the_original
from labkit.engine.measure.timings import Stats, Timing, Timings
from labkit.errors import UsageError
from labkit.graph.model_file import load_model
from labkit.graph.recipe import Recipe
from labkit.graph.rules.registry import RULES
from labkit.workbook.report.pages import render


class Shrink(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.interpolate(x, (4, 4), mode="bilinear", antialias=True)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Shrink() for _ in range(7))

    def forward(self, x):
        return torch.linalg.det(sum(block(x.roll(n, 3)) for n, block in enumerate(self.blocks)))


@pytest.mark.tensorrt
def test_a_hybrid_is_told_by_its_modules_and_leaves_out_no_node(check):
    result = check(Net(), torch.randn(1, 1, 11, 11))
    (outside,) = (found for found in result.findings if found.outside)
    rewritten = [found for found in result.findings if not found.outside]
    assert [found.module for found in rewritten] == [f"blocks.{n}" for n in range(7)]
    assert all(
        "test_telling.py:" in found.source and "interpolate" in found.source for found in rewritten
    )
    assert all(found.node in str(result.changes) for found in result.findings)
    assert [move["adds"] for move in result.moves if "outside" in move["adds"]] == [
        {"outside": [outside.node]}
    ]
    assert "node_" not in repr(result) and "repaired model" not in str(result.findings)
    assert (result.folder / "report.html").read_text().count('class="passed">repaired') == 1
    assert CheckResult.load(result.folder).findings == result.findings


@pytest.mark.parametrize("kinds", [0, 2, 5, 40])
def test_any_number_of_findings_fits_one_screen(tmp_path, kinds):
    words = "word " * 100
    findings = [Finding(f"code{n % kinds}", f"n{n}", words, words) for n in range(kinds * 100)]
    result = CheckResult("m", "fp16", tmp_path, "hybrid", words[:400], findings, [words] * 9)
    result.files, result.timings = ["bundle"], timings(2.0)
    lines = repr(result).splitlines()
    assert len(lines) <= 24 and max(map(len, lines[:-2])) <= 100
    assert all(f"code{n} " in repr(result) for n in range(min(kinds, 5)))


def timings(speedup):
    row = {"device": "H200", "gpu_ms": 1.0, "speedup": None, "over": None, "reason": None}
    rival = row | {"name": "torch + graph", "end_to_end_ms": speedup}
    ours = row | {"name": "engine", "end_to_end_ms": 1.0, "speedup": speedup, "over": rival["name"]}
    return [ours, rival]


def test_on_a_disturbed_gpu_the_speed_is_that_of_the_fastest_calls(tmp_path):
    def timing(*ms):
        return Timing(labkit.compare(1.0, 1.0), dict.fromkeys(("gpu", "end_to_end"), Stats.of(ms)))

    ways = {"engine": timing(3, 3, 3), "engine + graph": timing(1, 9, 9), "torch": timing(2, 2, 2)}
    for warnings, speedup in (((), 2 / 3), (("The GPU is shared.",), 2)):
        rows = timing_rows(Timed(Recipe(), Timings(ways, warnings), {}, None, []), "a GPU")
        result = CheckResult("m", "fp32", tmp_path, "passed", files=["bundle"], timings=rows)
        assert result.speed["speedup"] == speedup and result.recommended == (speedup > 1)


def test_the_profile_counts_like_layers_of_all_blocks_together(graph_file):
    graph = load_model(
        graph_file("g (float[2,2] x) => (float[2,2] y) { a = MatMul(x, x) y = MatMul(a, x) }")
    )
    modules = {"make_a": "blocks.0.mlp.1", "make_y": "blocks.7.mlp.1"}
    layers = [(("make_a/Reshape_0", "make_a"), 3.0), (("make_y",), 3.0), ((), 1.0)]
    timed = Timed(Recipe(), Timings({}, ()), {}, 3.0, layers)
    shares = {row["module"]: row["share"] for row in profile_rows(timed, graph, modules)}
    assert shares == {
        "blocks.*.mlp.1 (MatMul)": 0.6,
        "outside TensorRT": 0.3,
        "conversions and guards": 0.1,
    }


@pytest.mark.parametrize("speedup", [0.2, 2.0])
def test_a_bundle_that_is_slower_than_the_original_is_not_offered(tmp_path, speedup):
    result = CheckResult(
        "m", "fp32", tmp_path, "passed", files=["bundle"], timings=timings(speedup)
    )
    assert result.recommended == (speedup > 1)
    for told in (repr(result), render("check.html.j2", check=result, facts={})):
        assert ("labkit.load" in told) == result.recommended and f"{speedup:g}×" in told
    assert result.recommended or "5×" in _keep_the_original(result)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_no_fix_points_to_what_was_not_written(rule):
    assert rule.fix and "bundle" not in rule.fix and "repaired" not in rule.fix


def test_python_is_told_of_parameters_and_a_path_stays_as_it_is():
    with pytest.raises(UsageError) as raised, errors_for_the_caller():
        raise UsageError("a/--out b: pass --time-budget, or --shapes x:1x3.")
    assert str(raised.value) == 'a/--out b: pass `time_budget`, or `shapes="x:1x3"`.'
    assert for_the_caller("try --precision auto, too") == 'try `precision="auto"`, too'


def test_progress_goes_to_stderr_unless_its_logger_is_turned_down(capsys, caplog):
    announce("first")
    with caplog.at_level(logging.WARNING, "labkit.progress"):
        announce("second")
    assert capsys.readouterr() == ("", "labkit: first\n")
