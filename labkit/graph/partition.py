"""Cutting a graph around the nodes that TensorRT cannot run: where, and into which parts.

It is a minimum cut. A tensor costs a copy if its maker and its readers are not all on one side,
and a node costs its arithmetic if it leaves the engine.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from labkit.graph.activation_ranges import Activation
from labkit.graph.analysis import (
    PRODUCTS,
    constant,
    fed_inputs,
    flatten,
    inner_nodes,
    is_standard,
    reads,
    variable_nodes,
)
from labkit.graph.precision.arithmetic import operations
from labkit.graph.shapes import predicted_sizes

RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# In nanoseconds. They only have to be in proportion.
_COPY, _BYTES_A_NANOSECOND = 20_000, 2_000
_NODE, _OPERATIONS_A_NANOSECOND = 2_000, 50
_NEVER = 1 << 50
_CANNOT_CROSS = (ir.DataType.DOUBLE, ir.DataType.STRING, None)


def alternate(
    model: ir.Model, excluded: Collection[str], *, alone: bool = False
) -> list[tuple[bool, ir.Model]]:
    """Subgraphs of a flattened graph in running order, each with whether it is of excluded nodes.

    Arithmetic on constants and shapes is repeated in each subgraph that needs it, since an engine
    cannot take sizes from GPU memory. Excluded nodes that are to be `alone` get no such company.
    A size that an engine predicts ends it, since the host has to read that before the next starts.
    """
    graph, excluded = model.graph, set(excluded)
    for node in () if alone else graph:  # A cast between excluded nodes is not worth an engine.
        around = (*node.predecessors(), *node.successors())
        is_cast = is_standard(node, "Cast", "Identity") and node.predecessors()
        if is_cast and all(each.name in excluded for each in around):
            excluded.add(node.name or "")
    repeatable = _repeatable(graph, excluded)
    beside_excluded = {v for v in repeatable if not alone or constant(v) is not None}
    sizes = {v for v in predicted_sizes(model) if (n := v.producer()) and n.name not in excluded}
    stage: dict[ir.Value, int] = defaultdict(int)  # Odd for the excluded.
    for node in graph:
        level = max((stage[value] + (value in sizes) for value in reads(node)), default=0)
        if level % 2 != (node.name in excluded) and node.outputs[0] not in beside_excluded:
            level += 1
        stage.update(dict.fromkeys(node.outputs, level))
    _postpone(graph, stage, repeatable, sizes)

    wanted: dict[int, set[ir.Value]] = defaultdict(set)
    for value in graph.outputs:
        wanted[stage[value]] |= set() if value.is_graph_input() else {value}
    order, parts = {v: i for i, node in enumerate(graph) for v in node.outputs}, []
    for level in range(max(stage.values(), default=0), -1, -1):
        if outputs := sorted(wanted[level], key=lambda v: (order.get(v, -1), v.name)):
            here = {value for value in order if stage[value] == level}
            inputs = _frontier(outputs, here | (beside_excluded if level % 2 else repeatable))
            for value in filter(order.__contains__, inputs):
                wanted[stage[value]].add(value)
            parts.append((level % 2 == 1, extracted(model, inputs, outputs)))
    return parts[::-1]


def extracted(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    """A copy of the nodes between these values."""
    part = ir.convenience.extract(model.graph, inputs, outputs)
    # They come in no fixed order, which would give equal graphs different hashes.
    for name in sorted(part.initializers):
        part.initializers[name] = part.initializers.pop(name)
    return ir.Model(part, ir_version=model.ir_version)


def between(model: ir.Model, inputs: Collection[str], outputs: Collection[str]) -> ir.Model:
    """`extracted` by names, from a graph that is as it was read."""
    flatten(model)
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    return extracted(model, [values[name] for name in inputs], [values[name] for name in outputs])


def _postpone(
    graph: ir.Graph, stage: dict[ir.Value, int], repeatable: set[ir.Value], ends: set[ir.Value]
) -> None:
    """Move a node of one input to the part that reads it, so that one tensor crosses for many."""
    readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in graph:
        for value in reads(node):
            readers[value].append(node)
    for node in (node for node in reversed(graph) if ends.isdisjoint(node.outputs)):
        read = set(reads(node)) - repeatable
        shared = len(read) == 1 and all(not v.producer() or len(readers[v]) > 1 for v in read)
        later = [stage[each.outputs[0]] for value in node.outputs for each in readers[value]]
        if shared and later and (min(later) - stage[node.outputs[0]]) % 2 == 0:
            stage.update(dict.fromkeys(node.outputs, min(later)))


def _repeatable(graph: ir.Graph, excluded: Collection[str]) -> set[ir.Value]:
    found: set[ir.Value] = set(graph.initializers.values())
    for node in graph:
        pure = is_standard(node) and not node.op_type.startswith(RANDOM)
        fixed = pure and found.issuperset(reads(node))
        if node.name not in excluded and (fixed or is_standard(node, "Shape", "Size")):
            found.update(node.outputs)
    return found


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


def widened(model: ir.Model, outside: Collection[str], seen: Mapping[str, Activation]) -> set[str]:
    """`outside`, with the nodes that are better run beside them. Products stay in the engine."""
    import networkx as nx  # Here, since most checks have no hybrid and need not wait for it.

    nodes, after = set(variable_nodes(model)), set[ir.Node]()
    for node in model.graph:  # With all that follows from the size of something outside.
        before = (value.producer() for value in reads(node))
        if node.name in outside or any(each in after for each in before):
            after.add(node)
    nodes |= after
    flow = nx.DiGraph()
    flow.add_nodes_from(("engine", "host"))
    for node in filter(nodes.__contains__, model.graph):
        if node.name in outside:
            flow.add_edge(node, "host")  # An edge with no capacity cannot be cut.
        else:
            cost = _NODE + operations(node, seen) // _OPERATIONS_A_NANOSECOND
            flow.add_edge("engine", node, capacity=_NEVER if is_standard(node, *PRODUCTS) else cost)
    readers: dict[ir.Value, list[object]] = {value: ["engine"] for value in fed_inputs(model.graph)}
    for node in filter(nodes.__contains__, model.graph):
        readers |= {v: [node, "engine"] if v.is_graph_output() else [node] for v in node.outputs}
        for value in filter(readers.__contains__, reads(node)):
            readers[value].append(node)
    for value, ends in readers.items():
        found = seen.get(value.name or "")
        size = math.prod(found.shape) * found.dtype.itemsize if found else 0
        crosses = isinstance(value.type, ir.TensorType) and value.dtype not in _CANNOT_CROSS
        cost = _COPY + size // _BYTES_A_NANOSECOND if crosses else _NEVER >> 10
        flow.add_edge((value, "in"), (value, "out"), capacity=cost)
        for end in ends:
            flow.add_edges_from([(end, (value, "in")), ((value, "out"), end)])
    _, (_, on_host) = nx.minimum_cut(flow, "engine", "host")
    return {node.name or "" for node in nodes if node in on_host}
