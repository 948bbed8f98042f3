"""Parts of a flattened graph as graphs of their own, to put one question to TensorRT at a time."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from labkit.graph.activation_ranges import Activation
from labkit.graph.analysis import (
    constant,
    reads,
    remove_dead_nodes,
    subgraphs,
    variable_nodes,
)


def prefix(model: ir.Model, count: int) -> ir.Model:
    """The first `count` variable nodes. Only what later nodes would read becomes an output.

    So all that lies before the cut can still be fused as it is in the whole graph.
    """
    copy = model.clone()
    nodes = variable_nodes(copy)
    before = set(nodes[:count])
    needed = {value for node in copy.graph if node not in before for value in reads(node)}
    made = [value for node in nodes[:count] for value in node.outputs]
    tensors = [value for value in made if isinstance(value.type, ir.TensorType | None)]
    return _ending_in(copy, [v for v in tensors if v in needed or v.is_graph_output()])


def without(model: ir.Model, names: Collection[str], seen: Mapping[str, Activation]) -> ir.Model:
    """The graph with new inputs in place of these nodes' results, at the sizes last `seen`.

    Where a result's type or size is unknown, whatever follows from it is left out too.
    """
    copy = model.clone()
    graph = copy.graph
    gone: set[ir.Value] = set()
    loose: list[ir.Value] = []  # What only the removed nodes read must still be computed.
    for node in list(graph):
        inner = [n for body in subgraphs(node) for n in body.all_nodes() if n.name in names]
        if not gone.isdisjoint(reads(node)):
            gone.update(node.outputs)
        elif node.name in names or not all(_stand_in(n, graph, seen) for n in inner):
            if not _stand_in(node, graph, seen):
                gone.update(node.outputs)
        else:
            continue
        loose += reads(node)
    computed = {value for node in variable_nodes(copy) for value in node.outputs}
    floats = [v for v in loose if v in computed and v.dtype and v.dtype.is_floating_point()]
    ends = [v for v in (*graph.outputs, *floats) if v not in gone and not _is_stand_in(v)]
    return _ending_in(copy, ends)


def apart(
    nodes: Sequence[ir.Node], model: ir.Model, seen: Mapping[str, Activation]
) -> ir.Model | None:
    """These nodes with inputs like their own, or None if such inputs cannot be made."""
    given: dict[ir.Value, ir.Value] = {}
    made: dict[ir.Value, ir.Value] = {}
    copies = []
    for node in nodes:
        for value in node.inputs:
            if value is not None and value not in made and value not in given:
                if (like := _likeness(value, seen)) is None:
                    return None
                given[value], like.name = like, f"in_{len(given)}"
        if subgraphs(node):
            return None
        inputs = [value and (made.get(value) or given[value]) for value in node.inputs]
        outputs = [ir.Value(name=value.name, type=value.type) for value in node.outputs]
        made.update(zip(node.outputs, outputs, strict=True))
        attributes = node.attributes.values()
        copies.append(
            ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
        )
    graph = ir.Graph(
        [value for value in given.values() if value.const_value is None],
        [
            new
            for old, new in made.items()
            if old.name and len(new.uses()) < max(1, len(old.uses()))
        ],
        nodes=copies,
        initializers=[value for value in given.values() if value.const_value is not None],
        opset_imports=dict(model.opset_imports),
        name="excerpt",
    )
    return ir.Model(graph, ir_version=model.ir_version)


def _likeness(value: ir.Value, seen: Mapping[str, Activation]) -> ir.Value | None:
    """A free value like this one. Sizes and axes stay constants, as the parser wants them."""
    name, found = f"{value.name}_given", seen.get(value.name or "")
    if (tensor := constant(value)) is not None:
        return ir.val(name, const_value=_own(tensor))
    if found and found.values is not None and found.dtype.kind == "i" and len(found.shape) < 2:
        return ir.val(name, const_value=ir.tensor(found.values))
    if found:
        return ir.val(name, value.dtype or ir.DataType.from_numpy(found.dtype), found.shape)
    static = value.shape is not None and value.shape.is_static()
    return ir.val(name, value.dtype, value.shape) if static and value.dtype else None


def _own(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A weight's name is stored on its tensor, so one that is renamed cannot be shared."""
    if isinstance(tensor, ir.ExternalTensor):
        place = tensor.location, tensor.offset, tensor.length, tensor.dtype
        return ir.ExternalTensor(*place, shape=tensor.shape, name="", base_dir=tensor.base_dir)
    return ir.tensor(tensor.numpy(), tensor.dtype)


def _stand_in(node: ir.Node, main: ir.Graph, seen: Mapping[str, Activation]) -> bool:
    """Replace the node by new inputs of the main graph, which subgraphs can read as well."""
    used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    given = [_likeness(value, seen) for value in used]
    if not all(given) or node.graph is None:
        return False
    for old, new in zip(used, filter(None, given), strict=True):
        (main.inputs.append if new.const_value is None else main.register_initializer)(new)
        result = ir.Value(name=old.name, type=new.type, shape=new.shape)
        result.meta["stands in"] = True
        if old.is_graph_output():
            passing = ir.node("Identity", [new], outputs=[result], name=f"{new.name}_on")
            node.graph.insert_before(node, passing)
        old.name = f"{old.name}_removed"
        for user, slot in old.uses():
            user.replace_input_with(slot, new)
        for index, output in enumerate(node.graph.outputs):
            if output is old:
                node.graph.outputs[index] = result
    return True


def _is_stand_in(value: ir.Value) -> bool:
    return bool(value.meta.get("stands in"))


def _ending_in(model: ir.Model, outputs: Iterable[ir.Value]) -> ir.Model:
    graph, ends = model.graph, list(dict.fromkeys(outputs))
    graph.outputs.clear()
    graph.outputs.extend(ends)
    remove_dead_nodes(model)
    for value in list(graph.inputs):
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)
    return model
