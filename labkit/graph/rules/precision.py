"""What a type cannot hold: overflow, rounding, and arithmetic that is coarser than was asked."""

import numpy as np
import onnx_ir as ir

from labkit.graph.analysis import PRODUCTS, constant
from labkit.graph.precision.overflow import Overflow
from labkit.graph.rules.rule import KEEP_FP32, Difference, Rule


@Rule(
    code="infinite-constant",
    meaning="""A product with an infinite constant, which is NaN at zero. Casting a mask to fp16
    makes one.""",
    stage="graph",
    on=("Mul",),
    fix="Export again from the fp32 model, and check that file with --precision fp16. The "
    "constant's true value is lost from this one.",
)
def infinite_constant(node: ir.Node) -> str | None:
    for value in filter(None, node.inputs):
        tensor = constant(value)
        if tensor and tensor.dtype.is_floating_point() and np.isinf(tensor.numpy()).any():
            return (
                f"The constant {value.name!r} is infinite, and zero times that is NaN. "
                "A large mask value becomes so when a model is cast to fp16."
            )
    return None


@Rule(
    code="fp16-overflow",
    meaning="""An activation passes 65504 on these inputs. In a graph that is already fp16, that
    counts only if it changes the result. A sum of squares stays in fp32 unasked.""",
    stage="overflow",
    repair=KEEP_FP32,
    fix="Keep the nodes that it passes through in fp32 (kept_fp32 in check.json).",
)
def fp16_overflow(found: Overflow) -> str | None:
    other_way = " bf16 has the range for them." if found.converted else ""
    return None if found.is_constant else f"On these {found.inputs}, {found.reach()}{other_way}"


FP16_CONSTANT_OVERFLOW = Rule(
    code="fp16-constant-overflow",
    meaning="""A graph that is already fp16 casts a constant past 65504, and that changes the
    result. When labkit converts a graph, it keeps such a constant in fp32, with no finding.""",
    stage="overflow",
    message=lambda found: f"The constant {found.reach()}" if found.is_constant else None,
    repair=KEEP_FP32,
    fix=f"{fp16_overflow.fix} For a mask, -1e4 in the model's source does as well.",
)


@Rule(
    code="fp64-needed",
    meaning="The result depends on fp64 arithmetic, which TensorRT does in fp32 without a word.",
    stage="fp64",
    fix="Write the step so that fp32 is enough, as by subtracting a large offset first, or do it "
    "outside the engine.",
)
def fp64_needed(found: Difference) -> str:
    return (
        f"TensorRT runs fp64 as fp32, and then the result is wrong{found.where}: {found.problem}."
    )


@Rule(
    code="coordinates-rounded",
    meaning="""Rounding the graph's positions or indices to 16 bits would put the result out of
    tolerance. labkit never rounds them, but a builder flag or another converter may.""",
    stage="rounded positions",
    repair=KEEP_FP32,
    fix="Keep the coordinates and the arithmetic that makes them in fp32. labkit.build_engine "
    "does; a builder flag or another converter may not.",
)
def coordinates_rounded(found: Difference) -> str | None:
    if found.node is None:
        return None
    return (
        f"This {found.node.op_type} reads positions. If the graph's positions are rounded to "
        f"{found.precision}, the result is wrong{found.where} ({found.problem})."
    )


@Rule(
    code="precision-loss",
    meaning="""Rounding to 16 bits alone puts the result out of tolerance. The cause may be a
    cancellation, an underflow, an overflow inside a branch, or many small errors.""",
    stage="rounded graph",
    repair=KEEP_FP32,
    fix="Keep this node and those that feed it in fp32, or use a wider precision.",
)
def precision_loss(found: Difference) -> str:
    where = f" at this {found.node.op_type}" if found.node else ""
    return f"{found.precision} error first passes the tolerance{where}{found.where}. {found.growth}"


TF32_IGNORED = Rule(
    code="tf32-ignored",
    meaning="A product in a build with `tf32=False`, on a release that uses TF32 all the same.",
    stage="guard",
    on=(*PRODUCTS, "Attention", "GRU", "LSTM", "RNN"),
    message="{node.op_type} may round to TF32.",
    fix="Accept TF32 with tf32=True, or leave the product to torch with build_hybrid.",
)
