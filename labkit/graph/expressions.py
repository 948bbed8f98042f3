"""Writing ONNX nodes as Python arithmetic, so that a rewrite reads like its formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.errors import RewriteError


class Writer:
    """Collects new nodes, in order, under names that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[ir.Node] = []

    def op(
        self, op_type: str, *inputs: "Term", dtype: ir.DataType | None = None, **attributes: Any
    ) -> "Term":
        """Add a node. Its result has the first input's type unless `dtype` says otherwise."""
        name = f"{self.prefix}/{op_type}_{len(self.nodes)}"
        dtype = dtype or inputs[0].dtype
        result = ir.Value(name=name, type=ir.TensorType(dtype))
        values = [term.value for term in inputs]
        self.nodes.append(ir.node(op_type, values, attributes, outputs=[result], name=name))
        return Term(self, result, dtype)

    def constant(
        self, numbers: float | Sequence[int], dtype: ir.DataType = ir.DataType.INT64
    ) -> "Term":
        return self.op("Constant", dtype=dtype, value=ir.tensor(np.array(numbers, dtype.numpy())))

    def reshape(self, term: "Term", *sizes: "Term | int") -> "Term":
        """Each size is a number, or a piece of a shape."""
        pieces = [self.constant([size]) if isinstance(size, int) else size for size in sizes]
        return self.op("Reshape", term, self.op("Concat", *pieces, axis=0), allowzero=1)


@dataclass(frozen=True, eq=False)
class Term:
    """A value in the graph. A Python number beside it becomes a constant of its type."""

    writer: Writer
    value: ir.Value
    dtype: ir.DataType

    def apply(self, op_type: str, *others: "Term | float", **options: Any) -> "Term":
        terms = [o if isinstance(o, Term) else self.writer.constant(o, self.dtype) for o in others]
        return self.writer.op(op_type, self, *terms, **options)

    def cast(self, dtype: ir.DataType) -> "Term":
        return self if dtype == self.dtype else self.apply("Cast", dtype=dtype, to=int(dtype))

    def clamp(self, low: "Term | float", high: "Term | float") -> "Term":
        return self.apply("Max", low).apply("Min", high)

    def sizes(self, start: int, end: int) -> "Term":
        """shape[start:end]"""
        shape = self.apply("Shape", dtype=ir.DataType.INT64)
        return shape.apply("Gather", self.writer.constant(range(start, end)))

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("Div", other)

    def __and__(self, other: "Term") -> "Term":
        return self.apply("And", other)


def replace_nodes(model: ir.Model, nodes: Sequence[ir.Node], formula: Callable[..., Term]) -> None:
    """Put `formula(node, *inputs)` in the place of each node, which has to have one output."""
    for node in nodes:
        writer = Writer(node.name or "")
        if not all(value is None or value.dtype for value in node.inputs):
            raise RewriteError(f"node {node.name!r} has an input of unknown type")
        inputs = [Term(writer, v, v.dtype) if v and v.dtype else None for v in node.inputs]
        result = formula(node, *inputs)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], writer.nodes, node.outputs, [result.value]
        )
    passes.NameFixPass()(model)
