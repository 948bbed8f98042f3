"""Running the user's work again and again alike, to time its modules and keep a few calls."""

import inspect
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from labkit.check.pipeline.swap import Forward, mapped
from labkit.engine.export.state import Snapshot
from labkit.engine.runtime.caches import is_cache
from labkit.engine.runtime.structure import describe, tensors_in
from labkit.errors import UsageError

MOST_KINDS, MOST_SHAPES, MOST_SAMPLES, MOST_BYTES = 8, 1000, 8, 64 << 20


def now() -> float:
    """In milliseconds, once the GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def run_alike(run: Callable[[], Any], start: Snapshot, *forwards: Forward) -> tuple[Any, float]:
    """Its result and time, always from the same state and random numbers, which are left alone."""
    start.restore()
    with ExitStack() as held:
        held.callback(random.setstate, random.getstate())
        held.callback(np.random.set_state, np.random.get_state())
        held.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        for forward in forwards:
            held.enter_context(forward)
        began, result = now(), run()
        return list(result) if isinstance(result, Iterator) else result, now() - began


class Clock:
    """The time of each name. Under None is that of the outermost calls."""

    def __init__(self) -> None:
        self.ms, self.calls = defaultdict[str | None, float](float), Counter[str | None]()
        self.running = defaultdict[int, list[str]](list)


class Timer(Forward):
    def __init__(self, module: nn.Module, name: str, clock: Clock) -> None:
        super().__init__(module)
        self.name, self.clock = name, clock

    def __call__(self, *given: Any, **named: Any) -> Any:
        running = self.clock.running[threading.get_ident()]
        names = {self.name if running else None, self.name} - set(running)
        running.append(self.name)
        began = now()
        try:
            return self.__wrapped__(*given, **named)
        finally:
            running.pop()
            taken = now() - began
            for name in names:
                self.clock.ms[name] += taken
                self.clock.calls[name] += 1


@dataclass
class Calls:
    """Those that differ only in their tensors' sizes and values, so that one export serves them."""

    autocast: torch.dtype | None
    gradients: bool
    count: int = 0
    shapes: Counter[tuple[torch.Size, ...]] = field(default_factory=Counter)
    samples: dict[object, Any] = field(default_factory=dict)
    peak: float = 0
    gives: list[tuple[str, str | None]] = field(default_factory=list)

    def add(self, arguments: Any) -> None:
        """It keeps calls 1, 2, 4, 8 and so on, and the loudest, which sets a bundle's limits."""
        tensors, self.count = tensors_in(arguments), self.count + 1
        shapes = tuple(x.shape for x in tensors)
        if shapes not in self.shapes and len(self.shapes) == MOST_SHAPES:
            return
        self.shapes[shapes] += 1
        floats = [x.detach() for x in tensors if x.is_floating_point() and x.numel()]
        peak = max((x.abs().max().item() for x in floats), default=0)
        held = sum(x.nbytes for x in tensors_in(self.samples))
        if self.count.bit_count() == 1 and len(self.samples) < MOST_SAMPLES and held < MOST_BYTES:
            self.samples[self.count] = mapped(arguments, lambda x: x.detach().clone())
        elif peak > self.peak:
            self.samples["loudest"] = mapped(arguments, lambda x: x.detach().clone())
        self.peak = max(self.peak, peak)


class Recorder(Timer):
    """It sees only outermost calls. An `obstacle` is a reason not to check the module at all."""

    def __init__(self, module: nn.Module, name: str, clock: Clock) -> None:
        super().__init__(module, name, clock)
        self.kinds: dict[str, Calls] = {}
        self.obstacle: str | None = None
        self.longest = 0
        """The most tokens that `generate` has had in its cache."""

    @property
    def usual(self) -> Calls:
        return max(self.kinds.values(), key=lambda calls: calls.count)

    def __call__(self, *given: Any, **named: Any) -> Any:
        if self.clock.running[threading.get_ident()]:
            return self.__wrapped__(*given, **named)
        if not self.kinds and _has_hook_inside(self.module):
            self.obstacle = "a module inside it has a hook"
        cache = next(filter(is_cache, named.values()), None)
        if cache is not None and hasattr(self.module, "generate"):
            if not (self.longest and cache.get_seq_length()):  # A prompt stands for the rest.
                self.kinds = self.kinds if self.longest else {}
                names = ("input_ids", "decoder_input_ids", "attention_mask")
                self._keep({name: named[name] for name in names if named.get(name) is not None})
            result = super().__call__(*given, **named)
            self.longest = max(self.longest, cache.get_seq_length())
            return result
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        places = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        by_name = dict(zip(places, given, strict=False), **named)
        calls = None if self.longest else self._keep(given if given[len(places) :] else by_name)
        if calls is None or calls.count > 1:
            return super().__call__(*given, **named)
        before, drawn = Snapshot({"": (given, named)}, weights=False), _random_state()
        result = super().__call__(*given, **named)
        if before.changed():
            self.obstacle = "it changes its arguments"
        elif drawn != _random_state():
            self.obstacle = "it draws random numbers"
        elif any(m.training and hasattr(m, "running_mean") for m in self.module.modules()):
            self.obstacle = "it is in training mode. Call eval()"
        else:
            usual = tensors_in((given, named))[0].device
            for x in filter(torch.is_tensor, tensors_in(result)):
                calls.gives.append((type_name(x), None if x.device == usual else str(x.device)))
        return result

    def _keep(self, arguments: Any) -> Calls | None:
        try:
            if not ((tensors := tensors_in(arguments)) and all(map(torch.is_tensor, tensors))):
                raise UsageError("it takes NumPy arrays, or no tensor")
            autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
            mode = autocast, torch.is_grad_enabled()
            kind = repr((describe(arguments, lambda x: f"{x.dtype} {x.ndim}"), mode))
            if kind not in self.kinds and len(self.kinds) == MOST_KINDS:
                raise UsageError("its arguments that are no tensors keep changing")
        except UsageError as error:
            self.obstacle = str(error)
            return None
        (calls := self.kinds.setdefault(kind, Calls(*mode))).add(arguments)
        return calls


def type_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _has_hook_inside(module: nn.Module) -> bool:
    """The libraries' own only serve the module, as weight_norm's does."""
    inner = list(module.modules())[1:]
    hooks = [x for m in inner for x in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
    return any(not str(hook.__module__).startswith(("torch.", "transformers.")) for hook in hooks)


def _random_state() -> list[Any]:
    on_gpu = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.tolist() for state in (torch.get_rng_state(), *on_gpu)]
