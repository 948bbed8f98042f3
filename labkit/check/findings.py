"""What a check can find. The codes are stable, and docs/findings.md explains each."""

import re
from dataclasses import dataclass

import onnx_ir as ir

_IN_TORCH = "labkit.build_hybrid can leave the node to torch."
_KEEP = "Keep the nodes that it passes through in fp32 (kept_fp32 in check.json), or use bf16."
FIXES = {
    "grid-sample-misread": "Export at opset 19 or lower, or build with labkit.build_engine, "
    "which sets the layer right.",
    "grid-sample-5d": "Rewrite it as gathers with labkit.rewrite_grid_sample_5d, or use labkit's "
    "plugin, or a TensorRT that has it (11.2, or TensorRT-RTX 1.6).",
    "uint8-inside": "Cast a uint8 input to float before anything else, and cast to uint8 last.",
    "resize-antialias": "Resize before the engine, or export with antialias=False and measure the "
    "accuracy again: that is another filter, with other results.",
    "batchnorm-training": "Call model.eval() before the export. Clearing the flag in the file is "
    "no repair, as the running statistics give other results.",
    "topk-too-large": f"Ask for 3840 values or fewer. {_IN_TORCH}",
    "if-rank-mismatch": "Give both branches one rank. torch writes such an If for squeeze(dim) on "
    "a dynamic axis: index or reshape in its place, or fix that axis with --shapes.",
    "data-dependent-shape": "Keep sizes fixed: use torch.where or a topk with a mask in place of "
    "nonzero, unique and boolean indexing, or do this step after the engine.",
    "scatter-reduction": f"Write the sum as a product with a one-hot matrix. {_IN_TORCH}",
    "unknown-operator": f"Write it with other operators, or supply a plugin. {_IN_TORCH}",
    "parser-refused": f"Write the step in another way, or try a newer TensorRT. {_IN_TORCH}",
    "build-failed": f"Write the step in another way, or try other shapes or types. {_IN_TORCH}",
    "tensorrt-crashed": "Write the step in another way, or try another TensorRT release. If the "
    "process was killed, it may have run out of memory.",
    "misread": "Write in the model what TensorRT understood, if that will do, or write the step "
    "in another way. Otherwise the engine differs from the file.",
    "fp16-constant-overflow": f"{_KEEP} For a mask, -1e4 in the model's source does as well.",
    "fp16-overflow": _KEEP,
    "coordinates-rounded": "Keep the coordinates and the arithmetic that makes them in fp32. "
    "labkit.build_engine does; a builder flag or another converter may not.",
    "precision-loss": "Keep this node and those that feed it in fp32, or use a wider precision.",
    "infinite-constant": "Export again from the fp32 model, and check that file with --precision "
    "fp16. The constant's true value is lost from this one.",
    "non-finite-output": "Look at this node's inputs, and at the model's: an engine cannot be "
    "checked against NaN.",
    "export-mismatch": "Look for Python control flow, state or random numbers in forward, which "
    "an export freezes.",
    "engine-mismatch": "Try another precision, keep the node in fp32, or write the step in "
    "another way. Do not ship this engine.",
    "engine-failed": "Try smaller shapes if memory ran out, or another TensorRT release.",
}
# The dynamo exporter writes a Python traceback, and the older one "file(line): function".
_FRAME = re.compile(r'File "(.+?)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_OLD_FRAME = re.compile(r"^(.+?\.py)\((\d+)\): ()", re.MULTILINE)
_NOT_THE_MODEL = re.compile(r"[/\\](torch|labkit[/\\]check)[/\\]|labkit[/\\]export\.py$")


@dataclass(frozen=True)
class Finding:
    """`node` is None where the fault is the whole model's. `source` is the line of torch code."""

    code: str
    node: str | None
    message: str
    fix: str
    source: str | None = None
    repaired: bool = False


def finding(code: str, node: ir.Node | None, message: str) -> Finding:
    name, source = (node.name, source_line(node)) if node is not None else (None, None)
    return Finding(code, name, message, FIXES[code], source)


def source_line(node: ir.Node) -> str | None:
    """The innermost frame that is the model's own, if the exporter recorded any."""
    frames = _FRAME.findall(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))[::-1]
    frames = frames or _OLD_FRAME.findall(node.doc_string or "")
    own = [frame for frame in frames if not _NOT_THE_MODEL.search(frame[0])]
    for file, line, code in own or frames:
        file = "notebook cell" if "ipykernel_" in file else re.split("-packages.", file)[-1]
        place = f"{file}:{line}"
        return f"{place}: {code.strip()}" if code.strip() else place
    return None
