"""Cutting a graph around chosen nodes, into as few subgraphs as their order allows."""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import constant, inner_nodes, is_standard, reads

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def partition(model: ir.Model, excluded: Collection[str]) -> list[ir.Model | ir.Node]:
    """The excluded nodes and the subgraphs between them, in an order in which they can run.

    `model` has to be flattened, with no dead nodes. Arithmetic on constants and shapes is
    repeated in each subgraph that needs it: an engine cannot take sizes from GPU memory.
    """
    graph = model.graph
    outside = [node for node in graph if node.name in excluded]
    from_outside = {value for node in outside for value in node.outputs}
    # For each value, how many excluded nodes lie in series before it.
    stage: dict[ir.Value, int] = defaultdict(int)
    repeatable: set[ir.Value] = set(graph.initializers.values())
    for node in graph:
        read, cut = reads(node), node.name in excluded
        stage.update(dict.fromkeys(node.outputs, max((stage[v] for v in read), default=0) + cut))
        pure = is_standard(node) and not node.op_type.startswith(_RANDOM)
        fixed = pure and repeatable.issuperset(read)
        if not cut and (fixed or is_standard(node, "Shape", "Size")):
            repeatable.update(node.outputs)

    wanted: dict[int, dict[ir.Value, None]] = defaultdict(dict)  # Sets that keep their order.

    def want(value: ir.Value) -> None:
        if value.producer() and value not in from_outside and constant(value) is None:
            wanted[stage[value]][value] = None

    for value in (*graph.outputs, *(value for node in outside for value in reads(node))):
        want(value)
    parts: list[ir.Model | ir.Node] = []
    for level in range(max(stage.values(), default=0), -1, -1):
        parts += reversed([node for node in outside if stage[node.outputs[0]] == level + 1])
        if outputs := list(wanted[level]):
            here = {value for value in stage if stage[value] == level} - from_outside
            inputs = _frontier(outputs, here | repeatable)
            for value in inputs:
                want(value)
            parts.append(_extract(model, inputs, outputs))
    return parts[::-1]


def top_level_owners(model: ir.Model) -> dict[str | None, ir.Node]:
    """For each node's name, the node of the main graph that it is, or that it lies inside."""
    return {inner.name: node for node in model.graph for inner in (node, *inner_nodes(node))}


def _frontier(outputs: list[ir.Value], own: set[ir.Value]) -> list[ir.Value]:
    """The values that a subgraph has to be given, if it can make those in `own` itself."""
    inputs, seen, pending = [], set(outputs), list(outputs)
    while pending:
        value = pending.pop()
        if value in own and (producer := value.producer()):
            fresh = [v for v in dict.fromkeys(reads(producer)) if v not in seen]
            seen.update(fresh)
            pending += fresh
        elif not value.is_initializer():
            inputs.append(value)
    return inputs


def _extract(model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    for value in (*inputs, *outputs):
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise RewriteError(
                f"cannot cut the graph at {value.name!r}: its type or rank is unknown. "
                "Add a value_info entry for it."
            )
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    # They come in no fixed order, which would give equal graphs different hashes.
    for name in sorted(graph.initializers):
        graph.initializers[name] = graph.initializers.pop(name)
    return ir.Model(graph, ir_version=model.ir_version)
