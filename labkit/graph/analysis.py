"""Reading a graph: every value's type and rank, and what is known of each node."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from packaging.version import Version

from labkit.base.shapes import Shape
from labkit.errors import UsageError
from labkit.graph.model_file import all_nodes

# Until 1.24, ONNX's own tests give some nodes another meaning than ONNX Runtime and torch do.
OLDER_ONNX = Version(onnx.__version__).release < (1, 24)
ONNX_RUNTIME_DOMAIN = "com.microsoft"
# In the metadata of a node that rounds to 8-bit codes, but holds them as floats.
ROUNDS_TO_8_BITS = "labkit.rounds_to_8_bits"
# In that of the nodes of a split product, whose casts round nothing.
SPLITS = "labkit.splits"
PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_MAKE_CODES = ("DynamicQuantizeLinear", "QLinearMatMul", "QLinearConv")
_MAKE_SEQUENCES = (
    *("SequenceEmpty", "SequenceConstruct", "SplitToSequence"),
    *("SequenceInsert", "SequenceErase", "SequenceMap"),
)
OUTSIDE = "labkit.outside"
"""It runs outside TensorRT."""
NO_TF32 = "labkit.no_tf32"
"""Its graph has to be built with the TF32 flag cleared."""
DATA_SIZED = "labkit.data_sized"
"""One of its tensors has a size that depends on the data."""
WIDE = "labkit.fp32"
"""A rewrite made it, and it has to stay in fp32."""


def flatten(model: ir.Model) -> None:
    """Inline local functions, give everything a unique name, and infer types and shapes.

    A function can be called with different types and ranks, so only its inlined copies have any.
    """
    if model.functions:
        passes.InlinePass()(model)
    model.graph.sort()
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = node.name or f"{node.op_type}_{index}"
    passes.NameFixPass()(model)
    forget_first_turns(model)
    infer = passes.ShapeInferencePass(check_type=False, strict_mode=False)
    infer(model)
    if _recover_ranks(model):
        infer(model)


def forget_first_turns(model: ir.Model) -> None:
    """torch declares what a loop carries with its first shape, and an optimiser believes that."""
    loops = (node for node in model.graph.all_nodes() if is_standard(node, "Loop"))
    for body in (body for node in loops for body in subgraphs(node)):
        for before, after in zip(body.inputs[2:], body.outputs[1:], strict=False):
            if before.shape and after.shape and len(before.shape) == len(after.shape):
                sizes = zip(before.shape, after.shape, strict=True)
                before.shape = ir.Shape([old if old == new else None for old, new in sizes])


def remove_dead_nodes(model: ir.Model) -> None:
    """Drop the nodes, weights and optional outputs that nothing reads."""
    # onnx-ir 1.0 turns a training batch norm whose statistics go unread into an inference one,
    # which computes something else. It leaves the nodes of other domains as they are.
    nodes = model.graph.all_nodes()
    domains = {node: node.domain for node in nodes if is_standard(node, "BatchNormalization")}
    for node in domains:
        node.domain = "labkit.hidden"
    passes.RemoveUnusedNodesPass()(model)
    for node, domain in domains.items():
        node.domain = domain


def _recover_ranks(model: ir.Model) -> bool:
    """ONNX gives up on a Reshape to computed sizes, although their number is the rank."""
    recovered = False
    for node in model.graph.all_nodes():
        if is_standard(node, "Reshape") and node.outputs[0].shape is None:
            sizes = static_shape(node.inputs[-1]) if node.inputs[-1] else None
            if sizes is not None and len(sizes) == 1:
                node.outputs[0].shape = ir.Shape([None] * sizes[0])
                recovered = True
    return recovered


def is_standard(node: ir.Node, *op_types: str) -> bool:
    """Whether the node is one of ONNX's own operators, and of these types if any are given."""
    return node.domain in ("", "ai.onnx") and (not op_types or node.op_type in op_types)


def is_sequence(value: ir.Value) -> bool:
    """By its producer too, since onnx-ir 1.0 gives an inferred sequence the type of its items."""
    node = value.producer()
    made = node is not None and is_standard(node, *_MAKE_SEQUENCES)
    return made or isinstance(value.type, ir.SequenceType)


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that a caller has to give. Older exporters list the weights as inputs too."""
    return [value for value in graph.inputs if not value.is_initializer()]


def declared_shapes(graph: ir.Graph) -> dict[str, Shape | None]:
    return {value.name or "": declared_shape(value) for value in fed_inputs(graph)}


def declared_shape(value: ir.Value) -> Shape | None:
    """With -1 for a dynamic axis, or None if the rank is unknown."""
    if value.shape is None:
        return None
    return tuple(max(axis, -1) if isinstance(axis, int) else -1 for axis in value.shape)


def static_shape(value: ir.Value) -> Shape | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def node_names(model: ir.Model) -> set[str]:
    return {node.name or "" for node in model.graph.all_nodes()}


def require_nodes(model: ir.Model, names: Collection[str], option: str) -> None:
    if unknown := set(names) - node_names(model):
        raise UsageError(f"{option} names nodes that the graph does not have: {sorted(unknown)}")


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [inner for body in subgraphs(node) for inner in body.all_nodes()]


def values_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value is not None]


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from around it."""
    inner = (value for each in inner_nodes(node) for value in each.inputs)
    return [v for v in (*node.inputs, *inner) if v is not None and v.graph is node.graph]


def variable_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes of the main graph whose results depend on the inputs' values, not just sizes."""
    variable, found = set(fed_inputs(model.graph)), []
    for node in model.graph:
        if not is_standard(node, "Shape", "Size") and not variable.isdisjoint(reads(node)):
            variable.update(node.outputs)
            found.append(node)
    return found


def constant(value: ir.Value) -> ir.TensorProtocol | None:
    """The value's contents, if it is a weight or comes from a Constant node."""
    return ir.convenience.get_const_tensor(value)


def narrow_floats(model: ir.Model) -> set[ir.DataType]:
    """Which of fp16 and bf16 the graph's inputs, weights and casts bring in."""
    values = [v for graph in model.graphs() for v in (*graph.inputs, *graph.initializers.values())]
    types = {value.dtype for value in values}
    casts = (node for node in model.graph.all_nodes() if is_standard(node, "Cast"))
    types |= {
        ir.DataType(node.attributes["to"].as_int())
        for node in casts
        if SPLITS not in node.metadata_props
    }
    return {dtype for dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) if dtype in types}


def coarsest_arithmetic(model: ir.Model) -> str | None:
    """One of "int8", "fp8", "bf16" and "fp16"; None for a graph that is all fp32."""
    if codes := [t for t in map(_code_type, all_nodes(model)) if t and t.bitwidth == 8]:
        return "int8" if all(dtype.is_integer() for dtype in codes) else "fp8"
    narrow = narrow_floats(model)
    return "bf16" if ir.DataType.BFLOAT16 in narrow else "fp16" if narrow else None


def _code_type(node: ir.Node) -> ir.DataType | None:
    """The type that the node rounds weights or activations to, or reads them in."""
    if is_standard(node, *_MAKE_CODES) or ROUNDS_TO_8_BITS in node.metadata_props:
        return ir.DataType.UINT8
    if not is_standard(node, "QuantizeLinear", "DequantizeLinear"):
        return None
    if len(node.inputs) > 2 and (zero_point := node.inputs[2]) is not None:
        return (constant(zero_point) or zero_point).dtype
    if node.op_type == "QuantizeLinear":
        return ir.DataType(node.attributes.get_int("output_dtype") or ir.DataType.UINT8)
    return node.inputs[0].dtype if node.inputs[0] else None


def depends_on_data(*values: ir.Value | None) -> bool:
    """False for what follows from weights and sizes alone."""
    return any(data_behind(*values))


def data_behind(*values: ir.Value | None) -> Iterator[ir.Value]:
    """The inputs, and the results of branches and loops, of which these read more than a size."""
    pending, visited = list(values), set()
    while pending:
        if (value := pending.pop()) is None or value.is_initializer():
            continue
        if (node := value.producer()) is None or subgraphs(node):
            yield value
        elif node not in visited and not is_standard(node, "Shape", "Size"):
            visited.add(node)
            pending += node.inputs


def holds_few(value: ir.Value) -> bool:
    """Whether it is a few whole numbers or booleans, as a size or a setting is."""
    shape = static_shape(value) if value.shape is not None else ()
    few = shape is not None and len(shape) < 2 and sum(shape) <= 8
    return few and value.dtype in (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


def with_sources(node: ir.Node, depth: int) -> set[str]:
    """The names of the node, of those up to `depth` steps before it, and of all inside them."""
    found = level = {node}
    for _ in range(depth):
        level = {v.producer() or each for each in level for v in reads(each)} - found
        found = found | level
    return {each.name or "" for owner in found for each in (owner, *inner_nodes(owner))}


def mark(model: ir.Model, kind: str, names: Collection[str | None]) -> None:
    for node in model.graph:
        if node.name in names:
            node.metadata_props[kind] = "true"


def marked(nodes: Iterable[ir.Node], kind: str) -> list[str]:
    return [node.name or "" for node in nodes if kind in node.metadata_props]


def nodes_inside(model: ir.Model) -> list[ir.Node]:
    """All that TensorRT is to build, with the nodes of their subgraphs."""
    owners = (node for node in model.graph if OUTSIDE not in node.metadata_props)
    return [node for owner in owners for node in (owner, *inner_nodes(owner))]


def unfuse(model: ir.Model, names: Collection[str | None]) -> None:
    """Make these nodes' results outputs, across which TensorRT cannot fuse."""
    ends = [node.outputs[0] for node in model.graph if node.name in names]
    model.graph.outputs.extend([value for value in ends if not value.is_graph_output()])


def without_provenance(model: ir.Model) -> ir.Model:
    """A copy without the exporter's notes. They name the user's files, and plans inherit them."""
    copy = model.clone()
    graphs = list(copy.graphs())
    values = [v for graph in graphs for v in (*graph.inputs, *graph.initializers.values())]
    owners: list[Any] = [copy, *graphs, *values, *copy.graph.all_nodes()]
    for each in owners:
        each.doc_string = None
        for key in [key for key in each.metadata_props if not key.startswith("labkit.")]:
            del each.metadata_props[key]
    return copy
