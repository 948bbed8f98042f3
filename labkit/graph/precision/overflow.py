"""Which nodes of a graph would overflow in fp16, on given inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx_ir as ir

from labkit.base.comparing import to_numpy
from labkit.base.files import StrPath
from labkit.graph.activation_ranges import Activation, finite_peak, trace_activations
from labkit.graph.analysis import constant, flatten, values_of
from labkit.graph.model_file import as_file, load_model
from labkit.graph.precision.casts import FP32, in_fp32
from labkit.graph.precision.fragile import LARGEST


@dataclass(frozen=True)
class Overflow:
    """A value that fp16 cannot hold, and the nodes that it or its large offspring pass through."""

    origin: ir.Value
    peak: float
    nodes: dict[ir.Node, float]
    """In running order, each with the largest value that it makes or reads."""
    inputs: str = "inputs"
    """What the graph was run on."""
    converted: bool = False
    """Whether the nodes are fp32 in the file, so that another 16-bit type could be chosen."""

    @property
    def is_constant(self) -> bool:
        producer = self.origin.producer()
        filled = producer is not None and producer.op_type == "ConstantOfShape"
        return filled or constant(self.origin) is not None

    def reach(self) -> str:
        first, count = next(iter(self.nodes)), len(self.nodes)
        nodes = f"{count} nodes" if count > 1 else "1 node"
        return (
            f"{self.origin.name!r} reaches {self.peak:.3g}, and fp16 ends at {LARGEST:.0f}. Large "
            f"values pass through {nodes}, from this {first.op_type} on."
        )


def find_fp16_overflows(onnx: StrPath, inputs: Mapping[str, Any]) -> dict[str, float]:
    """The nodes that make or read a value past 65504, with the largest such value.

    The result can be passed as `keep_fp32`. It speaks for these inputs only, and inside If and
    Loop bodies it sees the constants alone.
    """
    model = load_model(onnx)
    flatten(model)
    with as_file(in_fp32(model)) as path:
        seen = trace_activations(path, {name: to_numpy(x) for name, x in inputs.items()}).seen
    return {
        node.name or "": peak
        for overflow in overflows(model, seen)
        for node, peak in overflow.nodes.items()
    }


def overflows(
    model: ir.Model, seen: Mapping[str, Activation], headroom: float = 1
) -> list[Overflow]:
    """Each node belongs to the first overflow that reaches it.

    An overflow goes on until its values are `headroom` times smaller than fp16's largest.
    """

    @cache
    def peak_of(value: ir.Value) -> float:
        if (tensor := constant(value)) is not None:
            return finite_peak(tensor.numpy()) if tensor.dtype == FP32 else 0
        return seen[value.name or ""].peak if value.name in seen else 0

    found: list[Overflow] = []
    carried: dict[ir.Value, Overflow] = {}
    for node in model.graph.all_nodes():
        if node.op_type == "Constant":
            continue
        values = values_of(node)
        reached = any(value in carried or peak_of(value) > LARGEST for value in values)
        large = [v for v in values if peak_of(v) * headroom > LARGEST] if reached else []
        if not large:
            continue
        overflow = next((carried[value] for value in large if value in carried), None)
        if overflow is None:
            origin = next(value for value in large if peak_of(value) > LARGEST)
            overflow = Overflow(origin, peak_of(origin), {})
            found.append(overflow)
        overflow.nodes[node] = max(map(peak_of, large))
        carried |= {v: overflow for v in large if v in node.outputs or peak_of(v) > LARGEST}
    return found
