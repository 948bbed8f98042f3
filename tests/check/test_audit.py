"""labkit audit, on a real plan and on headers as other releases write them."""

import json
import os
import shlex
import struct
from dataclasses import replace

import onnx
import pytest
from boards import NO_GPU, ORIN_NANO, RTX_5060_TI
from commands import labkit as command
from commands import records

import labkit
from labkit.base.machine.board import TensorRT
from labkit.errors import UsageError

GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
g (float[N,4] x) => (float[N,4] y) { [a] t = Relu(x)  [b] y = Tanh(t) }"""


def header(magic, release, form=1, size=64):
    return struct.pack("<4s4xI4xQ4B", magic, form, size, *release).ljust(64, b"\0")


def with_metadata(plan):
    text = json.dumps({"author": "Ultralytics"}).encode()
    return struct.pack("<I", len(text)) + text + plan


def rows(folder, board=RTX_5060_TI):
    return labkit.audit(folder, board).set_index("file").to_dict("index")


SAME, OLDER = header(b"ftrt", (10, 16, 1, 11)), header(b"ftrt", (8, 6, 1, 6))


@pytest.mark.parametrize(
    ("content", "built_by", "runs", "reason"),
    [
        (SAME, "TensorRT 10.16.1.11", "unknown", "which GPU"),
        (OLDER, "TensorRT 8.6.1.6", "no", "this board has TensorRT 10.16.1.11"),
        (header(b"ftrt", (10, 16, 1, 110)), "TensorRT 10.16.1.110", "no", "this board has"),
        (header(b"vtrt", (1, 4, 0, 76)), "TensorRT-RTX 1.4.0.76", "no", "this board has"),
        (header(b"ptrt", (10, 16, 1, 11), form=232), "TensorRT 8.5", "no", "this board has"),
        (with_metadata(OLDER), "TensorRT 8.6.1.6", "no", "this board has"),
        (with_metadata(SAME)[:-5], "TensorRT 10.16.1.11", "no", "truncated by 5 bytes"),
        (with_metadata(b""), "unknown", "no", "ends before"),
        (b"", "unknown", "no", "empty"),
        (header(b"ptrt", (200, 3, 7, 9), form=96), "unknown", "unknown", "not one that labkit"),
        (header(b"PK\3\4", (10, 16, 1, 11)), "unknown", "unknown", "not one that labkit"),
        (b"version https://git-lfs.github.com/spec/v1\n", "unknown", "unknown", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_is_read_and_never_guessed(tmp_path, content, built_by, runs, reason):
    (tmp_path / "a.engine").write_bytes(content)
    row = rows(tmp_path)["a.engine"]
    assert (row["built_by"], row["runs"], row["command"]) == (built_by, runs, "")
    assert reason in row["reason"]


def test_a_jetson_gives_three_numbers_of_its_release(tmp_path):
    (tmp_path / "a.plan").write_bytes(header(b"ftrt", (10, 3, 0, 30)))
    assert "the release is this board's" in rows(tmp_path, ORIN_NANO)["a.plan"]["reason"]


def test_a_folder_as_people_have_it(tmp_path):
    for name in ("deep/er/A.TRT", ".venv/a.plan", "lib/site-packages/a.plan", "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(OLDER)
    (tmp_path / "linked.plan").symlink_to("deep/er/A.TRT")
    (tmp_path / "dangling.plan").symlink_to("nowhere")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.engine")
    assert {file: row["runs"] for file, row in rows(tmp_path).items()} == {
        "dangling.plan": "unknown",
        "deep/er/A.TRT": "no",
        "linked.plan": "no",
        "pipe.engine": "unknown",
    }
    with pytest.raises(UsageError, match="is not a folder"):
        labkit.audit(tmp_path / "notes.txt", NO_GPU)


@pytest.mark.tensorrt
def test_a_real_plan_is_judged_by_its_record_and_gets_its_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph, plan = tmp_path / "-it's a $net.onnx", tmp_path / "out.plan"
    onnx.save(onnx.parser.parse_model(GRAPH), graph)
    ranges = {"x": [(1, 4), (2, 4), (8, 4)]}
    record = labkit.build_engine(graph, plan, precision="fp16", profiles=ranges).record
    board = replace(RTX_5060_TI, tensorrt=TensorRT(*record.tensorrt.split()))
    (tmp_path / "bad.onnx").write_text("no graph")
    labkit.write_engine(plan, plan.read_bytes(), replace(record, gpu=board.gpu.label))
    labkit.write_engine("t4.plan", plan.read_bytes(), replace(record, gpu="Tesla T4"))

    found = rows(".", board)
    assert (found["out.plan"]["built_by"], found["out.plan"]["runs"]) == (record.tensorrt, "yes")
    assert found["t4.plan"]["runs"] == "no" and "Tesla T4" in found["t4.plan"]["reason"]
    options = ["--precision", "fp16", "--shapes", "x:1x4/2x4/8x4"]
    assert shlex.split(found["t4.plan"]["command"])[1:] == ["check", f"./{graph.name}", *options]
    assert found[graph.name]["reason"].endswith("of 2 nodes on the CPU")
    assert found["bad.onnx"]["runs"] == "unknown"

    graph.unlink()
    plan.write_bytes(plan.read_bytes()[:-1] + b"?")
    assert "not the ones that were built" in labkit.audit(".", board).reason[1]


@pytest.mark.slow
@pytest.mark.tensorrt
def test_the_command_and_chapter_01_say_what_to_rebuild(tmp_path):
    models = tmp_path / "my models"
    models.mkdir()
    onnx.save(onnx.parser.parse_model(GRAPH), models / "net.onnx")
    (models / "net.onnx_b1_gpu0_fp16.engine").write_bytes(OLDER)
    labkit.check_model(models / "net.onnx", shapes="x:1x4", out=models / "checked")

    code, output = command("audit", "my models", cwd=tmp_path)
    assert code == 1 and "built by TensorRT 8.6.1.6" in output
    assert "check 'my models/net.onnx'" in output and "1 must be rebuilt" in output
    (row,) = labkit.audit(models / "checked", RTX_5060_TI).query("kind == 'engine'").itertuples()
    assert shlex.split(row.command)[1:] == ["verify", str(models / "checked/bundle")]

    assert command("run", "01", "-p", "folder", "my models", "--out", "run", cwd=tmp_path)[0] == 0
    problems = records(tmp_path / "run")["01_environment"]["problems"]
    assert [problem["severity"] for problem in problems if problem["code"] == "rebuild"] == [
        "warning"
    ]
    page = (tmp_path / "run/report.html").read_text()
    assert "1 engine(s) in my models must be rebuilt" in page and "TensorRT 8.6.1.6" in page
