"""The bundle that a check writes, and labkit.load."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from checking import as_if_from_another_gpu, noise

import labkit
from labkit.base.records.bundle import read_manifest, read_test, write_manifest, write_test
from labkit.errors import EngineRefusedError, UnavailableError, UsageError

pytestmark = pytest.mark.tensorrt
RANGE = "x:1x8/2x8/6x8"


class Nested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(8, 8)

    def forward(self, x, gain=1.0, mask=None):
        y = self.mix(x) * gain
        return {"logits": y, "present": [(y.sin(), y.argmax(1))], "loss": None}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Nested().eval()


@pytest.fixture
def bundle(check, model):
    return check(model, (torch.randn(2, 8), 2.0), precision="fp16", shapes=RANGE).bundle


def rewrite(bundle, **changes):
    manifest = replace(read_manifest(bundle), **changes)
    (bundle / "manifest.json").unlink()
    return manifest


def assert_right(loaded, model, x):
    got, want = loaded(x.cuda(), 2.0), model(x, 2.0)
    assert got.keys() == want.keys() and got["loss"] is None and type(got["present"][0]) is tuple
    labkit.compare(got["logits"], want["logits"], "fp16").require()
    return got["logits"], want["logits"]


def test_it_holds_the_graph_the_plan_and_tests_and_no_path_or_pickle(bundle, model, tmp_path):
    manifest = read_manifest(bundle)
    assert manifest.parts == ["model.plan"] and manifest.precision == "fp16"
    assert manifest.inputs == {"x": [[1, 8], [2, 8], [6, 8]]}
    assert {"--onnx=model.onnx", "--maxShapes=x:6x8"} <= set(shlex.split(manifest.trtexec))
    for name, rows in zip(manifest.tests, (2, 1, 6), strict=True):
        inputs, outputs, _ = read_test(bundle / name)
        expected = model(torch.from_numpy(inputs["x"]), 2.0)["logits"]
        assert len(expected) == rows and labkit.compare(outputs["logits"], expected)
    for file in bundle.iterdir():
        for path in (
            __file__,
            str(tmp_path.parent),
            sys.prefix,
            f"{tempfile.gettempdir()}/labkit-",
        ):
            assert path.encode() not in file.read_bytes(), (file, path)


@pytest.mark.parametrize("name", ["model.onnx", "model.plan", "test1.npz", "manifest.json"])
def test_damage_is_refused_with_its_cause(check, graph_file, name):
    graph = graph_file("g (float[n,8] x) => (float[n,8] y) { y = MatMul(x, w) }", w=noise(8, 8))
    file = (bundle := check(graph, shapes=RANGE).bundle) / name
    content = file.read_bytes()
    edited = content.replace(b'"tolerance": 0', b'"tolerance": 9')
    for damaged in (content[:-9], edited if edited != content else content[::-1]):
        file.write_bytes(damaged)
        with pytest.raises(EngineRefusedError, match=f"{name} is damaged"):
            labkit.load(bundle)
    file.unlink()
    with pytest.raises(labkit.LabkitError, match=f"{name} is missing|has no {name}"):
        labkit.load(bundle)


def test_a_manifest_is_read_for_its_content_and_its_format(bundle, this_board):
    stored = json.loads((file := bundle / "manifest.json").read_text())
    file.write_text(json.dumps(stored, indent=4), "utf-8-sig", newline="\r\n")
    assert read_manifest(bundle).model == "Nested"
    with pytest.raises(UsageError, match=f"Give {bundle}"):
        labkit.load(bundle.parent)
    if this_board.lacks("gpu"):
        with pytest.raises(UnavailableError, match="needs a GPU"):
            labkit.load(bundle)
    file.write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(EngineRefusedError, match="a newer labkit"):
        labkit.load(bundle)


def test_a_later_check_replaces_it_but_not_a_file_of_the_users(check, graph_file):
    good = graph_file("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    bundle = check(good).bundle
    with pytest.raises(UsageError, match="would overwrite .*model.onnx"):
        check(bundle / "model.onnx")
    (mine := bundle / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="would overwrite .*notes.txt"):
        check(good)
    mine.unlink()
    bad = graph_file("g (float[4] x) => (float[4] y) { y = local.Mine(x) }", "bad.onnx")
    assert check(bad).bundle is None and not bundle.exists()


@pytest.mark.slow
def test_fail_on_unrepaired_passes_a_verified_hybrid(graph_file, tmp_path, this_board):
    graph = graph_file("g (float[2,3,3] x) => (float[2] y) { a = Relu(x)\n y = Det(a) }")
    command = [sys.executable, "-m", "labkit", "check", graph, "--out", tmp_path / "out"]
    done = subprocess.run([*command, "--fail-on", "unrepaired"], capture_output=True, text=True)
    assert done.returncode == 0 and "hybrid" in done.stdout
    assert this_board.gpu or "labkit.load(" in done.stdout  # On a GPU the original is the faster.
    assert read_manifest(tmp_path / "out/bundle").outside == ["make_y"]
    assert subprocess.run(command, capture_output=True).returncode == 1


@pytest.mark.gpu
def test_it_is_called_as_the_original_and_no_call_overwrites_another(bundle, model, tmp_path):
    loaded = labkit.load(shutil.move(bundle, tmp_path / "moved"))
    assert isinstance(loaded, torch.nn.Module) and loaded.folder.name == "moved"
    results = [assert_right(loaded, model, torch.randn(rows, 8)) for rows in (2, 4, 5) * 5]
    assert all(labkit.compare(got, want, "fp16") for got, want in results)
    assert 6 in {shapes["x"][0] for shapes in loaded.program.parts[0].shapes}
    assert labkit.compare(*assert_right(loaded, model, torch.randn(15, 8)), "fp16")
    x = torch.randn(8, 2, requires_grad=True).T.double()  # On the CPU, and not contiguous.
    with torch.inference_mode():
        assert labkit.compare(
            loaded(x=x, gain=2.0, mask=None)["logits"], model(x.float(), 2.0)["logits"], "fp16"
        )
    for given, named, said in [
        ((x, 3.0), {}, "gain was frozen at 2.0"),
        ((x, 2.0), {"mask": x}, "mask was not among"),
        ((), {"gain": 2.0}, "'x' is missing"),
        ((x,), {}, "gain is missing"),
        ((torch.ones(4, 9), 2.0), {}, "has shape"),
    ]:
        with pytest.raises(UsageError, match=said):
            loaded(*given, **named)
    frugal = labkit.load(loaded.folder, memory_mib=0)
    assert_right(frugal, model, torch.randn(2, 8))
    assert not frugal.program.parts[0].shapes


@pytest.mark.gpu
def test_on_another_board_it_rebuilds_once_and_never_runs_unverified(bundle, model, capsys):
    as_if_from_another_gpu(bundle)
    first = labkit.load(bundle)
    assert first.folder != bundle and "checked on Another GPU" in capsys.readouterr().err
    assert_right(labkit.load(bundle), model, torch.randn(3, 8))
    assert capsys.readouterr().err == ""

    manifest = rewrite(bundle, gpu=first.manifest.gpu)
    inputs, outputs, _ = read_test(bundle / "test0.npz")
    write_test(bundle / "test0.npz", inputs, outputs | {"logits": outputs["logits"] * 1.1}, {})
    write_manifest(bundle, manifest)
    with pytest.raises(EngineRefusedError, match="no right engine could be built.*logits"):
        labkit.load(bundle)


@pytest.mark.gpu
@pytest.mark.parametrize("last", ["y = ArgMax<axis=1>(a)", "m = Less(a, w)\n y = NonZero(m)"])
def test_a_bundle_made_without_a_gpu_is_rebuilt_and_verified(graph_file, tmp_path, last):
    text = f"g (float[512,512] x) => (int64[?,?] y) {{ a = MatMul(x, w)\n {last} }}"
    graph = graph_file(text, w=noise(512, 512))
    command = [sys.executable, "-m", "labkit", "check", graph, "--precision", "fp16"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, "--out", tmp_path / "out"], env=hidden, capture_output=True)
    bundle = tmp_path / "out/bundle"
    assert read_manifest(bundle).gpu is None
    loaded = labkit.load(bundle)
    assert loaded.manifest.gpu and loaded.folder != bundle
    loaded.self_check()


@pytest.mark.gpu
def test_its_script_needs_no_labkit_and_can_fail(bundle):
    code = "import runpy, sys; sys.modules.update(labkit=None, torch=None, onnx=None); "
    command = [
        sys.executable,
        "-c",
        f"{code}runpy.run_path({str(bundle / 'run.py')!r}, None, '__main__')",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("right") == 9, done
    (bundle / "model.plan").write_bytes(b"from another GPU")
    inputs, outputs, _ = read_test(bundle / "test0.npz")
    write_test(
        bundle / "test0.npz", inputs, outputs | {"logits": np.roll(outputs["logits"], 1)}, {}
    )
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.count("WRONG") == 1, done


def test_loading_one_engine_imports_no_onnx_library():
    code = (
        "import sys, labkit; labkit.load; sys.exit(bool({'onnx', 'onnxruntime'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_loading_the_bundle_of_a_check_that_gave_none_says_so():
    with pytest.raises(UsageError, match="gave no bundle"):
        labkit.load(None)
