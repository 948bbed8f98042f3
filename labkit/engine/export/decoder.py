"""A transformers decoder as modules that export: one step on a fixed cache, and its encoder."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from labkit.base.records.bundle import Decoding
from labkit.engine.decoding.calls import PAST
from labkit.engine.runtime.caches import join_caches, make_cache

_COMPARED = 256


class _Layer(StaticLayer):
    """Attention reads the new rows in place of the old. TensorRT fuses that, and copies nothing."""

    def __init__(
        self, keys: Tensor, values: Tensor, start: Tensor, rows: Tensor, here: Tensor
    ) -> None:
        self.keys, self.values, self.cumulative_length = keys, values, start
        self.max_cache_len, self.is_initialized = keys.shape[2], True
        self._rows, self._here = rows, here

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self.new = key_states, value_states
        pairs: Any = zip(self.new, (self.keys, self.values), strict=True)
        return tuple(
            torch.where(self._here, new.index_select(2, self._rows), old.to(new.dtype))
            for new, old in pairs
        )


class Step(torch.nn.Module):
    """From the tokens at `start` on, to their logits and their rows of the cache.

    Both are zero for left padding, which attends to nothing, so that kernels disagree on it. The
    `gaps` between some logits are only there to be compared: they choose the token, and an error
    in them hides in the logits themselves, which for GPT-2 all lie near -100.
    """

    def __init__(self, model: torch.nn.Module, spec: Decoding) -> None:
        super().__init__()
        self.model, self.spec, self.training = model, spec, False

    def forward(
        self,
        input_ids: Tensor,
        start: Tensor,
        mask: Tensor,
        labkit_cache: list[Tensor],
        position_ids: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        spec, count, start = self.spec, input_ids.shape[1], start[0]
        places = torch.arange(spec.length, device=mask.device)
        rows = places - start
        here = ((rows >= 0) & (rows < count) & (mask != 0))[:, None, :, None]
        rows = rows.clamp(min=0).clamp(max=count - 1)
        pairs = list(zip(labkit_cache[::2], labkit_cache[1::2], strict=True))
        own, cross = pairs[: spec.cache[0] // 2], pairs[spec.cache[0] // 2 :]
        layers: list[Any] = [_Layer(keys, values, start, rows, here) for keys, values in own]
        given: dict[str, Any] = {"input_ids": input_ids, "attention_mask": mask}
        if position_ids is not None:
            given["position_ids"] = position_ids
        cache = Cache(layers=layers)
        if cross:
            dtype: Any = self.model.dtype
            known = {index: (k.to(dtype), v.to(dtype)) for index, (k, v) in enumerate(cross)}
            cache = join_caches([cache, make_cache(known, [None] * len(cross), None)])
            unread = known[0][0].new_zeros(mask.shape[0], spec.cross[2], spec.source_width)
            given = {f"decoder_{name}": x for name, x in given.items()}
            given |= {"encoder_outputs": (unread,), "attention_mask": source_mask}
        logits = self.model(**given, **{PAST: cache}, use_cache=True, return_dict=True).logits
        first = torch.where(mask != 0, places, spec.length).amin(1, keepdim=True)
        seen = (torch.arange(count, device=mask.device) + start >= first)[..., None]
        new = torch.stack([x for layer in layers for x in layer.new]).where(seen[:, None], 0)
        logits = logits.where(seen, 0)
        some = logits[..., :: max(1, logits.shape[-1] // _COMPARED)]
        gaps = some[..., 1:] - some[..., :-1]
        return {"logits": logits, "new": new.to(labkit_cache[0].dtype), "gaps": gaps}


class Encoder(torch.nn.Module):
    """The encoder, and what each layer of the decoder makes of its result."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, source: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        """The rest of the decoder's step leads to no output, and so leaves the export."""
        outputs = self.model(
            **{self.model.main_input_name: source},
            attention_mask=mask,
            decoder_input_ids=source.new_zeros(source.shape[0], 1, dtype=torch.int64),
            use_cache=True,
            return_dict=True,
        )
        layers = outputs[PAST].cross_attention_cache.layers
        cross = torch.stack([x for layer in layers for x in (layer.keys, layer.values)], 1)
        return {"hidden": outputs.encoder_last_hidden_state, "cross": cross}
