"""A bundle as a torch module, which is called as the original model was."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from labkit.base.comparing import faults, to_numpy
from labkit.base.metrics import FUNCTIONS, Gate, Score
from labkit.base.records.bundle import NEW_STATE, Manifest, read_state, read_test
from labkit.base.shapes import require_names, spell_shape, within
from labkit.engine.runtime.alarm import Alarm
from labkit.engine.runtime.padding import Padding, at_size
from labkit.engine.runtime.program import Program
from labkit.engine.runtime.shape_set import RECURS, Replayer
from labkit.engine.runtime.state import State
from labkit.engine.runtime.structure import assemble, bind, deliver, is_direct
from labkit.errors import EngineRefusedError, UsageError

_DRAW = {"normal": torch.randn, "uniform": torch.rand}


class Bundle(torch.nn.Module):
    """What `labkit.load` returns. `folder` has the plans, and `manifest` lists them."""

    def __init__(
        self, folder: Path, manifest: Manifest, device: torch.device, **options: Any
    ) -> None:
        super().__init__()
        self.folder, self.manifest, self.device, self.training = folder, manifest, device, False
        self._state = _first_state(folder, manifest, device)
        spoilt = " That call has spoilt the state, so reset() it." if self._state else ""
        causes = [cause + spoilt for cause in manifest.alarms]
        self._alarm = Alarm(causes, device) if causes else None
        parts, static = ([folder / n for n in each] for each in (manifest.parts, manifest.static))
        watch = self._alarm.watch if self._alarm else None
        self.program = Program(
            parts, manifest.outputs, static=static, device=device, watch=watch, **options
        )
        self._count, self._returns = len(manifest.inputs), manifest.call["returns"]
        first_part, *others = self.program.parts
        self._only = first_part if isinstance(first_part, Replayer) and not others else None
        inputs = self._only.inputs if self._only else []
        own = [name for name in inputs if name not in self.state]
        direct = all(manifest.call["arguments"].get(name) == {"tensor": name} for name in own)
        direct &= len(inputs) == self._count
        self._names, self._positions = inputs, manifest.call["positions"]
        self._replay = (
            self._only.replay if self._only and direct and is_direct(manifest.call) else None
        )
        axes, ready = manifest.free_axes, self._prepare()
        self._padding = Padding(axes, manifest.inputs, ready, device) if axes else None
        if self._alarm and not all(map(_can_be_spoilt, self._results_of_an_example())):
            self._alarm.waits = True
        bounds = (manifest.recipe or {}).get("bounds", ())
        if self._alarm and any(bound["kind"] == "setting" for bound in bounds):
            self._alarm.waits = True  # A wrong setting is refused at once.
        if self._alarm and self._alarm.waits:
            self._replay = None

    def forward(self, *given: Any, **named: Any) -> Any:
        if self._alarm:
            self._alarm.raise_for_earlier_calls()
        state = self._state
        if state:
            named |= state.tensors
        if self._replay and len(given) + len(named) == self._count:  # In the fewest steps.
            by_name = dict(zip(self._positions, given), **named)  # noqa: B905
            inputs = list(map(by_name.get, self._names))
            plain = not any(map(_needs_gradient, inputs))
            if plain and (replayed := self._replay(inputs, True, state)):
                return assemble(self._returns, replayed)
        held = {name: named.pop(name) for name in self.state}
        arguments, tensors = bind(self.manifest.call, given, named)
        # A part outside TensorRT may hand on a view of what it is given.
        tensors |= {n: x.clone() if self.manifest.outside else x for n, x in held.items()}
        if len(tensors) != self._count:
            self._complete(tensors)
        outputs = self._run(tensors)
        if state:
            state.take({name: outputs[name].detach() for name in state.outputs})
        return deliver(self.manifest.call, arguments, tensors, outputs)

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """What it carries from call to call, by the graph's names. Each call overwrites it."""
        return self._state.tensors if self._state else {}

    def reset(self) -> None:
        """Begin a new stream: put back the state that the model was checked with."""
        if self._state:
            self._state.reset()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """By the graph's own names, as a Runner is called. Any state is among them."""
        require_names(inputs, self.manifest.inputs)
        if self._alarm:
            self._alarm.raise_for_earlier_calls()
        return self._run(dict(inputs))

    def confirm(self) -> None:
        """Wait for the calls so far, and raise if any of them broke a limit."""
        if self._alarm:
            torch.cuda.current_stream(self.device).synchronize()
            self._alarm.raise_for_earlier_calls()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Bundle":
        """A module of its own, with its own hooks and state. The engines are shared."""
        twin = memo[id(self)] = object.__new__(Bundle)
        for name, value in vars(self).items():
            vars(twin)[name] = value.copy() if isinstance(value, dict | set | State) else value
        return twin

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError(
            f"a bundle holds engines, and cannot be pickled. Copy {self.folder}, and load that."
        )

    def example(self) -> dict[str, torch.Tensor]:
        """Inputs for `run`: those that were checked if the bundle has kept them, or stand-ins."""
        inputs = read_test(self.folder / self.manifest.tests[0])[0]
        return {name: torch.tensor(array, device=self.device) for name, array in inputs.items()}

    def self_check(self) -> None:
        """Run each stored test, several times. A wrong output is an error."""
        for name in self.manifest.tests:
            inputs, expected, between = read_test(self.folder / name)
            for _ in range(RECURS - 1):
                values = self.program.values(inputs, between, prepare=not self.manifest.prepared)
                handed_on = {name: x for name, x in between.items() if name in values}
                if found := faults(values, handed_on | expected, self.manifest.limits):
                    raise EngineRefusedError(f"{self.folder} gets {name} wrong: {'; '.join(found)}")
        self.check_metrics()

    def check_metrics(self) -> None:
        """The stored samples are few, so only a miss that chance cannot explain is an error."""
        scores = [
            Score(
                Gate(
                    row["output"], row["metric"], row["limit"], row["perfect"], axis=row.get("axis")
                )
            )
            for row in self.manifest.metrics
            if row["metric"] in (*FUNCTIONS, "boxes")
        ]
        for name in self.manifest.samples:
            inputs, expected, _ = read_test(self.folder / name)
            values = self.program.values(inputs, plain=True)
            actual = {output: to_numpy(values[output]) for output in expected}
            for score in scores:
                score.add(name, *score.gate.measure(actual, expected))
        for score in scores:
            if score.fault or ((bounds := score.bounds(3)) and not score.gate.allows(bounds[1])):
                raise EngineRefusedError(f"{self.folder} misses its metric here: {score.problem}")

    def extra_repr(self) -> str:
        route = " -> ".join(
            "engine" if name.endswith(".plan") else "torch" for name in self.manifest.parts
        )
        return (
            f"{self.manifest.model} in {self.manifest.precision}: {route}, on {self.manifest.gpu}"
        )

    def _prepare(self) -> list[dict[str, list[int]]]:
        """The shapes that have a CUDA graph from now on. A decoder makes its own."""
        ready, first = [], self.program.parts[0]
        for shapes in () if self.manifest.decoder else self.manifest.prepared:
            inputs = self.example()
            for name, shape in shapes.items():
                for axis, size in enumerate(shape):
                    inputs[name] = at_size(inputs[name], axis, size)
            if isinstance(first, Replayer) and first.prepare({n: inputs[n] for n in first.inputs}):
                ready.append(shapes)
        return ready

    def _run(self, tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        run = self._run_as_given
        outputs = self._padding(run, tensors) if self._padding else run(tensors)
        if torch.is_grad_enabled() and (sources := list(filter(_needs_gradient, tensors.values()))):
            return {name: _NoGradient.apply(output, *sources) for name, output in outputs.items()}
        return outputs

    def _run_as_given(self, tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        if self._only and not self.manifest.outside and len(self._only.inputs) == self._count:
            values = self._only.run(tensors, convert=True)  # An engine checks its own range.
        else:
            self._require_in_range(tensors)
            values = self.program.values(tensors)
        if self._alarm and self._alarm.waits:
            self._alarm.raise_for_this_call()
        return {name: values[name] for name in self.manifest.outputs}

    def _results_of_an_example(self) -> list[torch.Tensor]:
        return [x for n, x in self.run(self.example()).items() if not n.startswith(NEW_STATE)]

    def _require_in_range(self, tensors: dict[str, Any]) -> None:
        for name, three in self.manifest.inputs.items():
            if not within(shape := tuple(tensors[name].shape), three):  # type: ignore[arg-type]
                low, _, high = map(spell_shape, three)
                takes = f"{low} to {high}" if low != high else low
                raise UsageError(f"{name!r} is {spell_shape(shape)}; the bundle takes {takes}")

    def _complete(self, tensors: dict[str, Any]) -> None:
        """Draw the noise, and give an empty cache for one that is left out."""
        batch = next((len(tensor) for tensor in tensors.values() if tensor.ndim), 1)
        for name, kind in self.manifest.noise.items():
            tensors[name] = _DRAW[kind](self.manifest.inputs[name][0], device=self.device)
        for name in [name for name in self.manifest.inputs if name not in tensors]:
            low, _, high = self.manifest.inputs[name]
            if 0 not in low:
                raise UsageError(
                    f"{name!r} is missing. The model takes {list(self.manifest.call['arguments'])}"
                    ", and a cache can be left out only if its range in --shapes began at 0."
                )
            first = batch if low[0] and low[0] < high[0] else low[0]
            tensors[name] = torch.empty(first, *low[1:], device=self.device)


class _NoGradient(torch.autograd.Function):
    """Ties a result to the inputs, so that `backward` fails where it would give zeros."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise UsageError(
            "an engine has no gradient. Train the original model, or detach the bundle's inputs."
        )


def _first_state(folder: Path, manifest: Manifest, device: torch.device) -> State | None:
    if not (links := manifest.call.get("state")):
        return None
    first = {
        name: torch.tensor(array).to(device, getattr(torch, manifest.tensors[name]["dtype"]))
        for name, array in read_state(folder).items()
    }
    return State(first, links)


def _needs_gradient(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _can_be_spoilt(output: torch.Tensor) -> bool:
    """A boolean or a byte has no value that says "wrong", so its caller waits for the alarm."""
    return output.element_size() > 1
