"""A path that begins with ~ is in the home folder, wherever the library takes one."""

from pathlib import Path

import numpy as np
import pytest
import torch

import labkit
from labkit.base.plugin_interface import open_library
from labkit.base.records.engine import read_record
from labkit.engine.backend import backend
from labkit.engine.caches import usable_cache
from labkit.engine.store import read_engine
from labkit.errors import UsageError
from labkit.graph.model_file import fingerprint

NET, OUT = "~/net.onnx", "~/new/out"
FEEDS = {"x": np.ones((1, 3, 8, 8), np.float32)}
CONTRACT = labkit.InputContract("x", "NCHW", "float32", (1, 3, 8, 8), "RGB")
FOLDING = {"colour": "BGR", "model_colour": "RGB", "normalisation": {}}
RECORD = read_record(Path(__file__).parent / "released/engine/model.plan")
TENSORRT, GPU, SLOW = pytest.mark.tensorrt, pytest.mark.gpu, pytest.mark.slow


@pytest.fixture
def home(tmp_path, monkeypatch, graph_file):
    graph_file(
        "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Conv(x, w) }",
        "net.onnx",
        w=np.ones((3, 3, 1, 1), np.float32),
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path


def case(name, call, *marks, writes=True):
    return pytest.param(call, writes, id=name, marks=marks)


def exported():
    return labkit.export_onnx(torch.nn.ReLU().eval(), {"input": torch.ones(2)}, OUT)


def on_gpu():
    return {name: torch.from_numpy(value).cuda() for name, value in FEEDS.items()}


def built():
    assert labkit.build_engine(NET, OUT).path == Path.home() / "new/out"
    return OUT


@pytest.mark.parametrize(
    ("call", "writes"),
    [
        case("export_onnx", lambda: exported().path.stat(), SLOW),
        case(
            "quantize_onnx",
            lambda: labkit.quantize_onnx(NET, OUT, "int8", [], method="weight-only"),
        ),
        case("fold_preprocessing", lambda: labkit.fold_preprocessing(NET, OUT, **FOLDING)),
        case("attach_contract", lambda: labkit.attach_contract(NET, OUT, CONTRACT).stat()),
        case("rewrite_to_plugin", lambda: labkit.rewrite_to_plugin(NET, OUT)),
        case("rewrite_grid_sample_5d", lambda: labkit.rewrite_grid_sample_5d(NET, OUT)),
        case("repair_grid_sample_modes", lambda: labkit.repair_grid_sample_modes(NET, OUT)),
        case("write_engine", lambda: labkit.write_engine(OUT, b"", RECORD)),
        case("build_engine", lambda: read_engine(built()), TENSORRT),
        case("caches", lambda: usable_cache(OUT, backend().cache_kind).write(b"1"), TENSORRT),
        case("try_engine", lambda: labkit.try_engine(NET, OUT).engine.path.stat(), TENSORRT, SLOW),
        case("Runner", lambda: labkit.Runner(built(), runtime_cache="~/kernels"), GPU),
        case("ShapeSetRunner", lambda: labkit.ShapeSetRunner([built()], [on_gpu()]), GPU),
        case("run_onnx", lambda: labkit.run_onnx(NET, FEEDS), writes=False),
        case("fingerprint", lambda: fingerprint(NET), writes=False),
        case("overflows", lambda: labkit.find_fp16_overflows(NET, FEEDS), writes=False),
        case("find_misreadings", lambda: labkit.find_misreadings(NET), TENSORRT, writes=False),
        case("build_hybrid", lambda: labkit.build_hybrid(NET), TENSORRT, writes=False),
        case("gpu_code", lambda: labkit.gpu_code(NET), writes=False),
    ],
)
def test_files_are_read_and_written_in_the_home_folder(home, call, writes):
    call()
    assert (home / "new/out").is_file() == writes
    assert list(Path.cwd().iterdir()) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda *paths: labkit.build_engine(*paths),
        lambda *paths: labkit.rewrite_to_plugin(*paths),
        lambda *paths: labkit.quantize_onnx(*paths, "int8", [], method="weight-only"),
    ],
)
def test_a_source_is_not_overwritten_under_its_other_name(home, call):
    for paths in [(NET, home / "net.onnx"), (home / "net.onnx", NET)]:
        with pytest.raises(UsageError, match="would overwrite"):
            call(*paths)


def test_a_kernel_is_looked_for_in_the_home_folder(home):
    with pytest.raises(UsageError, match=f"{home}/net.onnx: invalid ELF header"):
        open_library(NET)
