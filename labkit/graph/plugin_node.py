"""5D GridSample as a node that TensorRT's parser hands to labkit's plugin."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.files import StrPath
from labkit.graph.grid_sample import Sampling, volumetric_nodes
from labkit.graph.model_file import all_nodes, rewrite_file
from labkit.graph.precision.casts import FP32, cast_before
from labkit.kernel.interface import PLUGIN_NAME, PLUGIN_NAMESPACE, PLUGIN_VERSION


def rewrite_to_plugin(source: StrPath, destination: StrPath) -> list[str]:
    """Write a copy of `source` with the plugin for each 5D GridSample, and return their names."""
    return rewrite_file(source, destination, _use_plugin)


def _use_plugin(model: ir.Model) -> list[str]:
    nodes = volumetric_nodes(model)
    for node in nodes:
        how, grid = Sampling.of(node), node.inputs[1]
        if grid is not None and grid.dtype != FP32:  # The plugin takes its grid in fp32 alone.
            node.replace_input_with(1, cast_before(node, grid, FP32))
        node.domain, node.op_type = PLUGIN_NAMESPACE, PLUGIN_NAME
        for attribute in (
            ir.AttrString("mode", how.mode),
            ir.AttrString("padding_mode", how.padding),
            ir.AttrInt64("align_corners", int(how.align_corners)),
            ir.AttrString("plugin_version", PLUGIN_VERSION),
            ir.AttrString("plugin_namespace", PLUGIN_NAMESPACE),
        ):
            node.attributes[attribute.name] = attribute
        model.opset_imports[PLUGIN_NAMESPACE] = 1
    passes.NameFixPass()(model)
    return [node.name or "" for node in nodes]


def is_plugin(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (PLUGIN_NAMESPACE, PLUGIN_NAME)


def uses_plugin(model: ir.Model) -> bool:
    return any(map(is_plugin, all_nodes(model)))


def without_plugin(model: ir.Model) -> ir.Model:
    """A copy with ONNX's own GridSample in the plugin's place, which other runtimes can run."""
    standard = model.clone()
    for node in filter(is_plugin, all_nodes(standard)):
        node.domain, node.op_type = "", "GridSample"
        for name in ("plugin_version", "plugin_namespace"):
            node.attributes.pop(name, None)
    return standard
