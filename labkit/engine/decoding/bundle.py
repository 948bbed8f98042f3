"""A decoder's bundle as a torch module, with `generate`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from labkit.base.records.bundle import Decoding, Manifest
from labkit.engine.decoding.calls import Calls
from labkit.engine.decoding.generating import weightless_model
from labkit.engine.runtime.binding import Tensors
from labkit.engine.runtime.bundle import Bundle
from labkit.engine.runtime.shape_set import Replayer
from labkit.errors import RunError


class Decoder(Bundle):
    """Its engine takes one step. An encoder-decoder's `encoder` runs a bundle of its own."""

    _model: Any

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        device: torch.device,
        encoder: Bundle | None = None,
        **options: Any,
    ) -> None:
        super().__init__(folder, manifest, device, **options)
        self._encoder, self._lock = encoder, threading.RLock()
        self._streams = [torch.cuda.current_stream(device)]  # In a list, which copies share.
        with torch.cuda.device(device):
            calls = Calls(Decoding(**manifest.decoder or {}), self._bind, encoder, device)
        model = weightless_model(calls, device)
        vars(self).update(_model=model, config=model.config, encoder=calls.encoder)
        self.generation_config = model.generation_config

    def forward(self, *given: Any, **named: Any) -> Any:
        if self._alarm:
            self._alarm.raise_for_earlier_calls()
        with self._in_turn():
            return self._model.forward(*given, **named)

    def generate(self, *given: Any, **named: Any) -> Any:
        """transformers' own, with its arguments and its results."""

        def here(value: Any) -> Any:
            return value.to(self.device) if torch.is_tensor(value) else value

        self._model.generation_config = self.generation_config
        with self._in_turn():
            named = {name: here(value) for name, value in named.items()}
            result = self._model.generate(*map(here, given), **named)
        self.confirm()
        return result

    def confirm(self) -> None:
        if self._encoder:
            self._encoder.confirm()
        super().confirm()

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """There is one cache, whichever thread or stream calls."""
        with self._lock, torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            if stream != self._streams[0]:
                stream.wait_stream(self._streams[0])
                self._streams[0] = stream
            yield

    def _bind(self, tensors: Tensors, then: Callable[[Tensors], None]) -> Callable[[], Tensors]:
        def finish(outputs: Tensors) -> None:
            if self._alarm:
                self._alarm.watch(outputs)
            then(outputs)

        def plainly() -> Tensors:
            then(outputs := self.program.values(tensors))
            return outputs

        def replay() -> Tensors:
            slot.graph.replay()
            return slot.graph.outputs

        engine, *others = self.program.parts
        if others or not isinstance(engine, Replayer):  # A part has to wait for the GPU.
            return plainly
        try:
            slot = engine.capture_on({name: tensors[name] for name in engine.inputs}, finish)
        except RunError:
            return plainly
        return replay
