"""transformers' own `generate`, on a model that has no weights and calls the bundle."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import transformers
from torch import Tensor

from labkit.engine.decoding.calls import PAST, Calls
from labkit.errors import UsageError

_LOOKS_EVERY = 8  # Tokens. Looking for the end waits for the GPU.
_PLAIN_ENDS = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)


def weightless_model(calls: Calls, device: torch.device) -> Any:
    """Only a class of transformers' own is made, so a bundle brings no code with it."""
    spec = calls.spec
    original = getattr(transformers, spec.name, None)
    if not (isinstance(original, type) and issubclass(original, transformers.GenerationMixin)):
        raise UsageError(f"transformers {transformers.__version__} has no {spec.name}. Upgrade it.")
    with torch.device("meta"):
        model = original(original.config_class.from_dict(spec.config)).eval()  # type: ignore
    model.generation_config = transformers.GenerationConfig.from_dict(spec.generation)
    positions = list(inspect.signature(model.forward).parameters)

    @wraps(model.forward)  # `generate` reads the signature.
    def forward(*given: Any, **named: Any) -> Any:
        return calls.forward(**dict(zip(positions, given, strict=False)), **named)

    def sample(self: Any, input_ids: Any, **named: Any) -> Any:
        if _is_plain(**named):
            return _on_the_gpu(self, calls, input_ids, **named)
        return usual(input_ids, **named)

    usual, model.forward = model._sample, forward
    own = {"_sample": sample, "device": device, "__module__": original.__module__}
    model.__class__ = type(spec.name, (original,), own)
    if spec.cross:
        model.get_encoder().forward = calls.encoder
    return model


def _is_plain(
    logits_processor: Any, stopping_criteria: Any, generation_config: Any, **named: Any
) -> bool:
    """Whether only the tokens are wanted, and nothing of the caller's sees a step too many."""
    extras = [named.get(name) for name in ("streamer", "decoder_attention_mask")]
    return (
        all(extra is None for extra in extras)
        and not (generation_config.return_dict_in_generate or named.get("synced_gpus"))
        and not getattr(named.get(PAST), "_is_user_defined", False)
        and (generation_config.guidance_scale or 1) == 1
        and all(type(each) in _PLAIN_ENDS for each in stopping_criteria)
        and all(_is_built_in(type(each)) for each in logits_processor)
    )


def _is_built_in(processor: type) -> bool:
    calls_back = processor is transformers.PrefixConstrainedLogitsProcessor
    return processor.__module__.startswith("transformers.") and not calls_back


def _on_the_gpu(
    model: Any,
    calls: Calls,
    prompt: Tensor,
    logits_processor: Callable[[Tensor, Tensor], Tensor],
    stopping_criteria: Any,
    generation_config: Any,
    **named: Any,
) -> Tensor:
    """Greedy decoding or sampling, in which a token goes to the next step without the host."""
    named = {name: x for name, x in named.items() if name not in ("synced_gpus", "tokenizer")}
    first = model.prepare_inputs_for_generation(prompt, **named) | {"logits_to_keep": 1}
    listed = [each.eos_token_id for each in stopping_criteria if hasattr(each, "eos_token_id")]
    ends = torch.cat([prompt.new_zeros(0), *(end.to(prompt).flatten() for end in listed)])
    (rows, begun), most = prompt.shape, stopping_criteria.max_length
    position = first.get(f"{calls.prefix}position_ids")
    position = prompt.new_full((1, 1), begun - 1) if position is None else position[:, -1:]
    tokens = torch.cat([prompt, prompt.new_zeros(rows, min(most, calls.spec.length + 1))], 1)

    def has_ended(length: int) -> Tensor:
        return torch.isin(tokens[:, begun:length], ends).cumsum(1) > 0

    outputs, steps, written = calls.run(**first)
    logits = outputs.logits
    for length in range(begun + 1, max(most, begun + 1) + 1):
        scores = logits_processor(tokens[:, : length - 1], logits[:, -1].float())
        if generation_config.do_sample:
            token = torch.multinomial(scores.softmax(-1), 1)
        else:
            token = scores.argmax(-1, keepdim=True)
        tokens[:, length - 1 : length] = token
        looks = (length - begun) % _LOOKS_EVERY == 0 or length > calls.spec.length
        if length >= most or (looks and has_ended(length)[:, -1].all()):
            break
        position = position + 1
        logits = steps.step(written, {"input_ids": token, "position_ids": position})
    ended = has_ended(length)[:, :-1]
    if len(ends):
        tokens[:, begun + 1 : length].masked_fill_(ended, generation_config._pad_token_tensor)
    return tokens[:, : length - int(ended.all(0).sum())].contiguous()
