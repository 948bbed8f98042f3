"""Every family of transformers, timm and torchvision, shrunk, with inputs such as users give it.

    LABKIT_FAMILY=transformers/llama labkit check benchmarks/shrunk.py:chosen --precision fp16

Nothing is downloaded, and nothing here depends on what labkit can take.
"""

import inspect
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from labkit.errors import summary

Inputs = Callable[[int], Any]
"""Draws new inputs, given the batch."""
Attempts = Iterator[tuple[Callable[[], nn.Module], Callable[[Any], Iterator[Inputs]]]]
BATCH, TOKENS, WORDS, MOST_WEIGHTS = 2, 16, 512, 140e6

# The most that a setting of a config may be, by the first pattern that ends its name.
LIGHTER = {
    r"(?<!kv_shared_)(?<!extract_)layers?|^depths?|num_blocks|_per_stage(?<=blocks_per_stage)": 2,
    r"experts?_per_tok(en)?|moe_(top_?)?k|topk_experts": 2,
    r"(?<!shared_)experts": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"kv_shared_layers|nextn_predict_layers": 0,
    r"vocab_size(_per_layer_input|_base)?": WORDS,
    r"intermediate_size(_mlp)?|ffn_(dim|hidden_size)|d_ff|mlp_dim|feedforward(_dim)?": 128,
    r"d_inner|linear_units|moe_hidden_size": 128,
    r"max_position_embeddings": 2048,
    r"num_queries": 10,
    r"^context_length": 128,
}
NARROWER = {
    r"key_value_heads|kv_heads|linear_num_key_heads|n_groups": 2,
    r"heads?": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r"head_dim|d_kv|d_head|dim_head|kv_channels|head_size|d_state|state_size": 16,
    r"hidden_(size|dim)|d_model|n_embd|embed(ding)?_(dim|size)|^dim|emb_dim|proj(ection)?_dim": 64,
    r"lora_rank|conv_dim|output_dim": 64,
}
_SMALLEST = "test|atto|zepto|femto|pico|nano|xxs|tiny|_ti|_t|xs|small|_s|mini|0|1"


class DoesNotRun(Exception):
    """The shrunk model fails in torch itself, or takes inputs that are not known here."""


def names() -> list[str]:
    found = {f"transformers/{name}" for name in MODEL_MAPPING_NAMES}
    found |= {f"timm/{name}" for name in timm.list_modules()}
    return sorted(found | {f"torchvision/{name}" for name in _torchvision_families()})


def make(name: str) -> tuple[nn.Module, Callable[[], Any]]:
    """The smallest version that runs, and a function that draws inputs for it."""
    library, family = name.split("/")
    attempts = {"transformers": _transformers, "timm": _timm, "torchvision": _torchvision}[library]
    errors: list[Exception] = []
    for build, inputs_of in attempts(family):
        torch.manual_seed(0)
        try:
            model = build().float().eval()
            for inputs in inputs_of(model):
                try:
                    _make_lifelike(model, inputs)
                    return model, partial(inputs, BATCH)
                except Exception as error:
                    errors.append(error)
        except Exception as error:
            errors.append(error)
    raise DoesNotRun(summary(errors[0]) if errors else "its inputs are not known")


def chosen() -> tuple[nn.Module, Any]:
    model, draw = make(os.environ["LABKIT_FAMILY"])
    return model, draw()


def call(model: Any, example: Any) -> Any:
    with torch.no_grad():
        return model(**example) if isinstance(example, dict) else model(*example)


def _make_lifelike(model: nn.Module, inputs: Inputs) -> None:
    """Fresh weights hide faults: some start near zero, and new batch norms fade the signal."""
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel takes heads that do not fit.
        call(model.eval(), inputs(BATCH))
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel() and not 1e-3 < weight.abs().max() < 1e4:
            weight.data.normal_(std=0.05)
    norms: list[Any] = [p for p in model.modules() if getattr(p, "running_var", None) is not None]
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(_calibrate))
            if norm.weight is not None:  # Centred on zero, each ReLU adds a fifth to any error.
                norm.weight.data.uniform_(0.4, 0.6)
                norm.bias.data.normal_(0.5, 0.1)
        if norms:
            call(model, inputs(12))
    leaves = torch.utils._pytree.tree_leaves(call(model.eval(), inputs(BATCH)))
    if any(torch.is_tensor(leaf) and leaf.isnan().any() for leaf in leaves):
        raise DoesNotRun("it gives NaN")


def _calibrate(norm: Any, arguments: tuple[torch.Tensor, ...]) -> None:
    """Frozen batch norms too, as in the backbones of detectors."""
    channels = arguments[0].transpose(0, 1).flatten(1)
    norm.running_mean.copy_(channels.mean(1))
    norm.running_var.copy_(channels.var(1))


def _transformers(family: str) -> Attempts:
    def build(limits: dict[str, int], side: int | None) -> nn.Module:
        named = MODEL_MAPPING_NAMES[family]
        kind = getattr(hf, named if isinstance(named, str) else named[0])
        _shrink(config := kind.config_class(), limits, side)
        with torch.device("meta"):
            if sum(weight.numel() for weight in kind(config).parameters()) > MOST_WEIGHTS:
                raise DoesNotRun("it stays too large")
        return kind(config)

    for limits, side in itertools.product((LIGHTER | NARROWER, LIGHTER), (64, None)):
        yield partial(build, limits, side), _transformers_inputs


def _shrink(config: Any, limits: dict[str, int], side: int | None) -> None:
    settings = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    width = getattr(config, "hidden_size", None)
    ungrouped = settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads")
    for key, value in list(settings.items()):
        if value is None and re.search("routed_experts$|experts_per_tok$|prediction_length", key):
            value = settings[key] = 4  # These have no default.
        most = next((n for words, n in limits.items() if re.search(f"({words})$", key)), None)
        many = isinstance(value, list | tuple) and len(value) > 0
        if isinstance(value, hf.PretrainedConfig):
            _shrink(value, limits, side)
        elif many and len(value) == layers and layers > 2 and re.search("layer|block_type", key):
            settings[key] = [value[0], next((x for x in value if x != value[0]), value[0])]
        elif many and re.search("out_indices|_indexes|feature_layer", key) and layers:
            settings[key] = value if "depths" in settings else [min(x, 1) for x in value]
        elif many and most and all(type(x) is int for x in value):
            staged = key.endswith(("heads", "dim", "size")) and key != "conv_dim"
            settings[key] = value if staged else [min(x, most) for x in value]
        elif key in ("initializer_range", "init_std") and value == 0.02 and "heads?" in limits:
            settings[key] = 0.08  # As much signal as a wide layer gets.
        elif type(value) is not int:
            continue
        elif re.search("token_(id|index)$", key) and value >= WORDS:
            settings[key] = WORDS - 1 - value % 97
        elif key == "image_size" and side:
            patch = settings.get("patch_size")
            settings[key] = min(value, 4 * patch if type(patch) is int and patch > 8 else side)
        elif most is not None and not (most > 8 and "depths" in settings):
            settings[key] = min(value, most)
    if settings.get("attn_layer_indices", 0) is None:
        settings["attn_layer_indices"] = [1]
    if "attn_layer_period" in settings:
        settings |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if ungrouped:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if width != getattr(config, "hidden_size", None):
        _fit_heads(settings, config.model_type)


def _fit_heads(settings: dict[str, Any], model_type: str) -> None:
    """The settings that must add up to a width."""
    if settings.get("head_dim", 0) is None:
        settings["head_dim"] = 16
    if "mamba_d_head" in settings:
        settings["mamba_d_head"] = 16 * settings.get("mamba_expand", 2)
    if "expand" in settings and "head_dim" in settings:
        settings["head_dim"] = 16 * settings["expand"]
    if "qk_rope_head_dim" in settings:
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
        settings["head_dim"] = settings["qk_rope_head_dim"]
    rope = settings.get("rope_parameters") or {}
    if "mrope_section" in rope or re.search("vl|omni|glm4v|ocr", model_type):
        rope["mrope_section"] = [2, 1, 1] if rope.get("partial_rotary_factor") == 0.5 else [2, 3, 3]


def _transformers_inputs(model: Any) -> Iterator[Inputs]:
    """All the kinds of input that it takes, or else as many as it runs on."""
    parameters = inspect.signature(model.forward).parameters
    parts = [model.config, *(x for x in vars(model.config).values() if hasattr(x, "to_dict"))]
    parts.sort(key=lambda part: "vision" not in type(part).__name__.lower())

    def setting(*keys: str, default: Any) -> Any:
        found = (getattr(part, key, None) for key in keys for part in parts)
        return next(filter(None, found), default)

    side, colours = setting("image_size", default=128), setting("num_channels", default=3)
    picture = (colours, *(side[-2:] if isinstance(side, list | tuple) else (side, side)))
    clip = setting("num_frames", "frames_per_clip", default=4), *picture
    bins = setting(
        "num_mel_bins", "feature_projection_input_dim", "input_feat_size", "input_dim", default=80
    )
    frames = min(3000, 2 * setting("max_source_positions", default=32))
    words = min(setting("vocab_size", default=WORDS), WORDS - 100)
    floats = {
        "pixel_values": [picture, clip, (1, *picture)],
        "pixel_values_videos": [clip],
        "input_values": [(3840,), (1, 3840), (setting("max_length", default=64), bins)],
        "input_features": [(64, bins), (bins, frames)],
        "past_values": [(steps := setting("context_length", default=64), 1), (steps,)],
    }

    def draw(shapes: dict[str, Any], text: bool, marks: int, batch: int) -> dict[str, Any]:
        given = {name: torch.randn(batch, *shape) for name, shape in shapes.items()}
        given |= {name: _pictures(shapes[name], batch)[0] for name in shapes if "pixel" in name}
        if text:
            ids = torch.randint(min(4, words - 1), words, (batch, TOKENS + marks))
            ids[:, 1 : 1 + marks] = setting("image_token_id", "image_token_index", default=0)
            given["input_ids"] = ids
            if "attention_mask" in parameters:
                given["attention_mask"] = torch.ones_like(ids)
                given["attention_mask"][1:, -3:] = 0
        if "decoder_input_ids" in parameters:
            given["decoder_input_ids"] = torch.randint(min(4, words - 1), words, (batch, 6))
        return given

    media = [name for name in floats if name in parameters]
    for text in (True, False) if "input_ids" in parameters else (False,):
        for count in range(len(media), -1 if text else 0, -1):
            for kinds in itertools.combinations(media, count):
                marked = text and "pixel_values" in kinds
                marked = marked and setting("image_token_id", "image_token_index", default=0)
                for shapes in itertools.product(*(floats[name] for name in kinds)):
                    for marks in (16, 17, 4, 1) if marked else (0,):
                        yield partial(draw, dict(zip(kinds, shapes, strict=True)), text, marks)


def _timm(family: str) -> Attempts:
    def size_by_name(name: str) -> tuple[int, int, str]:
        words = _SMALLEST.split("|")
        rank = next((i for i, word in enumerate(words) if word in name), len(words))
        return rank, len(name), name

    def build(thin: bool, **options: Any) -> nn.Module:
        name = min(timm.list_models(module=family, exclude_filters="test_*"), key=size_by_name)
        model = timm.create_model(name, num_classes=10, **options)
        return _without_repeats(model) if thin else model

    def inputs(model: Any) -> Iterator[Inputs]:
        for side in (64, 128, model.default_cfg["input_size"][-1]):
            yield partial(_pictures, (3, side, side))

    for thin in (True, False):
        yield partial(build, thin, img_size=64), inputs
        yield partial(build, thin), inputs


def _torchvision_families() -> dict[str, str]:
    """The model with the fewest weights of each."""

    def weights(name: str) -> int:
        return int(next(iter(torchvision.models.get_model_weights(name))).meta["num_params"])

    def family(name: str) -> str:
        module = torchvision.models.get_model_builder(name).__module__
        return str(module.removeprefix("torchvision.models."))

    floats = [name for name in torchvision.models.list_models() if "quantized" not in name]
    return {family(name): name for name in sorted(floats, key=weights, reverse=True)}


def _torchvision(family: str) -> Attempts:
    options: dict[str, Any] = {} if "flow" in family else {"num_classes": 5}
    if family.startswith(("detection", "segmentation")):
        options["weights_backbone"] = None
    if family.startswith("detection") and "ssd" not in family:
        options |= {"min_size": 128, "max_size": 128}

    def build(thin: bool) -> nn.Module:
        model = torchvision.models.get_model(_torchvision_families()[family], **options)
        return _without_repeats(model) if thin else model

    def inputs(model: Any) -> Iterator[Inputs]:
        if "flow" in family:
            yield lambda batch: tuple(torch.rand(2, batch, 3, 128, 128))
        elif "detection" in family:
            yield lambda batch: (list(torch.rand(batch // BATCH, 3, 128, 128)),)
        elif "video" in family:
            yield from (partial(_pictures, (3, n, side, side)) for n, side in ((4, 64), (16, 224)))
        else:
            yield from (partial(_pictures, (3, side, side)) for side in (64, 224, 299))

    for thin in (True, False):
        yield partial(build, thin), inputs


def _pictures(shape: tuple[int, ...], batch: int) -> tuple[torch.Tensor]:
    """As in a photograph, most of the signal is coarse."""
    planes = torch.randn(batch, math.prod(shape[:-2]), 3, 3)
    coarse = nn.functional.interpolate(planes, shape[-2:], mode="bilinear")
    return (coarse.reshape(batch, *shape) + 0.5 * torch.randn(batch, *shape),)


def _without_repeats(model: nn.Module) -> nn.Module:
    """Of a run of blocks that have weights of the same shapes, two stay."""
    for stage in list(model.modules()):
        if isinstance(stage, nn.Sequential | nn.ModuleList):
            alike = [(type(block), [w.shape for w in block.parameters()]) for block in stage]
            for index in reversed(range(2, len(alike))):
                if alike[index][1] and alike[index] == alike[index - 1] == alike[index - 2]:
                    with suppress(TypeError):  # Some stages cannot be edited.
                        del stage[index]
    return model
