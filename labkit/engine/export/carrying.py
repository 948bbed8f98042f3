"""A model with state as a function: its state comes in as tensors, and goes out as new ones.

Each call puts the given state into the model's attributes, and afterwards puts back what was there.
That is held to the model itself, which runs the same sequence on its own state.
"""

import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.base.records.bundle import STATE
from labkit.engine.export.state import Snapshot, Tensors, Watch, other_values
from labkit.errors import UsageError

CALLS, _FEWEST_CALLS, _SECONDS = 200, 16, 5
STARTED = f"{STATE}started"
_ABSENT, _INDICES = ..., (torch.int32, torch.int64)
Call = Callable[[Tensors], list[torch.Tensor]]


class _Held(NamedTuple):
    """What the attributes hold, by each leaf's name."""

    leaves: dict[str, Any]
    nesting: pytree.TreeSpec


class IndicesChecked(TorchDispatchMode):
    """Past a cache's end, the GPU would spoil this process's CUDA, where the CPU only raises."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = filter(torch.is_tensor, pytree.tree_leaves(args))
        if any(x.is_cuda and x.dtype in _INDICES for x in tensors):
            with suppress(NotImplementedError):
                func(*pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class Carried:
    """`first` is the state before any call, and `calls` how many the model can be given in a row.

    Nothing reads the tensors named in `unread`. What cannot be carried is a UsageError.
    """

    def __init__(
        self, watch: Watch, call: Call, inputs: Sequence[Tensors], unread: Collection[str]
    ) -> None:
        device = next(iter(inputs[0].values())).device
        checked = IndicesChecked() if device.type == "cuda" else nullcontext()
        with watch.borrowed(), torch.no_grad(), torch.random.fork_rng(_gpus(inputs[0])), checked:
            start = Snapshot({"self": watch.model}, weights=watch.writes_weights)
            sequences, moving = self._find(watch, start, call, inputs)
            self._before = self._copied()
            call(inputs[0])
            self._later = self._copied()
            first = self._first_values(moving, device)
            self.first = {name: x for name, x in first.items() if name not in unread}
            if not any(x.dtype in _INDICES for x in self.first.values()):  # Nothing can fill up.
                self.calls = CALLS
            for seeded in self._openings():
                self._seeded = seeded
                if all(self._follows(watch, start, call, each) for each in sequences):
                    return
                self.first[STARTED] = torch.zeros(1, dtype=torch.int32, device=device)
        raise UsageError("As an input and an output, it does not give what the model does.")

    @property
    def stored(self) -> list[torch.Tensor]:
        """All that a bundle would hold of the state that the model came with."""
        opening = self._before.leaves.values() if STARTED in self.first else ()
        return [*self.first.values(), *filter(torch.is_tensor, opening)]

    def step(self, call: Call, tensors: Tensors) -> list[torch.Tensor]:
        """The results, and then the new state in the order of `first`."""
        state = {name: tensors[name] for name in self.first if name != STARTED}
        if STARTED not in self.first:
            return self._course(call, tensors, self._later, state)
        started = tensors[STARTED][0] > 0
        opening = self._course(call, tensors, self._before, {})
        seeds = dict(zip(state, opening[len(opening) - len(state) :], strict=True))
        state |= {n: torch.where(started, state[n], seeds[n]) for n in self._seeded or ()}
        results = self._course(call, tensors, self._later, state)
        if self._seeded is None:
            results = [torch.where(started, *pair) for pair in zip(results, opening, strict=True)]
        return [*results, tensors[STARTED].clamp(min=1)]

    def _openings(self) -> list[list[str] | None]:
        """How a first call may go, cheapest first.

        It is like later ones, with zeros for None. Or the named tensors begin as it leaves them,
        as a last frame does. Or, for None, it has a course of its own, and both courses run.
        """
        unset = [name for name in self.first if not torch.is_tensor(self._before.leaves.get(name))]
        return [[], *([name] for name in unset if unset[1:]), unset, None]

    def _find(
        self, watch: Watch, start: Snapshot, call: Call, inputs: Sequence[Tensors]
    ) -> tuple[list[list[Tensors]], set[str]]:
        """Sequences that the model takes, and the attributes that are not just filled once."""
        noise = torch.get_rng_state()
        first = [x.clone() for x in call(inputs[0])]
        filled, moving = start.touched(), set[str]()
        once = Snapshot({"self": watch.model}, weights=watch.writes_weights)
        sequence, deadline = [inputs[0]], time.monotonic() + _SECONDS
        for index in range(1, CALLS):
            try:
                call(inputs[index % len(inputs)])
            except Exception:  # Its cache is full.
                break
            sequence.append(inputs[index % len(inputs)])
            late = index >= _FEWEST_CALLS and time.monotonic() > deadline
            if late or index.bit_count() == 1 or index == CALLS - 1:
                moving |= once.touched()
            if late:
                break
        sequences, self.calls = [sequence], len(sequence)
        for other in other_values(inputs[0]):  # A first frame is kept once, and is no table.
            start.restore()
            with suppress(Exception):
                call(other)
                moving |= once.changed()
                sequences.insert(0, [other, *sequence[1:2]])
                break
        start.restore()
        with start:
            torch.set_rng_state(noise)
            if not watch.same(first, call(inputs[0])):
                raise UsageError("Some of it lies outside the module.")
        found = map(start.attribute, sorted(filled | moving))
        self.attributes = {path: (owner, name) for path, owner, name in found}
        return sequences, {start.attribute(path)[0] for path in moving}

    def _first_values(self, moving: set[str], device: torch.device) -> dict[str, torch.Tensor]:
        """For each tensor and each counter that moves."""
        first = {}
        for name, leaf in _held({n: x for n, x in self._read().items() if n in moving})[0].items():
            if torch.is_tensor(leaf) or type(leaf) is int:
                first[name] = torch.zeros_like(torch.as_tensor(leaf, device=device))
                with suppress(KeyError, TypeError, RuntimeError):  # It was None, or another shape.
                    first[name].copy_(torch.as_tensor(self._before.leaves[name]))
            elif not isinstance(leaf, bool | str | None):
                kind = type(leaf).__name__
                raise UsageError(f"self.{name.removeprefix(STATE)} is a {kind}, and no tensor.")
        return first

    def _follows(self, watch: Watch, start: Snapshot, call: Call, inputs: list[Tensors]) -> bool:
        start.restore()
        state = self.first
        for tensors in inputs:
            try:
                with torch.random.fork_rng(_gpus(tensors)):
                    ours = self.step(call, {**tensors, **state})
            except UsageError:
                raise
            except Exception:  # The user's code, on a state that it would not have met.
                return False
            state = dict(zip(state, ours[len(ours) - len(state) :], strict=True))
            theirs, own = call(tensors), _held(self._read()).leaves
            theirs += [torch.as_tensor(own.get(name, x)).to(x) for name, x in state.items()]
            if not watch.same(ours, theirs):
                return False
        return True

    def _course(
        self, call: Call, tensors: Tensors, held: _Held, state: Tensors
    ) -> list[torch.Tensor]:
        device, theirs = next(iter(tensors.values())).device, self._read()
        leaves = [state.get(name, leaf) for name, leaf in held.leaves.items()]
        leaves = [x.to(device).clone() if torch.is_tensor(x) else x for x in leaves]
        self._write(pytree.tree_unflatten(leaves, held.nesting))
        try:
            results, after = call(tensors), _held(self._read())
        finally:
            self._write(theirs)
        if after.nesting != self._later.nesting:
            raise UsageError("It holds more or fewer tensors after one call than after another.")
        for name, first in self.first.items():
            if name != STARTED:
                results.append(torch.as_tensor(after.leaves[name], device=device).clone())
                if not torch.compiler.is_compiling() and results[-1].shape != first.shape:
                    raise UsageError(f"The shape of self.{name.removeprefix(STATE)} changes.")
        return results

    def _copied(self) -> _Held:
        return _held(pytree.tree_map_only(torch.Tensor, torch.clone, self._read()))

    def _read(self) -> dict[str, Any]:
        pairs = self.attributes.items()
        return {path: _home(owner, name).get(name, _ABSENT) for path, (owner, name) in pairs}

    def _write(self, values: dict[str, Any]) -> None:
        for path, (owner, name) in self.attributes.items():
            _home(owner, name)[name] = values[path]
            if values[path] is _ABSENT:
                del _home(owner, name)[name]


def _gpus(tensors: Tensors) -> set[int]:
    return {x.get_device() for x in tensors.values() if x.is_cuda}


def _home(owner: Any, name: str) -> dict[str, Any]:
    """The dict that holds an attribute. A module would check, and an export note, a `setattr`."""
    registered = (vars(owner).get(kind, {}) for kind in ("_buffers", "_parameters"))
    return next((each for each in registered if name in each), vars(owner))


def _held(values: dict[str, Any]) -> _Held:
    leaves, nesting = pytree.tree_flatten_with_path(values)
    words = (re.findall(r"\w+", pytree.keystr(path))[1:] for path, _ in leaves)  # After "self".
    names = (STATE + ".".join(each) for each in words)
    return _Held(dict(zip(names, (leaf for _, leaf in leaves), strict=True)), nesting)
