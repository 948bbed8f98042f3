"""NonZero, Unique, Compress or NonMaxSuppression on the data, which then decides a size.

No CUDA graph can hold it, TensorRT-RTX does not build NonZero, and labkit cannot run it.
"""

import onnx_ir as ir

from labkit.graph.analysis import depends_on_data, is_standard
from labkit.rules.rule import Rule

# The inputs whose values decide the size of the result.
_DECIDING = {"NonZero": (0,), "Unique": (0,), "Compress": (1,), "NonMaxSuppression": (0, 1)}


def match(node: ir.Node) -> str | None:
    slots = _DECIDING.get(node.op_type, ()) if is_standard(node) else ()
    if not depends_on_data(*(node.inputs[slot] for slot in slots)):
        return None
    return (
        f"The size of {node.op_type}'s result depends on the data. No CUDA graph can hold it, "
        "and labkit cannot run it."
    )


rule = Rule(
    code="data-dependent-shape",
    stage="graph",
    match=match,
    fix="Keep sizes fixed: use torch.where or a topk with a mask in place of nonzero, unique and "
    "boolean indexing, or do this step after the engine.",
    example="g (float[4] x) => (int64[1,n] y) { y = NonZero(x) }",
)
