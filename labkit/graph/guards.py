"""Tests that run inside a graph, for inputs on which it would give plausible and wrong numbers.

TensorRT takes another row for an index outside its table, and a ReLU or a division swallows an
overflow. So a guarded graph gives NaN in place of every result, and the cause as one more output.
"""

import re
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.base.records.bundle import ALARM
from labkit.graph.analysis import (
    DATA_SIZED,
    OUTSIDE,
    declared_shape,
    depends_on_data,
    fed_inputs,
    is_standard,
    reads,
)
from labkit.graph.expressions import BOOL, FP32, INT32, INT64, Term, Writer
from labkit.graph.precision.casts import cast_output
from labkit.graph.recipe import Bound

_LOOKUPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
# What these give is in range by construction, or has been brought into it.
_BOUNDING = {
    *("ArgMax", "ArgMin", "Clip", "MaxPool", "Min", "Mod", "NonMaxSuppression", "NonZero"),
    *("Shape", "Size", "TopK"),
}
# ONNX counts a negative index from the end. These of torch's operators refuse one.
_UNSIGNED = re.compile(r"aten\.(embedding|gather|index_add|index_select|scatter)")


def index_bounds(model: ir.Model, *, from_torch: bool) -> Iterator[Bound]:
    """One for each lookup whose indices the inputs can drive out of its table."""
    free = set(fed_inputs(model.graph))
    for node in model.graph:
        sources = reads(node)
        if is_standard(node, *_LOOKUPS):
            if node.inputs[1] in free and DATA_SIZED not in node.metadata_props:
                origin = node.metadata_props.get("namespace", "") if from_torch else ""
                yield from _bound_of(node, signed=not _UNSIGNED.search(origin))
            sources = [value for value in sources if value is not node.inputs[1]]
        if node.op_type not in _BOUNDING and not free.isdisjoint(sources):
            free.update(value for value in node.outputs if value.dtype != BOOL)


def _bound_of(node: ir.Node, *, signed: bool) -> Iterator[Bound]:
    table, indices = node.inputs[:2]
    assert table is not None and indices is not None
    if (shape := declared_shape(table)) is None:
        return
    axes: Sequence[int] = [node.attributes.get_int("axis", 0) % len(shape)]
    if node.op_type.endswith("ND"):
        first, depth = node.attributes.get_int("batch_dims", 0), declared_shape(indices) or (-1,)
        axes = range(first, first + depth[-1])
    sizes = tuple(shape[axis] for axis in axes)
    if -1 in sizes:
        yield Bound("index", indices.name or "", signed, table=table.name or "", axes=tuple(axes))
    elif sizes:
        yield Bound("index", indices.name or "", signed, sizes)


def add_guards(model: ir.Model, bounds: Sequence[Bound]) -> None:
    """The output ALARM is 0, or the number of the last bound that is broken, counted from 1."""
    graph, writer = model.graph, Writer("labkit_guard")
    values = {v.name: v for v in (*graph.inputs, *(v for node in graph for v in node.outputs))}
    terms = {name: Term(writer, value, value.dtype or FP32) for name, value in values.items()}
    expects_nan = any(is_standard(node, "IsNaN") for node in graph.all_nodes())
    codes = [
        _broken(bound, terms, model.opset_imports.get("", 1), expects_nan) * number
        for number, bound in enumerate(bounds, 1)
        if bound.value in terms and (bound.ends or bound.table in terms)
    ]
    if not codes:
        return
    code = reduce(lambda first, second: first.apply("Max", second), codes)
    broken, code = code > 0.5, code.cast(INT64).apply("Reshape", writer.constant([1]))
    graph.extend(writer.nodes)
    for output in dict.fromkeys(graph.outputs):
        _spoil(graph, output, broken)
    code.value.name, code.value.shape = ALARM, ir.Shape([1])
    graph.outputs.append(code.value)
    passes.NameFixPass()(model)


def _broken(bound: Bound, terms: dict[str | None, Term], opset: int, expects_nan: bool) -> Term:
    """1 if any value is out of bounds, and otherwise 0."""
    x = terms[bound.value].cast(FP32)
    if bound.kind == "setting":
        return (x - bound.ends).apply("Abs").apply("ReduceMax", keepdims=0).apply("Min", 1)
    if bound.ends:
        end = x.writer.constant(np.squeeze(bound.ends), FP32)
    else:
        end = terms[bound.table].sizes(bound.axes[0], bound.axes[-1] + 1).cast(FP32)
    # The second form counts a NaN too, which a ReLU would turn into a number.
    above = x > end if expects_nan and bound.kind == "loudness" else (x < end).apply("Not")
    wrong = (above | (x < (end.apply("Neg") if bound.signed else 0))).cast(FP32)
    if len(terms[bound.value].value.shape or ()) > 1:  # Row by row first, which uses the whole GPU.
        wrong = wrong.along("ReduceMax", -1) if opset >= 18 else wrong.apply("ReduceMax", axes=[-1])
    return wrong.apply("ReduceMax", keepdims=0).apply("Max", 0)  # An empty tensor gives -inf.


def _spoil(graph: ir.Graph, output: ir.Value, broken: Term) -> None:
    """A boolean or a byte has no implausible value, so whoever runs the graph reads ALARM."""
    maker, dtype = output.producer(), output.dtype
    if maker is None or dtype is None or not depends_on_data(output):
        return
    if not isinstance(output.type, ir.TensorType):
        return
    if dtype in (INT32, INT64):
        implausible = float(np.iinfo(np.int32).min)
    elif dtype.is_floating_point() and dtype.bitwidth >= 16:
        implausible = np.nan
    else:
        return
    writer = Writer(f"labkit_guard/{output.name}")
    result = Term(writer, broken.value, BOOL).where(implausible, Term(writer, output, dtype)).value
    result.shape = output.shape
    for node in writer.nodes:  # It runs wherever the output is made.
        node.metadata_props.update(
            {kind: "true" for kind in (OUTSIDE, DATA_SIZED) if kind in maker.metadata_props}
        )
    graph.extend(writer.nodes)
    cast_output(graph, output, writer.nodes[-1])
