"""What a bundle keeps of its user, how a CI reads a verdict, and new weights on an old recipe."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from checking import chain, found, noise
from commands import labkit as command
from PIL import Image

import labkit
from labkit.base.machine.gpu import Gpu
from labkit.base.records.bundle import read_manifest, read_test, write_manifest
from labkit.check.search import refusals
from labkit.errors import RunError, UnavailableError, UsageError

pytestmark = pytest.mark.tensorrt
PRODUCT = "g (float[32,64] x) => (float[32,64] y) { y = MatMul(x, w) }"


def stored_arrays(bundle):
    return [array for file in bundle.glob("*.npz") for array in np.load(file).values()]


@pytest.mark.parametrize("keep", [False, True])
def test_a_bundle_holds_no_picture_and_no_name_unless_asked(check, graph_file, tmp_path, keep):
    (folder := tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 255, (4, 8, 8, 3), "u1")
    for index, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"patient_{index}.png")
    model = graph_file("g (float[n,3,8,8] x) => (float[n,3,8,8] y) { y = Tanh(x) }")
    options = {"preprocess": "unit", "metric": "cosine", "shapes": "x:1x3x8x8/1x3x8x8/3x3x8x8"}
    bundle = check(model, folder, precision="fp16", keep_samples=keep, **options).bundle
    real = np.sort(pixels.reshape(4, -1) / 255)  # So that a shuffle would not pass.
    stored = [np.sort(array[0].ravel()) for array in stored_arrays(bundle)]
    assert any(np.allclose(one, other, atol=5e-3) for one in real for other in stored) == keep
    assert any(b"patient" in file.read_bytes() for file in bundle.iterdir()) == keep
    assert len(read_manifest(bundle).tests) == 2


def test_a_bundle_holds_no_tokens_and_its_stand_ins_suit_the_model(check):
    torch.manual_seed(0)
    model, tokens = torch.nn.Embedding(5000, 8), torch.randint(5000, (1, 40))
    inputs, outputs, _ = read_test(check(model, tokens).bundle / "test0.npz")
    assert len(set(inputs["input"].ravel()) & set(tokens.ravel().tolist())) < 4
    labkit.compare(outputs["y"], model(torch.tensor(inputs["input"]))).require()


def test_where_nothing_can_stand_in_the_way_out_is_named(check, graph_file):
    text = "g (float[n] x) => (float[n] y) { a = Sub(x, far)  y = Log(a) }"
    model, inputs = graph_file(text, far=np.float32(1000)), {"x": noise(8) + 1002}
    with pytest.raises(UsageError, match="`keep_samples`"):
        check(model, inputs)
    assert check(model, inputs, keep_samples=True).bundle
    assert check(model, {"x": noise(64) + 1002}).bundle


@pytest.mark.gpu
def test_an_int8_bundle_proves_itself_on_a_new_board_without_samples(check, graph_file):
    samples = [{"x": np.roll(noise(32, 64), shift)} for shift in range(4)]
    bundle = check(
        graph_file(PRODUCT, w=noise(64, 64)), samples, precision="int8", metric="cosine"
    ).bundle
    manifest = read_manifest(bundle)
    assert manifest.precision.startswith("int8") and not manifest.samples
    (bundle / "manifest.json").unlink()
    write_manifest(bundle, replace(manifest, gpu="Another GPU"))
    loaded = labkit.load(bundle)
    assert loaded.folder != bundle and loaded(samples[0]["x"]).isfinite().all()
    assert loaded(samples[0]["x"] * 10).isnan().all()


@pytest.mark.parametrize("how", ["filled", "scaled", "given"])
def test_an_attention_mask_is_a_pass(check, how):
    lowest, future = torch.finfo(torch.float32).min, torch.ones(6, 6).triu(1)

    class Attention(torch.nn.Module):
        def forward(self, x, mask):
            if how == "filled":
                mask = torch.zeros(6, 6).masked_fill(mask.bool(), lowest)
            return (x @ x.mT + mask * (lowest if how == "scaled" else 1)).softmax(-1) @ x

    example = torch.randn(2, 6, 8) / 2, future * (lowest if how == "given" else 1)
    result = check(Attention(), example, precision="fp16")
    assert result and result.status in ("passed", "partial") and result.kept_fp32


def test_unproven_fails_only_where_no_gpu_compared_the_engine(check, graph_file, this_board):
    model = graph_file(PRODUCT, w=noise(64, 64))
    assert check(model) and bool(check(model, fail_on="unproven")) == bool(this_board.gpu)
    with pytest.raises(UsageError, match="finding, unrepaired, unproven"):
        check(model, fail_on="never")


def test_a_gpu_that_cannot_be_used_fails_by_default(graph_file, this_board, one_worker, tmp_path):
    board = replace(
        this_board, gpu=Gpu("A GPU", "9.0", 80), torch=replace(this_board.torch, launched=False)
    )
    model = graph_file(PRODUCT, w=noise(64, 64))
    result = labkit.check_model(
        model, board=board, worker=one_worker, out=tmp_path / "out", fail_on="unrepaired"
    )
    assert not result and found(result) == [("gpu-unusable", None)] and not result.bundle


@pytest.mark.parametrize("when", ["from the start", "as the engine loads"])
def test_a_full_gpu_is_an_error_and_the_earlier_bundle_stays(
    check, graph_file, this_board, one_worker, monkeypatch, when
):
    def no_room(*_):
        raise RunError("CUDA error: out of memory")

    model = graph_file(PRODUCT, w=noise(64, 64))
    earlier, starts = check(model), when != "from the start"
    its_torch = replace(this_board.torch, launched=starts, launch_error="CUDA: out of memory")
    board = replace(this_board, gpu=Gpu("A GPU", "9.0", 80), torch=its_torch)
    monkeypatch.setattr("labkit.check.problem.workdir.share_in_use", partial(float, 0.99))
    monkeypatch.setattr("labkit.check.search.judges.Gpu.call", no_room)
    with pytest.raises(UnavailableError, match="out of memory, and 99% of it is taken"):
        labkit.check_model(model, board=board, worker=one_worker, out=earlier.folder)
    assert read_manifest(earlier.bundle).files


@pytest.mark.slow
def test_the_commands_tell_a_ci_that_has_lost_its_gpu(check, graph_file, this_board, monkeypatch):
    bundle = check(model := graph_file(PRODUCT, w=noise(64, 64))).bundle
    assert command("verify", bundle)[0] == (0 if this_board.gpu else 1)
    assert command("verify", bundle.parent)[0] == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert command("verify", bundle)[0] == 1
    assert command("check", model, "--fail-on", "unproven", "--out", bundle.parent)[0] == 1


def test_in_fp32_only_an_engine_shows_rounding_to_be_harmless(graph_file, this_board, one_worker):
    model, said = graph_file(PRODUCT, w=noise(64, 64)), {}
    for precision in ("fp32", "fp16"):
        with labkit.ModelCheck(
            model, precision=precision, board=this_board, worker=one_worker
        ) as steps:
            said[precision] = "no harm" in steps.check_precision().attrs["empty"]
    assert said == {"fp32": bool(this_board.gpu), "fp16": True}


def test_the_script_asks_for_a_plugin_that_its_engine_needs(check, graph_file):
    pytest.importorskip("cuda.bindings")
    bundle = check(graph_file(PRODUCT, w=noise(64, 64))).bundle
    stored = json.loads((bundle / "manifest.json").read_text()) | {"plugins": ["labkit::Warp"]}
    (bundle / "manifest.json").write_text(json.dumps(stored))
    environment = {name: value for name, value in os.environ.items() if name != "LABKIT_PLUGIN"}
    done = subprocess.run([sys.executable, bundle / "run.py"], capture_output=True, env=environment)
    assert done.returncode == 1 and b"needs the plugin labkit::Warp" in done.stderr


def searched_for(graph_file, gain=1.0, offset=3000):
    """It needs a rewrite, and fp32 for a cancellation."""
    fault = "up = Add({x}, offset)\n down = Sub(up, offset)\n {y} = Trilu(down)"
    text, weights = chain(9, 5, fault)
    weights = {name: array * np.float32(gain) for name, array in weights.items()}
    return graph_file(text, offset=np.float32(offset), **weights)


def test_new_weights_take_one_build_with_the_earlier_recipe(
    check, graph_file, tmp_path, monkeypatch
):
    first = check(searched_for(graph_file), precision="fp16", out=tmp_path / "first")
    recipe = read_manifest(first.bundle).recipe
    assert first.status == "repaired" and {"make_up", "make_down"} <= set(recipe["fp32"])
    builds, ask = [], refusals.ask_whole
    monkeypatch.setattr(refusals, "ask_whole", lambda *a, **k: builds.append(1) or ask(*a, **k))
    second = check(searched_for(graph_file, gain=1.1), like=first.bundle)
    assert second and second.applied == "fp16" and len(builds) == 1
    assert read_manifest(second.bundle).recipe["fp32"] == recipe["fp32"]
    assert second.comparisons and not any(row["problem"] for row in second.comparisons)


def test_a_recipe_that_does_not_hold_is_searched_for_again(check, graph_file, tmp_path):
    first = check(searched_for(graph_file, offset=0), precision="fp16", out=tmp_path / "first")
    assert "fp32" not in read_manifest(first.bundle).recipe
    second = check(searched_for(graph_file), like=first.bundle)
    assert "precision-loss" in dict(found(second)) and second.status == "repaired"
    assert check(graph_file(PRODUCT, w=noise(64, 64)), like=first.bundle).applied == "fp16"


def test_eight_bits_are_calibrated_again_and_held_to_the_same_metric(check, graph_file, tmp_path):
    samples = [{"x": np.roll(noise(32, 64), shift)} for shift in range(4)]
    options = {
        "precision": "int8",
        "metric": "cosine",
        "tolerance": 0.98,
        "out": tmp_path / "first",
    }
    first = check(graph_file(PRODUCT, w=noise(64, 64)), samples, **options)
    louder = [{"x": sample["x"] * 50} for sample in samples]
    second = check(graph_file(PRODUCT, w=noise(64, 64).T), louder, like=first.bundle)
    assert second and second.quantized_share == 1 and not second.layers
    assert {(row["metric"], row["limit"]) for row in second.metrics} >= {("cosine", 0.98)}
