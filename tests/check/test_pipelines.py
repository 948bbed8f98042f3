"""labkit.accelerate. Most tests put a torch copy where the check's bundle would be."""

import copy
import inspect
import json
import pickle
import random
from dataclasses import dataclass
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import labkit
from labkit.base.records.bundle import read_manifest
from labkit.base.records.check import CheckResult
from labkit.check.pipeline import accelerating, recording
from labkit.check.pipeline.results import Judge
from labkit.check.pipeline.saved import load_into
from labkit.check.pipeline.swap import DecoderSwap, Stage, modules_in
from labkit.engine.runtime.caches import is_cache
from labkit.errors import EngineRefusedError, ExportError, UsageError

CLOCK = SimpleNamespace(ms=0.0)
"""Modules advance it by their cost, so that no test depends on real time."""


class Net(nn.Module):
    def __init__(self, cost=10, width=4):
        super().__init__()
        self.linear, self.cost, self.scale = nn.Linear(width, width), cost, 1.0

    def forward(self, x, flip=False):
        CLOCK.ms += self.cost
        return self.scale * self.linear(-x if flip else x).tanh()


class Pipeline:
    def __init__(self, seed=0, **more):
        torch.manual_seed(seed)
        self.first, self.rest = Net().eval(), {"all": [Net(20).eval(), Net(0.01, 8).eval()]}
        self.again = self.first
        vars(self).update(more)

    @torch.no_grad()
    def __call__(self, x=None):
        x = torch.linspace(-1, 1, 8).view(2, 4) if x is None else x
        CLOCK.ms += 5
        x = torch.from_numpy(2 * self.first(x).numpy())
        return self.rest["all"][1](self.rest["all"][0].forward(x).repeat(1, 2)).numpy()


class Bench:
    """What stands in for checks and bundles. `spoil` and `cost` are by a module's own cost."""

    def __init__(self, out):
        self.out, self.checks, self.models, self.spoil, self.cost = out, [], {}, {}, {}
        self.refuse, self.alarm = lambda model: False, False

    def check_model(self, model, inputs, *, precision, out, **options):
        samples = inputs if isinstance(inputs, dict) else list(inputs)
        self.checks.append(
            SimpleNamespace(model=model, samples=samples, precision=precision, **options)
        )
        out.mkdir(parents=True, exist_ok=True)
        if self.refuse(model):
            raise ExportError("it branches <b>on a value")
        self.models[out / "bundle"] = model, precision
        return CheckResult("", precision, out, "passed", files=["bundle"], applied=precision)

    def load(self, bundle):
        model, precision = self.models[bundle]
        cost = getattr(model, "cost", None)

        def fast(*given, **named):
            if named.get("flip"):
                raise UsageError("flip was frozen")
            began = CLOCK.ms
            result = model(*given, **named)
            CLOCK.ms = began + self.cost.get(cost, 1)
            factor = np.nan if self.alarm else self.spoil.get((cost, precision))
            return result * factor if factor else result

        def confirm():
            if self.alarm:
                raise UsageError("too loud")

        fast.confirm = confirm
        return fast

    def read_manifest(self, bundle):
        return SimpleNamespace(
            call={"state": getattr(self.models[bundle][0], "does", "") == "state"}
        )

    def accelerate(self, pipeline, run=None, **options):
        return labkit.accelerate(pipeline, run or pipeline, out=self.out, **options)

    def is_fast(self, call, *given, **named):
        began = CLOCK.ms
        call(*given, **named)
        return CLOCK.ms - began == 1


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path / "out")
    monkeypatch.setattr(accelerating, "check_model", made.check_model)
    monkeypatch.setattr(accelerating, "load", made.load)
    monkeypatch.setattr(accelerating, "read_manifest", made.read_manifest)
    for name in ("cuda_starts", "require_gpu", "backend"):
        monkeypatch.setattr(accelerating, name, lambda *_: True)
    monkeypatch.setattr(recording, "time", SimpleNamespace(perf_counter=lambda: CLOCK.ms / 1e3))
    monkeypatch.setattr("labkit.plots.save_png", lambda figure, path: path.write_bytes(b""))
    with torch.no_grad():
        yield made


def untouched(pipeline):
    return not any("forward" in vars(module) for module in modules_in(pipeline).values())


X = torch.linspace(-1, 1, 8).view(2, 4)


def test_the_stages_that_matter_are_swapped_and_undone(bench):
    right = (pipeline := Pipeline())()
    done = bench.accelerate(pipeline)
    table = done.table()
    assert table["runs in"].to_dict() == {
        "first": "fp16",
        "rest.all.0": "fp16",
        "rest.all.1": "torch",
        "outside any module": "",
        "the whole run": "",
    }
    assert table["before ms"].tolist() == pytest.approx([10, 20, 0.01, 5, 35.01])
    assert table["after ms"].tolist() == pytest.approx([1, 1, 0.01, 5, 7.01])
    assert "4.99×" in str(done) and "rest.all.0" in (bench.out / "report.html").read_text()
    assert np.array_equal(pipeline(), right) and bench.is_fast(pipeline.again, X)
    assert list(inspect.signature(pipeline.first.forward).parameters) == ["x", "flip"]
    kept = pipeline.first.forward
    done.undo()
    assert untouched(pipeline) and not bench.is_fast(kept, X)


def test_a_call_that_was_not_verified_goes_to_the_original_and_is_counted(bench):
    pipeline, twin = Pipeline(), Pipeline()
    done = bench.accelerate(pipeline)
    assert torch.equal(pipeline.first(X, flip=True), twin.first(X, flip=True))
    with torch.enable_grad():
        assert pipeline.first(X).requires_grad
    with pytest.raises(RuntimeError, match="dtype"):
        pipeline.first(X.double())
    bench.alarm = True
    assert torch.equal(pipeline.first(X), twin.first(X))
    bench.alarm = False
    assert bench.is_fast(pipeline.first, X) and done.table().fallbacks["first"] == 4


CHANGES = {
    "in place": lambda net: net.linear.weight.mul_(2),
    "through data": lambda net: net.linear.weight.data[0].add_(1),
    "through NumPy": lambda net: net.linear.bias.detach().numpy().fill(1),
    "new data": lambda net: setattr(net.linear.bias, "data", torch.ones(4)),
    "loaded": lambda net: net.load_state_dict(Pipeline(1).first.state_dict()),
    "new parameter": lambda net: setattr(net.linear, "bias", nn.Parameter(torch.ones(4))),
    "new module": lambda net: setattr(net, "linear", nn.Tanh()),
    "setting": lambda net: setattr(net, "scale", 3.0),
    "hook": lambda net: net.linear.register_forward_hook(lambda *call: -call[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_stale_engine_is_not_used(bench, change):
    pipeline, twin = Pipeline(), Pipeline()
    bench.accelerate(pipeline)
    CHANGES[change](pipeline.first), CHANGES[change](twin.first)
    for _ in range(2):
        assert torch.equal(pipeline.first(X), twin.first(X))
    assert not torch.equal(twin.first(X), Pipeline().first(X))


def test_weights_in_foreign_memory_are_watched_too(bench):
    pipeline = Pipeline()
    pipeline.first.linear.bias.data = torch.from_numpy(np.zeros(4, np.float32))
    bench.accelerate(pipeline)
    assert bench.is_fast(pipeline.first, X)
    pipeline.first.linear.bias.add_(1)
    assert not bench.is_fast(pipeline.first, X)


def test_reading_the_weights_is_no_change(bench, tmp_path):
    bench.accelerate(pipeline := Pipeline())
    torch.save(pipeline.first.state_dict(), tmp_path / "weights.pt")
    pipeline.first.to("cpu").train().eval().load_state_dict(Pipeline().first.state_dict())
    assert bench.is_fast(pipeline.first, X)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_on_its_own_weights(bench, duplicate):
    bench.accelerate(pipeline := Pipeline())
    twin = duplicate(pipeline.first)
    twin.scale = 0.0
    assert not twin(X).any() and bench.is_fast(pipeline.first, X)


def test_half_weights_are_checked_in_fp32_and_give_halves(bench):
    net = Net().bfloat16().eval()
    net.register_forward_hook(lambda *call: 2 * call[2])
    right = net(X.bfloat16())
    bench.accelerate(net, lambda: net(X.bfloat16()))
    (check,) = bench.checks
    assert {check.model.linear.weight.dtype, check.samples[0]["x"].dtype} == {torch.float32}
    assert bench.is_fast(net, X.bfloat16()) and net(X.bfloat16()).dtype == torch.bfloat16
    assert labkit.compare(net(X.bfloat16()), right, "bf16")


@pytest.mark.parametrize(("cured", "ends_in"), [(True, "fp32"), (False, "torch")])
def test_a_stage_that_spoils_the_result_is_widened_or_put_back(bench, cured, ends_in):
    bench.spoil = {(20, "fp16"): 1.5, (20, "fp32"): 1 if cured else 1.5}
    right = (pipeline := Pipeline())()
    table = bench.accelerate(pipeline).table()
    assert table["runs in"][:2].tolist() == ["fp16", ends_in]
    assert ("spoils" in table.note["rest.all.0"]) != cured and np.array_equal(pipeline(), right)


def test_a_metric_decides_in_place_of_the_nrmse(bench):
    bench.spoil = {(20, "fp16"): 1.5}
    done = bench.accelerate(Pipeline(), metric=lambda a, b: abs(a - b).max(), tolerance=1)
    assert done.table()["runs in"]["rest.all.0"] == "fp16" and 0.01 < done.record.error < 1


def test_a_stage_that_is_no_faster_is_put_back(bench):
    bench.cost = {10: 11}
    table = bench.accelerate(pipeline := Pipeline()).table()
    assert table.note["first"] == "torch is as fast" and "forward" not in vars(pipeline.first)
    assert table["after ms"]["the whole run"] == pytest.approx(16.01)


class Outer(nn.Module):
    def __init__(self, does=None):
        super().__init__()
        self.blocks, self.does = nn.ModuleList([Net(), Net()]), does

    def forward(self, features):
        x = self.blocks[1](self.blocks[0](features["x"]))
        if self.does == "changes its arguments":
            features["y"] = x
        return x + torch.randn_like(x) if self.does == "draws random numbers" else x


@pytest.mark.parametrize(
    "does", ["branches", "changes its arguments", "draws random numbers", "hook", "state"]
)
def test_a_module_that_cannot_be_converted_is_opened(bench, does):
    outer = Outer(does).eval()
    bench.refuse = lambda model: isinstance(model, Outer) and does == "branches"
    if does == "hook":
        outer.blocks[0].register_forward_hook(lambda *_: None)
    table = bench.accelerate(outer, lambda: outer({"x": X, "task": "query"})).table()
    assert does in table.note["pipeline"] and "<b>" not in (bench.out / "report.html").read_text()
    assert table["runs in"][:3].tolist() == ["torch", "fp16", "fp16"]
    first, second = bench.checks[-2:]
    assert first.like is None and bench.models[second.like][0] is first.model


def test_each_run_starts_from_the_same_state_which_is_left_as_it_was(bench):
    pipeline = Pipeline(history=[], level=np.zeros(1))

    def run():
        pipeline.history.append(
            pipeline() + random.random() + np.random.rand() + torch.rand(1).item()
        )
        pipeline.level += 1
        return pipeline.history, pipeline.level

    state = random.getstate()
    assert bench.accelerate(pipeline, run).table()["runs in"]["first"] == "fp16"
    assert (pipeline.history, pipeline.level, random.getstate()) == ([], 0, state)


def test_a_check_gets_the_state_from_before_any_call(bench):
    (net := Net().eval()).register_buffer("total", torch.zeros(()))
    net.linear.register_forward_hook(tick)
    net.forward = MethodType(lambda self, x: self.linear(x) + self.total.add_(1), net)
    bench.refuse = lambda model: True
    bench.accelerate(net, lambda: net(X))
    assert bench.checks[0].model.total == net.total == 0


class Text(nn.Module):
    def __init__(self, most):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 4), nn.Embedding(most, 4)

    def forward(self, ids, mask):
        CLOCK.ms += 10
        return (self.words(ids) + self.places(torch.arange(ids.shape[1]))) * mask[..., None]


@pytest.mark.parametrize(("most", "longest"), [(512, 128), (100, 64), (30, 20)])
def test_the_range_goes_beyond_what_was_seen_if_the_model_takes_that(bench, most, longest):
    text, batches = Text(most).eval(), [torch.ones(x, dtype=int) for x in ((8, 20), (8, 9), (3, 5))]
    bench.accelerate(text, lambda: [text(ids, ids) for ids in batches])
    three = [(1, 2), (8, 20), (8, longest)]
    assert bench.checks[0].shapes == {"ids": three, "mask": three}


def test_few_calls_are_kept_and_the_loudest_is_among_them(bench):
    net = Net().eval()
    table = bench.accelerate(
        net, lambda: [net(X * (9 if i == 290 else 1)) for i in range(300)]
    ).table()
    peaks = [sample["x"].max() for sample in bench.checks[0].samples]
    assert len(peaks) == recording.MOST_SAMPLES + 1 and max(peaks) == 9
    assert table.calls["pipeline"] == 300 and "batching in torch" in table.note["pipeline"]


@pytest.mark.parametrize("at", [1, 3, 4, 6, 30])
def test_ctrl_c_restores_the_pipeline_and_keeps_the_earlier_folder(bench, at):
    bench.accelerate(pipeline := Pipeline()).undo()
    earlier, runs = sorted(bench.out.rglob("*")), iter(range(1, 100))

    def run():
        if next(runs) == at:
            raise KeyboardInterrupt
        return pipeline()

    with pytest.raises(KeyboardInterrupt):
        bench.accelerate(pipeline, run)
    assert untouched(pipeline) and sorted(bench.out.rglob("*")) == earlier


def test_a_second_call_replaces_the_first(bench):
    bench.accelerate(pipeline := Pipeline())
    (bench.out / "mine.txt").write_text("mine")
    bench.accelerate(pipeline).undo()
    assert untouched(pipeline) and len(list(bench.out.glob("checks-*"))) == 1
    assert (bench.out / "mine.txt").exists()


def test_a_fresh_pipeline_loads_the_folder_unless_its_weights_differ(bench):
    bench.accelerate(Pipeline())
    loaded = load_into(fresh := Pipeline(), bench.out, bench.load)
    assert bench.is_fast(fresh.first, X) and loaded.table()["after ms"]["first"] == pytest.approx(1)
    (other := Pipeline()).rest["all"][0].linear.bias[0] += 1e-6
    for refused in (other, Net()):
        with pytest.raises(EngineRefusedError, match="other weights"):
            labkit.load(bench.out, into=refused)
        assert untouched(refused)


def test_what_cannot_be_judged_is_refused(bench):
    pipeline, noise = Pipeline(), np.random.default_rng()
    for subject, run, options, said in [
        (object(), pipeline, {}, "no torch module"),
        (Net(), pipeline, {}, "none of the pipeline's modules"),
        (pipeline, lambda: None, {}, "nothing to compare"),
        (pipeline, lambda: pipeline() + noise.random(8), {}, "another result each time"),
        (pipeline, pipeline, {"metric": max}, "needs a tolerance"),
        (pipeline, pipeline, {"precision": "fp4"}, "precision"),
    ]:
        with pytest.raises(UsageError, match=said):
            bench.accelerate(subject, run, **options)
    (bench.out / "report.html").write_text("mine")
    with pytest.raises(UsageError, match="overwritten"):
        bench.accelerate(pipeline)


@dataclass
class Found:
    score: float
    label: object


def detection(score=0.9, label="cat", xmin=300):
    return [[{"score": score, "label": label, "box": {"xmin": xmin, "ymin": xmin - 298}}]]


PIXELS = np.arange(100, 148, dtype=np.uint8).reshape(4, 4, 3)


@pytest.mark.parametrize(
    ("right", "near", "wrong"),
    [
        ({"text": "a cat"}, {"text": "a cat"}, {"text": "a cap"}),
        (detection(), detection(0.901, xmin=301), detection(label="dog")),
        (detection(), detection(), detection(0.8)),
        (detection(), detection(), detection(xmin=330)),
        (detection(), detection(), [[]]),
        (detection(), detection(), detection() * 2),
        ([50000, 50001], [50000, 50001], [50000, 50002]),
        (Found(1.0, 7), Found(1.001, 7), Found(1.0, 8)),
        (X, X * 1.001, X * np.nan),
        ((1000 * X, X), (1000 * X, X), (1000 * X, -X)),
        (np.array(["a"]), np.array(["a"]), np.array(["b"])),
        (*map(Image.fromarray, (PIXELS, PIXELS + 1, PIXELS + 9)),),
    ],
)
def test_any_result_is_judged(right, near, wrong):
    judge = Judge(right, "fp16", None, None)
    assert judge(near)[0] is None and judge(wrong)[0]


@pytest.mark.slow
def test_generate_is_one_stage_with_its_encoder(bench, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=32,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.tensor([[3, 4, 5]])
    for part in (model.lm_head, model.encoder.final_layer_norm):
        part.register_forward_hook(tick)

    def load(bundle):
        (fast := bench.load(bundle)).encoder = bench.models[bundle][0].encoder
        return fast

    monkeypatch.setattr(accelerating, "load", load)
    right = model.generate(ids, max_new_tokens=3, num_beams=2)
    done = bench.accelerate(model, lambda: model.generate(ids, max_new_tokens=3, num_beams=2))
    (check,) = bench.checks
    assert check.shapes == "batch=1/2/2,tokens=1/16/256" and torch.equal(
        check.samples["input_ids"], ids
    )
    assert [swap.module for swap in done.swaps] == [model, model.encoder]
    assert torch.equal(model.generate(ids, max_new_tokens=3, num_beams=2), right)
    assert done.table().fallbacks["pipeline"] == 0


def tick(*_):
    CLOCK.ms += 10


tick.__module__ = "transformers.hooks"  # As the library's own are, which no engine need run.


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, features, gain):
        return {"y": self.linear(features["x"]) * gain + features["more"][0]}


@pytest.mark.tensorrt
@pytest.mark.slow
def test_a_real_check_gets_the_calls_and_swaps_only_with_a_gpu(
    check, this_board, tmp_path, monkeypatch
):
    device = "cpu" if this_board.lacks("gpu") else "cuda"
    net = Nested().to(device).eval()
    batches = [torch.randn(rows, 4, device=device) for rows in (5, 3)]
    monkeypatch.setattr(accelerating, "SHORTEST_MS", 0)
    done = labkit.accelerate(
        net, lambda: [net({"x": x, "more": [x], "task": "query"}, 2) for x in batches], out=tmp_path
    )
    (stage,) = json.loads((tmp_path / "pipeline.json").read_text())["stages"]
    assert read_manifest(tmp_path / stage["check"] / "bundle").inputs["x"] == [
        [1, 4],
        [5, 4],
        [5, 4],
    ]
    assert stage["error"] < 0.01 and (tmp_path / "stages.png").stat().st_size
    assert stage["left"] in (None, "torch is as fast")
    assert device == "cuda" or (untouched(net) and not done.swaps)


@pytest.mark.slow
def test_a_decoders_fallback_gets_a_cache_of_its_own_type():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 4, 5]])
    half, options = copy.deepcopy(model).half(), {"max_new_tokens": 4, "min_new_tokens": 4}

    def fast(**named):
        if next(filter(is_cache, named.values())).get_seq_length() > 3:
            raise UsageError("the cache is full")
        return half(**named)

    stage = Stage("model", "GPT2", 4, 0, decodes=True, takes=["int64"])
    right, swap = model.generate(ids, **options), DecoderSwap(model, stage, fast, lambda: None)
    with swap:
        found = model.generate(ids, **options, return_dict_in_generate=True)
    assert torch.equal(found.sequences, right) and swap.fallbacks == 2
    assert next(filter(is_cache, found.values())).layers[0].keys.dtype == torch.float32
