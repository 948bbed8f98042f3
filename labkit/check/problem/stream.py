"""A sequence of calls in which a graph feeds on its own state, so that drift shows."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from labkit.check.problem.reference import Reference, Sample, runnable
from labkit.check.problem.workdir import Feeds, Run, Workdir
from labkit.errors import RunError
from labkit.graph.activation_ranges import finite_peak
from labkit.graph.analysis import PRODUCTS, reads, values_of

DISTINCT, _COMPARED = 32, 8
_GROWS = 2  # From an eighth of the sequence to its end. A random walk grows by 2.8.


@dataclass(frozen=True)
class Stream:
    """`links` give each state's new value among the outputs. The `calls` come round again."""

    links: dict[str, str]
    first: Feeds
    calls: list[Feeds]
    count: int
    states: list[Feeds] = field(default_factory=list)
    """Lifelike ones, from an eighth of the sequence on to its last call."""
    wide: frozenset[str] = frozenset()
    """The nodes that would stall or overflow in 16 bits, if only after hours."""
    samples: tuple[Sample, ...] = ()
    """One, whose right answer is the `ending`. Its inputs are a single call's, for bisection."""

    def followed(self, model: ir.Model, workdir: Workdir, *, sized: bool) -> "Stream":
        """With what the graph shows in fp32. Of one that is `sized` by data, only state counts."""
        states, last, count = [], deque[Feeds](maxlen=_COMPARED), 0
        with suppress(RunError):  # Its cache is full.
            for feeds, outputs in self._steps(workdir.runner(runnable(model))):
                if any(a.dtype.kind == "f" and np.isnan(a).any() for a in outputs.values()):
                    break
                late, count = feeds, count + 1
                last.append(outputs)
                if (count - 2) % max(1, self.count // 8) == 0:
                    states.append({name: feeds[name] for name in self.links})
        if not states:
            return replace(self, states=[self.first])
        states = [*states[1:], {name: late[name] for name in self.links}]
        reference = Reference.of(model, late, workdir)
        # A near-tie in an index is excused in single calls, and cannot be here.
        names = {*(self.links.values() if sized else reference.outputs)} - {*reference.decisions}
        ending = self._joined(last, [name for name in reference.outputs if name in names])
        wide = recurrence(model, self.links, through_products=False)
        early = {n: a for n, a in states[0].items() if _GROWS * _peak(a) < _peak(late[n])}
        if early:
            wide |= _growing(model, Reference.of(model, late | early, workdir), reference)
        calls = f"{count} calls in a row"
        sample = Sample(late, Reference(ending, reference.seen, {}), calls, f"the end of {calls}")
        return replace(self, count=count, states=states, wide=frozenset(wide), samples=(sample,))

    def has(self, sample: Sample) -> bool:
        return any(sample is own for own in self.samples)

    def ending(self, run: Run) -> Feeds:
        """The last calls' outputs, and the state after them."""
        last = deque((outputs for _, outputs in self._steps(run)), maxlen=_COMPARED)
        return self._joined(last, self.samples[0].reference.outputs)

    def _steps(self, run: Run) -> Iterator[tuple[Feeds, Feeds]]:
        state = self.first
        for index in range(self.count):
            feeds = self.calls[index % len(self.calls)] | state
            outputs = run(feeds)
            yield feeds, outputs
            state = {n: outputs[new].astype(state[n].dtype) for n, new in self.links.items()}

    def _joined(self, last: deque[Feeds], names: Iterable[str]) -> Feeds:
        return {
            name: last[-1][name]
            if name in self.links.values()
            else np.concatenate([outputs[name].ravel() for outputs in last])
            for name in names
        }


def varied(feeds: Feeds) -> list[Feeds]:
    """One call's inputs, and others like them that are no louder. Masks stay."""
    random = np.random.default_rng(0)

    def another(name: str, array: np.ndarray) -> np.ndarray:
        if "mask" in name or not array.size or not array.ndim:
            return array
        if array.dtype.kind != "f":
            return np.roll(array, random.integers(array.shape[-1]), -1)
        return (array * random.uniform(0.5, 1, array.shape)).astype(array.dtype)

    return [feeds, *({n: another(n, a) for n, a in feeds.items()} for _ in range(DISTINCT - 1))]


def is_blank(array: np.ndarray) -> bool:
    """Whether it is as a constructor leaves it: one round number throughout, or on the diagonal."""
    values = np.unique(array)
    if array.ndim > 1 and len(values) == 2 and array.flat[0]:
        eye = array.flat[0] * np.eye(*array.shape[-2:], dtype=array.dtype)
        values = array.ravel()[:1] if (array == eye).all() else values
    return len(values) < 2 and all(np.isclose(float(f"{x:.2g}"), x, 1e-6, 0) for x in values)


def recurrence(model: ir.Model, links: dict[str, str], *, through_products: bool) -> set[str]:
    """The nodes on the way from a state to its own new value."""
    mixing = () if through_products else (*PRODUCTS, "GRU", "LSTM", "RNN")
    nodes = [node for node in model.graph if node.op_type not in mixing]
    found = set()
    for name, new in links.items():
        after, before, reached = {name}, {new}, []
        for node in nodes:
            if any(value.name in after for value in reads(node)):
                after.update(value.name or "" for value in node.outputs)
                reached.append(node)
        for node in reversed(reached):
            if any(value.name in before for value in node.outputs):
                before.update(value.name or "" for value in reads(node))
                found.add(node.name or "")
    return found


def _growing(model: ir.Model, early: Reference, late: Reference) -> set[str]:
    """The nodes that read or make a value which grows with the state."""
    grown = {n for n, x in early.seen.items() if _GROWS * x.peak < late.seen.get(n, x).peak}
    return {n.name or "" for n in model.graph if any(v.name in grown for v in values_of(n))}


def _peak(array: np.ndarray) -> float:
    return finite_peak(array.astype(np.float32))
