"""Failures to parse, build or run that no rule for an operator explains."""

from functools import partial

import onnx
import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.rules.rule import OUTSIDE_TENSORRT, Failure, Rule


@Rule(
    code="unknown-operator",
    meaning="An operator from outside ONNX, for which TensorRT has no plugin.",
    fix=f"Write it with other operators, or supply a plugin. {OUTSIDE_TENSORRT}",
)
def unknown_operator(node: ir.Node) -> str | None:
    if is_standard(node) and onnx.defs.has(node.op_type):
        return None
    return f"{node.op_type} of the domain {node.domain!r} is not an ONNX operator."


DATA_DEPENDENT_SHAPE = Rule(
    code="data-dependent-shape",
    meaning="""A size that depends on the data, as after NonZero, Unique, Compress or
    NonMaxSuppression, on a TensorRT that does not build that. TensorRT-RTX is one. The check leaves
    the nodes of such sizes to torch, and builds the rest.""",
    stage="data-sized",
    message="The size of this {node.op_type}'s result depends on the data, "
    "and TensorRT refuses it.",
    fix="For a single engine, keep sizes fixed: use torch.where or a topk with a mask "
    "in place of nonzero, unique and boolean indexing, or do this step after the model.",
)


def _failed(stage: str, beginning: str, found: Failure) -> str | None:
    if found.stage != stage:
        return None
    at = f" at {found.at}" if found.at else ""
    return found.sentence(beginning.format(place=found.place, at=at))


PARSER_REFUSED = Rule(
    code="parser-refused",
    meaning="""The parser refuses a node for a reason that no other rule knows. A node that fails
    only in 16 bits is repaired by keeping it in fp32.""",
    stage="failure",
    message=partial(_failed, "parser", "TensorRT's parser refuses {place}"),
    fix=f"Write the step in another way, or try a newer TensorRT. {OUTSIDE_TENSORRT}",
)


BUILD_FAILED = Rule(
    code="build-failed",
    meaning="""The graph parses, and then does not build. A node that fails only in 16 bits is
    repaired by keeping it in fp32.""",
    stage="failure",
    message=partial(_failed, "builder", "TensorRT cannot build {place}"),
    fix=f"Write the step in another way, or try other shapes or types. {OUTSIDE_TENSORRT}",
)


TENSORRT_CRASHED = Rule(
    code="tensorrt-crashed",
    meaning="""TensorRT aborted, was killed or hung. The node is found by bisecting, and
    for a hang the line, by building short pieces. A node that fails only in 16 bits is repaired
    by keeping it in fp32.""",
    stage="failure",
    message=partial(_failed, "crash", "TensorRT crashed on {place}"),
    fix="Write the step in another way, or try another TensorRT release. If the process was "
    "killed, it may have run out of memory.",
)


ENGINE_FAILED = Rule(
    code="engine-failed",
    meaning="""The engine builds, and then does not load or run on the GPU. The node is the first
    with which it fails, and the check tries the cures of `engine-mismatch` there.""",
    stage="failure",
    message=partial(_failed, "run", "The engine builds, and does not run{at}"),
    fix="Try smaller shapes if memory ran out, or another TensorRT release.",
)


GPU_UNUSABLE = Rule(
    code="gpu-unusable",
    meaning="The machine has a GPU on which torch or TensorRT cannot run, so nothing is verified.",
    stage="failure",
    message=lambda found: f"{found.message}." if found.stage == "gpu" else None,
    fix="labkit run 01 says how to mend the installation. To check without the GPU, set "
    "CUDA_VISIBLE_DEVICES to nothing.",
)


_SUBJECTS = {
    "torch": "The torch model does not run at {at}",
    "export": "The torch model runs at {at}, and its export fails in {place}",
    "graph": "At {at}, which is in the range, the model fails in {place}",
    "profile": "TensorRT finds that the sizes do not fit {place} at {at}",
}


@Rule(
    code="fails-in-range",
    meaning="""The model does not run at an end of the range in `--shapes`, or at a round size
    inside it. TensorRT builds such an engine, with a warning at most. It fails when it is given
    that size.""",
    stage="failure",
    fix="Narrow --shapes to what the model takes, or take the size from the input: write "
    "x.shape[0] or -1 in place of a number, and export with that axis dynamic.",
)
def fails_in_range(found: Failure) -> str | None:
    beginning = _SUBJECTS[found.subject].format(at=found.at, place=found.place)
    return found.sentence(beginning) if found.stage == "size" else None
