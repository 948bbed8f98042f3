"""A cache of one length that stays in place, and the steps that read and extend it.

A step takes one token or a chunk of them, so two CUDA graphs serve every length of a batch.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from labkit.base.records.bundle import CACHE, Decoding
from labkit.engine.runtime.binding import Tensors
from labkit.errors import UsageError

Bind = Callable[[Tensors, Callable[[Tensors], None]], Callable[[], Tensors]]
"""Makes what runs a step on these very tensors, and then shows its outputs to a function."""
_ALIGNED = 128  # Elements, so that each layer begins where TensorRT wants it.


@dataclass
class Written:
    """The keys and values of one sequence. `memory` has each layer's keys, and then its values."""

    memory: Tensor
    length: int = 0


class Steps:
    """For up to `batch` rows. Rows past those in use go on with whatever they hold."""

    def __init__(self, spec: Decoding, batch: int, bind: Bind, device: torch.device) -> None:
        def layers(shape: list[int]) -> Tensor:
            count, size = shape[0], batch * math.prod(shape[1:])
            room = math.ceil(size / _ALIGNED) * _ALIGNED
            flat = torch.zeros(count, room, dtype=getattr(torch, spec.dtype), device=device)
            return flat[:, :size].view(count, batch, *shape[1:])

        whole = partial(torch.ones, dtype=torch.int64, device=device)
        self.spec, self.batch, self._cache = spec, batch, layers(spec.cache)
        self._cross = layers(spec.cross) if spec.cross else self._cache[:0]
        self._shared = {"start": whole(1) * 0, "mask": whole(batch, spec.length)}
        self._shared |= {f"{CACHE}_{i}": x for i, x in enumerate((*self._cache, *self._cross))}
        if spec.cross and spec.masks_source:
            self._shared["source_mask"] = whole(batch, spec.cross[2])
        self._in_use: Callable[[], Written | None] = lambda: None
        self._source: tuple[Tensor | None, ...] = (None, None)
        self._steps = {}
        for size in (1, spec.chunk):
            names = ["input_ids", "position_ids"] if spec.takes_positions else ["input_ids"]
            own = {name: whole(batch, size) for name in names}
            store = partial(self._store, torch.arange(size, device=device))
            self._steps[size] = own, bind(own | self._shared, store)

    def holds(self, written: Written) -> bool:
        return self._in_use() is written

    def begin(self, rows: int, past: list[Tensor]) -> Written:
        """A sequence that goes on from these keys and values. The one before gets its own copy."""
        if before := self._in_use():
            before.memory = before.memory[:, :, :, : before.length].clone()
        written = Written(self._cache[:, :rows], past[0].shape[2] if past else 0)
        self._cache.zero_()
        for own, _ in self._steps.values():  # A token past its table would go on raising the alarm.
            own["input_ids"].zero_()
        if past:
            written.memory[:, :, :, : written.length] = torch.stack(past)
        self._in_use = weakref.ref(written)
        return written

    def attend_to(self, cross: Tensor, mask: Tensor | None) -> None:
        """An encoder's keys and values, with the rows first."""
        if self._source[0] is cross and self._source[1] is mask:
            return
        rows, length = len(cross), cross.shape[3]
        self._cross[:, :rows, :, :length] = cross.transpose(0, 1)
        if self.spec.masks_source:
            self._cross[:, :, :, length:] = 0
            self._shared["source_mask"][:rows, :length] = 1 if mask is None else mask
            self._shared["source_mask"][:rows, length:] = 0
        self._source = cross, mask

    def hide(self, rows: int, mask: Tensor | None) -> None:
        """The tokens at which the mask is 0, from the first on."""
        self._shared["mask"].fill_(1)
        if mask is not None:
            self._shared["mask"][:rows, : mask.shape[1]] = mask

    def extend(self, written: Written, tokens: Tensors, *, keep: int = 0) -> Tensor:
        """The logits of the last `keep` tokens, or of all. `tokens` has the ids and positions."""
        count, done, pieces = tokens["input_ids"].shape[1], 0, []
        while done < count:
            fits = written.length + self.spec.chunk <= self.spec.length
            size = min(self.spec.chunk if fits else 1, count - done)
            logits = self.step(written, {n: x[:, done : done + size] for n, x in tokens.items()})
            if (skipped := max(0, count - (keep or count) - done)) < size:
                pieces.append(logits[:, skipped:].clone(memory_format=torch.contiguous_format))
            done += size
        return torch.cat(pieces, 1) if pieces[1:] else pieces[0]

    def step(self, written: Written, tokens: Tensors) -> Tensor:
        """One token, or up to a chunk. The next step overwrites the logits that it returns."""
        rows, count = tokens["input_ids"].shape
        self.require_room(written.length + count)
        own, run = self._steps[1 if count == 1 else self.spec.chunk]
        for name, buffer in own.items():
            buffer[:rows, :count] = tokens[name]
        self._shared["start"].fill_(written.length)
        written.length += count
        return run()["logits"][:rows, :count]

    def require_room(self, length: int) -> None:
        if length > self.spec.length:
            raise UsageError(
                f"the cache holds {self.spec.length} tokens, and this call needs {length}. "
                "Ask for fewer, or check the model again with a higher max for tokens in --shapes."
            )

    def _store(self, offsets: Tensor, outputs: Tensors) -> None:
        self._cache.index_copy_(3, self._shared["start"] + offsets, outputs["new"])
