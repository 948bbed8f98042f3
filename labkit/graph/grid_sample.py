"""What a GridSample node means, under either of the spellings that ONNX has had for it."""

from dataclasses import dataclass

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.files import StrPath
from labkit.graph.analysis import flatten, is_standard
from labkit.graph.model_file import all_nodes, load_model, save_model

# Opset 20 dropped the "bi". Parsers that know only the old names take the new ones for nearest.
_MODES = {
    "linear": "linear",
    "bilinear": "linear",
    "nearest": "nearest",
    "cubic": "cubic",
    "bicubic": "cubic",
}
_PADDINGS = ("zeros", "border", "reflection")


@dataclass(frozen=True)
class Sampling:
    mode: str
    padding: str
    align_corners: bool

    @classmethod
    def of(cls, node: ir.Node) -> "Sampling":
        mode = node.attributes.get_string("mode", "linear")
        padding = node.attributes.get_string("padding_mode", "zeros")
        if mode not in _MODES or padding not in _PADDINGS:
            raise RewriteError(
                f"node {node.name!r} has mode {mode!r} and padding {padding!r}: not ONNX's"
            )
        return cls(_MODES[mode], padding, bool(node.attributes.get_int("align_corners", 0)))


def grid_sample_nodes(model: ir.Model) -> list[ir.Node]:
    """Every GridSample node. If there is any, the model is flattened so that each has a name."""
    if not any(is_standard(node, "GridSample") for node in all_nodes(model)):
        return []
    flatten(model)
    return [node for node in model.graph.all_nodes() if is_standard(node, "GridSample")]


def repair_grid_sample_modes(source: StrPath, destination: StrPath) -> list[str]:
    """Write a copy that every TensorRT parser reads rightly, and return the nodes changed.

    Linear is the default in every opset, so leaving the attribute out says it in both spellings.
    `build_engine` needs no such copy; this is for trtexec and other builders.
    """
    model = load_model(source)
    repaired = []
    for node in grid_sample_nodes(model):
        mode = node.attributes.get_string("mode")
        if mode == "cubic":
            raise RewriteError(
                f"node {node.name!r} is cubic, which opset 20 can only spell in the way that older "
                "parsers misread. Export at opset 19, or build it with build_engine."
            )
        if mode == "linear":
            del node.attributes["mode"]
            repaired.append(node.name or "")
    save_model(model, destination, source=source)
    return repaired
