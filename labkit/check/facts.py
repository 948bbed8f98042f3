"""What is known of the graph to ship, besides its faults: its real precision, and what changed."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from labkit.graph.activation_ranges import Activation
from labkit.graph.analysis import coarsest_arithmetic, narrow_floats, node_names, values_of
from labkit.graph.precision.arithmetic import share_of
from labkit.graph.precision.casts import HALVES
from labkit.graph.precision.convert import LARGEST, always_fp32, fp32_nodes
from labkit.graph.precision.widen import narrow_nodes

# TensorRT's warnings that bear on the numbers. The page folds all of them away, in its words.
_WARNINGS = {
    r"layernorm nodes in FP16": "TensorRT warns of a layer norm in fp16 that is written as "
    "separate nodes, whose squares can overflow. torch.nn.LayerNorm stays one node, which is "
    "safe, if it is exported at opset 17 or later.",
    r"values are not self-consistent": "TensorRT warns that its profile is not self-consistent: "
    "at an end of the range, the sizes inside the graph do not fit each other.",
    r"subnormal|less than smallest positive": "TensorRT warns that some weights are too small for "
    "16 bits to hold in full.",
    r"outside (of )?the range|out of range|[Cc]lamped": "TensorRT warns that it has clamped values "
    "that their type cannot hold.",
}
_MOST_NAMED = 5


def precision_of(model: ir.Model, asked: str) -> str:
    """The types that the model has when `asked` is applied. Only fp32 nodes can be converted."""
    written = narrow_floats(model)
    converts = set(fp32_nodes(model)) - always_fp32(model) - narrow_nodes(model)
    types = [
        name for name, dtype in HALVES.items() if dtype in written or (name == asked and converts)
    ]
    quantised = [kind for kind in ("int8", "fp8") if kind == coarsest_arithmetic(model)]
    return " and ".join(quantised + types) or "fp32"


def fp32_share(model: ir.Model, shipped: ir.Model, seen: Mapping[str, Activation]) -> float:
    """Counted on the model, whose sizes are known. What replaces a node is named after it."""
    eight_bits = {
        user.name
        for node in shipped.graph.all_nodes()
        if node.op_type == "DequantizeLinear"
        for user in (node, *node.successors())
    }
    own = node_names(model)
    wide = {n if n in own else n.rpartition("/")[0] for n in {*fp32_nodes(shipped)} - eight_bits}
    return share_of(model, wide, seen) if coarsest_arithmetic(shipped) else 1.0


def largest_in_fp16(
    model: ir.Model, shipped: ir.Model, seen: Mapping[str, Activation]
) -> tuple[float, str] | None:
    """The largest activation that an fp16 node reads or makes, and that node."""
    if HALVES["fp16"] not in narrow_floats(shipped):
        return None
    narrow = narrow_nodes(shipped) - set(fp32_nodes(shipped))
    peaks = (
        (seen[value.name or ""].peak, node.name or "")
        for node in model.graph
        if node.name in narrow
        for value in values_of(node)
        if value.name in seen
    )
    return max(peaks, key=lambda pair: pair[0], default=None)


def headroom_note(peak: float, node: str) -> str:
    share = f"{peak / LARGEST:.0%}" if peak > LARGEST / 100 else "under 1%"
    return f"The largest fp16 value is {peak:.3g}, at node {node!r}: {share} of {LARGEST:.0f}."


def plain_warnings(warnings: Collection[str]) -> list[str]:
    return [plain for sign, plain in _WARNINGS.items() if re.search(sign, "\n".join(warnings))]


def rewrites(model: ir.Model, repaired: ir.Model) -> list[str]:
    """How `repaired` differs from the model, before any change of precision."""
    old, new = ({node.name: node for node in m.graph.all_nodes()} for m in (model, repaired))
    gone = [node for name, node in old.items() if name not in new]
    added = [node for name, node in new.items() if name not in old]
    changed = [n for name, n in old.items() if name in new and _settings(n) != _settings(new[name])]
    opsets = [m.opset_imports.get("") for m in (model, repaired)]
    sentences = {
        f"Removed {_counted(gone)}: {listed(node.name for node in gone)}.": gone,
        f"Added {_counted(added)}.": added,
        f"Changed the types or attributes of {listed(node.name for node in changed)}.": changed,
        "Moved from opset {} to {}.".format(*opsets): opsets[0] != opsets[1],
    }
    return [sentence for sentence, holds in sentences.items() if holds]


def listed(names: Iterable[str | None]) -> str:
    quoted = list(map(repr, names))
    more = len(quoted) - _MOST_NAMED
    return ", ".join(quoted[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _counted(nodes: Iterable[ir.Node]) -> str:
    counts = Counter(node.op_type for node in nodes).most_common()
    return ", ".join(f"{count} {op_type}" for op_type, count in counts)


def _settings(node: ir.Node) -> object:
    plain = [str(a) for a in node.attributes.values() if a.type != ir.AttributeType.GRAPH]
    return node.op_type, plain, [value.dtype for value in node.outputs]
