import json
from pathlib import Path

import numpy as np
import pytest
from boards import NO_GPU, RTX_5060_TI
from sample_runs import check_result, words

import labkit
from labkit.base.files import read_data
from labkit.base.machine.diagnosis import Problem
from labkit.base.records.measurements import measurements_of
from labkit.engine.measure.timings import Stats, Timing, Timings
from labkit.errors import MismatchError, UsageError
from labkit.workbook import session

CLAIMS = ["io_stays_fp32", "fp16_nrmse", "fp16_max_error", "speedup_vs_eager"]


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """A chapter as JupyterLab starts it, on a described board."""
    monkeypatch.chdir(tmp_path)

    def start(board=RTX_5060_TI, name="99_test", **parameters):
        monkeypatch.setattr(session, "describe_board", lambda: board)
        return labkit.Chapter(name, **parameters)

    return start


def stored(lab):
    text = (lab.folder / f"{lab.record.chapter}.json").read_text()
    return json.loads(text, parse_constant=pytest.fail)


def test_a_record_is_failed_until_it_is_finished(begin):
    lab = begin(size=3)
    lab.measure("time", np.float32(0.5), "ms", batch=np.int64(1))
    assert stored(lab)["status"] == "failed"
    assert stored(lab)["measurements"] == [{"name": "time", "value": 0.5, "unit": "ms", "batch": 1}]
    lab.finish()
    assert [stored(lab)[k] for k in ("format", "status", "parameters")] == [
        1,
        "passed",
        {"size": 3},
    ]
    assert stored(lab)["environment"]["tensorrt"]["flavour"] == "TensorRT"


def test_two_runs_in_one_second_get_two_folders(begin):
    folders = {begin().folder for _ in range(3)}
    assert len(folders) == 3 and {f.parent.name for f in folders} == {"rtx-5060-ti"}


def test_a_cell_run_twice_records_once(begin):
    lab = begin()
    for value, batch in [(1, 1), (2, 8), (3, 1)]:
        lab.measure("time", value, batch=batch)
    assert [row["value"] for row in stored(lab)["measurements"]] == [3, 2]


def test_what_is_not_a_number_is_null_with_a_reason(begin):
    lab = begin()
    lab.measure("error", float("nan"))
    assert stored(lab)["measurements"][0] == {
        "name": "error",
        "value": None,
        "unit": "",
        "reason": "the result was nan",
    }
    for value, labels in [(None, {}), ("3", {}), (1, {"shape": object()})]:
        with pytest.raises(UsageError):
            lab.measure("bad", value, **labels)
    lab.finish()
    assert len(stored(lab)["measurements"]) == 1


def test_a_step_without_its_gpu_is_not_run(begin):
    lab = begin(NO_GPU, "02_tinyblock")
    assert lab.can_run("build", needs="tensorrt")
    assert not lab.can_run("time", needs="gpu", measures={"gpu_time": "ms"}, claims=CLAIMS)
    lab.finish()
    result = stored(lab)
    assert result["status"] == "partial"
    assert [(m["value"], m["reason"]) for m in result["measurements"]] == [(None, "no GPU")]
    assert {(c["verdict"], c["reason"]) for c in result["claims"]} == {("not_run", "no GPU")}


def test_a_chapter_can_give_its_own_reason_not_to_run(begin):
    lab = begin()
    assert lab.can_run("compile", needs="gpu", unless=None)
    assert not lab.can_run("compile", needs="gpu", unless="no nvcc", measures={"time": "s"})
    assert stored(lab)["not_run"] == [{"step": "compile", "reason": "no nvcc"}]
    assert stored(lab)["measurements"][0]["reason"] == "no nvcc"


def test_a_path_is_a_parameter_and_an_object_is_not(begin):
    lab = labkit.Chapter("99_paths", model=Path("nets/a.onnx"), more=[Path("b")])
    assert stored(lab)["parameters"] == {"model": "nets/a.onnx", "more": ["b"]}
    for value in (object(), float("nan"), {1, 2}):
        with pytest.raises(UsageError, match="model"):
            labkit.Chapter("99_paths", model=value)


def test_only_a_claim_that_differs_keeps_its_explanation(begin):
    lab = begin(name="02_tinyblock")
    for measured, kept in ((1e9, "sums in fp16"), (0.0016, None)):
        lab.claim("fp16_nrmse", measured, if_differs="sums in fp16")
        claims = {claim["id"]: claim for claim in stored(lab)["claims"]}
        assert claims["fp16_nrmse"]["explanation"] == kept


def test_a_claim_that_differs_passes_and_a_forgotten_one_fails(begin):
    lab = begin(name="02_tinyblock")
    lab.finish()
    assert "never judged" in stored(lab)["error"]
    for name, measured in zip(CLAIMS, [False, 0.0017, 0.1, 4.0], strict=True):
        lab.claim(name, measured)
    assert list(lab.finish().verdict) == ["differs", "reproduced", "differs", "reproduced"]
    assert stored(lab)["status"] == "passed"


@pytest.mark.parametrize(("severity", "status"), [("error", "failed"), ("warning", "passed")])
def test_only_an_error_fails_the_chapter(begin, severity, status):
    lab = begin()
    lab.record_problems([Problem("code", severity, "message", "fix")])
    lab.finish()
    assert stored(lab)["status"] == status


def test_a_wrong_engine_is_recorded_without_time_or_speedup(begin):
    lab = begin()
    timings = Timings({"engine": Timing(labkit.compare(2.0, 1.0), {})})
    lab.record_timings(timings)
    lab.record_speedup(timings, "engine", over="engine")
    error, _, _, *rows = stored(lab)["measurements"]
    assert (error["name"], error["value"]) == ("nrmse", 1)
    assert [row["value"] for row in rows] == [None, None]
    assert all("failed its comparison" in row["reason"] for row in rows)


@pytest.mark.parametrize(
    ("accept", "verdicts"),
    [
        ([None, 5], "rrrd"),
        ([2, None], "drrr"),
        ([2, 5], "drrd"),
        ([None, None], None),
        ([5, 2], None),
        (["1", 5], None),
        ([1], None),
        (5, None),
    ],
)
def test_a_claims_range_may_be_open_at_either_end(begin, accept, verdicts):
    lab = begin(name="02_tinyblock")
    lab.record.claims[1]["accept"] = accept
    for index, measured in enumerate([1, 2, 5, 6]):
        if verdicts is None:
            with pytest.raises(UsageError, match=r"published.json accepts .* Write \[low, high\]"):
                lab.claim(CLAIMS[1], measured)
        else:
            lab.claim(CLAIMS[1], measured)
            assert stored(lab)["claims"][1]["verdict"][0] == verdicts[index]


def test_a_speedups_noise_is_stored_as_a_figure(begin):
    lab, right = begin(), labkit.compare(1.0, 1.0)
    sides = {"a": Stats(1.0, 1.0, 0.03, 10), "b": Stats(2.0, 2.0, 0.08, 10)}
    lab.record_speedup(
        Timings({n: Timing(right, {"gpu": s}) for n, s in sides.items()}), "a", over="b"
    )
    for row in lab.record.measurements:
        row.pop("reason", None)
    (speedup,) = measurements_of(lab.record).values()
    assert (speedup.value, speedup.noise) == (2, pytest.approx(0.05))


@pytest.mark.parametrize("marked_in", ["the call", "the file"])
@pytest.mark.parametrize(
    ("measured", "status", "error"),
    [
        (0.0016, "passed", ""),
        (None, "partial", ""),
        (0.5, "failed", "The required claim fp16_nrmse differs: published 0.0016, measured 0.5 ("),
        (float("nan"), "failed", "measured no number (the result was nan)."),
    ],
)
def test_a_required_claim_fails_only_if_it_differs(begin, marked_in, measured, status, error):
    publish(required=marked_in == "the file")
    lab = begin()
    reason = "no GPU" if measured is None else None
    lab.claim("fp16_nrmse", measured, reason, required=marked_in == "the call")
    lab.finish()
    result = stored(lab)
    assert result["status"] == status and error in (result["error"] or "")
    assert [claim["required"] for claim in result["claims"]] == [True]


def publish(required):
    """Make the current folder a workbook in which the test chapter has one claim."""
    published = read_data("published.json")
    claim = published["claims"]["02_tinyblock"][1] | {"required": required}
    for folder in ("notebooks", "data"):
        Path(folder).mkdir()
    Path("data/published.json").write_text(json.dumps(published | {"claims": {"99_test": [claim]}}))


def test_a_claim_is_no_longer_required_once_its_call_stops_saying_so(begin):
    publish(required=False)
    lab = begin()
    lab.claim("fp16_nrmse", 0.5, required=True)
    lab.finish()
    lab.claim("fp16_nrmse", 0.5)
    assert stored(lab)["status"] == "passed"


def test_required_must_be_true_or_false(begin):
    publish(required="false")
    with pytest.raises(UsageError, match=r"published.json.*`bool`.*required"):
        begin()


def test_a_check_is_stored_and_shown_and_fails_nothing(begin, capsys):
    lab = begin()
    result = check_result(lab.folder / "my check", changes=["Kept it in fp32."])
    lab.record_check(result)
    shown = lab.record_check(result)
    lab.finish()
    (row,) = stored(lab)["checks"]
    assert (row["status"], row["page"]) == ("failed", "my check/report.html")
    assert row["findings"] == result.as_dict()["findings"]
    assert stored(lab)["status"] == "passed"
    assert "Model not ready: 1 problem." in capsys.readouterr().out
    markup = shown._repr_mimebundle_()[0]["text/html"]
    assert "/head/Trilu . It is wrong. Fix: Do not ship it. What the repair" in words(markup)
    assert f'href="results/rtx-5060-ti/{lab.folder.name}/my%20check/report.html"' in markup
    assert "engine-mismatch at node /head/Trilu" in repr(shown)


def test_a_check_keeps_its_verdict_when_it_has_no_page_in_the_run(begin, tmp_path):
    lab = begin()
    lab.record_check(check_result(lab.folder / "check", precision="fp16"))
    lab.record_check(check_result(lab.folder / "check", precision="bf16"))
    lab.record_check(check_result(tmp_path / "elsewhere", precision="fp32"))
    pages = [(row["precision"], row["page"]) for row in stored(lab)["checks"]]
    assert pages == [("fp16", None), ("bf16", "check/report.html"), ("fp32", None)]
    with pytest.raises(UsageError, match=r"ModelCheck.finish\(\), not a str"):
        lab.record_check("net.onnx")


def test_only_chapter_09_itself_has_the_folder_check(begin):
    folders = [begin(name=name).check_folder.name for name in ("09_your_model", "11_mine")]
    assert folders == ["check", "11_mine_check"]


@pytest.mark.gpu
def test_a_race_times_only_what_is_right(begin):
    import torch

    lab, x = begin(), torch.ones(1024, device="cuda")
    entries = {"right": lambda: x * 2, "wrong": lambda: x * 3}
    with pytest.raises(MismatchError):
        lab.race(entries, x + x, "fp32")
    each = {"right": {"io": "fp32"}}
    timings = lab.race(entries, x + x, may_fail=["wrong"], each=each, samples=10, plot="p", n=1)
    assert list(timings.microseconds()) == ["right", "right + graph"]
    times = [row for row in stored(lab)["measurements"] if row["name"] == "gpu_time"]
    assert {(row["contender"], row["value"] is None, row.get("io"), row["n"]) for row in times} == {
        ("right", False, "fp32", 1),
        ("right + graph", False, "fp32", 1),
        ("wrong", True, None, 1),
        ("wrong + graph", True, None, 1),
    }
    assert len(stored(lab)["plots"]) == 1
