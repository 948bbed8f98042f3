"""A decoder's steps and `generate`, held to transformers; and its bundle."""

import copy
from functools import cache

import pytest
import torch
from checking import as_if_from_another_gpu

import labkit
from labkit.base.records.bundle import Decoding, read_manifest
from labkit.check.problem.torch_model import TorchModel
from labkit.errors import EngineRefusedError, ExportError, UsageError

hf = pytest.importorskip("transformers", minversion="5")
from labkit.check.problem.decoder import _arguments, as_decoder  # noqa: E402
from labkit.engine.decoding.calls import Calls  # noqa: E402
from labkit.engine.decoding.generating import weightless_model  # noqa: E402

CPU, SHAPES = torch.device("cpu"), "batch=1/1/6,tokens=1/4/40"
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DEEP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, **TOKENS}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, **DEEP}
BOTH = {"d_model": 32, "decoder_start_token_id": 1, "init_std": 0.2, **TOKENS} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            n_embd=32, n_layer=2, n_head=2, n_positions=40, initializer_range=0.2, **TOKENS
        )
    ),
    "window": lambda: hf.MistralForCausalLM(hf.MistralConfig(sliding_window=5, **GROUPED)),
    "opt": lambda: hf.OPTForCausalLM(
        hf.OPTConfig(
            ffn_dim=32, num_attention_heads=2, word_embed_proj_dim=32, init_std=0.2, **DEEP
        )
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(d_model=32, d_kv=8, d_ff=32, num_layers=2, decoder_start_token_id=0, **TOKENS)
    ),
    "bart": lambda: hf.BartForConditionalGeneration(
        hf.BartConfig(max_position_embeddings=40, **BOTH)
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            num_mel_bins=8,
            max_source_positions=10,
            max_target_positions=40,
            begin_suppress_tokens=[3],
            **BOTH,
        )
    ),
}


def made(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


def prompts(name, rows, count=7):
    if name == "whisper":
        return {"input_features": torch.randn(rows, 8, 20)}
    mask = (torch.arange(count) >= torch.arange(rows)[:, None] % 3).long()
    mask = mask.flip(1) if name in ("t5", "bart") else mask
    return {"input_ids": torch.randint(3, 50, (rows, count)) * mask, "attention_mask": mask}


@cache
def beside(name):
    """The model, and a weightless one whose steps run in torch as they would in the engine."""
    model = made(name)
    decoder = as_decoder(TorchModel(model, prompts(name, 1)), SHAPES, half=False)

    def bind(tensors, then):
        def run():
            then(outputs := decoder.step.model(**_arguments(tensors)))
            return outputs

        return run

    return model, weightless_model(Calls(decoder.spec, bind, (decoder.encoder or [0])[0], CPU), CPU)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("rows", "how"),
    [
        (1, {}),
        (4, {"repetition_penalty": 1.3}),
        (2, {"num_beams": 3}),
        (3, {"do_sample": True, "top_k": 8}),
        (2, {"return_dict_in_generate": True}),
    ],
)
def test_generate_gives_the_models_own_tokens(name, rows, how):
    given, results = prompts(name, rows), []
    for model in beside(name):
        torch.manual_seed(1)
        result = model.generate(**given, max_new_tokens=21, **how)
        results.append(getattr(result, "sequences", result))
    assert torch.equal(*results)


@pytest.mark.parametrize("ends", [range(3, 9), range(3, 30), range(50)])
def test_rows_end_where_they_do_in_torch(ends):
    given = prompts("gpt2", 4)
    how = {"max_new_tokens": 30, "eos_token_id": list(ends)}
    assert torch.equal(*(model.generate(**given, **how) for model in beside("gpt2")))


@pytest.mark.parametrize("name", ["gpt2", "opt"])
def test_a_call_without_positions_numbers_the_tokens_as_the_model_does(name):
    given = prompts(name, 3)
    logits = [model(**given).logits[given["attention_mask"].bool()] for model in beside(name)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_padding_on_the_right_has_the_models_own_logits():
    given = {name: x.flip(1) for name, x in prompts("gpt2", 3).items()}
    torch.testing.assert_close(*(m(**given).logits for m in beside("gpt2")), atol=1e-4, rtol=0)


def test_caches_that_are_interleaved_copied_or_the_originals_stay_right():
    model, ours = beside("gpt2")
    first, second = torch.randint(3, 50, (2, 1, 30))
    expected = model(first).logits
    caches = [ours(ids[:, :25]).past_key_values for ids in (first, second)]
    keys = caches[1].layers[0].keys
    before = keys.clone()
    for cache_ in (copy.deepcopy(caches[0]), model(first[:, :25]).past_key_values, caches[0]):
        logits = ours(first[:, 25:28], past_key_values=cache_).logits
        torch.testing.assert_close(logits, expected[:, 25:28], atol=1e-4, rtol=0)
    assert torch.equal(keys, before)
    back_in_torch = model(first[:, 28:], past_key_values=caches[0]).logits
    torch.testing.assert_close(back_in_torch, expected[:, 28:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("named", "said"),
    [
        ({"input_ids": torch.ones(1, 39).long()}, "holds 40 tokens, and this call needs 42"),
        ({"input_ids": torch.ones(7, 1).long()}, "up to 6 rows"),
        ({"input_ids": torch.ones(2, 1).long()}, "not 2 layers of"),
        ({"input_ids": torch.ones(1, 1)}, "whole numbers"),
        ({"attention_mask": torch.ones(1, 1)}, r"expected \(1, 4\)"),
        ({"output_hidden_states": True}, "does not take output_hidden_states"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(named, said):
    ours, one = beside("gpt2")[1], torch.ones(1, 1).long()
    past = ours(one.repeat(1, 3)).past_key_values
    with pytest.raises(UsageError, match=said):
        ours(**{"input_ids": one, "past_key_values": past} | named)
    assert past.get_seq_length() == 3


def test_a_configs_folders_and_tokens_are_not_stored():
    model = made("gpt2")
    left = {"_name_or_path": "ana/v3", "output_dir": "runs/ana", "hub_token": "hf_ana"}
    left |= {"trained": {"on": ["/data/ana"], "from": "s3://ana/x", "epochs": 3}}
    vars(model.config).update(left)
    model.generation_config.stop_strings = ["//end"]
    spec = as_decoder(TorchModel(model, prompts("gpt2", 1)), SHAPES, half=False).spec
    assert "ana" not in str(spec.config) and spec.config["trained"] == {"epochs": 3}
    assert spec.config["pad_token_id"] == 0 and spec.generation["stop_strings"] == ["//end"]


class Codebooks(hf.GPT2LMHeadModel):
    def _sample(self, *given, **named):
        return super()._sample(*given, **named) % 7


class Prompted(hf.GPT2LMHeadModel):
    def generate(self, ids, **named):
        return super().generate(ids + 1, **named)


class Remote(hf.PreTrainedModel, hf.GenerationMixin):
    def __init__(self, config):
        super().__init__(config)
        self.inner = made("gpt2")

    def forward(self, input_ids, attention_mask=None, **named):
        return self.inner(input_ids, attention_mask=attention_mask, **named)


@pytest.mark.parametrize("kind", [Codebooks, Prompted, Remote])
def test_a_model_that_generates_in_its_own_way_is_no_decoder(kind):
    model = kind(hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, **TOKENS)).eval()
    with pytest.raises(ExportError, match=" own"):
        as_decoder(TorchModel(model, prompts("gpt2", 1)), SHAPES, half=False)


def test_calls_of_one_size_and_models_with_another_cache_are_no_decoders():
    given = prompts("gpt2", 1)
    assert as_decoder(TorchModel(made("gpt2"), given), "tokens=7", half=True) is None
    assert (
        as_decoder(TorchModel(made("gpt2"), given | {"use_cache": False}), None, half=True) is None
    )
    with pytest.raises(ExportError):
        as_decoder(TorchModel(hf.MambaForCausalLM(hf.MambaConfig(**DEEP)), given), None, half=True)


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("name", ["window", "t5"])
def test_a_check_ships_one_step_and_an_encoder(check, name):
    model, given = made(name), prompts(name, 1)
    result = check(model, given, precision="fp16", shapes=SHAPES)
    manifest = read_manifest(result.bundle)
    spec = Decoding(**manifest.decoder)
    assert (spec.length, spec.batches, spec.dtype) == (40, [1, 6], "float16")
    assert not any("labkit_cache" in alarm for alarm in manifest.alarms)
    assert (result.bundle / "encoder").is_dir() == bool(manifest.encoder) == (name == "t5")
    if not result.proven:
        return
    loaded, given = labkit.load(result.bundle), prompts(name, 3, 11)
    for how in ({}, {"num_beams": 2}):
        ours, theirs = (m.generate(**given, max_new_tokens=6, **how).cpu() for m in (loaded, model))
        assert (ours == theirs).all(1).sum() >= 2  # One row may meet a near-tie.
    as_if_from_another_gpu(result.bundle)
    rebuilt = labkit.load(result.bundle)
    ours, theirs = (m.generate(**given, max_new_tokens=6).cpu() for m in (rebuilt, model))
    assert rebuilt.folder != result.bundle and (ours == theirs).all(1).sum() >= 2
    if name == "t5":
        (result.bundle / "encoder/test0.npz").write_bytes(b"")
        with pytest.raises(EngineRefusedError, match="damaged"):
            labkit.load(result.bundle)
