"""A bundle as a torch module, which is called as the original model was."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from labkit.errors import EngineRefusedError, UsageError
from labkit.metrics import FUNCTIONS, Gate, Score
from labkit.numerics import faults, to_numpy
from labkit.records.bundle import Manifest, read_test
from labkit.runtime.pipeline import Pipeline
from labkit.runtime.replayer import RECURS, Replayer
from labkit.runtime.structure import assemble, gather, is_cache
from labkit.shapes import require_names, spell_shape, within

_DRAW = {"normal": torch.randn, "uniform": torch.rand}


class Bundle(torch.nn.Module):
    """What `labkit.load` returns. `folder` has the plans, and `manifest` lists them."""

    def __init__(self, folder: Path, manifest: Manifest, **options: Any) -> None:
        super().__init__()
        self.folder, self.manifest, self.training = folder, manifest, False
        parts, static = ([folder / n for n in each] for each in (manifest.parts, manifest.static))
        self.pipeline = Pipeline(parts, manifest.outputs, static=static, **options)
        self.device = self.pipeline.device
        self._positions, self._arguments = manifest.call["positions"], manifest.call["arguments"]
        self._count, self._returns = len(manifest.inputs), manifest.call["returns"]
        first_part, *others = self.pipeline.parts
        self._only = first_part if isinstance(first_part, Replayer) and not others else None
        inputs = self._only.inputs if self._only else []
        first = [self._arguments.get(name) for name in self._positions[: len(inputs)]]
        direct = first == [{"tensor": name} for name in inputs] and len(inputs) == self._count
        self._replay = self._only.replay if self._only and direct else None

    def forward(self, *given: Any, **named: Any) -> Any:
        if self._replay and not named and (replayed := self._replay(given, True)):
            return assemble(self._returns, replayed)  # The usual call, in the fewest steps.
        arguments = dict(zip(self._positions, given, strict=False), **named)
        if len(arguments) != len(given) + len(named):
            raise UsageError(f"too many arguments: the model takes {self._positions} by position")
        tensors: dict[str, Any] = {}
        for name, value in arguments.items():
            if (described := self._arguments.get(name)) is not None:
                gather(described, value, name, tensors)
            elif value is not None:
                raise UsageError(
                    f"{name} was not among the example's arguments, {list(self._arguments)}. "
                    "Leave it out, or check the model again with it."
                )
        if len(tensors) != self._count:
            self._complete(tensors)
        outputs = self._run(tensors)
        result = assemble(self._returns, outputs)
        if (name := self.manifest.call.get("updates")) and is_cache(arguments.get(name)):
            made = assemble(self.manifest.call["update"], outputs)
            arguments[name].layers = made.layers  # The original extends the caller's cache.
        return result

    def run(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """By the graph's own names, as a Runner is called."""
        require_names(inputs, self.manifest.inputs)
        values = self._run(dict(inputs))
        return {name: values[name] for name in self.manifest.outputs}

    def example(self) -> dict[str, torch.Tensor]:
        """The inputs that the model was checked on, for `run`."""
        inputs = read_test(self.folder / self.manifest.tests[0])[0]
        return {name: torch.tensor(array, device=self.device) for name, array in inputs.items()}

    def self_check(self) -> None:
        """Run each stored test, plainly and as a CUDA graph. A wrong output is an error."""
        for name in self.manifest.tests:
            inputs, expected, between = read_test(self.folder / name)
            for _ in range(RECURS + 1):
                values = self.pipeline.run(inputs, between)
                if found := faults(values, between | expected, self.manifest.tolerance):
                    raise EngineRefusedError(f"{self.folder} gets {name} wrong: {'; '.join(found)}")
        self.check_metrics()

    def check_metrics(self) -> None:
        """The stored samples are few, so only a miss that chance cannot explain is an error."""
        scores = [
            Score(Gate(row["output"], row["metric"], row["limit"], row["perfect"]))
            for row in self.manifest.metrics
            if row["metric"] in (*FUNCTIONS, "boxes")
        ]
        for name in self.manifest.samples:
            inputs, expected, _ = read_test(self.folder / name)
            values = self.pipeline.run(inputs, plain=True)
            actual = {output: to_numpy(values[output]) for output in expected}
            for score in scores:
                score.add(name, *score.gate.measure(actual, expected))
        for score in scores:
            if score.fault or ((bounds := score.bounds(3)) and not score.gate.allows(bounds[1])):
                raise EngineRefusedError(f"{self.folder} misses its metric here: {score.problem}")

    def extra_repr(self) -> str:
        route = " -> ".join(
            "engine" if name.endswith(".plan") else "ONNX Runtime" for name in self.manifest.parts
        )
        return (
            f"{self.manifest.model} in {self.manifest.precision}: {route}, on {self.manifest.gpu}"
        )

    def _run(self, tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        if self._only is not None and len(self._only.inputs) == self._count:
            return self._only.run(tensors, convert=True)  # An engine checks its own range.
        for name, three in self.manifest.inputs.items():
            if not within(shape := tuple(tensors[name].shape), three):  # type: ignore[arg-type]
                low, _, high = map(spell_shape, three)
                takes = f"{low} to {high}" if low != high else low
                raise UsageError(f"{name!r} is {spell_shape(shape)}; the bundle takes {takes}")
        return self.pipeline.run(tensors)

    def _complete(self, tensors: dict[str, Any]) -> None:
        """Draw the noise, and give an empty cache for one that is left out."""
        batch = next((len(tensor) for tensor in tensors.values() if tensor.ndim), 1)
        for name, kind in self.manifest.noise.items():
            tensors[name] = _DRAW[kind](self.manifest.inputs[name][0], device=self.device)
        for name in [name for name in self.manifest.inputs if name not in tensors]:
            low, _, high = self.manifest.inputs[name]
            if 0 not in low:
                raise UsageError(
                    f"{name!r} is missing. The model takes {list(self._arguments)}, and a cache "
                    "can be left out only if its range in --shapes began at 0."
                )
            first = batch if low[0] and low[0] < high[0] else low[0]
            tensors[name] = torch.empty(first, *low[1:], device=self.device)
