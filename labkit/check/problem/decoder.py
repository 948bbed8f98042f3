"""A model that generates, as the problem of one step: held to the model, and with its samples."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import GenerationMixin

from labkit.base.comparing import faults, to_numpy, tolerance_for
from labkit.base.records.bundle import CACHE, CHUNK, Decoding
from labkit.base.redaction import secrets_in
from labkit.base.shapes import Profile, ProfileSpec, Shape
from labkit.check.problem.sizes import Axis, named_axes, read_ranges
from labkit.check.problem.tolerances import coarsest
from labkit.check.problem.torch_model import TorchModel
from labkit.check.problem.workdir import Feeds
from labkit.engine.decoding.calls import PAST, Calls, Encoded
from labkit.engine.decoding.steps import Tensors
from labkit.engine.export.decoder import Encoder, Step
from labkit.engine.export.state import precision_of
from labkit.engine.runtime.structure import assemble
from labkit.errors import ExportError, UsageError, summary

_TAKEN = {
    *("input_ids", "attention_mask", "position_ids", "past_key_values", "cache", "cache_position"),
    *("decoder_input_ids", "decoder_attention_mask", "use_cache", "return_dict"),
}
_GENERATING = ("generate", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_LIMITS = ("max_target_positions", "max_position_embeddings", "n_positions")
_NAMES_A_PLACE = re.compile(r"(path|dir|folder|file)s?$")
_IS_A_PLACE = re.compile(r"(~\w*|\.{0,2}|[A-Za-z]:|\w+:/)[/\\].")
_ROWS, _TOKENS, _MOST_COMPARED = 8, 512, 2048


@dataclass(frozen=True)
class Decoder:
    """`encoder` has the module, the example and the shapes for a check of its own."""

    spec: Decoding
    step: TorchModel
    samples: list[tuple[str, Feeds]]
    encoder: tuple[Encoder, dict[str, Tensor], Profile] | None

    def shapes(self, rows: int, count: int) -> dict[str, Shape]:
        """Of the step's inputs, for so many rows and tokens."""
        own = {name: array.shape for name, array in self.samples[0][1].items() if array.ndim > 1}
        return {n: (rows, count) if n.endswith("_ids") else (rows, *x[1:]) for n, x in own.items()}

    @property
    def prepared(self) -> list[dict[str, Shape]]:
        return [self.shapes(rows, n) for rows in self.spec.batches for n in (1, self.spec.chunk)]

    @property
    def profile(self) -> Profile:
        first, last = self.spec.batches[0], self.spec.batches[-1]
        least, most = self.shapes(first, 1), self.shapes(last, self.spec.chunk)
        return {name: (shape, shape, most[name]) for name, shape in least.items()}


def as_decoder(module: TorchModel, shapes: str | ProfileSpec | None, half: bool) -> Decoder | None:
    """None if the example is no call that `generate` makes; an ExportError if steps cannot do."""
    model: Any = module.model
    given = {name: assemble(each, module.example) for name, each in module.arguments.items()}
    given = {name: value for name, value in given.items() if value is not None}
    takes = _TAKEN | {model.main_input_name}
    if (
        given.keys() - takes
        or given.get("use_cache") is False
        or model.main_input_name not in given
    ):
        return None
    if not (axes := _axes(module, given, shapes)):
        return None
    try:
        with torch.no_grad(), module.watch.borrowed():
            return _decoder(model, given, axes, half)
    except Exception as error:  # From the model's own code, which is called in a new way.
        raise ExportError(summary(error)) from error


def _axes(module: TorchModel, given: Any, shapes: str | ProfileSpec | None) -> dict[str, Axis]:
    """The range of the batch, the tokens and an encoder's source. Empty for calls of one size."""
    config: Any = module.model.config
    named = named_axes(shapes, module.example)
    rows, count = given[module.model.main_input_name].shape[:2]
    longest = min(getattr(config, name, None) or _TOKENS for name in _LIMITS)
    axes = {"batch": (1, 1, max(rows, _ROWS)), "tokens": (1, CHUNK, min(longest, _TOKENS))}
    if config.is_encoder_decoder:
        if shapes and ":" in shapes if isinstance(shapes, str) else (shapes or {}).keys() - named:
            return {}
        axes["source"] = 1, count, max(count, min(longest, _TOKENS))
        if unknown := named.keys() - axes.keys():
            raise UsageError(f"--shapes names {sorted(unknown)}, but the axes are {list(axes)}")
        return axes | named
    if not shapes:
        return axes | {"tokens": (1, CHUNK, max(count, axes["tokens"][2]))}
    sizes = {name: tuple(x.shape) for name, x in module.example.items()}
    asked = read_ranges(shapes, module.declared_inputs(), module.axes, sizes)[0]
    batch, tokens = zip(*asked.get("input_ids", [(rows, count)] * 3), strict=True)
    past = max((three[2][2] for three in asked.values() if len(three[2]) == 4), default=0)
    if "batch" in named or not named:
        axes["batch"] = batch
    if tokens[0] == tokens[2] and not past:
        return axes if named.keys() == {"batch"} else {}
    return axes | {"tokens": (1, tokens[1], tokens[2] + past)}


def _decoder(model: Any, given: dict[str, Any], axes: dict[str, Axis], half: bool) -> Decoder:
    settings = _stored(model.config), _stored(model.generation_config)
    spec = Decoding(_class_of(model), *settings, axes, str(model.dtype).removeprefix("torch."))
    ids, encoder, prefix = given[model.main_input_name][: axes["batch"][2]], None, ""
    others: dict[str, Any] = {}
    if model.config.is_encoder_decoder:
        encoder, prefix = _encoder(model, ids, given.get("attention_mask"), axes), "decoder_"
        spec, ids, others = _with_source(model, spec, {n: x[:1] for n, x in encoder[1].items()})
    cache = model(**others, **{f"{prefix}input_ids": ids[:1, :1]}, use_cache=True)[PAST]
    layers = getattr(cache, "self_attention_cache", cache).layers
    _, heads, _, width = layers[0].keys.shape
    positions = f"{prefix}position_ids" in inspect.signature(model.forward).parameters
    spec = replace(spec, cache=[2 * len(layers), heads, spec.length, width])
    spec = replace(spec, takes_positions=positions)
    spec = replace(spec, counts_padding=_counts_padding(model, prefix, ids, others, positions))
    steps = _compared(model, spec, ids, others)
    if half and model.dtype == torch.float32:
        spec = replace(spec, dtype="float16")
        steps = [{n: x.half() if n.startswith(CACHE) else x for n, x in s.items()} for s in steps]
    samples = [(f"token {int(s['start'])}", {n: to_numpy(x) for n, x in s.items()}) for s in steps]
    return Decoder(spec, TorchModel(Step(model, spec), _arguments(steps[0])), samples, encoder)


def _class_of(model: Any) -> str:
    """A bundle brings no code, so a class of transformers' has to generate as the model does."""
    own = type(model)
    known: Any = next(kind for kind in own.__mro__ if kind.__module__.startswith("transformers."))
    alike = all(getattr(own, name) is getattr(known, name, None) for name in _GENERATING)
    if not (alike and getattr(known, "config_class", None)):
        raise ExportError("it generates with code that is not transformers' own.")
    if own._sample is not GenerationMixin._sample:
        raise ExportError("it has a sampling loop of its own.")
    return str(known.__name__)


def _stored(config: Any) -> dict[str, Any]:
    """Training scripts leave their folders and tokens in it, and `generate` needs neither."""

    def is_private(key: str, value: Any) -> bool:
        if isinstance(value, list):
            return key != "stop_strings" and any(is_private(key, each) for each in value)
        return isinstance(value, str) and bool(
            _NAMES_A_PLACE.search(key) or _IS_A_PLACE.match(value) or any(secrets_in(key, value))
        )

    def public(keys: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if not is_private(key, value)}

    return json.loads(config.to_json_string(), object_hook=public)


def _with_source(model: Any, spec: Decoding, row: Tensors) -> tuple[Decoding, Tensor, dict]:
    """With the sizes of what the encoder gives; the model's own answer; its decoder's arguments."""
    hidden, cross = Encoder(model)(**row).values()
    count, heads, own, width = cross.shape[1:]
    length = spec.axes["source"][2] if "mask" in row else own
    spec = replace(spec, cross=[count, heads, length, width], masks_source="mask" in row)
    spec = replace(spec, source=model.main_input_name, source_width=hidden.shape[2])
    mask = {"attention_mask": row["mask"]} if "mask" in row else {}
    answer = model.generate(row["source"], **mask, max_length=CHUNK, return_dict_in_generate=True)
    encoded = Encoded(last_hidden_state=hidden, cross=cross)
    return spec, answer.sequences, mask | {"encoder_outputs": encoded}


def _encoder(
    model: Any, source: Tensor, mask: Tensor | None, axes: dict[str, Axis]
) -> tuple[Encoder, dict[str, Tensor], Profile]:
    """Text has a range of lengths and a mask. Sound and pictures keep the example's size."""
    if source.is_floating_point():
        example, rest = {"source": source}, [tuple(source.shape[1:])] * 3
    else:
        mask = torch.ones_like(source) if mask is None else mask[: len(source)]
        example = {"source": source[:, : axes["source"][2]], "mask": mask[:, : axes["source"][2]]}
        rest = [(size,) for size in axes["source"]]
    three: Any = tuple((rows, *shape) for rows, shape in zip(axes["batch"], rest, strict=True))
    return Encoder(model), example, dict.fromkeys(example, three)


def _counts_padding(model: Any, prefix: str, ids: Tensor, others: dict, positions: bool) -> bool:
    """Whether, given no positions, it numbers a masked token too. OPT does not."""
    places = torch.arange(3, device=ids.device)[None]
    tokens = {"input_ids": ids[:1, :1].repeat(1, 3), "attention_mask": places.sign()}
    usual, numbered = (
        model(**others, **{prefix + name: x for name, x in (tokens | more).items()}).logits[:, 1:]
        for more in ({}, {"position_ids": places} if positions else {})
    )
    return torch.equal(usual, numbered)


def _arguments(tensors: Tensors) -> dict[str, Any]:
    own: dict[str, Any] = {name: x for name, x in tensors.items() if not name.startswith(CACHE)}
    return own | {CACHE: [x for name, x in tensors.items() if name.startswith(CACHE)]}


def _compared(model: Any, spec: Decoding, ids: Tensor, others: dict) -> list[Tensors]:
    """Steps to the cache's end, with left padding, against one call. Returns a few steps' inputs.

    The first of them is a chunk behind which there is room, so it can be cut to any other size.
    """
    step, calls = Step(model, spec), list[Tensors]()
    length, chunk = min(spec.length, _MOST_COMPARED), spec.chunk
    rows = max(spec.batches[0], min(2, spec.batches[-1]))
    kept = (chunk, 0, length - 1)

    def bind(tensors: Tensors, then: Callable[[Tensors], None]) -> Callable[[], Tensors]:
        def run() -> Tensors:
            if int(tensors["start"]) in kept:
                calls.append({name: x.clone() for name, x in tensors.items()})
            then(outputs := step(**_arguments(tensors)))
            return outputs

        return run

    text = ids.flatten()
    ids = text[torch.arange(rows * length, device=ids.device) % len(text)].view(rows, length)
    mask = torch.ones_like(ids)
    mask[-1, : chunk // 4] = 0
    others = tree_map(lambda x: x.expand(rows, *x.shape[1:]), others)
    ours = Calls(replace(spec, axes=spec.axes | {"batch": [rows]}), bind, None, ids.device)
    whole, cache, pieces = {"input_ids": ids, "attention_mask": mask}, None, list[Any]()
    if spec.takes_positions and spec.counts_padding:  # As `generate` gives them.
        whole["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    whole = {ours.prefix + name: x for name, x in whole.items()}
    for begin, end in ((0, length - 2), (length - 2, length - 1), (length - 1, length)):
        tokens = {n: x[:, :end] if x is mask else x[:, begin:end] for n, x in whole.items()}
        outputs = ours.forward(**others, **tokens, **{PAST: cache})
        cache, pieces = outputs[PAST], [*pieces, outputs.logits]
    theirs = model(**others, **whole, use_cache=False).logits
    # Only the differences between a token's logits count, and their mean may be far larger.
    some = slice(None, None, max(1, theirs.shape[2] // _MOST_COMPARED))
    seen = [x[..., some][mask.bool()].float() for x in (torch.cat(pieces, 1), theirs)]
    actual, expected = ({"logits": x - x.mean(-1, keepdim=True)} for x in seen)
    if found := faults(actual, expected, tolerance_for(coarsest(precision_of(model, [])))):
        raise ExportError(f"steps on a static cache do not give what one call does: {found[0]}")
    return sorted(calls, key=lambda each: kept.index(int(each["start"])))
