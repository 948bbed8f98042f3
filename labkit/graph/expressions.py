"""Writing ONNX nodes as Python arithmetic, so that a rewrite reads like its formula.

A size is a piece of a shape: a vector of one int64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes import common as passes

from labkit.errors import RewriteError
from labkit.graph.analysis import constant, flatten

INT32, INT64, FP32, BOOL = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.BOOL
# A rewrite declines rather than make a constant or an intermediate with more elements than this.
MOST_ELEMENTS = 1 << 28
Formula = Callable[..., "Term | Sequence[Term | None]"]
"""Takes a node and its inputs, None for one that is left out, and gives its outputs."""
_Binary = Callable[["Term", "Term | ArrayLike"], "Term"]


class Writer:
    """Collects new nodes for a graph of `opset`, in order, with names that start with `prefix`."""

    def __init__(self, prefix: str, opset: int = 18) -> None:
        self.prefix, self.opset = prefix, opset
        self.nodes: list[ir.Node] = []

    def op(
        self,
        op_type: str,
        *inputs: "Term | None",
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> "Term":
        """Add a node. Its result has the first input's type unless `dtype` says otherwise."""
        dtype = dtype or next(filter(None, inputs)).dtype
        return self.ops(op_type, inputs, [dtype], **attributes)[0]

    def ops(
        self,
        op_type: str,
        inputs: Sequence["Term | None"],
        dtypes: Sequence[ir.DataType],
        **attributes: Any,
    ) -> list["Term"]:
        """Add a node with a result of each of these types."""
        name = f"{self.prefix}/{op_type}_{len(self.nodes)}"
        outputs = [
            ir.Value(name=f"{name}_{i}" if i else name, type=ir.TensorType(dtype))
            for i, dtype in enumerate(dtypes)
        ]
        values = [term.value if term else None for term in inputs]
        self.nodes.append(ir.node(op_type, values, attributes, outputs=outputs, name=name))
        return list(map(self.read, outputs))

    def read(self, value: ir.Value | None) -> "Term":
        if value is None or value.dtype is None:
            raise RewriteError("has an input of unknown type")
        return Term(self, value, value.dtype)

    def constant(self, numbers: "Term | ArrayLike", dtype: ir.DataType = INT64) -> "Term":
        """A Term stays as it is."""
        if isinstance(numbers, Term):
            return numbers
        return self.op("Constant", dtype=dtype, value=ir.tensor(np.array(numbers, dtype.numpy())))

    def pieces(self, *sizes: "Term | int") -> list["Term"]:
        """Each size is a number, or a piece of a shape already."""
        return [size if isinstance(size, Term) else self.constant([size]) for size in sizes]

    def reshape(self, term: "Term", *sizes: "Term | int") -> "Term":
        pieces = self.pieces(*sizes)
        computed = any(isinstance(size, Term) for size in sizes)
        shape = self.op("Concat", *pieces, axis=0) if computed else self.constant(np.array(sizes))
        return self.op("Reshape", term, shape, allowzero=1)


def _operator(op_type: str, dtype: ir.DataType | None = None) -> _Binary:
    return lambda left, right: left.apply(op_type, right, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Term:
    """A value in the graph. A Python number beside it becomes a constant of its type."""

    writer: Writer
    value: ir.Value
    dtype: ir.DataType

    def apply(self, op_type: str, *others: "Term | ArrayLike", **options: Any) -> "Term":
        terms = [self.writer.constant(other, self.dtype) for other in others]
        return self.writer.op(op_type, self, *terms, **options)

    def cast(self, dtype: ir.DataType) -> "Term":
        return self if dtype == self.dtype else self.apply("Cast", dtype=dtype, to=int(dtype))

    def clamp(self, low: "Term | float", high: "Term | float") -> "Term":
        return self.apply("Max", low).apply("Min", high)

    def where(self, yes: "Term | float", no: "Term | float") -> "Term":
        """For a boolean. One of the two has to be a Term."""
        dtype = next(x.dtype for x in (yes, no) if isinstance(x, Term))
        pair = (self.writer.constant(x, dtype) for x in (yes, no))
        return self.apply("Where", *pair, dtype=dtype)

    def take(self, indices: "Term | ArrayLike", axis: int = 0) -> "Term":
        return self.apply("Gather", self.writer.constant(indices), axis=axis)

    def slice(self, start: "Term | int", end: "Term | int", axis: int, step: int = 1) -> "Term":
        return self.apply("Slice", *self.writer.pieces(start, end, axis, step))

    def along(self, op_type: str, *axes: int, **options: Any) -> "Term":
        """Squeeze, Unsqueeze or a reduction, as the writer's opset spells it."""
        if self.writer.opset < (13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self.apply(op_type, axes=list(axes), **options)
        return self.apply(op_type, self.writer.constant(axes), **options)

    def transpose(self, *order: int) -> "Term":
        return self.apply("Transpose", perm=list(order))

    def sizes(self, start: int, end: int) -> "Term":
        """shape[start:end]"""
        return self.apply("Shape", dtype=INT64).take(range(start, end))

    def known(self, what: str) -> np.ndarray:
        """The contents of one of the node's inputs. Unless it is a constant, decline."""
        if (tensor := constant(self.value)) is None:
            raise RewriteError(f"needs a constant {what}")
        return tensor.numpy()

    def fixed(self, axis: int) -> int:
        """A size of one of the node's inputs. If it is dynamic, decline."""
        if (size := self.shape[axis]) is None:
            raise RewriteError(f"needs a fixed size for axis {axis} of {self.value.name!r}")
        return size

    @property
    def shape(self) -> list[int | None]:
        """Of one of the node's inputs, with None for a dynamic axis."""
        if self.value.shape is None:
            raise RewriteError(f"needs the rank of {self.value.name!r}, which ONNX cannot infer")
        return [size if isinstance(size, int) and size >= 0 else None for size in self.value.shape]

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __matmul__ = _operator("MatMul")
    __and__ = _operator("And")
    __or__ = _operator("Or")
    __lt__ = _operator("Less", BOOL)
    __gt__ = _operator("Greater", BOOL)
    equals = _operator("Equal", BOOL)


def total(*parts: Term | None) -> Term:
    """The sum of those that are given, from left to right."""
    return reduce(Term.__add__, filter(None, parts))


def constant_input(node: ir.Node, slot: int) -> np.ndarray | None:
    """None if the node leaves that input out, or if it is computed."""
    value = node.inputs[slot] if slot < len(node.inputs) else None
    tensor = constant(value) if value else None
    return None if tensor is None else tensor.numpy()


def require_modest(elements: float, what: str) -> None:
    if elements > MOST_ELEMENTS:
        raise RewriteError(f"would need {what} of {elements:,.0f} values, and the limit is 2^28")


def replace_nodes(model: ir.Model, nodes: Sequence[ir.Node], formula: Formula) -> None:
    """Put `formula(node, *inputs)` in the place of each node.

    It declines with a RewriteError whose message goes on from "node 'name' ".
    """
    for node in nodes:
        writer = Writer(node.name or "", model.opset_imports.get("", 0))
        try:
            made = formula(node, *(value and writer.read(value) for value in node.inputs))
        except RewriteError as error:
            raise RewriteError(f"node {node.name!r} {error}") from None
        results = [made] if isinstance(made, Term) else made
        old = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        given = dict(zip(node.outputs, results, strict=False))
        new = [given.get(value) for value in old]
        if None in new:
            raise RewriteError(f"node {node.name!r} has an output that the rewrite does not give")
        # Each result takes its output's name, so it has to be a value of its own.
        ends = [term.apply("Identity").value for term in new if term]
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], writer.nodes, old, ends)
    passes.NameFixPass()(model)


def replace_chain(model: ir.Model, match: Callable[[ir.Node], object], formula: Formula) -> None:
    """`replace_nodes`, with inference in between: a rewrite gives the next its types and ranks."""
    while nodes := list(filter(match, model.graph.all_nodes())):
        known = [n for n in nodes if all(v.dtype and v.shape is not None for v in n.inputs if v)]
        replace_nodes(model, known or nodes[:1], formula)
        flatten(model)


def fixed_size(value: ir.Value | None, axis: int) -> int | None:
    size = value.shape[axis] if value is not None and value.shape is not None else None
    return size if isinstance(size, int) and size >= 0 else None


def size_of(term: Term, axis: int) -> Term:
    size = fixed_size(term.value, axis)
    return term.sizes(axis, axis + 1) if size is None else term.writer.constant([size])


def count_to(end: Term) -> Term:
    """0, 1, ..., end - 1"""
    return end.writer.constant(0).apply("Range", folded(end).apply("Squeeze"), 1)


def trailing(term: Term, axes: int) -> Term:
    """With so many axes of size one at its end, to broadcast along an earlier axis."""
    return term.along("Unsqueeze", *range(-axes, 0)) if axes else term


def folded(term: Term) -> Term:
    """The term as a constant, if it follows from constants."""
    array = contents(term)
    return term if array is None else term.writer.constant(array, term.dtype)


def contents(term: Term) -> np.ndarray | None:
    """What the term holds, if it follows from constants."""
    return _evaluate(term.value)


def _evaluate(value: ir.Value) -> np.ndarray | None:
    from onnx.reference import ReferenceEvaluator  # It takes a while to load.

    if (tensor := constant(value)) is not None:
        return tensor.numpy()
    if (node := value.producer()) is None or node.graph is not None:  # Not the formula's own.
        return None
    if "contents" not in value.meta:
        given = {each.name or "": _evaluate(each) for each in node.inputs if each}
        value.meta["contents"] = None
        if all(array is not None for array in given.values()):
            results = ReferenceEvaluator(ir.serde.serialize_node(node)).run(None, given)
            value.meta["contents"] = results[value.index() or 0]  # type: ignore[index]
    return value.meta["contents"]
