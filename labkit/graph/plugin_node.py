"""5D GridSample as a node that TensorRT's parser hands to labkit's plugin."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.files import StrPath
from labkit.graph.expressions import Term, Writer
from labkit.graph.grid_sample import Sampling, volumetric_nodes
from labkit.graph.model_file import all_nodes, load_model, save_model

NAME, VERSION, NAMESPACE = "GridSample5D", "1", "labkit"


def rewrite_to_plugin(source: StrPath, destination: StrPath) -> list[str]:
    """Write a copy of `source` with the plugin for each 5D GridSample, and return their names."""
    model = load_model(source)
    nodes = volumetric_nodes(model)
    for node in nodes:
        how, grid = Sampling.of(node), node.inputs[1]
        assert node.graph is not None and grid is not None and grid.dtype is not None
        writer = Writer(node.name or "")  # The plugin takes its grid in fp32 alone.
        node.replace_input_with(1, Term(writer, grid, grid.dtype).cast(ir.DataType.FLOAT).value)
        for cast in writer.nodes:
            node.graph.insert_before(node, cast)
        node.domain, node.op_type = NAMESPACE, NAME
        for attribute in (
            ir.AttrString("mode", how.mode),
            ir.AttrString("padding_mode", how.padding),
            ir.AttrInt64("align_corners", int(how.align_corners)),
            ir.AttrString("plugin_version", VERSION),
            ir.AttrString("plugin_namespace", NAMESPACE),
        ):
            node.attributes[attribute.name] = attribute
        model.opset_imports[NAMESPACE] = 1
    passes.NameFixPass()(model)
    save_model(model, destination, source=source)
    return [node.name or "" for node in nodes]


def is_plugin(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (NAMESPACE, NAME)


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
