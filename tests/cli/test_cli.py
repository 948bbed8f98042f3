"""labkit run as a user calls it, on the real chapters and on chapters that misbehave."""

import json
import os
import subprocess
import sys

import nbformat
import pytest
from commands import alive, broken_stack, environment, labkit, records, write_chapter

from labkit.base.files import ROOT
from labkit.errors import UsageError
from labkit.workbook.batch.catalogue import passed_over, select_chapters

CHAPTERS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
def test_failing_chapters_keep_their_figures_and_the_others_run(tmp_path):
    bodies = {
        "01_raises": "raise ValueError('[bold]no[/red]')",
        "02_hangs": "time.sleep(600)",
        "03_dies": "os.abort()",
        "04_forgets": "pass",
        "05_works": "lab.finish()",
    }
    for name, body in bodies.items():
        write_chapter(tmp_path, name, body)
    # A kernel of the same name from another environment must not be picked up.
    decoy = tmp_path / "jupyter/kernels/python3/kernel.json"
    decoy.parent.mkdir(parents=True)
    decoy.write_text(json.dumps({"argv": ["false"], "display_name": "x", "language": "python"}))
    out, text = tmp_path / "run {1}", '"; raise SystemExit #\n'
    code, output = labkit(
        *("run", "--notebooks", tmp_path, "--out", out, "--timeout", 15, "--quick"),
        *("-p", "size", 7, "-p", "label", text),
        JUPYTER_PATH=tmp_path / "jupyter",
        **broken_stack(tmp_path / "stack"),
    )

    found = records(out)
    assert code == 1
    assert [record["status"] for record in found.values()] == ["failed"] * 4 + ["passed"]
    causes = ["ValueError: [bold]no[/red]", "stopped after 15 s", "kernel died", "without calling"]
    for name, cause in zip(bodies, causes, strict=False):
        assert cause in found[name]["error"] and cause in output
    assert "Aborted, in <module>" in found["03_dies"]["error"]
    for name, record in found.items():
        (row,) = record["measurements"]
        assert (row["value"], row["label"], row["prefix"]) == (7, text, sys.prefix)
        assert record["parameters"] == {"size": 7, "quick": True}
        cells = nbformat.read(out / f"{name}.ipynb", 4).cells
        ran = [cell for cell in cells if cell.cell_type == "code"]
        assert [cell.execution_count for cell in ran[:4]] == [1, 2, 3, 4]
        assert [cell.source for cell in ran[4:]] == [bodies[name]]
        assert name in (out / "report.html").read_text()
        assert not alive(row["pid"])


@pytest.mark.slow
def test_a_relative_path_is_the_users_and_their_modules_hide_nothing(tmp_path):
    write_chapter(
        tmp_path, "01_reads", "import onnx\nlab.measure(open(label).read(), 1)\nlab.finish()"
    )
    (home := tmp_path / "home").mkdir()
    (home / "notes.txt").write_text("found")
    (home / "onnx.py").write_text("raise SystemExit")
    arguments = ("run", "--notebooks", "..", "-p", "label", "notes.txt")
    code, output = labkit(*arguments, cwd=home, **broken_stack(tmp_path / "stack"))
    (folder,) = home.glob("results/*/*")
    assert code == 0, output
    assert records(folder)["01_reads"]["measurements"][1]["name"] == "found"


def test_chapters_are_ordered_and_chosen_by_number(tmp_path):
    names = ["02_b", "03_a", "3_mine", "09_m", "09_m-Copy1", "11_my-model", "12_my model", "100_z"]
    for name in (*names, "Untitled", "._02_b"):
        write_chapter(tmp_path, name, "")

    def chosen(*words):
        return [chapter.name for chapter in select_chapters(tmp_path, words)]

    assert chosen() == names
    assert chosen("3") == chosen("03") == ["03_a", "3_mine"]
    assert chosen("11", "my model", "3_mine.ipynb") == ["3_mine", "11_my-model", "12_my model"]
    assert chosen("09_m") == ["09_m"]
    assert list(passed_over(tmp_path)) == ["Untitled"]
    with pytest.raises(UsageError, match="Untitled.ipynb is not run: a chapter's name is a number"):
        chosen("Untitled")


@pytest.mark.slow
def test_a_copy_is_recorded_under_its_own_name_with_the_originals_claims(tmp_path):
    write_chapter(tmp_path, "Untitled", "")
    body = "for claim in lab.record.claims: lab.claim(claim['id'], 1)\nlab.finish()"
    write_chapter(tmp_path, "02_tinyblock", body)
    (tmp_path / "02_tinyblock.ipynb").rename(tmp_path / "12_模型-[é].ipynb")
    options = {"cwd": tmp_path, **broken_stack(tmp_path / "stack")}
    code, output = labkit("run", "--notebooks", ".", "--out", "run", **options)
    ((name, record),) = records(tmp_path / "run").items()
    assert (code, name, record["chapter"]) == (0, "12_模型-[é]", "12_模型-[é]")
    assert "fp16_nrmse" in [claim["id"] for claim in record["claims"]]
    assert output.count("Untitled.ipynb is not run") == 1


@pytest.mark.slow
def test_a_path_may_start_at_home_and_is_recorded_so(tmp_path):
    write_chapter(tmp_path, "01_a", "lab = labkit.Chapter('01_a', label=label)\nlab.finish()")
    path = tmp_path / "01_a.ipynb"
    path.write_text(path.read_text().replace("label=label, pid", "text=open(label).read(), pid"))
    (tmp_path / "notes.txt").write_text("found")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    options = {"cwd": elsewhere, "HOME": tmp_path, **broken_stack(tmp_path / "stack")}
    run = ("run", "--notebooks=~", "--out=~/run", "-p", "label", "~/notes.txt")
    for arguments in (run, ("report", "~/run", "--out=~/a.html"), ("init", "~/book")):
        code, output = labkit(*arguments, **options)
        assert code == 0, output
    assert list(elsewhere.iterdir()) == []
    assert (tmp_path / "a.html").is_file() and (tmp_path / "book/notebooks").is_dir()
    assert records(tmp_path / "run")["01_a"]["parameters"] == {"label": "~/notes.txt"}
    for file in (tmp_path / "run").glob("*.*"):
        assert f"{tmp_path}/notes" not in file.read_text()


def unheard(*arguments, closing="", cwd=None, **variables):
    """The exit code when both outputs go to a pipe that nobody reads, or are `closing`."""
    gone, pipe = os.pipe()
    os.close(gone)
    command = ["sh", "-c", f'"$@" {closing}', "sh", sys.executable, "-m", "labkit", *arguments]
    with os.fdopen(pipe) as out:
        return subprocess.call(
            command, stdout=out, stderr=out, cwd=cwd, env=environment(**variables)
        )


@pytest.mark.parametrize("closing", ["", ">&- 2>&-"])
def test_closed_output_does_not_change_the_exit_code(tmp_path, closing):
    (tmp_path / "a.log").write_text("&&&& RUNNING TensorRT.trtexec # trtexec\n")
    calls = (["a.log"], ["a.log", "--json"], ["none.log"])
    assert [unheard("trtexec", *call, closing=closing, cwd=tmp_path) for call in calls] == [0, 0, 2]


@pytest.mark.slow
def test_a_run_that_nobody_reads_still_writes_its_report(tmp_path):
    write_chapter(tmp_path, "01_a", "lab.finish()")
    stack = broken_stack(tmp_path / "stack")
    assert unheard("run", "--notebooks", ".", "--out", "run", cwd=tmp_path, **stack) == 0
    assert "01_a" in (tmp_path / "run/report.html").read_text()


def test_a_failed_write_names_its_file(tmp_path):
    limit = ("prlimit", "--fsize=100", "env", "PYTHONDONTWRITEBYTECODE=1")
    code, output = labkit("init", "book", cwd=tmp_path, under=limit)
    assert code == 2 and output.endswith("File too large: 'book/notebooks/01_environment.ipynb'\n")


@pytest.mark.notebooks
def test_plain_papermill_runs_a_chapter(tmp_path):
    source = ROOT / "notebooks/02_tinyblock.ipynb"
    parameters = ["-p", "size", "16", "-p", "channels", "8", "-p", "quick", "True"]
    command = [sys.executable, "-m", "papermill", source, "out.ipynb", *parameters]
    subprocess.run(command, cwd=tmp_path, env=environment(JUPYTER_PREFER_ENV_PATH=1), check=True)
    (folder,) = tmp_path.glob("results/*/*")
    record = records(folder)["02_tinyblock"]
    assert record["status"] != "failed"
    assert record["parameters"] == {"size": 16, "channels": 8, "seed": 0, "quick": True}
    assert str(folder.relative_to(tmp_path)) in (tmp_path / "out.ipynb").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "77"], "01_environment, 02_tinyblock"),
        (["run", "tinyblock", "-p", "sise", "3"], "size, channels"),
        (["run", "1", "-p", "size", "3"], "01_environment: folder"),
        (["run", "02", "-p", "size", "big"], "like 256, not 'big'"),
        (["run", "--board", "../up"], "names a folder"),
        (["run", "--gpu", "99"], "there is no GPU '99'"),
        (["run", "--out", ROOT / "README.md"], "is a file"),
        (["init", ROOT / "README.md"], "is a file"),
        (["report", "nowhere"], "not a folder"),
    ],
)
def test_an_unusable_call_exits_2_with_the_way_out(arguments, expected):
    code, output = labkit(*arguments)
    assert code == 2 and expected in output and len(output.splitlines()) == 1


def test_an_earlier_run_is_not_overwritten(tmp_path):
    (tmp_path / "01_environment.json").write_text("earlier")
    code, output = labkit("run", "01", "--out", tmp_path)
    assert code == 2 and "never overwrites" in output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.notebooks
@pytest.mark.parametrize("body", ["raise ImportError('libcudnn.so.9')", "import os; os.abort()"])
def test_chapter_01_explains_a_torch_that_does_not_import(tmp_path, body):
    code, output = labkit("run", "01", "--out", tmp_path / "run", **broken_stack(tmp_path, body))
    record = records(tmp_path / "run")["01_environment"]
    assert (code, record["status"]) == (1, "failed")
    assert {"torch-unusable", "tensorrt-unusable"} <= {p["code"] for p in record["problems"]}
    assert "fix: " in output and "raised" not in record["error"]


@pytest.mark.notebooks
@pytest.mark.tensorrt
def test_the_real_chapters_run(tmp_path, this_board):
    code, output = labkit("run", "--quick", "--out", tmp_path)
    found = records(tmp_path)
    assert code == 0, output
    assert list(found) == [path.stem for path in CHAPTERS]
    for name, record in found.items():
        # These also need full TensorRT: its plugins, its trtexec and a right fp32 engine.
        allowed = {"passed", "partial"} if name[:2] in ("05", "06", "08") else {"passed"}
        assert record["status"] in ({"partial"} if this_board.lacks("gpu") else allowed)
        assert all(m["value"] is not None or m["reason"] for m in record["measurements"])
    for name, record in found.items():
        assert (tmp_path / f"{name}.ipynb").read_text().count('"image/png": "') == len(
            record["plots"]
        )
    sizes = [
        m["value"] for m in found["02_tinyblock"]["measurements"] if m["name"] == "engine_size"
    ]
    assert len(sizes) >= 2 and all(sizes)


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_notebooks_are_committed_clean(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            assert not cell.outputs and cell.execution_count is None
            lines = cell.source.removeprefix("%step ").splitlines()
            assert not any(line.lstrip().startswith(("!", "%")) for line in lines)
