"""What labkit check takes, what it refuses, and what it leaves behind."""

import json
import os
import pickle
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from browser import page_faults
from checking import assert_repaired, noise

import labkit
from labkit.base.worker import child_environment
from labkit.check.problem import limits
from labkit.check.problem.sizes import read_shapes
from labkit.errors import UsageError

RELU = "g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }"
PRODUCT = "g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }"
TURNED = "g (uint8[2,3] x) => (float[3,2] y) { t = Transpose(x)\n y = Cast<to=1>(t) }"
needs_tensorrt = pytest.mark.tensorrt


def command(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, "-m", "labkit", "check", *map(str, arguments)],
        env=child_environment(),
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr
    return done


def with_header(header, size, rest=b""):
    return struct.pack(size, len(header)) + header + rest


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut short"),
        (lambda whole: whole[: len(whole) // 2], "cut short"),
        (lambda whole: whole[:2], "cut short"),
        (
            b"version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 9\r\n",
            "git lfs pull",
        ),
        (pickle.dumps({"weight": 1}, protocol=2), "torch checkpoint"),
        (b"PK\x03\x04" + bytes(40), "torch checkpoint"),
        (with_header(b'{"w":{"dtype":"F32"}}', "<Q", bytes(8)), "safetensors"),
        (b"ftrt" + bytes(40), "TensorRT engine"),
        (with_header(b'{"stride": 32}', "<I", b"ftrt" + bytes(40)), "TensorRT engine"),
        (b"\n<!DOCTYPE html><html>", "not an ONNX model"),
    ],
)
def test_a_file_that_is_not_onnx_is_refused_with_the_way_out(check, graph_file, content, cause):
    path = graph_file(PRODUCT, w=noise(64, 64))
    path.write_bytes(content(path.read_bytes()) if callable(content) else content)
    with pytest.raises(UsageError, match=cause):
        check(path)
    assert not (path.parent / "out").exists()


@needs_tensorrt
def test_a_real_engine_and_a_real_checkpoint_are_refused(check, graph_file, tmp_path):
    with pytest.raises(UsageError, match="TensorRT engine"):
        check(labkit.build_engine(graph_file(PRODUCT, w=noise(64, 64))).path)
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    with pytest.raises(UsageError, match="torch checkpoint"):
        check(tmp_path / "model.pt")


def test_weights_that_are_missing_or_elsewhere_are_refused(check, graph_file, tmp_path):
    (tmp_path / "inner").mkdir()
    path = graph_file(PRODUCT, "m.onnx", external=True, w=noise(64, 64))
    path = path.rename(tmp_path / "inner/m.onnx")
    with pytest.raises(UsageError, match="m.onnx.data, which is missing"):
        check(path)
    path.with_name("m.onnx.data").symlink_to(tmp_path / "m.onnx.data")
    with pytest.raises(UsageError, match="outside its folder"):
        check(path)
    for location in ("../m.onnx.data", str(tmp_path / "m.onnx.data")):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(UsageError, match="outside its folder"):
            check(path)


@needs_tensorrt
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_model_that_is_linked_into_a_download_cache_works(check, graph_file, tmp_path, link):
    graph_file(PRODUCT, external=True, w=noise(64, 64))
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        link(tmp_path / name, tmp_path / "snapshot" / name)
    result = check(tmp_path / "snapshot/model.onnx")
    assert result and not any("ONNX Runtime" in gap for gap in result.not_checked)
    assert (result.bundle / "model.plan").is_file()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (float[4] x) => (float[4] y) { y = Add(x, ghost) }", "nothing in it makes the value"),
        ("g (float[4] x) => (float[4] y) { a = Add(x, y)\n y = Relu(a) }", "damaged"),
        ("g (string[4] x) => (string[4] y) { y = Identity(x) }", "only tensors of numbers"),
        (
            "g (float[100000,100000] x) => (float[100000,100000] y) { y = Relu(x) }",
            "the limit is 4",
        ),
        (
            "g (float[1] x) => (float y) { s = Constant<value=int64[2] {1000000, 1000000}>()\n"
            "big = Expand(x, s)\n y = ReduceSum<keepdims=0>(big) }",
            "'big' would take",
        ),
        (
            'g (float[4] x) => (float[4] y) { y = local.f(x) }\n<domain: "local", opset_import: '
            '["" : 20, "local" : 1]> f (a) => (b) { b = local.f(a) }',
            "calls itself",
        ),
    ],
    ids=["dangling", "cycle", "strings", "huge input", "huge value", "recursion"],
)
def test_a_graph_that_is_broken_or_past_a_limit_is_refused(check, graph_file, text, cause):
    with pytest.raises(UsageError, match=cause):
        check(graph_file(text))


def test_functions_that_multiply_are_counted_without_inlining(check, graph_file):
    header = '<domain: "local", opset_import: ["" : 20, "local" : 1]>'
    functions = [f"{header} f0 (a) => (b) {{ b = Relu(a) }}"] + [
        f"{header} f{i} (a) => (b) {{ c = local.f{i - 1}(a)\n b = local.f{i - 1}(c) }}"
        for i in range(1, 23)
    ]
    text = "\n".join(["g (float[4] x) => (float[4] y) { y = local.f22(x) }", *functions])
    with pytest.raises(
        UsageError, match=f"4,194,304 nodes, and the limit is {limits.MOST_NODES:,}"
    ):
        check(graph_file(text))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": noise(2, 4), "b": noise(1)}, r"named \['a', 'b'\], but the model takes \['x'\]"),
        ({"x": noise(2, 5)}, r"shape 2x5, but the model takes \[n, 4\]"),
        ({"x": noise(4)}, "shape 4, but"),
        ({"x": np.array([{}], object)}, "pickled"),
        ({"x": np.full((1, 4), "a")}, "holds <U1"),
        ({"x": np.full((1, 4), 1e300)}, "float32 cannot hold"),
        ({"x": np.full((1, 4), np.nan)}, "has NaN"),
    ],
)
def test_unusable_inputs_are_refused(check, graph_file, tmp_path, arrays, cause):
    np.savez(tmp_path / "inputs.npz", **arrays)
    with pytest.raises(UsageError, match=cause):
        check(graph_file(RELU), tmp_path / "inputs.npz")


def test_an_input_file_of_another_kind_is_refused(check, graph_file, tmp_path):
    model, path = graph_file(RELU), tmp_path / "inputs.npz"
    np.savez(path, x=noise(2, 4))
    for content, cause in [
        (path.read_bytes()[:100], "cut short"),
        (b"", "cut short"),
        (pickle.dumps({"x": 1}), "is a pickle"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UsageError, match=cause):
            check(model, path)
    torch.save({"x": torch.ones(2, 4)}, path)
    with pytest.raises(UsageError, match="torch.save"):
        check(model, path)


LOOKUP = """g (int64[b,t] input_ids, float[b,t] attention_mask) => (float[b,t] y) {
    rows = Gather(table, input_ids)
    y = Mul(rows, attention_mask)
}"""


@needs_tensorrt
def test_inputs_as_people_save_them_are_converted_with_a_note(check, graph_file, tmp_path):
    ids, mask = np.int32([[1, 2, 3]]), np.asfortranarray(np.ones((1, 3), ">f8"))
    np.savez_compressed(tmp_path / "inputs.npz", attention_mask=mask, input_ids=ids)
    result = check(graph_file(LOOKUP, table=noise(10)), tmp_path / "inputs.npz")
    assert result and "from int32 to int64" in result.notes[0] and "float64" in result.notes[1]
    np.save(tmp_path / "one.npy", noise(2, 4))
    assert "had no name" in check(graph_file(RELU), tmp_path / "one.npy").notes[0]


def test_inputs_that_the_model_cannot_run_on_are_refused(check, graph_file):
    model = graph_file(LOOKUP, table=noise(10))
    for ids, cause in [([[1, 2, 99]], "out of data bounds"), ([[1, 2]], "does not run on these")]:
        with pytest.raises(UsageError, match=cause):
            check(model, {"input_ids": np.int64(ids), "attention_mask": np.ones((1, 3))})


@needs_tensorrt
def test_generated_ids_fit_their_table_and_masks_have_padding(check, graph_file):
    result = check(graph_file(LOOKUP, table=noise(10)))
    with np.load(result.folder / "checked_inputs.npz") as inputs:
        assert set(inputs["input_ids"].ravel()) == set(range(10))
        assert set(inputs["attention_mask"].ravel()) == {0, 1}
    assert "input_ids:1x128,attention_mask:1x128" in result.notes[0]


def test_sizes_that_cannot_be_guessed_are_asked_for(check, graph_file):
    model = graph_file(
        "g (float[n,m] x) => (float[7,11] y) { y = Reshape(x, size) }", size=np.int64([7, 11])
    )
    with pytest.raises(UsageError, match=r"`shapes`.*It takes x \[n, m\]"):
        check(model)


RANGE = ((1, 4), (2, 4), (8, 4))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("x:2x4", {"x": ((2, 4),) * 3}),
        ("'in:0':3, x:scalar", {"in:0": ((3,),) * 3, "x": ((),) * 3}),
        ("x:1x4/2x4/8x4", {"x": RANGE}),
        ("x:1x4..2x4..8x4", {"x": RANGE}),
        ("--minShapes=x:1x4 --optShapes=x:2x4 --maxShapes=x:8x4", {"x": RANGE}),
        ("min=x:1x4;opt=x:2x4;max=x:8x4", {"x": RANGE}),
        ("--shapes=x:2x4", {"x": ((2, 4),) * 3}),
        ("x:5,*:3", {"in:0": ((3,),) * 3, "x": ((5,),) * 3}),
        ({"x": RANGE}, {"x": RANGE}),
    ],
)
def test_shapes_are_read_in_each_spelling(spec, expected):
    assert read_shapes(spec, ["in:0", "x"]) == expected


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("2x4", "cannot read"),
        ("x:2x-1", "cannot read"),
        ("x:2x4,x:3x4", "each once"),
        ("x:1x4/2x4", "three shapes"),
        ("x:4x4/2x4/8x4", "min <= opt <= max"),
        ("z:2x4", r"the inputs are \['x'\]"),
        ("x:2x5", r"takes \[n, 4\]"),
        ("x:3x4/4x4/8x4", "outside `shapes"),
        ("x:1x4/2x4/9999999999x4", "the limit is"),
        ("--minShapes=x:1x4", "same inputs"),
    ],
)
def test_unusable_shapes_are_refused(check, graph_file, spec, cause):
    with pytest.raises(UsageError, match=cause):
        check(graph_file(RELU), {"x": noise(2, 4)}, shapes=spec)


@needs_tensorrt
@pytest.mark.slow
def test_the_command_exits_0_1_and_2_and_changes_no_file_of_the_users(graph_file, tmp_path):
    graph_file(PRODUCT, "good.onnx", external=True, w=noise(64, 64))
    bad = onnx.load(graph_file(TURNED, "bad.onnx"))
    bad.graph.node[0].name = name = "<script>[red]\x1b[2J"
    onnx.save(bad, tmp_path / "bad.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (elsewhere := tmp_path / "elsewhere").mkdir()

    done = command("../bad.onnx", "--out", "out", cwd=elsewhere)
    stored = json.loads((elsewhere / "out/check.json").read_text())
    assert done.returncode == 1 and "[red]\\x1b" in done.stdout and "\x1b" not in done.stdout
    assert stored["findings"][0]["node"] == name and stored["findings"][0]["repaired"]
    assert "<script>" not in (elsewhere / "out/report.html").read_text()

    done = command("out/repaired.onnx", "--out", "out", cwd=elsewhere)
    assert done.returncode == 2 and "would overwrite" in done.stderr
    assert (elsewhere / "out/repaired.onnx").exists()

    done = command("../good.onnx", "--out", "out", cwd=elsewhere)
    assert done.returncode == 0 and "No problem was found" in done.stdout
    assert not (elsewhere / "out/repaired.onnx").exists()  # It was another model's.
    assert before == {path: path.read_bytes() for path in before}
    assert set(tmp_path.iterdir()) == {*before, elsewhere}


@pytest.mark.parametrize("name", ["report.html", "repaired.onnx", "check.json"])
def test_a_file_that_no_check_wrote_is_not_replaced(check, graph_file, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="would overwrite"):
        check(graph_file(RELU), out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@needs_tensorrt
@pytest.mark.slow
def test_the_page_opens_offline_at_any_width(check, graph_file):
    result = check(graph_file(TURNED, f"{'long' * 30}.onnx"))
    assert page_faults(result.folder / "report.html") == []


@needs_tensorrt
def test_a_repair_with_large_weights_brings_them_along(check, graph_file, monkeypatch):
    monkeypatch.setattr("labkit.graph.model_file.INLINE_LIMIT", 1000)
    text = "g (uint8[64,2] x) => (float[2,64] y) { t = Transpose(x)\n f = Cast<to=1>(t)\n"
    model = graph_file(f"{text} y = MatMul(f, w) }}", w=noise(64, 64))
    inputs = {"x": np.arange(128, dtype=np.uint8).reshape(64, 2)}
    result = check(model, inputs)
    assert "repaired.onnx.data" in result.files
    assert_repaired(result, model, inputs)


@needs_tensorrt
@pytest.mark.slow
def test_an_onnx_file_is_checked_by_one_worker_and_without_torch_where_there_is_no_gpu(
    graph_file, tmp_path, this_board
):
    # A Python that starts says so, and so does one that imports torch.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        f"log = open({str(tmp_path / 'log')!r}, 'a', buffering=1)\n"
        "print('start', file=log)\n"
        "sys.addaudithook(lambda event, details: event == 'import' and details[0] == 'torch._C'"
        " and print('torch', file=log))"
    )
    path = os.pathsep.join([str(tmp_path), child_environment()["PYTHONPATH"]])
    call = [sys.executable, "-m", "labkit", "check", graph_file(RELU), "--out", tmp_path / "out"]
    subprocess.run(call, env=child_environment() | {"PYTHONPATH": path}, check=True)
    events = (tmp_path / "log").read_text().split()
    assert events.count("start") == 2 or this_board.gpu  # NVIDIA's libraries may start their own.
    assert ("torch" in events) == bool(this_board.gpu)
