"""A decoder's `forward`, as transformers calls it, on steps of a fixed size."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from labkit.base.records.bundle import Decoding
from labkit.engine.decoding.steps import Bind, Steps, Written
from labkit.errors import UsageError

PAST = fields(CausalLMOutputWithPast)[2].name
"""The name of the argument and the result: past_key_values, or in newer releases cache."""
_SETTINGS = ("use_cache", "return_dict", "cache_position", "logits_to_keep")


@dataclass
class Encoded(BaseModelOutput):
    """`cross` has each decoder layer's keys and values, with the rows first, so beams repeat it."""

    cross: Tensor | None = None


class Held(DynamicLayer):
    """A layer of the caller's cache. Its tensors are copied out only if something reads them."""

    def __init__(self, written: Written, index: int) -> None:
        self.written, self.index, self.is_initialized = written, index, True
        self.dtype, self.device = written.memory.dtype, written.memory.device

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        both = self.written.memory[2 * self.index : 2 * self.index + 2]
        keys, values = both[:, :, :, : self.written.length].clone()
        self.__dict__.update({"keys": keys, "values": values} | self.__dict__)
        return self.__dict__[name]

    @property
    def is_untouched(self) -> bool:
        return not ("keys" in vars(self) or "values" in vars(self))

    def get_seq_length(self) -> int:
        return self.written.length if self.is_untouched else super().get_seq_length()


class Calls:
    """`encode` gives an encoder's "hidden" states and "cross" keys and values."""

    def __init__(
        self, spec: Decoding, bind: Bind, encode: Callable[..., Any] | None, device: torch.device
    ) -> None:
        self.spec, self._encode, self._device = spec, encode, device
        self.prefix = "decoder_" if spec.cross else ""
        with torch.inference_mode(False):
            self._steps = [Steps(spec, batch, bind, device) for batch in spec.batches]

    def encoder(self, source: Any = None, attention_mask: Any = None, **named: Any) -> Encoded:
        assert self._encode is not None
        given = {"source": named.pop(self.spec.source, source)}
        _require_unused(named)
        if given["source"] is None:
            raise UsageError(
                f"give {self.spec.source}, or encoder_outputs from the bundle's encoder"
            )
        if self.spec.masks_source:
            given["mask"] = (
                torch.ones_like(given["source"]) if attention_mask is None else attention_mask
            )
        elif self.spec.name != "WhisperForConditionalGeneration" and attention_mask is not None:
            _require_unused(
                {"attention_mask": not attention_mask.all()}
            )  # Whisper ignores its own.
        outputs = self._encode(**given)
        return Encoded(last_hidden_state=outputs["hidden"], cross=outputs["cross"])

    @torch.no_grad()
    def forward(self, **named: Any) -> Any:
        """Whatever it refuses, it refuses before the caller's cache has changed."""
        outputs = self.run(**named)[0]
        return outputs.to_tuple() if named.get("return_dict") is False else outputs

    def run(self, **named: Any) -> tuple[Any, Steps, Written]:
        ids, mask, positions = (
            None if (x := named.pop(self.prefix + name, None)) is None else self._tensor(x, name)
            for name in ("input_ids", "attention_mask", "position_ids")
        )
        cache = named.pop("past_key_values", named.pop("cache", None))
        encoded = named.pop("encoder_outputs", None)
        source_mask, source = named.pop("attention_mask", None), named.pop(self.spec.source, None)
        keep = named.get("logits_to_keep", 0)
        _require_unused(named | {"a tensor for logits_to_keep": not isinstance(keep, int)})
        if ids is None:
            raise UsageError(f"{self.prefix}input_ids is missing")
        (rows, count), own = ids.shape, self._own_part(cache)
        steps, start = self._steps_for(rows), own.get_seq_length()
        steps.require_room(start + count)
        if mask is not None and mask.shape != (rows, start + count):
            raise UsageError(
                f"the attention mask has the shape {tuple(mask.shape)}; expected "
                f"{(rows, start + count)}, for the tokens in the cache and the new ones"
            )
        if self.spec.cross:
            encoded = self.encoder(source, source_mask) if encoded is None else encoded
            if (cross := getattr(encoded, "cross", None)) is None or len(cross) != rows:
                raise UsageError(f"encoder_outputs must be the bundle's own, with {rows} rows")
            steps.attend_to(cross, source_mask)
        written = self._written(own, steps, rows)
        steps.hide(rows, mask)
        if positions is None and mask is not None and not self.spec.counts_padding:
            positions = (mask.cumsum(1)[:, start:] - 1).clamp(min=0)
        elif positions is None:
            positions = torch.arange(start, start + count, device=self._device)[None]
        tokens = {"input_ids": ids, "position_ids": positions}
        logits = steps.extend(written, tokens, keep=keep)
        if self.spec.cross:
            cache = self._with_cross(cache or EncoderDecoderCache(own, DynamicCache()), encoded)
        returned: Any = (
            None if named.get("use_cache") is False else cache if self.spec.cross else own
        )
        if not self.spec.cross:
            return CausalLMOutputWithPast(None, logits, returned), steps, written
        hidden = encoded.last_hidden_state
        outputs = Seq2SeqLMOutput(None, logits, returned, encoder_last_hidden_state=hidden)
        return outputs, steps, written

    def _tensor(self, given: Any, name: str) -> Tensor:
        tensor = torch.as_tensor(given, device=self._device)
        if (
            tensor.dim() != 2
            or not tensor.numel()
            or (name != "attention_mask" and tensor.is_floating_point())
        ):
            raise UsageError(f"{name} must be whole numbers, in rows of at least one token")
        return tensor

    def _own_part(self, cache: Any) -> DynamicCache:
        if cache is None:
            return DynamicCache()
        own = getattr(cache, "self_attention_cache", None) if self.spec.cross else cache
        if not isinstance(own, DynamicCache):
            kind = (
                "an EncoderDecoderCache of two DynamicCaches"
                if self.spec.cross
                else "a DynamicCache"
            )
            raise UsageError(f"give no cache, or {kind}. The bundle's own is static already.")
        return own

    def _steps_for(self, rows: int) -> Steps:
        if rows > self._steps[-1].batch:
            raise UsageError(
                f"the bundle decodes up to {self._steps[-1].batch} rows, beams included, and this "
                f"call has {rows}. Check the model again with a higher max for batch in --shapes."
            )
        return next(steps for steps in self._steps if rows <= steps.batch)

    def _written(self, cache: DynamicCache, steps: Steps, rows: int) -> Written:
        """The sequence that this cache stands for. One that is not in place is copied there."""
        layers: list[Any] = cache.layers
        length = cache.get_seq_length()
        if length and all(type(layer) is Held and layer.is_untouched for layer in layers):
            written = layers[0].written
            if steps.holds(written) and written.memory.shape[1] == rows:
                return written
        past = [x for layer in layers if length for x in (layer.keys, layer.values)]
        count, heads, _, width = self.spec.cache
        if past and [x.shape for x in past] != [(rows, heads, length, width)] * count:
            raise UsageError(
                f"the cache is not {count // 2} layers of {(rows, heads, length, width)}. "
                "A sliding window must not have dropped a token."
            )
        written = steps.begin(rows, past)
        cache.layers = [Held(written, index) for index in range(count // 2)]
        return written

    def _with_cross(self, cache: EncoderDecoderCache, encoded: Encoded) -> EncoderDecoderCache:
        assert encoded.cross is not None
        if not cache.cross_attention_cache.get_seq_length():
            written = Written(encoded.cross.transpose(0, 1), encoded.cross.shape[3])
            numbers = range(len(written.memory) // 2)
            cache.cross_attention_cache.layers = [Held(written, index) for index in numbers]
            cache.is_updated = dict.fromkeys(numbers, True)
        return cache


def _require_unused(named: dict[str, Any]) -> None:
    for name, value in named.items():
        if name not in _SETTINGS and value is not None and value is not False:
            raise UsageError(f"a decoder's bundle does not take {name}. Use the original for that.")
