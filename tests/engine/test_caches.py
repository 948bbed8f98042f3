import warnings

import numpy as np
import pytest
import torch

import labkit
from labkit.engine.caches import CacheFile, usable_cache
from labkit.engine.runtime.trial import try_engine
from labkit.errors import CacheWarning, UsageError

pytestmark = pytest.mark.tensorrt
X = {"x": torch.randn(1, 8, 16, 16)}


@pytest.fixture
def graph(graph_file):
    text = "g (float[1,8,16,16] x) => (float[1,8,14,14] y) { c = Conv(x, w)  y = Tanh(c) }"
    return graph_file(text, w=np.random.default_rng(0).normal(0, 0.1, (8, 8, 3, 3)).astype("f"))


@pytest.fixture
def stored(tmp_path):
    CacheFile(path := tmp_path / "kernels", "runtime").write(b"one\ntwo" * 99)
    return path


def needs_cache(kind):
    if labkit.backend().cache_kind != kind:
        pytest.skip(f"{labkit.backend().label} has no {kind} cache")


def test_a_cache_reads_back_and_an_absent_one_is_empty(stored):
    assert CacheFile(stored, "runtime").read() == b"one\ntwo" * 99
    assert CacheFile(stored.with_name("absent"), "runtime").read() == b""
    assert list(stored.parent.iterdir()) == [stored]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: content[:-1],
        lambda content: content[:30],
        lambda content: content[:5],
        lambda content: content.replace(b"two", b"owt", 1),
        lambda content: content.replace(b" on ", b".1 on ", 1),
    ],
)
def test_a_damaged_or_foreign_cache_starts_anew(stored, spoil):
    stored.write_bytes(spoil(stored.read_bytes()))
    file = CacheFile(stored, "runtime")
    with pytest.warns(CacheWarning):
        assert file.read() == b""
    file.write(b"new")
    assert CacheFile(stored, "runtime").read() == b"new"


def test_another_kind_of_file_is_refused(stored, graph, tmp_path):
    for path in (stored, graph):
        with pytest.raises(UsageError, match="not a labkit timing cache"):
            CacheFile(path, "timing").read()
    with pytest.raises(UsageError, match="cannot read the cache"):
        CacheFile(tmp_path, "timing").read()


def test_a_cache_that_cannot_be_written_only_warns(stored):
    with pytest.warns(CacheWarning, match="cannot write"):
        CacheFile(stored / "below a file", "runtime").write(b"new")


@pytest.mark.filterwarnings("error::labkit.engine.caches.CacheWarning")
def test_only_the_kind_of_cache_that_the_release_has_is_used(graph, tmp_path):
    own, path = labkit.backend().cache_kind, tmp_path / "kernels"
    assert [kind for kind in ("timing", "runtime") if usable_cache(path, kind)] == [own]
    assert labkit.build_engine(graph, cache=False, timing_cache=path).path.is_file()
    assert path.exists() == (own == "timing")


@pytest.mark.gpu
def test_the_timing_cache_is_filled_reused_and_replaced_when_tensorrt_refuses_it(graph, tmp_path):
    needs_cache("timing")
    path, reference = tmp_path / "timings", labkit.run_onnx(graph, X)
    config = labkit.backend().new_builder().create_builder_config()
    empty = config.create_timing_cache(b"").serialize().nbytes
    with warnings.catch_warnings():
        warnings.simplefilter("error", CacheWarning)
        for _ in range(2):
            engine = labkit.build_engine(graph, cache=False, timing_cache=path)
            assert len(CacheFile(path, "timing").read()) > empty
            assert labkit.compare(labkit.Runner(engine).run(X, convert=True), reference, "tf32")
    CacheFile(path, "timing").write(b"not TensorRT's" * 99)
    labkit.build_engine(graph, cache=False, timing_cache=path)
    assert b"not TensorRT's" not in path.read_bytes()


@pytest.mark.gpu
def test_the_runtime_cache_is_filled_reused_and_replaced_when_tensorrt_refuses_it(graph, tmp_path):
    needs_cache("runtime")
    engine, path = labkit.build_engine(graph), tmp_path / "kernels"

    def starts_warm():
        runner = labkit.Runner(engine, runtime_cache=path)
        assert labkit.compare(runner.run(X, convert=True), labkit.run_onnx(graph, X), "tf32")
        return runner.runtime_cache.warm

    assert [starts_warm(), starts_warm()] == [False, True]
    CacheFile(path, "runtime").write(b"not TensorRT's" * 99)
    with pytest.warns(CacheWarning, match="anew"):
        assert not starts_warm()
    assert starts_warm()


@pytest.mark.gpu
def test_a_trial_brings_back_outputs_layers_and_its_cache(graph, tmp_path):
    trial = try_engine(graph, tmp_path / "e.plan", X, kernel_cache=tmp_path / "k", precision="fp16")
    assert (trial.error, list(trial.seconds)) == (None, ["build", "load", "first run"])
    assert labkit.compare(trial.outputs, labkit.run_onnx(graph, X), trial.engine.precision)
    assert trial.layers.narrowest_for("make_c").precision == "fp16"
    assert CacheFile(tmp_path / "k", labkit.backend().cache_kind).read()


@pytest.mark.slow
def test_a_trial_reports_a_refused_graph_and_raises_on_misuse(graph, graph_file, tmp_path):
    odd = graph_file("g (float[2] x) => (float[2] y) { y = local.Odd(x) }", "odd.onnx")
    trial = try_engine(odd, tmp_path / "e.plan")
    assert (trial.engine, trial.outputs, trial.seconds) == (None, None, {})
    assert "make_y" in trial.error
    with pytest.raises(UsageError, match=r"does not take \['precison'\]"):
        try_engine(graph, tmp_path / "e.plan", precison="fp16")
    with pytest.raises(UsageError, match="is not a file"):
        try_engine(tmp_path / "absent.onnx", tmp_path / "e.plan")
