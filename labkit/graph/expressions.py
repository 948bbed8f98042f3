"""Writing ONNX nodes as Python arithmetic, so that a rewrite reads like its formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes import common as passes

from labkit.errors import RewriteError
from labkit.graph.analysis import flatten

INT32, INT64, FP32, BOOL = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.BOOL
# A rewrite declines rather than make a constant or an intermediate with more elements than this.
MOST_ELEMENTS = 1 << 28
Formula = Callable[..., "Term | Sequence[Term | None]"]
"""Takes a node and its inputs, None for one that is left out, and gives its outputs."""


class Writer:
    """Collects new nodes, in order, under names that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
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
        results = [
            Term(
                self, ir.Value(name=f"{name}_{i}" if i else name, type=ir.TensorType(dtype)), dtype
            )
            for i, dtype in enumerate(dtypes)
        ]
        values, outputs = (
            [term.value if term else None for term in inputs],
            [r.value for r in results],
        )
        self.nodes.append(ir.node(op_type, values, attributes, outputs=outputs, name=name))
        return results

    def constant(self, numbers: ArrayLike, dtype: ir.DataType = INT64) -> "Term":
        return self.op("Constant", dtype=dtype, value=ir.tensor(np.array(numbers, dtype.numpy())))

    def reshape(self, term: "Term", *sizes: "Term | int") -> "Term":
        """Each size is a number, or a piece of a shape."""
        pieces = [size if isinstance(size, Term) else self.constant([size]) for size in sizes]
        shape = (
            self.op("Concat", *pieces, axis=0) if any(isinstance(s, Term) for s in sizes) else None
        )
        return self.op("Reshape", term, shape or self.constant(np.array(sizes)), allowzero=1)


@dataclass(frozen=True, eq=False)
class Term:
    """A value in the graph. A Python number beside it becomes a constant of its type."""

    writer: Writer
    value: ir.Value
    dtype: ir.DataType

    def apply(self, op_type: str, *others: "Term | ArrayLike", **options: Any) -> "Term":
        terms = [o if isinstance(o, Term) else self.writer.constant(o, self.dtype) for o in others]
        return self.writer.op(op_type, self, *terms, **options)

    def cast(self, dtype: ir.DataType) -> "Term":
        return self if dtype == self.dtype else self.apply("Cast", dtype=dtype, to=int(dtype))

    def clamp(self, low: "Term | float", high: "Term | float") -> "Term":
        return self.apply("Max", low).apply("Min", high)

    def where(self, yes: "Term | float", no: "Term | float") -> "Term":
        """For a boolean. One of the two has to be a Term."""
        like = yes if isinstance(yes, Term) else no
        assert isinstance(like, Term)
        pair = (
            x if isinstance(x, Term) else self.writer.constant(x, like.dtype) for x in (yes, no)
        )
        return self.apply("Where", *pair, dtype=like.dtype)

    def equals(self, other: "Term | float") -> "Term":
        return self.apply("Equal", other, dtype=BOOL)

    def take(self, indices: "Term | ArrayLike", axis: int = 0) -> "Term":
        places = indices if isinstance(indices, Term) else self.writer.constant(indices)
        return self.apply("Gather", places, axis=axis)

    def slice(self, start: "Term | int", end: "Term | int", axis: int, step: int = 1) -> "Term":
        """A Term among the bounds is a piece of a shape."""
        given = (
            x if isinstance(x, Term) else self.writer.constant([x])
            for x in (start, end, axis, step)
        )
        return self.apply("Slice", *given)

    def along(self, op_type: str, *axes: int, **options: Any) -> "Term":
        """Squeeze, Unsqueeze or a reduction."""
        return self.apply(op_type, self.writer.constant(axes), **options)

    def transpose(self, *order: int) -> "Term":
        return self.apply("Transpose", perm=list(order))

    def sizes(self, start: int, end: int) -> "Term":
        """shape[start:end]"""
        return self.apply("Shape", dtype=INT64).take(range(start, end))

    def known(self, what: str) -> np.ndarray:
        """The contents of one of the node's inputs. Unless it is a constant, decline."""
        if (tensor := ir.convenience.get_const_tensor(self.value)) is None:
            raise RewriteError(f"needs a constant {what}")
        return tensor.numpy()

    @property
    def shape(self) -> list[int | None]:
        """Of one of the node's inputs, with None for a dynamic axis."""
        if self.value.shape is None:
            raise RewriteError(f"needs the rank of {self.value.name!r}, which ONNX cannot infer")
        return [size if isinstance(size, int) and size >= 0 else None for size in self.value.shape]

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("Div", other)

    def __matmul__(self, other: "Term | ArrayLike") -> "Term":
        return self.apply("MatMul", other)

    def __lt__(self, other: "Term | float") -> "Term":
        return self.apply("Less", other, dtype=BOOL)

    def __gt__(self, other: "Term | float") -> "Term":
        return self.apply("Greater", other, dtype=BOOL)

    def __and__(self, other: "Term") -> "Term":
        return self.apply("And", other)

    def __or__(self, other: "Term") -> "Term":
        return self.apply("Or", other)


def require_modest(elements: float, what: str) -> None:
    if elements > MOST_ELEMENTS:
        raise RewriteError(f"would need {what} of {elements:,.0f} values, and the limit is 2^28")


def replace_nodes(model: ir.Model, nodes: Sequence[ir.Node], formula: Formula) -> None:
    """Put `formula(node, *inputs)` in the place of each node.

    It declines with a RewriteError whose message goes on from "node 'name' ".
    """
    for node in nodes:
        writer = Writer(node.name or "")
        try:
            if not all(value is None or value.dtype for value in node.inputs):
                raise RewriteError("has an input of unknown type")
            made = formula(
                node, *(Term(writer, v, v.dtype) if v and v.dtype else None for v in node.inputs)
            )
        except RewriteError as error:
            raise RewriteError(f"node {node.name!r} {error}") from None
        results = [made] if isinstance(made, Term) else made
        old = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        new = [results[i] if (i := value.index() or 0) < len(results) else None for value in old]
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
