"""The stored format: its schema, its frozen sample, and reading what is damaged or newer."""

import json
import subprocess
import sys
from dataclasses import fields

import jsonschema
import msgspec
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from sample_runs import SAMPLE, copy_run, editing, words

import labkit
from labkit.base.files import ROOT, read_data
from labkit.base.records import stored
from labkit.base.records.chapter import Record
from labkit.base.records.runs import read_run
from labkit.base.records.schema import ChapterRecord
from labkit.base.worker import child_environment
from labkit.errors import UsageError
from labkit.workbook.report.write import write_report

SCHEMA = read_data("record.schema.json")
STORED = [*SAMPLE.glob("*.json"), *ROOT.glob("results/*/reference/[0-9]*.json")]


@pytest.fixture
def run(tmp_path):
    return copy_run(tmp_path / "run")


def test_the_sample_and_the_reference_meet_the_schema():
    assert len(STORED) > 10
    for path in STORED:
        jsonschema.validate(json.loads(path.read_bytes()), SCHEMA)


@pytest.mark.slow
def test_fresh_records_meet_the_schema_and_their_plot_is_shown_once(tmp_path):
    cells = [
        "import labkit, pandas\nlab = labkit.Chapter('02_tinyblock', size=3)",
        "import shutil",
        f"shutil.copy(lab.folder / '02_tinyblock.json', {str(tmp_path / 'begun')!r})",
        "lab.can_run('time', needs='gpu', unless='not today', measures={'gpu_time': 'ms'})",
        "lab.record_comparison(labkit.compare(1.0, 1.0), contender='engine')",
        "from labkit.base.machine.diagnosis import Problem",
        "lab.record_problems([Problem('code', 'warning', 'message', 'fix')])",
        "for claim in list(lab.record.claims):\n    lab.claim(claim['id'], claim['published'])",
        "figure = labkit.plot_bars(pandas.DataFrame({'a': [1]}), 'Title', 'ms')",
        "lab.save_plot(figure, 'bars', 'One bar.')",
        "lab.finish()",
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    notebook = new_notebook(cells=[new_code_cell(cell) for cell in cells], metadata=kernel)
    nbformat.write(notebook, tmp_path / "02_tinyblock.ipynb")
    out = tmp_path / "run"
    command = [sys.executable, "-m", "labkit", "run", "--notebooks", tmp_path, "--out", out]
    subprocess.run(command, env=child_environment(), check=True)
    for path in (tmp_path / "begun", out / "02_tinyblock.json"):
        jsonschema.validate(json.loads(path.read_bytes()), SCHEMA)
    page = (out / "report.html").read_text()
    assert page.count("data:image/png") == 1
    assert page.index('alt="One bar."') < page.index("02_tinyblock: partial")


def test_the_schema_and_the_manual_cover_every_key():
    keys = {"format", *(field.name for field in fields(Record))}
    assert set(SCHEMA["$defs"]["ChapterRecord"]["properties"]) == keys
    renew = "python -m labkit.base.records.schema > data/record.schema.json"
    assert msgspec.json.schema(ChapterRecord) == SCHEMA, renew
    manual = (ROOT / "docs/reports.md").read_text()
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_a_null_without_a_reason_still_opens(run):
    with editing(run) as record:
        record["measurements"][0]["value"] = None
    assert "no reason was recorded" in write_report(run).read_text()


def test_the_frozen_sample_opens_whole(tmp_path):
    run = read_run(SAMPLE)
    text = words(write_report(SAMPLE, tmp_path / "report.html").read_text())
    assert len(run.records) == 5 and run.notices() == []
    for chapter, record in run.records.items():
        written = json.loads((SAMPLE / f"{chapter}.json").read_bytes())
        assert {key: getattr(record, key) for key in written.keys() - {"format"}} == {
            key: value for key, value in written.items() if key != "format"
        }
        for part, key in [
            ("claims", "statement"),
            ("measurements", "name"),
            ("problems", "fix"),
            ("not_run", "reason"),
            ("plots", "description"),
        ]:
            assert all(row[key] in text for row in written[part])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_saved_on_windows_reads_alike(run, encoding):
    path, page = run / "02_tinyblock.json", write_report(run).read_text()
    path.write_text(path.read_text("utf-8"), encoding=encoding, newline="\r\n")
    assert write_report(run).read_text() == page


def test_keys_from_a_later_release_are_ignored(run):
    for path in run.glob("*.json"):
        with editing(run, path.stem) as record:
            record["later"] = record["environment"]["later"] = 1
            record["environment"]["gpu"]["later"] = [2]
    assert read_run(run).notices() == []
    assert "NVIDIA H200" in write_report(run).read_text()


@pytest.mark.parametrize(
    ("spoil", "explanation"),
    [
        (lambda text: text[:50], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: '{"format": 2}', "is in format 2, and this labkit reads format 1. Update"),
        (lambda text: text.replace('"passed"', '"fine"'), "$.status"),
        (lambda text: text.replace('"unit": "s"', '"unit": 3'), "$.measurements[0].unit"),
        (lambda text: text.replace("501628", "NaN"), "NaN is not JSON"),
        (lambda text: text.replace("501628", "1e999"), "$.measurements[1].value"),
        (lambda text: text.replace('"02_tinyblock"', '"03_other"'), "is of 03_other"),
    ],
)
def test_a_bad_record_is_named_and_the_others_are_shown(run, spoil, explanation):
    path = run / "02_tinyblock.json"
    path.write_text(spoil(path.read_text("utf-8")), "utf-8")
    text = words(write_report(run).read_text())
    assert "02_tinyblock.json is" in text and explanation in text
    assert "02 TinyBlock unreadable" in text and "08 Precision: partial" in text
    with pytest.warns(UserWarning, match="02_tinyblock.json is"):
        assert labkit.load_runs(run).chapter.nunique() == 4


def test_a_record_that_could_not_be_read_back_is_not_written(run):
    record, before = read_run(run).records["02_tinyblock"], (run / "02_tinyblock.json").read_bytes()
    record.plots = [{"file": "plots/a.png", "description": None}]
    with pytest.raises(UsageError, match=r"plots\[0\]\.description"):
        record.save(run)
    assert (run / "02_tinyblock.json").read_bytes() == before


def test_a_run_with_nothing_readable_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no chapter records"):
        write_report(tmp_path)
    (tmp_path / "02_tinyblock.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="02_tinyblock.json is in format 2"):
        write_report(tmp_path)


def test_a_file_over_the_limit_is_not_read(run, monkeypatch):
    monkeypatch.setattr(stored, "LARGEST_FILE_MB", 0.02)
    with editing(run) as record:
        record["warnings"] = ["x" * 20_000]
    assert read_run(run).notices() == ["02_tinyblock.json is over 0.02 MB, so it is not read."]


def test_an_unfinished_chapter_and_one_from_another_stack_are_named(run):
    environment = read_run(run).environment
    Record.begin("04_grid_sample_wall", environment, {}).save(run)
    with editing(run) as record:
        record["environment"]["driver"]["version"] = "590.1"
    text = words(write_report(run).read_text())
    assert "04_grid_sample_wall is unfinished" in text and "1 unfinished" in text
    assert "02_tinyblock ran on another stack: it differs in driver.version" in text


def test_a_chapter_that_the_run_never_reached_is_named(run):
    journal = run / ".labkit-run"
    chapters = {n: {"code": "", "parameters": {}} for n in ("02_tinyblock", "07_preprocessing")}
    journal.write_text(json.dumps({"format": 1, "setting": {}, "chapters": chapters}))
    text = words(write_report(run).read_text())
    assert "stopped before it reached 07_preprocessing." in text and "1 unfinished" in text
    journal.write_text("[")
    assert read_run(run).notices() == []


def test_runs_load_as_one_table(run):
    with editing(run) as record:
        record["measurements"].append({"name": "mine", "value": 1, "unit": "", "board": "label"})
    table = labkit.load_runs(SAMPLE, str(run))
    count = sum(len(record.measurements) for record in read_run(SAMPLE).records.values())
    assert table.run.value_counts().to_dict() == {str(run): count + 1, str(SAMPLE): count}
    times = table.query("name == 'gpu_time' and statistic == 'median'")
    assert list(times.query("contender == 'engine fp16'").value.round(3)) == [0.065, 0.065]
    assert set(zip(table.board, table.gpu, table.tensorrt, strict=True)) == {
        ("h200", "NVIDIA H200", "TensorRT-RTX 1.4.0.76")
    }
    assert list(table.label_board.dropna()) == ["label"]
    missing = table[table.value.isna()]
    assert len(missing) and missing.reason.notna().all()
