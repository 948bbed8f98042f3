"""Runs side by side: what counts as a regression, and what the command says and returns."""

import subprocess
import sys
from functools import partial

import pytest
from sample_runs import EARLIER, MARKUP, SAMPLE, copy_run, editing, report_command, rows, words

from labkit.isolate import child_environment
from labkit.records.runs import read_runs
from labkit.report.comparison import RunComparison


@pytest.fixture
def run(tmp_path):
    return copy_run(tmp_path / "new/run")


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return partial(report_command, monkeypatch, capsys)


def regressions(*folders):
    return [found.what for found in RunComparison(read_runs(*folders)).regressions]


def scale(run, factor, chapter="02_tinyblock", **wanted):
    with editing(run, chapter) as record:
        for row in rows(record, **wanted):
            row["value"] *= factor


def test_two_sound_runs_on_one_board_have_no_regression_either_way(tmp_path):
    later = tmp_path / "later"
    later.mkdir()
    (later / "02_tinyblock.json").write_bytes((SAMPLE / "02_tinyblock.json").read_bytes())
    with editing(later) as record:  # The earlier run was trimmed of these.
        record["measurements"] = [row for row in record["measurements"] if row["name"] != "nrmse"]
    for pair in [(EARLIER, later), (later, EARLIER)]:
        comparison = RunComparison(read_runs(*pair))
        assert "slower" in {line.changes[1].verdict for line in comparison.lines["02_tinyblock"]}
        assert comparison.regressions == []


@pytest.mark.parametrize(
    ("name", "factor", "verdict", "regression"),
    [
        ("gpu_time", 1.02, "same", False),
        ("gpu_time", 1.08, "slower", False),
        ("gpu_time", 1.15, "slower", True),
        ("gpu_time", 0.5, "faster", False),
        ("host_time", 1.1, "same", False),
        ("host_time", 1.9, "slower", False),
        ("host_time", 2.5, "slower", True),
        ("nrmse", 1.5, "", False),
        ("nrmse", 5, "worse", True),
        ("speedup", 0.8, "lower", False),
    ],
)
def test_a_change_is_judged_against_its_noise(run, name, factor, verdict, regression):
    scale(run, factor, name=name, contender="engine fp16")
    comparison = RunComparison(read_runs(SAMPLE, run))
    change = next(
        line.changes[1]
        for line in comparison.lines["02_tinyblock"]
        if (line.subject.name, line.subject.labels.get("contender")) == (name, "engine fp16")
    )
    assert (change.ratio, change.verdict) == (pytest.approx(factor), verdict)
    assert len(comparison.regressions) == regression


def test_a_wide_spread_widens_the_noise(run):
    scale(run, 1.3, name="gpu_time", contender="engine fp16")
    assert len(regressions(SAMPLE, run)) == 1
    scale(run, 30, name="gpu_time", contender="engine fp16", statistic="spread")
    assert regressions(SAMPLE, run) == []


def test_figures_without_a_spread_may_jump(run):
    scale(run, 30, name="build_time")
    scale(run, 5, statistic="p99")
    with editing(run, "06_graphs_and_profiles") as record:
        first, second = rows(record, name="layer_time")
        first["value"] *= 4
        second["layer"] = "fused another way"
    assert regressions(SAMPLE, run) == []


@pytest.mark.parametrize(("factor", "count"), [(1.4, 0), (2, 1)])
def test_a_lone_time_counts_in_a_chapter_that_has_no_other(run, tmp_path, factor, count):
    baseline = copy_run(tmp_path / "baseline")
    for folder, value in [(baseline, 3), (run, 3 * factor)]:
        with editing(folder) as record:
            record["measurements"] = [{"name": "latency", "value": value, "unit": "ms"}]
    assert len(regressions(baseline, run)) == count


def test_an_engine_that_became_wrong_is_a_regression_with_its_reason(run):
    with editing(run, "08_precision") as record:
        rows(record, name="usable", mode="fp16")[0].update(value=False, reason="it is wrong")
        timed = rows(record, name="gpu_time", contender="fp16")
        record["measurements"] = [row for row in record["measurements"] if row not in timed]
        untimed = {"name": "gpu_time", "value": None, "unit": "ms", "reason": "it is wrong"}
        record["measurements"].append(untimed | {"contender": "fp16", "mode": "fp16"})
    assert regressions(SAMPLE, run) == [
        "usable (mode: fp16) went from yes to no: it is wrong",
        "no longer measures gpu_time (fp16, mode: fp16) and 1 more: it is wrong",
    ]
    assert regressions(run, SAMPLE) == []


def test_a_trap_that_comes_alive_is_a_regression_and_one_that_goes_is_not(run):
    with editing(run, "03_silent_traps") as record:
        rows(record, name="trap_is_live", trap="4 TF32")[0]["value"] = False
    assert regressions(SAMPLE, run) == []
    assert regressions(run, SAMPLE) == ["trap_is_live (trap: 4 TF32, on: gpu) went from no to yes"]


def test_a_chapter_that_fails_or_vanishes_is_one_regression(run):
    with editing(run) as record:
        record.update(status="failed", error="CUDA error", measurements=[])
    (run / "08_precision.json").unlink()
    assert regressions(SAMPLE, run) == [
        "was passed, and is failed: CUDA error",
        "was partial, and is absent",
    ]
    assert regressions(run, SAMPLE) == regressions(run, run) == []


def test_a_figure_or_a_verdict_that_vanishes_is_a_regression(run):
    with editing(run) as record:
        record["measurements"].remove(rows(record, name="engine_size")[0])
        record["claims"][0].update(verdict="not_run", measured=None, reason="no Triton")
    assert regressions(SAMPLE, run) == [
        "no longer measures engine_size (precision: fp16)",
        "no longer measures claim speedup_vs_eager: no Triton",
    ]


def test_the_page_and_the_summary_say_what_differs(run, tmp_path, report):
    baseline = copy_run(tmp_path / "old/run")
    for path in run.glob("*.json"):
        with editing(run, path.stem) as record:
            record["environment"]["driver"]["version"] = "590.1\x1b[2J"
            record["environment"]["packages"]["triton"] = MARKUP
    scale(run, 1.5, name="gpu_time", contender="engine fp16")
    with editing(run) as record:
        record["parameters"]["size"] = 128
        record["claims"][0].update(verdict="differs", measured=2.1)
    code, output = report(baseline, run)
    page = (tmp_path / "comparison.html").read_text()
    assert code == 0 and not list(tmp_path.rglob("report.html"))
    assert "\x1b" not in output and "<script" not in page
    for said in (output, words(page)):
        assert "A: h200" in said and "B: h200" in said and "590.1" in said
        assert "size is 256 in A, 128 in B (02_tinyblock)" in said
        assert "went from 64.99 µs to 97.49 µs: 1.50× as long" in said
    assert "1.50× slower noise 3% regression" in words(page)
    assert "or more. 02 TinyBlock reproduced 4.406 differs 2.1" in words(page)
    assert f"packages.triton none {MARKUP}" in words(page)


def test_only_a_regression_fails_the_nightly_job(run, report):
    assert report(SAMPLE, run, "--fail-on-regression")[0] == 0
    scale(run, 1.3, name="gpu_time")
    code, output = report(SAMPLE, SAMPLE, run, "--fail-on-regression")
    assert code == 1 and "C: 02_tinyblock gpu_time" in output and "  B: " not in output
    assert report(SAMPLE, run, "--fail-on-regression", "--tolerance", 40)[0] == 0


def test_an_unreadable_record_is_named_and_never_exits_0(run, tmp_path, report):
    (run / "02_tinyblock.json").write_text('{"format": 2}')
    gate = "--fail-on-regression"
    for arguments, expected in [([run], 2), ([run, SAMPLE, gate], 2), ([SAMPLE, run, gate], 1)]:
        code, output = report(*arguments, "--out", "page.html")
        assert code == expected and "02_tinyblock.json is in format 2" in output
        assert "08 Precision" in (tmp_path / "page.html").read_text()
        (tmp_path / "page.html").unlink()


def test_a_wholly_unreadable_run_leaves_the_others_side_by_side(run, tmp_path, report):
    for path in run.glob("*.json"):
        path.write_text("")
    assert report(SAMPLE, run, SAMPLE)[0] == 2
    assert "passed unreadable passed" in words((tmp_path / "comparison.html").read_text())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([SAMPLE, "--fail-on-regression"], "needs two runs"),
        ([SAMPLE, SAMPLE, "--tolerance", "nan"], "from 0 up"),
        ([SAMPLE, "nowhere"], "nowhere is not a folder"),
        ([SAMPLE, SAMPLE, "--out", "page.json"], "name it *.html"),
    ],
)
def test_an_unusable_call_exits_2_in_one_line(report, arguments, expected):
    code, output = report(*arguments)
    assert code == 2 and expected in output and len(output.splitlines()) == 1


def test_reports_need_neither_torch_nor_tensorrt_nor_onnx_runtime(run, tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "tensorrt", "tensorrt_rtx", "onnxruntime"]))
import labkit, labkit.cli
assert len(labkit.load_runs({str(run)!r}))
for folders in ([{str(run)!r}], [{str(run)!r}] * 2):
    labkit.cli.cli(["report", *folders], standalone_mode=False)
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=child_environment(), check=True
    )
    assert (run / "report.html").exists() and (tmp_path / "comparison.html").exists()
