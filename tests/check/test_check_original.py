"""A check holds the export to the user's own model, and leaves that model as it was."""

import enum
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checking import found

import labkit
from labkit.check.problem.on_gpu import activation_of
from labkit.engine.runtime.structure import bind, deliver, is_direct
from labkit.errors import ExportError, UsageError
from labkit.graph.activation_ranges import Activation

pytestmark = pytest.mark.tensorrt


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


class OnTheCpu:
    """A bundle's graph on ONNX Runtime, called as `labkit.load` calls its engine."""

    def __init__(self, bundle):
        self.graph, self.manifest = bundle / "model.onnx", (bundle / "manifest.json").read_text()
        self.call = json.loads(self.manifest)["call"]

    def __call__(self, *given, **named):
        arguments, tensors = bind(self.call, given, named)
        outputs = {n: torch.tensor(a) for n, a in labkit.run_onnx(self.graph, tensors).items()}
        return deliver(self.call, arguments, tensors, outputs)


@pytest.mark.parametrize("scale", [lambda seen: 1 + (len(seen) > 9), max], ids=["count", "peak"])
def test_state_outside_the_module_is_a_finding(check, scale):
    seen = []

    def step(_, x):
        if not torch.compiler.is_exporting():
            seen.append(float(x.max()))
        return x / scale(seen)

    result = check(Model(step), {"x": torch.rand(1, 8)})
    assert found(result) == [("hidden-state", None)] and result.bundle is None


def test_a_branch_on_a_value_is_refused(check):
    model = Model(lambda _, x: x * 1.0 if torch.allclose(x, x.clamp(0, 1)) else x / 255)
    with pytest.raises(ExportError, match="allclose"):
        check(model, [{"x": torch.rand(1, 8) * scale} for scale in (1, 255)])


def test_every_sample_is_compared_with_the_model(check):
    model = Model(lambda _, x: x + 1 if torch.compiler.is_exporting() else x.clamp(max=1) + 1)
    result = check(model, [{"x": torch.rand(1, 8) + 2 * (index == 13)} for index in range(20)])
    assert list(dict(found(result))) == ["export-mismatch"] and result.bundle is None


class Strays(torch.nn.Module):
    def __init__(self, in_torch):
        super().__init__()
        self.in_torch = in_torch

    def forward(self, x):
        x = x * 4
        if not torch.compiler.is_exporting():
            x = self.in_torch(x)
        x = x.tanh()
        return x + 1


@pytest.mark.parametrize(
    "in_torch",
    [lambda x: x.clamp(max=0.5), lambda x: x.roll(1, -1), lambda x: x.to_sparse().to_dense() / 2],
    ids=["same peak", "same values", "sparse"],
)
def test_an_export_that_differs_is_told_its_line(check, in_torch):
    before, after = (torch.nn.TransformerEncoderLayer(16, 2, 32) for _ in range(2))
    model = torch.nn.Sequential(before, Strays(in_torch), after).eval()
    (finding,) = check(model, torch.randn(8, 1, 16)).findings
    assert (finding.code, finding.module) == ("export-mismatch", "1")
    assert finding.source.endswith(": x = x.tanh()")


@pytest.mark.parametrize("size", [5, 1000])
def test_torch_and_numpy_sample_a_value_at_the_same_places(size):
    tensor = torch.randn(size, 3).T
    in_torch, in_numpy = activation_of(tensor), Activation.of(tensor.contiguous().numpy())
    assert in_torch.sample.tolist() == in_numpy.sample.tolist() and len(set(in_torch.sample)) > 9


@pytest.mark.parametrize(
    "condition",
    [lambda n: n % 7 == 3, lambda n: n * n == 2209, lambda n: n in {19, 49}],
    ids=["remainder", "square", "key"],
)
def test_a_branch_on_a_size_inside_the_range_is_a_finding(check, condition):
    model = Model(lambda _, x: x * 2 if condition(x.shape[1]) else x * 1.0)
    result = check(model, {"x": torch.rand(1, 8)}, shapes="x:1x4/1x8/1x64")
    assert list(dict(found(result))) == ["export-mismatch"] and result.bundle is None


@pytest.mark.parametrize(
    "extra",
    [lambda x: x.max().item(), lambda x: x.shape[0], lambda x: SimpleNamespace(x=x)],
    ids=["value", "size", "object"],
)
def test_a_result_that_a_bundle_would_freeze_is_a_finding(check, extra):
    model = Model(lambda _, x: {"y": x * 2, "extra": extra(x)})
    result = check(model, {"x": torch.randn(2, 4)}, shapes="x:1x4/2x4/3x4")
    assert list(dict(found(result))) == ["export-mismatch"] and result.bundle is None


class Masked(torch.nn.Module):
    def forward(self, past, new, mask):
        both = torch.cat([past, new])
        if (missing := both.shape[0] - mask.shape[0]) > 0:
            mask = torch.nn.functional.pad(mask, (0, missing))
        return both * mask[torch.arange(both.shape[0])]


def test_a_mask_as_long_as_two_inputs_together_is_no_finding(check):
    example = torch.rand(6), torch.rand(2), torch.ones(8)
    assert check(Masked(), example, shapes="past:1/6/20,new:1/2/8,mask:2/8/28").bundle


class Mode(enum.Enum):
    FAST, EXACT = 1, 2


class Optioned(torch.nn.Module):
    def forward(self, x, gain=1.0, shift=0.0, flip=False, **options):
        return x * gain + shift


FROZEN = {
    "mode": (Mode.FAST, Mode.EXACT),
    "dtype": (torch.float32, torch.float16),
    "most": (float("inf"), -float("inf")),
    "scale": (np.float32(2), np.float32(3)),
    "table": ({"a": [1], "key": b"not-a-real-secret"}, {"a": [2], "key": b"not-a-real-secret"}),
    "config": (SimpleNamespace(depth=1), SimpleNamespace(depth=2)),
    "activation": (lambda x: x + 1, lambda x: x + 2),
    "token": ("not-a-real-secret", "another"),
    "path": (Path("not-a-real-secret/a"), Path("not-a-real-secret/b")),
    "gain": (2.0, 1.0),
}


def test_a_frozen_argument_takes_only_its_value_and_is_not_in_the_bundle(check):
    x, own = torch.rand(2, 4), {name: pair[0] for name, pair in FROZEN.items()}
    bundle = check(Optioned(), {"x": x, "shift": 0.0, **own}).bundle
    assert not any(b"not-a-real-secret" in file.read_bytes() for file in bundle.iterdir())
    shipped = OnTheCpu(bundle)
    assert labkit.compare(shipped(x, flip=False, **own), x * 2) and not is_direct(shipped.call)
    for name, (_, other) in (FROZEN | {"flip": (False, True)}).items():
        with pytest.raises(UsageError, match=name):
            shipped(x, **own | {name: other})
    for name in own:
        with pytest.raises(UsageError, match=name):
            shipped(x, **{key: value for key, value in own.items() if key != name})


@pytest.mark.parametrize("later", [{"gain": 3.0}, {"gain": 2.0, "shift": torch.ones(4)}])
def test_a_sample_with_other_arguments_is_refused(check, later):
    with pytest.raises(UsageError, match="was frozen"):
        check(Optioned(), [{"x": torch.rand(4), "gain": 2.0}, {"x": torch.rand(4), **later}])


@pytest.fixture
def mistral():
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 50, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = hf.MistralConfig(**sizes, **heads, sliding_window=6, initializer_range=0.3)
    return hf.MistralForCausalLM(config).eval().requires_grad_(False)


def test_a_cache_that_cannot_be_rebuilt_is_refused(check, mistral, monkeypatch):
    import transformers as hf

    ids = torch.randint(50, (1, 9))
    for cache, said in [
        (mistral(ids).past_key_values, "5 of its 9 tokens"),
        (hf.StaticCache(config=mistral.config, max_cache_len=8), "StaticCache"),
    ]:
        with pytest.raises(UsageError, match=said):
            check(mistral, {"input_ids": ids[:, :1], "past_key_values": cache})
    monkeypatch.setattr("transformers.__version__", "4.55.4")
    with pytest.raises(UsageError, match="4.56"):
        check(mistral, {"input_ids": ids, "past_key_values": hf.DynamicCache()})


@pytest.mark.slow
def test_a_sliding_window_is_right_until_it_drops_a_token_and_is_then_refused(check, mistral):
    ids, mistral = torch.randint(50, (1, 8)), mistral.model  # With its head it would generate.
    ours, theirs = (mistral(ids[:, :2]).past_key_values for _ in range(2))
    example = {"input_ids": ids[:, :1], "past_key_values": ours}
    result = check(mistral, example, shapes="past_key_values*:1x2x1x8/1x2x2x8/1x2x5x8")
    assert result.bundle and ours.get_seq_length() == 2
    shipped = OnTheCpu(result.bundle)
    for token in ids[:, 2:6].split(1, 1):
        got, want = shipped(token, past_key_values=ours), mistral(token, past_key_values=theirs)
        assert labkit.compare(got.last_hidden_state, want.last_hidden_state)
        assert ours.get_seq_length() == got.past_key_values.get_seq_length()
        assert ours.get_seq_length() == theirs.get_seq_length() and ours.is_sliding == [True]
    with pytest.raises(UsageError, match="5 of its 6 tokens"):
        shipped(ids[:, 6:7], past_key_values=ours)


class Reciprocal(torch.nn.Module):
    """Where the mask is 0, the quotient passes fp16's range."""

    def forward(self, x, mask):
        return (torch.ones_like(x) / (mask + 1e-6)).clamp(min=0).log() + x


def test_a_bundle_that_is_wrong_under_a_mask_refuses_one(check):
    x, mask = torch.randn(2, 8), torch.ones(2, 8).long()
    shipped = OnTheCpu(check(Reciprocal(), (x, mask), precision="fp16").bundle)
    assert labkit.compare(shipped(x, mask), x, "fp16")
    with pytest.raises(UsageError, match="mask hides something"):
        shipped(x, mask.tril())


class CrossAttending(torch.nn.Module):
    def forward(self, x, cache):
        keys, _ = cache.self_attention_cache.update(x, x * 2, 0)
        return keys.sum(2) + cache.cross_attention_cache.layers[0].values.sum(2), cache


def test_an_encoder_decoder_cache_is_extended_in_place(check):
    hf = pytest.importorskip("transformers")
    x = torch.rand(1, 2, 1, 4)
    cache = hf.EncoderDecoderCache(*(hf.DynamicCache([(x + 1, x + 2)]) for _ in range(2)))
    shipped = OnTheCpu(check(CrossAttending(), (x, cache)).bundle)
    assert cache.get_seq_length() == 1
    shipped(x, cache)
    assert cache.get_seq_length() == 2 and cache.is_updated == {0: True}
