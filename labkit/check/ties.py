"""Near-ties inside a graph. Rounding may settle one the other way, and that is no fault.

Two boxes with all but equal scores then swap places, and every later value seems wrong. So the
reference is computed again with the other graph's choices, once each is seen to be a close call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from labkit.check.reference import Reference, Sample, decider
from labkit.check.workdir import Feeds, Workdir
from labkit.errors import RunError
from labkit.graph.analysis import variable_nodes
from labkit.measure.parity import Comparison


@dataclass(frozen=True)
class Judged:
    """A graph on one sample. `note` is set if any of its choices was excused."""

    sample: Sample
    comparison: Comparison
    note: str | None = None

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
    shown = [value for node in exposed.graph for value in node.outputs if value.name in choices]
    exposed.graph.outputs.extend([value for value in shown if not value.is_graph_output()])
    outputs = run(exposed) if shown else None
    if not (taken := {name: array for name, array in (outputs or {}).items() if name in choices}):
        return verdict
    if any(array.shape != sample.reference.seen[name].shape for name, array in taken.items()):
        return verdict
    try:
        forced = Reference.of(_choosing(original, taken), sample.feeds, workdir)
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
    return Judged(sample, judge(replace(forced, outputs=results)), note)


def _choices(model: ir.Model) -> dict[str, ir.Node]:
    """The indices and booleans that are decided from floats, and that later nodes read."""
    return {
        value.name or "": node
        for node in variable_nodes(model)
        for value in node.outputs
        if value.uses() and node.op_type != "Cast" and decider(value) is node
    }


def _choosing(model: ir.Model, taken: Feeds) -> ir.Model:
    """A copy whose later nodes read these choices. Those that it would make become outputs."""
    graph = (copy := model.clone()).graph
    for value in [value for node in graph for value in node.outputs if value.name in taken]:
        given = ir.val(f"{value.name}_taken", const_value=ir.tensor(taken[value.name or ""]))
        graph.register_initializer(given)
        for node, slot in value.uses():
            node.replace_input_with(slot, given)
        graph.outputs.extend([] if value.is_graph_output() else [value])
    return copy
