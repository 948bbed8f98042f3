"""What an export assumed of its sizes, and the sizes in a range at which that is false.

There the model may take another branch, or fail, or do just the same. Only running it can tell.
"""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from labkit.base.source_lines import own_line

Axis = tuple[str, int]
"""An input's name, and the index of one of its axes."""
Point = dict[str, int]
_GRID, _RANKED, _UNTIED, _NEIGHBOURS = 20_000, 256, 4, 8
_compiled = cache(partial(compile, filename="<guard>", mode="eval"))


@dataclass(frozen=True)
class Guards:
    """Each axis's size and each condition is a Python expression in the symbols of `example`."""

    sizes: dict[Axis, str] = field(default_factory=dict)
    example: Point = field(default_factory=dict)
    conditions: tuple[str, ...] = ()
    sources: dict[str, str] = field(default_factory=dict)
    """For a condition that the model's own Python made, as with an `if` or a float(), its line."""

    @classmethod
    def of_program(
        cls, program: Any, inputs: Mapping[str, torch.Tensor], lines: Mapping[Any, str | None]
    ) -> "Guards":
        """From a torch.export.ExportedProgram, and what `sources_so_far` gave."""
        from torch.utils._sympy.printers import PythonPrinter  # Not in a torch that only traces.

        spell, named = PythonPrinter().doprint, program.graph_signature.user_inputs
        fakes = [node.meta["val"] for node in program.graph.nodes if node.name in named]
        sizes, example, known = {}, {}, None
        for (name, tensor), fake in zip(inputs.items(), fakes, strict=True):
            for index, size in enumerate(fake.shape):
                if isinstance(size, torch.SymInt):
                    sizes[name, index], known = spell(size.node.expr), size.node.shape_env
                    if size.node.expr.is_Symbol:
                        example[sizes[name, index]] = tensor.shape[index]
        if known is None:
            return cls()
        assumed = [*known.guards, *itertools.chain(*known.deferred_runtime_asserts.values())]
        facts = [known.replace(each.expr) for each in assumed]
        conditions = [spell(f) for f in facts if set(map(str, f.free_symbols)) <= example.keys()]
        for symbol, bounds in known.var_to_range.items():
            if str(symbol) in example:
                conditions.append(f"{symbol} >= {bounds.lower}")
                if bounds.upper.is_Integer:
                    conditions.append(f"{symbol} <= {bounds.upper}")
        sources = {spell(known.replace(fact)): line for fact, line in lines.items() if line}
        return cls(sizes, example, tuple(dict.fromkeys(conditions)), sources)

    @classmethod
    def of_trace(cls, axes: Mapping[Axis, int], numbers: Iterable[int]) -> "Guards":
        """A trace has none. Suspect the example's neighbours, and the `numbers` that sizes met."""
        sizes = {axis: f"s{size}" for axis, size in axes.items()}
        near = {number + step for number in numbers for step in (-1, 0, 1)}
        conditions = [
            f"s{size} != {other}"
            for size in sorted(set(axes.values()))
            for other in sorted(near | set(range(size - _NEIGHBOURS // 2, size + _NEIGHBOURS)))
            if other != size
        ]
        return cls(sizes, {f"s{size}": size for size in axes.values()}, tuple(conditions))

    def broken(self, ranges: Mapping[Axis, range], *, far: bool) -> Iterator[dict[Axis, int]]:
        """For each condition, a few sizes that break it. With `far`, not only the smallest."""
        spans = {s: ranges[axis] for axis, s in self.sizes.items() if s in self.example}
        found = [
            self._sizes_at(point)
            for condition in self.conditions
            for point in self._breaking(condition, spans, ranges, far=far)
        ]
        usual, symbols = self._sizes_at(self.example), list(self.sizes.values())
        tied = [
            axis
            for index, (axis, size) in enumerate(self.sizes.items())
            if size in symbols[:index] or size not in self.example
        ]
        for axis in tied[:_UNTIED]:  # That two sizes are equal is an assumption too.
            step = 1 if usual[axis] + 1 in ranges[axis] else -1
            found.append(usual | {axis: usual[axis] + step})
        for index, sizes in enumerate(found):
            if sizes not in found[:index] and _inside(sizes, ranges):
                yield sizes

    def source_at(self, shapes: Mapping[str, Sequence[int]]) -> str | None:
        """The model's line that assumed other sizes than these."""
        own = {s: shapes[name][i] for (name, i), s in self.sizes.items() if s in self.example}
        false = (each for each in self.conditions if not _value(each, own))
        return next(filter(None, map(self.sources.get, false)), None)

    def _breaking(
        self, condition: str, spans: Mapping[str, range], ranges: Mapping[Axis, range], *, far: bool
    ) -> list[Point]:
        own = {s: span for s, span in spans.items() if s in _compiled(condition).co_names}
        points = (self.example | each for each in _grid(own))
        wrong = [point for point in points if not _value(condition, point)]
        wrong.sort(key=lambda point: math.prod(point.values()))
        spread = wrong[:: len(wrong) // _RANKED + 1] if far else []
        few = [p for p in wrong[:_RANKED] + spread if _inside(self._sizes_at(p), ranges)]
        # Where fewer other conditions are broken, the model is likelier to run.
        likeliest = sorted(few, key=lambda p: sum(not _value(c, p) for c in self.conditions))
        ends = spread[len(spread) // 2 :][:1] + wrong[-1:] if far else []
        return likeliest[:3] + few[:3] + ends

    def _sizes_at(self, point: Point) -> dict[Axis, int]:
        return {axis: _value(size, point) for axis, size in self.sizes.items()}


def sources_so_far(fakes: Iterable[torch.Tensor]) -> dict[Any, str | None]:
    """The model's line for each assumption. torch forgets their stacks once forward is over."""
    from torch.fx.experimental.symbolic_shapes import uninteresting_files

    sources, inner = {}, uninteresting_files()
    for known in {fake.fake_mode.shape_env for fake in fakes if hasattr(fake, "fake_mode")}:
        stacks = {guard.expr: [guard.sloc.framework_loc] for guard in known.guards}
        for each in itertools.chain(*known.deferred_runtime_asserts.values()):
            stacks[each.expr] = each.stack.summary()
        for expression, stack in stacks.items():
            frames = [at for at in stack if hasattr(at, "filename") and at.filename not in inner]
            # An operator's assumptions are mostly harmless, unless it leaves an axis one size.
            frames = frames[::-1] if fixes_an_axis(expression) else frames[-1:]
            sources[expression] = own_line([(f.filename, f.lineno, f.line) for f in frames])
    return sources


def fixes_an_axis(fact: Any) -> bool:
    return bool(fact.is_Equality and fact.lhs.is_Symbol and fact.rhs.is_Integer)


def _grid(spans: Mapping[str, range]) -> Iterator[Point]:
    """Every combination; or if they are too many, each size alone and some drawn at random."""
    if math.prod(map(len, spans.values())) <= _GRID:
        for sizes in itertools.product(*spans.values()):
            yield dict(zip(spans, sizes, strict=True))
        return
    for symbol, span in spans.items():
        yield from ({symbol: size} for size in span)
    choose = random.Random(0).choice
    for _ in range(_GRID if len(spans) > 1 else 0):
        yield {symbol: choose(span) for symbol, span in spans.items()}


def _inside(sizes: Mapping[Axis, int], ranges: Mapping[Axis, range]) -> bool:
    return all(size in ranges[axis] for axis, size in sizes.items())


def _value(expression: str, point: Point) -> Any:
    with suppress(ArithmeticError, ValueError):
        return eval(_compiled(expression), {"math": math, "torch": torch}, point)
    return 0
