"""Runs side by side: what counts as a regression, and what the command says and returns."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from browser import SCREENS, opened
from sample_runs import EARLIER, MARKUP, SAMPLE, copy_run, editing, report_command, rows, words

from labkit.base.files import ROOT
from labkit.base.records.chapter import Record
from labkit.base.records.runs import Run, read_runs
from labkit.base.worker import child_environment
from labkit.workbook.report.comparison import RunComparison
from labkit.workbook.report.write import write_comparison, write_report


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
        "does not measure 'gpu_time (fp16, mode: fp16)' and 1 more: it is wrong",
    ]
    assert regressions(run, SAMPLE) == []


def test_a_trap_that_comes_alive_is_a_regression_and_one_that_goes_is_not(run):
    with editing(run, "03_silent_traps") as record:
        rows(record, name="trap_is_live", trap="4 TF32")[0]["value"] = False
    assert regressions(SAMPLE, run) == []
    assert regressions(run, SAMPLE) == ["trap_is_live (trap: 4 TF32, on: gpu) went from no to yes"]


def test_a_chapter_that_fails_is_one_regression(run):
    with editing(run) as record:
        record.update(status="failed", error="CUDA error", measurements=[])
    assert regressions(SAMPLE, run) == ["was passed, and is failed: CUDA error"]
    assert regressions(run, SAMPLE) == regressions(run, run) == []


@pytest.mark.parametrize("board", ["h200", "orin"])
def test_a_chapter_that_was_not_run_is_no_difference_and_passes_no_gate(run, report, board):
    move(run, board=board)
    (run / "08_precision.json").unlink()
    for pair, not_run in [((SAMPLE, run), ["08_precision"]), ((run, SAMPLE), [])]:
        comparison = RunComparison(read_runs(*pair))
        assert comparison.regressions == comparison.other_changes == []
        assert [each.chapter for each in comparison.not_run] == not_run
    assert report(SAMPLE, run, "--fail-on-regression")[0] == 1


def spoil(record, how):
    engine = {"contender": "engine fp16", "io": "fp32"}
    timed = rows(record, name="gpu_time", contender="engine fp16")
    if how == "untimed":
        record["measurements"] = [row for row in record["measurements"] if row not in timed]
        record["measurements"].append({"name": "gpu_time", "value": None, "unit": "ms"} | engine)
    elif how == "unmatched":
        record["measurements"].append({"name": "matches", "value": False, "unit": ""} | engine)
    elif how == "error":
        rows(record, name="nrmse", contender="engine fp16")[0]["value"] = 0.9
    else:
        record.update(status="failed", error="engine fp16 is wrong")


@pytest.mark.parametrize("how", ["untimed", "unmatched", "error", "raised"])
@pytest.mark.parametrize("letter", "AB")
def test_a_wrong_engine_comes_before_any_word_on_speed(run, tmp_path, how, letter):
    move(run, board="orin")
    with editing(run) as record:
        spoil(record, how)
    comparison = RunComparison(read_runs(*((run, SAMPLE) if letter == "A" else (SAMPLE, run))))
    assert [chapter for chapter, _ in comparison.troubles()[letter]] == ["02_tinyblock"]
    page = write_comparison(comparison, tmp_path / "page.html").read_text()
    assert page.index("engine fp16") < page.index('class="answer"')
    assert "about as fast" not in page
    timed = [
        line.subject.labels["contender"] for line in comparison.shared_times(1, "02_tinyblock")
    ]
    assert ("engine fp16" in timed) == (how == "raised")


def test_a_figure_or_a_verdict_that_vanishes_is_a_regression(run):
    with editing(run) as record:
        record["measurements"].remove(rows(record, name="engine_size")[0])
        record["claims"][0].update(verdict="not_run", measured=None, reason="no Triton")
    assert regressions(SAMPLE, run) == [
        "does not measure 'engine_size (precision: fp16)'",
        "does not measure 'claim speedup_vs_eager': no Triton",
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
        assert "A: h200" in said and "B: h200" in said
        assert "size is 256 in A, 128 in B (02_tinyblock)" in said
        assert "went from 64.99 µs to 97.49 µs: 1.50× as long" in said
    assert "Widest gap: 64.99 µs in A, 97.49 µs in B" in words(page)
    assert "1.50× slower noise 3% regression" in words(page)
    assert "flipped from reproduced (4.406) to differs (2.1)" in words(page) and "590.1" in page
    assert f"packages.triton none {MARKUP}" in words(page)


@pytest.mark.parametrize(
    ("required", "now", "expected"),
    [
        (True, "differs", ["required claim speedup_vs_eager was reproduced, and differs: why"]),
        (True, "not_run", ["required claim speedup_vs_eager was reproduced, and is not run: why"]),
        (True, "reproduced", []),
        (False, "differs", []),
    ],
)
def test_a_required_claim_must_stay_reproduced(run, required, now, expected):
    with editing(run) as record:
        record["claims"][0].update(required=required, verdict=now, reason="why")
    assert regressions(SAMPLE, run) == expected
    assert regressions(run, SAMPLE) == regressions(run, run) == []


@pytest.mark.parametrize(("now", "flips"), [("not_run", 0), ("differs", 1)])
def test_a_claim_that_was_not_run_has_not_flipped(run, now, flips):
    with editing(run) as record:
        record["claims"][0].update(verdict=now, reason="why")
    assert len(RunComparison(read_runs(SAMPLE, run)).other_changes) == flips


def move(run, **environment):
    for path in run.glob("*.json"):
        with editing(run, path.stem) as record:
            record["environment"] |= environment


def test_another_board_differs_and_does_not_regress(run, tmp_path, report):
    move(run, board="orin", gpu={"name": "Orin"})
    scale(run, 2, name="gpu_time")
    scale(run, 0.8, "08_precision", name="gpu_time", statistic="median")
    code, output = report(SAMPLE, run, "--fail-on-regression")
    page = words((tmp_path / "comparison.html").read_text())
    assert code == 1 and "regression" not in (output + page).replace(str(tmp_path), "").lower()
    assert "h200 (A) is faster than B in 1 of 3 chapters , by 2.00×." in page
    assert "02 TinyBlock h200 (A) is 2.00× faster" in page
    assert "08 Precision orin (B) is 1.25× faster" in page


@pytest.mark.parametrize(
    ("environment", "others"),
    [({"board": "spare"}, ["B"]), ({"gpu": {"name": "Orin"}}, ["B"]), ({"gpu": None}, [])],
)
def test_a_board_is_known_by_its_name_and_gpu_even_if_it_loses_that(run, environment, others):
    move(run, **environment)
    assert RunComparison(read_runs(SAMPLE, run)).other_boards == others


def test_no_ratio_under_one_is_called_faster(run, tmp_path, report):
    scale(run, 0.95, name="gpu_time")
    scale(run, 0.5, name="speedup")
    said = report(SAMPLE, run)[1] + words((tmp_path / "comparison.html").read_text())
    assert set(re.findall(r"([\d.]+)× faster", said)) == {"1.05"} and "2.00× lower" in said


@pytest.mark.parametrize("in_baseline", [False, True])
def test_a_time_that_one_run_lacks_is_in_the_open_with_the_reason(run, tmp_path, in_baseline):
    with editing(run) as record:
        timed = rows(record, name="gpu_time", contender="engine fp16")
        record["measurements"] = [row for row in record["measurements"] if row not in timed]
        null = {"name": "gpu_time", "value": None, "unit": "ms", "reason": "it is wrong"}
        record["measurements"].append(null | {"contender": "engine fp16"})
    (run / "08_precision.json").unlink()
    runs = read_runs(*((run, SAMPLE) if in_baseline else (SAMPLE, run)))
    page = write_comparison(RunComparison(runs), tmp_path / "page.html").read_text()
    unfolded = words(re.sub(r"(?s)<details>.*?</details>", "", page))
    row = re.search(r"gpu_time \(engine fp16, io: fp32\) (.*?) gpu_time", unfolded)[1]
    assert "64.99 µs" in row and "not measured it is wrong" in row
    assert "not measured the chapter is absent" in unfolded
    assert "gpu_time (engine fp16)" not in unfolded and "\N{EN DASH}" not in page


def test_a_run_without_a_gpu_says_so_beside_each_time(run, tmp_path, report):
    move(run, board="laptop", gpu=None)
    for path in run.glob("*.json"):
        with editing(run, path.stem) as record:
            record["measurements"] = []
    report(SAMPLE, run)
    page = words((tmp_path / "comparison.html").read_text())
    assert "no timing in common with A" in page
    assert "02 TinyBlock No time in common (B: no GPU)" in page
    assert re.search(r"\(engine fp16, io: fp32\) 64.99 µs ± \S+ not measured no GPU", page)


def test_chapters_are_in_the_order_of_their_numbers_and_any_name_has_a_link(tmp_path):
    record = read_runs(SAMPLE)[0].records["02_tinyblock"]
    names = ["3_mine", "11_my-model", "12_my model"]
    run = Run(tmp_path, {name: replace(record, chapter=name) for name in sorted(names)}, {}, [])
    page = write_comparison(RunComparison([run, run]), tmp_path / "page.html").read_text()
    headings = re.findall(r'<h3 id="(\S+)">(.*?)</h3>', page)
    assert [text for _, text in headings] == ["3 Mine", "11 My-model", "12 My model"]
    assert all(f'<a href="#{anchor}">{text}</a>' in page for anchor, text in headings)


@pytest.mark.slow
@pytest.mark.parametrize("screen", SCREENS)
def test_the_first_screen_says_which_is_faster_at_what(tmp_path, screen):
    comparison = RunComparison(read_runs(*ROOT.glob("results/*/reference"), SAMPLE))
    with opened(write_comparison(comparison, tmp_path / "page.html"), screen) as (page, _):
        box = page.locator(".speeds").bounding_box()
        assert box["y"] + box["height"] <= SCREENS[screen][1]


def test_only_a_regression_fails_the_nightly_job(run, report):
    assert report(SAMPLE, run, "--fail-on-regression")[0] == 0
    scale(run, 1.3, name="gpu_time")
    code, output = report(SAMPLE, SAMPLE, run, "--fail-on-regression")
    assert code == 1 and "C: 02_tinyblock slower: gpu_time" in output and "  B: " not in output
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


def test_records_and_pages_go_to_the_home_folder_and_links_hold_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for name in ("12_my #model", "3_mine"):
        Record(name, {}, {}).save(Path("~/run"))
    assert Record.load(Path("~/run/3_mine.json")).chapter == "3_mine"
    assert write_report(Path("~/run"), Path("~/one.html")) == tmp_path / "home/one.html"
    comparison = RunComparison(read_runs("~/run", "~/run"))
    assert comparison.chapters == ["3_mine", "12_my #model"]
    page = write_comparison(comparison, Path("~/two.html")).read_text()
    assert 'href="#12_my%20%23model"' in page and 'id="12_my%20%23model"' in page
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
