"""What a first run on another board needs of a build: plugins, patience and the right GPU."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import labkit
from labkit.base.files import cache_dir
from labkit.base.machine.gpu import Gpu
from labkit.base.records.engine import read_record
from labkit.base.worker import Heartbeat, child_environment
from labkit.engine import store
from labkit.engine.backend import Backend, Log, backend
from labkit.engine.caches import timing_cache_on
from labkit.engine.inquiry import ask
from labkit.errors import EngineRefusedError
from labkit.graph.analysis import flatten
from labkit.graph.lowering import lower
from labkit.graph.model_file import save_model
from labkit.graph.recipe import SPLITTING, Recipe

pytestmark = pytest.mark.tensorrt
WATCH = """
import sys, labkit
def note(frame, event, function):
    if event in ("call", "c_call"):
        names.append(function.__name__ if event == "c_call" else frame.f_code.co_name)
names, backend = [], labkit.backend()
sys.setprofile(note)
backend.{}
sys.setprofile(None)
print(names.count("init_libnvinfer_plugins"))"""


@pytest.fixture
def graph(graph_file):
    return graph_file("g (float[1,8] x) => (float[1,8] y) { y = Tanh(x) }")


@pytest.mark.parametrize("first", ["new_builder()", "runtime"])
def test_nvidias_plugins_are_registered_before_parsing_and_before_loading(first):
    call = [sys.executable, "-c", WATCH.format(first)]
    assert subprocess.check_output(call, env=child_environment()).split()[-1] == b"1"


def test_full_tensorrt_builds_an_operator_that_is_one_of_its_plugins(graph_file):
    if labkit.backend().flavour != "TensorRT":
        pytest.skip("TensorRT-RTX has no such plugins")
    text = """g (float[1,2,8,8] x, float[1,4] boxes, int64[1] at) => (float[1,2,2,2] y)
        { y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, boxes, at) }"""
    feed = {"x": np.random.rand(1, 2, 8, 8).astype("f"), "boxes": np.float32([[0, 0, 6, 6]])}
    feed["at"], file = np.zeros(1, np.int64), graph_file(text)
    assert labkit.compare(labkit.build_and_run(file, feed), labkit.run_onnx(file, feed), "tf32")


def test_each_step_of_a_build_is_progress_even_with_no_bar(graph, tmp_path, monkeypatch):
    beats = []
    monkeypatch.setattr("labkit.engine.build.beat", lambda *seconds: beats.append(seconds))
    labkit.build_engine(graph, progress=False)
    assert len(beats) > 2 and beats[-1] == ()


def test_a_builder_that_times_kernels_may_be_quiet_for_minutes(tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "cache_kind", "timing")
    monkeypatch.setenv(*(heartbeat := Heartbeat(tmp_path)).variables.popitem())
    labkit.backend().new_builder()
    assert heartbeat.silent_for() < -420


def test_every_build_shares_one_timing_cache(graph, tmp_path, monkeypatch):
    files = []
    real = timing_cache_on
    monkeypatch.setattr(Backend, "cache_kind", "timing")
    monkeypatch.setattr(
        "labkit.engine.build.timing_cache_on",
        lambda config, file: files.append(file.path) or real(config, None),
    )
    labkit.build_engine(graph)
    ask(graph, {}, {}, tmp_path / "the check's.plan", draft=False)
    labkit.build_engine(graph, cache=False, timing_cache=tmp_path / "own")
    assert files == [files[0], files[0], tmp_path / "own"] and files[0].is_relative_to(cache_dir())


def test_an_agx_orins_engine_is_refused_on_a_nano(graph, tmp_path, monkeypatch):
    engine, nano = labkit.build_engine(graph), Gpu("Orin", "8.7", 7.4, 8)
    monkeypatch.setattr(store, "current_gpu", lambda: nano)

    def read(built_for):
        record = replace(engine.record, gpu=built_for)
        store.write_engine(tmp_path / "a.plan", engine.path.read_bytes(), record)
        return store.read_engine(tmp_path / "a.plan")[1].gpu

    for label in (nano.label, "Orin (compute capability 8.7)"):  # The second is as released.
        assert read(label) == label
    with pytest.raises(EngineRefusedError, match="16 SMs, and this machine has .* 8 SMs"):
        read(Gpu("Orin", "8.7", 61.4, 16).label)


@pytest.mark.tensorrt
@pytest.mark.parametrize("needless", [False, True])
def test_true_fp32_clears_the_flag_where_that_works(graph_file, tmp_path, needless):
    text = "g (float[8,8] x) => (float[8,8] y) { y = MatMul(x, x) }"
    flatten(model := labkit.load_model(graph_file(text)))
    recipe = Recipe(
        exact=frozenset(["make_y"]), needless=frozenset([SPLITTING] if needless else [])
    )
    lowered = lower(model, recipe)
    assert [node.op_type for node in lowered.graph].count("MatMul") == (1 if needless else 3)
    answer = ask(save_model(lowered, tmp_path / "a.onnx"), {}, {}, tmp_path / "a.plan", True)
    assert read_record(tmp_path / "a.plan").options["tf32"] != needless
    assert answer.draft == (labkit.backend().flavour == "TensorRT")


@pytest.mark.tensorrt
@pytest.mark.parametrize(("share", "full"), [(0.99, True), (0.3, False)])
def test_a_failed_call_of_cudas_is_put_down_to_memory_only_on_a_full_gpu(share, full, monkeypatch):
    monkeypatch.setattr("labkit.engine.backend.share_in_use", lambda: share)
    log, said = Log(), "Error Code 1: Cuda Runtime (In allocateAsync at defaultAllocator.cpp:75)"
    backend().logger.log(backend().trt.ILogger.ERROR, said)
    assert log.first_error() == (f"the GPU is out of memory: {said}" if full else said)
