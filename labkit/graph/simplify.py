"""The exact rewrites that ONNX itself supplies: function bodies, constants and newer opsets.

Each changes a flattened graph in place, or declines with a RewriteError.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from labkit.errors import RewriteError, summary
from labkit.graph.analysis import depends_on_data, flatten, holds_few, remove_dead_nodes, subgraphs

_BODIES = "labkit.bodies"
_MOST_FOLDED = 1 << 24


def inline_bodies(model: ir.Model, nodes: Collection[ir.Node]) -> None:
    """Put in each node's place the simpler operators by which ONNX defines it."""
    bodies = {node: _body(node, model.opset_imports.get(node.domain, 0)) for node in nodes}
    model.opset_imports[_BODIES] = 1
    for index, (node, body) in enumerate(bodies.items()):
        for number, inner in enumerate(body.all_nodes()):
            inner.name = f"{node.name}/{inner.op_type}_{number}"
        # ONNX gives a new body for each opset in which one of its operators has changed.
        body.opset_imports.update(
            {n: v for n, v in model.opset_imports.items() if n in body.opset_imports}
        )
        node.domain, node.op_type = body.domain, body.name = _BODIES, f"body_{index}"
        model.functions[body.identifier()] = body
    flatten(model)
    model.opset_imports.pop(_BODIES, None)
    fold_constants(model)  # A body is general: it branches on attributes, and computes its sizes.


def _body(node: ir.Node, opset: int) -> ir.Function:
    known = onnx.defs.has(node.op_type, opset, node.domain)
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain) if known else None
    fixed = schema.function_opset_versions if schema else []  # type: ignore[attr-defined]
    by_types = schema.context_dependent_function_opset_versions if schema else []  # type: ignore[attr-defined]
    if schema is None or not (versions := [v for v in (*fixed, *by_types) if v <= opset]):
        raise RewriteError("")
    if subgraphs(node):
        raise RewriteError(f"the function body of node {node.name!r} would have to take a graph")
    for name, formal in schema.attributes.items():
        if name not in node.attributes and formal.default_value.type:
            node.attributes[name] = ir.serde.deserialize_attribute(formal.default_value)
    if (version := max(versions)) in fixed:
        stored = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs]
        stored = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version,
            ir.serde.serialize_node(node).SerializeToString(),
            [t.SerializeToString() for t in types],
        )
    if not (proto := onnx.FunctionProto.FromString(stored)).node:
        raise RewriteError(f"ONNX has no function body for node {node.name!r} with these inputs")
    # A body lists the optional outputs that the node lacks too, and does not make them.
    del proto.output[len(node.outputs) :]
    unmade = set(proto.output) - {name for inner in proto.node for name in inner.output}
    proto.node.extend(onnx.helper.make_node("Identity", proto.input[:1], [name]) for name in unmade)
    return ir.serde.deserialize_function(proto)


def fold_constants(model: ir.Model, needed: Collection[ir.Node] = ()) -> None:
    """Compute what follows from small weights and fixed sizes, and all that `needed` read."""
    sources, pending = set(needed), list(needed)
    while pending:
        found = {
            p for v in pending.pop().inputs if v and not depends_on_data(v) and (p := v.producer())
        }
        pending += found - sources
        sources |= found
    fold(model, sources, output_size_limit=_MOST_FOLDED)
    remove_dead_nodes(model)
    flatten(model)


def fold(model: ir.Model, always: Collection[ir.Node] = (), **limits: int) -> None:
    """One pass of onnxscript's, which would leave the ConstantOfShape in each of torch's pads."""
    from onnxscript import optimizer  # It takes a while to load.

    def should_fold(node: ir.Node) -> bool | None:
        wanted = node in always or (node.op_type == "ConstantOfShape" and holds_few(*node.outputs))
        return True if wanted and not node.op_type.endswith("uantizeLinear") else None

    with declining("fold the graph's constants"):
        optimizer.fold_constants(
            model, onnx_shape_inference=True, should_fold=should_fold, **limits
        )


def raise_opset(model: ir.Model, opset: int) -> bool:
    """Whether the graph was older, and has been converted."""
    if (old := model.opset_imports.get("", opset)) >= opset:
        model.opset_imports[""] = old
        return False
    from onnxscript import version_converter

    meta = dict(model.graph.meta)  # The converter may make a new graph.
    with declining(f"convert the graph from opset {old} to {opset}"):
        version_converter.convert_version(model, opset, fallback=True)
        if model.opset_imports[""] != opset:
            raise ValueError("it has no conversion for one of its operators")
    model.graph.meta.update(meta)
    model.ir_version = max(model.ir_version, 8)
    flatten(model)
    return True


@contextmanager
def declining(to: str) -> Iterator[None]:
    """onnxscript logs what it passes over, and raises anything on a graph that it cannot read."""
    level = (logger := logging.getLogger("onnxscript")).level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except Exception as error:
        raise RewriteError(f"ONNX cannot {to} ({summary(error.__cause__ or error)})") from error
    finally:
        logger.setLevel(level)
