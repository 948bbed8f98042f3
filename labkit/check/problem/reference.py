"""A model's right answer on some inputs, and how any other answer is held to it.

Two boxes with all but equal scores then swap places, and every later value seems wrong. So the
reference is computed again with the other graph's choices, once each is seen to be a close call.
Nodes that are sized by the data, as a NonMaxSuppression is, make choices without number. They run
in fp32, so all that they read is held to the tolerance, and then given to the reference.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.base.comparing import (
    PEAK_FACTOR,
    Comparison,
    Tolerance,
    deviations,
    limit_of,
    to_numpy,
    tolerance_for,
)
from labkit.check.problem.workdir import Feeds, Workdir
from labkit.errors import RunError
from labkit.graph.activation_ranges import Activation, finite_peak
from labkit.graph.analysis import DATA_SIZED, constant, is_standard, marked, reads, variable_nodes
from labkit.graph.grid_sample import uses_plugin, without_plugin
from labkit.graph.precision.casts import FP32, HALVES, in_fp32
from labkit.graph.subgraphs import ending_in

_CHOICES = ("ArgMax", "ArgMin", "TopK", "MaxPool")
_SELECTIONS = ("If", "NonMaxSuppression", "TopK")
_ROUNDING: dict[str, Any] = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint}
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True)
class _Decision:
    """Indices or booleans that a node decides from floats. A close call can go either way."""

    op_type: str
    axis: int
    evidence: list[np.ndarray]

    @classmethod
    def of(cls, node: ir.Node, arrays: Mapping[str, np.ndarray]) -> "_Decision":
        axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
        evidence = [arrays[value.name or ""] for value in _evidence(node)]
        if node.op_type == "MaxPool":  # Its indices count through the whole tensor.
            evidence = [evidence[0].ravel()]
        return cls(node.op_type, axis, evidence)

    def close_calls(self, got: np.ndarray, want: np.ndarray, limit: float) -> np.ndarray:
        first = self.evidence[0]
        margin = limit * finite_peak(first)
        if self.op_type in _COMPARISONS:
            return np.abs(first - self.evidence[1]) <= margin
        if rounded := _ROUNDING.get(self.op_type):
            margin = min(margin, 0.25)
            return (rounded(first - margin) <= got) & (got <= rounded(first + margin))
        if self.op_type == "Cast":
            return np.abs(got.astype(float) - first) <= 1 + margin
        shape = list(first.shape)
        shape[self.axis] = -1
        places = [side.astype(np.int64).reshape(shape) for side in (got, want)]
        valid = np.clip(places[0], 0, first.shape[self.axis] - 1)
        ours, theirs = (np.take_along_axis(first, p, self.axis) for p in (valid, places[1]))
        # A score that is masked with -1e9 must not make a tie of all the others.
        margin = min(margin, limit * PEAK_FACTOR * finite_peak(theirs))
        return ((np.abs(ours - theirs) <= margin) & (valid == places[0])).reshape(want.shape)


@dataclass(frozen=True)
class Reference:
    """What ONNX Runtime gives on the CPU, with every 16-bit node computed in fp32."""

    outputs: dict[str, np.ndarray]
    seen: dict[str, Activation]
    decisions: dict[str, _Decision]

    @classmethod
    def of(cls, model: ir.Model, feeds: Mapping[str, np.ndarray], workdir: Workdir) -> "Reference":
        exact = runnable(model)
        outputs = {value.name or "": value for value in exact.graph.outputs}
        deciders = {name: node for name, value in outputs.items() if (node := decider(value))}
        evidence = dict.fromkeys(value for node in deciders.values() for value in _evidence(node))
        exact.graph.outputs.extend([value for value in evidence if not value.is_graph_output()])
        found = workdir.run(exact, feeds)
        decisions = {name: _Decision.of(node, found.outputs) for name, node in deciders.items()}
        return cls({name: found.outputs[name] for name in outputs}, found.seen, decisions)

    @property
    def with_nan(self) -> list[str]:
        return [n for n, a in self.outputs.items() if a.dtype.kind == "f" and np.isnan(a).any()]

    def judge(self, outputs: Mapping[str, Any], precision: str | Tolerance) -> Comparison:
        """Close calls count as decided alike."""
        tolerance = tolerance_for(precision)
        settled = self.settled(outputs, tolerance)
        return Comparison(deviations(outputs, settled, tolerance), tolerance)

    def settled(
        self, outputs: Mapping[str, Any], limit: float | Tolerance
    ) -> dict[str, np.ndarray]:
        """The right outputs, with each close call decided as it is in `outputs`."""
        expected = dict(self.outputs)
        for name in self.decisions.keys() & expected.keys():
            got, want = to_numpy(outputs[name]), expected[name]
            if got.shape == want.shape and want.size:
                close = self.decisions[name].close_calls(got, want, limit_of(name, limit))
                expected[name] = np.where(close, got, want).astype(want.dtype)
        return expected


@dataclass(frozen=True)
class Sample:
    """Inputs and the right answer. `kind` and `sizes` are empty for the inputs as they came."""

    feeds: Feeds
    reference: Reference
    kind: str = ""
    sizes: str = ""

    @property
    def where(self) -> str:
        return f" at {self.sizes}" if self.sizes else ""

    def label(self, what_ran: str) -> str:
        return f"{what_ran}, {self.kind}" if self.kind else what_ran


def runnable(model: ir.Model, *, rounding: bool = False) -> ir.Model:
    """A copy for ONNX Runtime: `in_fp32`, with ONNX's operator in place of labkit's plugin."""
    return in_fp32(without_plugin(model) if uses_plugin(model) else model, rounding=rounding)


def decider(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    first = node.inputs[0] if node and is_standard(node) and node.inputs else None
    if node is None or first is None:
        return None
    if first.dtype is None or not first.dtype.is_floating_point():
        return decider(first) if node.op_type in ("Cast", "Identity") else None
    picks = node.op_type in _CHOICES and value.dtype == ir.DataType.INT64
    truncates = node.op_type == "Cast" and value.dtype is not None and value.dtype.is_integer()
    # Only where it decides a size, as a speech model's durations do. Elsewhere it is a position.
    rounds = node.op_type in _ROUNDING and bool(marked(node.graph or (), DATA_SIZED))
    decides = rounds or picks or truncates or node.op_type in _COMPARISONS
    return node if decides and constant(value) is None else None


def _evidence(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[: 1 + (node.op_type in _COMPARISONS)] if value]


@dataclass(frozen=True)
class Judged:
    """A graph on one sample. `note` is set if any of its choices was excused."""

    sample: Sample
    comparison: Comparison
    note: str | None = None
    forced: Reference | None = None
    """What it was held to then."""

    def __bool__(self) -> bool:
        return bool(self.comparison)


def allowing_for_ties(
    judge: Callable[[Reference], Comparison],
    sample: Sample,
    original: ir.Model,
    graph: ir.Model,
    run: Callable[[ir.Model], Feeds | None],
    workdir: Workdir,
) -> Judged:
    """`judge` holds `graph` to a reference of `original`, and `run` runs a variant of it alike."""
    verdict = Judged(sample, judge(sample.reference))
    if verdict or not (choices := _choices(original)):
        return verdict
    exposed = graph.clone()
    found = (value for node in exposed.graph for value in node.outputs if value.name in choices)
    shown = {value.name or "": _as_read(value) for value in found}
    exposed.graph.outputs.extend([v for v in shown.values() if not v.is_graph_output()])
    outputs = (run(exposed) if shown else None) or {}
    if not (taken := {name: outputs[v.name] for name, v in shown.items() if v.name in outputs}):
        return verdict
    if any(array.shape != sample.reference.seen[name].shape for name, array in taken.items()):
        return verdict
    try:
        forced = Reference.of(choosing(original, taken), sample.feeds, workdir)
    except RunError:  # As with an index that is out of bounds.
        return verdict
    own = {name: forced.outputs[name] for name in taken}
    changed = {name: np.count_nonzero(own[name] != array) for name, array in taken.items()}
    name = max(changed, key=changed.__getitem__)
    close = replace(forced, outputs=own).judge(taken, verdict.comparison.tolerance)
    if not changed[name] or not close:
        return verdict
    node, results = choices[name], {n: forced.outputs[n] for n in sample.reference.outputs}
    note = (
        f"rounding changes {changed[name]:,} of the {own[name].size:,} choices of the "
        f"{node.op_type} {node.name!r}, each between values that are within the tolerance of a "
        "tie. The outputs were compared with a reference that chooses alike."
    )
    if marked(original.graph, DATA_SIZED):
        note = (
            "rounding changes which values are selected, or how many. What the selection reads is "
            f"within the tolerance (nRMSE {close.nrmse or 0:.2g}), and the outputs were compared "
            "with a reference that reads the same."
        )
    return Judged(sample, judge(forced := replace(forced, outputs=results)), note, forced)


def evidence_in(model: ir.Model, feeds: Feeds, workdir: Workdir) -> list[np.ndarray]:
    """The floats by which the graph makes its choices on these inputs."""
    exact = runnable(model)
    chosen, read = _choices(exact), list[ir.Value]()
    for value in (value for node in exact.graph for value in node.outputs if value.name in chosen):
        read += _evidence(node) if (node := decider(value)) else [value]
    for node in exact.graph:  # A detector with two stages selects again among what it selected.
        if DATA_SIZED in node.metadata_props and node.op_type in _SELECTIONS:
            read += reads(node)
    floats = [value for value in read if value.dtype == FP32 and constant(value) is None]
    return list(workdir.run(ending_in(exact, floats), feeds).outputs.values()) if floats else []


def has_choices(model: ir.Model) -> bool:
    return bool(_choices(model)) or any(map(decider, model.graph.outputs))


def _choices(model: ir.Model) -> dict[str, ir.Node]:
    """The indices and booleans that are decided from floats, and all that data-sized nodes read."""
    return {
        value.name or "": node
        for node in variable_nodes(model)
        for value in node.outputs
        if DATA_SIZED not in node.metadata_props and value.uses()
        if (node.op_type != "Cast" and decider(value) is node)
        or marked(value.consumers(), DATA_SIZED)
    }


def _as_read(value: ir.Value) -> ir.Value:
    """Its fp32 copy, if data-sized nodes read one. That leaves the engine already."""
    copies = (node.outputs[0] for node in value.consumers() if node.op_type == "Cast")
    read = (v for v in copies if v.dtype == FP32 and marked(v.consumers(), DATA_SIZED))
    return next(read, value) if value.dtype in HALVES.values() else value


def choosing(model: ir.Model, taken: Feeds) -> ir.Model:
    """A copy whose later nodes read these choices. Those that it would make become outputs."""
    graph = (copy := model.clone()).graph
    for value in [value for node in graph for value in node.outputs if value.name in taken]:
        array = np.asarray(taken[value.name or ""], value.dtype.numpy() if value.dtype else None)
        given = ir.val(f"{value.name}_taken", const_value=ir.tensor(array))
        graph.register_initializer(given)
        for node, slot in value.uses():
            node.replace_input_with(slot, given)
        graph.outputs.extend([] if value.is_graph_output() else [value])
    return copy
