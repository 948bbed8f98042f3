"""State that a model's forward changes: noticing it, and putting it back.

A deep copy would not do. It fails on weight_norm and on locks, and its hooks and closures would
still write to the original.
"""

import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch

from labkit.base.comparing import faults, tolerance_for
from labkit.errors import UsageError, listed

_ATOMS = (bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_NAMESPACES = ("SimpleNamespace", "Namespace", "UserDict", "UserList")
Tensors = Mapping[str, torch.Tensor]
Context = AbstractContextManager[Any] | None
STATELESS = (
    "Make forward a function of its arguments: take the state as an input, return its new value, "
    "and clone an input before writing to it."
)
_REPEATS, _REPEAT_SECONDS = 128, 0.3
_INNER = re.compile(r"\._(modules|buffers|parameters)(?=\.)")
_REGISTERED = re.compile(r"\._(buffers|parameters)\.")


class _Kept:
    """A tensor as it was. Without a copy, a write can be seen but not undone."""

    def __init__(self, tensor: torch.Tensor, *, weights: bool) -> None:
        kind = type(tensor)  # A subclass may lack the operators that a copy needs.
        copy = kind is torch.Tensor or (weights and kind is torch.nn.Parameter)
        self.tensor, self.data, self.version = tensor, tensor.data, _version(tensor)
        self.copy = tensor.detach().to("cpu", copy=True) if copy else None

    def equals(self, now: Any) -> bool:
        if not torch.is_tensor(now) or (now.shape, now.dtype) != (self.data.shape, self.data.dtype):
            return False
        if self.copy is None:
            return now is self.tensor and _version(now) == self.version
        now = now.detach().cpu()
        return torch.equal(now, self.copy) or bool(now.isclose(self.copy, 0, 0, True).all())

    @property
    def written(self) -> bool:
        return _version(self.tensor) != self.version or not self.equals(self.tensor)

    def restore(self) -> None:
        if self.copy is not None and self.written:
            self.tensor.data = self.data
            self.data.copy_(self.copy)
            self.version = _version(self.tensor)


class Snapshot(AbstractContextManager["Snapshot"]):
    """As a context, it restores on exit. Parameters are copied only with `weights`."""

    def __init__(self, roots: Mapping[str, Any], *, weights: bool) -> None:
        self._roots = roots
        self._essences: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}
        self._tensors: dict[str, _Kept] = {}
        self._containers: list[tuple[Any, Any]] = []
        by_id: dict[int, _Kept] = {}  # A tensor may have several paths.
        for path, value, container in walk(roots):
            self._essences[path] = _essence(value)
            if container is not None and container is not value:
                self._objects[path] = value
            if torch.is_tensor(value) and value.layout == torch.strided and not value.is_meta:
                kept = by_id.get(id(value)) or _Kept(value, weights=weights)
                self._tensors[path] = by_id[id(value)] = kept
            elif isinstance(container, dict):
                self._containers.append((container, list(container.items())))
            elif isinstance(container, list | deque | set):
                self._containers.append((container, list(container)))
            elif type(value) is np.ndarray and value.flags.writeable:
                self._containers.append((value, value.copy()))

    def __exit__(self, *_: object) -> None:
        self.restore()

    def changed(self, same: Callable[[_Kept, Any], bool] = _Kept.equals) -> set[str]:
        """The paths that hold another value now. `same` says that of a tensor."""
        now = {path: value for path, value, _ in walk(self._roots)}
        others = self._essences.items() ^ {(path, _essence(value)) for path, value in now.items()}
        tensors = {path for path, kept in self._tensors.items() if not same(kept, now.get(path))}
        return tensors | {path for path, _ in others}

    def touched(self) -> set[str]:
        """Also those whose tensor was replaced or written to, though its values are the same."""
        return self.changed(lambda kept, now: now is kept.tensor and not kept.written)

    def written(self) -> set[str]:
        """The paths of the tensors that were written in place, if only with the same values."""
        return {path for path, kept in self._tensors.items() if kept.written}

    def attribute(self, path: str) -> tuple[str, Any, str]:
        """The innermost attribute on this path: its name for people, its owner and its own name."""
        owner = path.rpartition(".")[0]
        while owner not in self._objects:
            owner = owner.rpartition(".")[0]
        name = _INNER.sub("", path.removeprefix(owner)).split(".")[1]
        return f"{_INNER.sub('', owner)}.{name}", self._objects[owner], name

    def restore(self) -> None:
        with torch.inference_mode():
            for kept in self._tensors.values():
                kept.restore()
        for container, held in self._containers:
            _refill(container, held)


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each value with its path, and the container of its parts if it has not been met before."""
    pending, visited = deque(roots.items()), set()
    while pending:
        path, value = pending.popleft()
        container = None if id(value) in visited else _container(value)
        yield path, value, container
        if container is not None:
            visited.add(id(value))
            parts = container.items() if isinstance(container, dict) else enumerate(container)
            pending.extend((f"{path}.{key}", part) for key, part in parts)


def _container(value: Any) -> Any:
    if isinstance(value, dict | list | tuple | deque | set):
        return value
    if value is None or isinstance(value, (*_ATOMS, torch.Tensor, type, ModuleType)):
        return None
    kind = type(value)  # The inside of a logger, a queue or a thread is none of the model's.
    pythons = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if pythons and kind.__name__ not in _NAMESPACES:
        return None
    return getattr(value, "__dict__", None)


def _essence(value: Any) -> Any:
    """What is compared of a value, apart from its parts."""
    if type(value) is np.ndarray:
        return value.shape, hash(value.tobytes())
    return repr(value) if isinstance(value, _ATOMS) else type(value)


def _refill(container: Any, held: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = held
    elif isinstance(container, dict):
        ours, theirs = ([id(v) for _, v in items] for items in (container.items(), held))
        if ours != theirs or list(container) != [key for key, _ in held]:
            container.clear()
            for key, value in held:
                container[key] = value
    elif list(map(id, container)) != list(map(id, held)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(held)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@dataclass
class Watch:
    """`bind` makes the model's arguments from tensors, and `invoke` gives its result's tensors."""

    model: torch.nn.Module
    bind: Callable[[Tensors], dict[str, Any]]
    invoke: Callable[[dict[str, Any]], list[torch.Tensor]]
    extended: str | None = None
    """An argument that may change, because its new value is among the results."""
    problem: str | None = None
    """The state that has been found, as a sentence."""
    patience: float | None = None
    """If a call takes more seconds than this, the search for state is left to another's."""
    _harmless: set[str] = field(default_factory=set)
    probed: bool = False
    writes_weights: bool = False

    @contextmanager
    def borrowed(self) -> Iterator[Snapshot]:
        """The model in eval mode, for the length of the block."""
        if any(map(torch.nn.parameter.is_lazy, self.model.parameters())):
            raise UsageError("the model's lazy layers have no weights yet. Call it once first.")
        modes = {module: module.training for module in self.model.modules()}
        weights = self.writes_weights or not self.probed
        with Snapshot({"self": self.model}, weights=weights) as before:
            try:
                self._evaluate()
                yield before
            finally:
                for module, training in modes.items():  # TorchScript keeps its own out of reach.
                    module.training = training

    def call(self, tensors: Tensors, within: Context = None) -> list[torch.Tensor]:
        """The result of a first call, made `within` that context. It may find a `problem`."""
        training = any(module.training for module in self.model.modules())
        with self.borrowed() as before:
            by_eval = before.touched() if training else set()
            started = time.monotonic()
            result = self._run(tensors, within)
            slow = self.patience is not None and time.monotonic() - started > self.patience
            touched = before.touched()
            self.writes_weights |= any("._parameters." in path for path in touched)
            touched -= by_eval
            if not self.problem and (touched - self._harmless or not (self.probed or slow)):
                self._probe(before, tensors, touched, None if within else result)
                self._harmless |= touched
            self.probed |= not slow
        return result

    def peek(self, tensors: Tensors, within: Context = None) -> list[torch.Tensor]:
        """The same without the search for state."""
        with self.borrowed():
            return self._run(tensors, within)

    def fill(self, tensors: Tensors) -> None:
        """Have the borrowed model fill its tables, which an export then takes for constants."""
        if self._harmless:
            self._run(tensors)

    def _probe(
        self,
        before: Snapshot,
        tensors: Tensors,
        touched: set[str],
        first: list[torch.Tensor] | None,
    ) -> None:
        """What is filled once, or is only written, is no state: no result depends on history."""
        if first is None:
            self._rewind(before)
            first = self._run(tensors)
        once = Snapshot({"self": self.model}, weights=self.writes_weights)
        on_gpu = any(x.is_cuda for x in first)  # There a bad index would spoil CUDA for good.
        same = self._repeats(tensors, first, 1 if on_gpu else _REPEATS)
        if (moving := once.changed()) or not same:
            self._found(moving or touched)
            return
        for other in other_values(tensors) if touched or not on_gpu else ():
            with suppress(Exception):  # The model need not take them.
                late = self._run(other, draws=1)
                in_place = before.written() | set(filter(_REGISTERED.search, touched))
                if stored := once.changed() & in_place:
                    self._found(stored)
                self._rewind(before)
                early = self._run(other, draws=1) if touched else late
                if not (self.same(early, late) and self.same(first, self._run(tensors))):
                    self._found(touched)
                break

    def _repeats(self, tensors: Tensors, first: list[torch.Tensor], most: int) -> bool:
        """No snapshot sees a counter in a closure or a global, which may show only after a time."""
        deadline = time.monotonic() + _REPEAT_SECONDS
        with suppress(Exception):  # As when a cache is full.
            for _ in range(most):
                if not self.same(first, self._run(tensors)):
                    return False
                if time.monotonic() > deadline:
                    break
            return True
        return False

    def _run(self, tensors: Tensors, within: Context = None, draws: int = 0) -> list[torch.Tensor]:
        """Every run gets the same random numbers, unless it `draws` some first."""
        arguments = self.bind({name: x.detach().clone() for name, x in tensors.items()})
        gpus = {x.get_device() for x in tensors.values() if x.is_cuda}
        given = Snapshot(arguments, weights=True)
        with torch.no_grad(), torch.random.fork_rng(gpus), given:
            if draws:
                torch.rand(draws)
            with within or nullcontext():
                result = [torch.as_tensor(x).detach().clone() for x in self.invoke(arguments)]
            if changed := {p for p in given.touched() if p.split(".")[0] != self.extended}:
                self.problem = self.problem or f"forward changes its input {_spelled(changed)}."
        return result

    def _evaluate(self) -> None:
        if any(module.training for module in self.model.modules()):
            self.model.eval()

    def _rewind(self, before: Snapshot) -> None:
        before.restore()
        self._evaluate()

    def same(self, ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
        """On a GPU, sums may come in another order each time."""
        precision = precision_of(self.model, ours) if any(x.is_cuda for x in ours) else "fp32"
        one, other = ({str(i): x for i, x in enumerate(side)} for side in (ours, theirs))
        return len(one) == len(other) and not faults(one, other, tolerance_for(precision))

    def _found(self, paths: set[str]) -> None:
        self.problem = self.problem or (
            f"forward changes {_spelled(paths)}, which an export freezes."
            if paths
            else "The same call gives another result each time, so forward keeps state outside "
            "the module, as in a global variable or a random generator."
        )


def precision_of(model: torch.nn.Module, others: Iterable[torch.Tensor]) -> str:
    """The coarsest arithmetic that torch uses for the model and these tensors."""
    tensors = [*model.parameters(), *others]
    dtypes = {tensor.dtype for tensor in tensors}
    if torch.bfloat16 in dtypes:
        return "bf16"
    if torch.float16 in dtypes:
        return "fp16"
    return "tf32" if any(tensor.is_cuda for tensor in tensors) else "fp32"


def other_values(tensors: Tensors) -> Iterator[Tensors]:
    flipped = {name: x.flip(list(range(x.dim()))) for name, x in tensors.items()}
    floats = {name: x * 1024 + 1 for name, x in flipped.items() if x.is_floating_point()}
    indices = {name: x // 2 for name, x in flipped.items() if x.dtype in (torch.int32, torch.int64)}
    yield flipped | floats | indices
    yield flipped


def _spelled(paths: set[str]) -> str:
    return listed(sorted({_INNER.sub("", path) for path in paths}))
