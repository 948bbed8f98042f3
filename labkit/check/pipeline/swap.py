"""Finding a pipeline's modules, and putting something faster in the place of their `forward`."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial, update_wrapper
from typing import Any

import torch
from torch import nn

from labkit.base.progress import announce
from labkit.check.pipeline.weights import Weights
from labkit.engine.export.state import walk
from labkit.engine.runtime.caches import is_cache
from labkit.engine.runtime.structure import assemble, describe, tensors_in
from labkit.errors import RunError, UsageError

HALVES = (torch.float16, torch.bfloat16)


@dataclass
class Stage:
    """A module's row in pipeline.json. Times are sums over one run."""

    name: str
    module: str
    calls: int
    before_ms: float
    after_ms: float | None = None
    batched_ms: float | None = None
    precision: str | None = None
    error: float | None = None
    left: str | None = None
    """Why it stays in torch."""
    check: str | None = None
    fingerprint: str = ""
    decodes: bool = False
    autocast: bool = False
    gradients: bool = False
    takes: list[str] = field(default_factory=list)
    gives: list[tuple[str, str | None]] = field(default_factory=list)
    """The type of each tensor in the result, and its device unless that is the first input's."""


def modules_in(pipeline: Any) -> dict[str, nn.Module]:
    """Each under its shortest path. What is scripted or compiled has no `forward` to replace."""
    return {
        path.replace("._modules.", ".").removeprefix("pipeline."): value
        for path, value, parts in walk({"pipeline": pipeline})
        if isinstance(value, nn.Module) and parts is not None
        if not isinstance(value, torch.jit.ScriptModule) and "._orig_mod" not in path
    }


def parts_of(module: Any, decodes: bool) -> list[nn.Module]:
    """`generate` calls an encoder by itself, and one bundle serves both."""
    has_encoder = decodes and module.config.is_encoder_decoder
    return [module, module.get_encoder()] if has_encoder else [module]


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same structure, with each tensor changed in order."""
    changed: dict[str, Any] = {}

    def keep(tensor: Any) -> str:
        changed[name := str(len(changed))] = change(tensor)
        return name

    return assemble(describe(value, keep), changed)


def widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


class Forward:
    """As a context, it is the module's `forward`. A copy or a pickle of that gets the original."""

    __wrapped__: Callable[..., Any]

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __enter__(self) -> None:
        self._own = vars(self.module).get("forward")
        update_wrapper(self, self.module.forward, updated=())  # type: ignore[arg-type]
        vars(self.module)["forward"] = self

    def __exit__(self, *_: object) -> None:
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            vars(self.module).update({"forward": self._own} if self._own else {})

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._own,) if self._own else (type(self.module).forward, self.module)


class Swap(Forward):
    """`fast` takes and gives fp32. It, or then `confirm`, raises a UsageError to refuse a call."""

    def __init__(self, module: nn.Module, stage: Stage, fast: Any, confirm: Any) -> None:
        super().__init__(module)
        self.stage, self.weights, self.fallbacks = stage, Weights(module), 0
        self._fast, self._confirm, self._lock = fast, confirm, threading.Lock()
        self._takes = {None, *(getattr(torch, name) for name in stage.takes)}
        self._gives = [(getattr(torch, name), device) for name, device in stage.gives]

    def __enter__(self) -> None:
        super().__enter__()
        self.weights.mark()

    def undo(self) -> None:
        """Whoever has kept this `forward` gets the original's results from now on."""
        self.__exit__()
        self._fast = self._confirm = None

    def __call__(self, *given: Any, **named: Any) -> Any:
        if self._fast is None:
            return self.__wrapped__(*given, **named)
        try:
            with self._lock:  # Another thread would take this call's alarm.
                return self._in_engine(given, named)
        except UsageError as error:
            if not self.fallbacks:
                announce(f"a call of {self.stage.name} goes to torch: {error}")
        self.fallbacks += 1
        same, result = self.weights.are_same(), self._in_torch(given, named)
        if same:  # A table that the original fills as it runs is no change.
            self.weights.mark()
        return result

    def _in_torch(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self.__wrapped__(*given, **named)

    def _in_engine(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        stage, types = self.stage, {getattr(x, "dtype", None) for x in (*given, *named.values())}
        trains = torch.is_grad_enabled() and not stage.gradients
        if trains or torch.is_autocast_enabled() != stage.autocast or types - self._takes:
            raise UsageError("autocast, gradients or an input's type are not as they were recorded")
        if not types.isdisjoint(HALVES):  # A bundle would wait to see that the values survive.
            given, named = tuple(map(widened, given)), {n: widened(x) for n, x in named.items()}
        return self._verified(given, named)

    def _verified(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        result = self._fast(*given, **named)
        usual = tensors_in((given, named))[0].device
        ways = ((device or usual, dtype) for dtype, device in self._gives)
        result = mapped(result, lambda tensor: tensor.to(*next(ways)))
        self.weights.require_same()  # The GPU is busy now, so this takes no time.
        self._confirm()
        return result


class DecoderSwap(Swap):
    """A step extends the caller's cache, so it can be refused only beforehand."""

    @cached_property
    def _weight(self) -> torch.Tensor:
        return next(self.module.parameters())

    def _verified(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self.weights.require_same()
        result = self._fast(*given, **named)
        if isinstance(result, tuple):
            result = result[0].to(self._weight), *result[1:]
        else:
            result[next(iter(result))] = result[0].to(self._weight)
        try:
            self._confirm()
        except UsageError as error:
            raise RunError(str(error)) if any(map(is_cache, named.values())) else error from None
        return result

    def _in_torch(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """The engine has left its own type and device in the cache."""
        for cache in filter(is_cache, named.values()):
            for part in filter(is_cache, (cache, *vars(cache).values())):
                for layer in (x for x in vars(part).get("layers", ()) if x.get_seq_length()):
                    layer.keys = layer.keys.to(self._weight)
                    layer.values = layer.values.to(self._weight)
        return self.__wrapped__(*given, **named)
