"""Holding what the parser understood against what the file says. No GPU is needed."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from labkit.engine.network import Network, node_of
from labkit.errors import BuildError
from labkit.files import StrPath
from labkit.graph.analysis import is_standard
from labkit.graph.grid_sample import Sampling, grid_sample_nodes
from labkit.graph.model_file import load_model, save_model

_SAMPLE_MODES = {"zeros": "FILL", "border": "CLAMP", "reflection": "REFLECT"}
_TYPE_NAMES = {"HALF": "FLOAT16", "BF16": "BFLOAT16", "FP8": "FLOAT8E4M3FN"}
_RESIZE_COORDINATES = {"pytorch_half_pixel": "half_pixel", "tf_half_pixel_for_nn": "half_pixel"}


@dataclass(frozen=True)
class Misreading:
    node: str
    setting: str
    written: str
    parsed: str

    def __str__(self) -> str:
        return f"node {self.node!r}: {self.setting} {self.written} was parsed as {self.parsed}"


def find_misreadings(onnx: StrPath) -> list[Misreading]:
    """The GridSample settings in this file that the installed parser gets wrong."""
    model = load_model(onnx)
    nodes = grid_sample_nodes(model)
    with tempfile.TemporaryDirectory(prefix="labkit-parse-") as scratch:
        network = Network(save_model(model, Path(scratch) / "model.onnx"))
        return correct_grid_samples(network, nodes)


def correct_grid_samples(network: Network, nodes: Sequence[ir.Node]) -> list[Misreading]:
    """Set each GridSample layer to what its node says, and return what had to be changed."""
    trt, found = network.backend.trt, []
    for name, layer, how in _layers(network, nodes):
        wanted = {
            "interpolation_mode": getattr(trt.InterpolationMode, how.mode.upper()),
            "sample_mode": getattr(trt.SampleMode, _SAMPLE_MODES[how.padding]),
            "align_corners": how.align_corners,
        }
        for setting, written in wanted.items():
            if (parsed := getattr(layer, setting)) != written:
                found.append(Misreading(name, setting, _word(written), _word(parsed)))
                setattr(layer, setting, written)
                if getattr(layer, setting) != written:
                    raise BuildError(f"{found[-1]}, and TensorRT will not have it corrected", name)
    return found


def other_misreadings(network: Network, model: ir.Model) -> list[Misreading]:
    """Resize layers that interpolate otherwise, and inputs and outputs of another type.

    `model` has to be flattened. A fault of an input or an output has no node.
    """
    trt, definition, found = network.backend.trt, network.definition, []
    resizes = {n.name: n for n in model.graph.all_nodes() if is_standard(n, "Resize")}
    for layer in network.layers() if resizes and model.opset_imports.get("", 0) > 10 else ():
        if layer.type == trt.LayerType.RESIZE and (node := resizes.get(node_of(layer))):
            layer.__class__ = trt.IResizeLayer
            how = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
            mode, corners = (
                node.attributes.get_string("mode", "nearest"),
                _RESIZE_COORDINATES.get(how, how),
            )
            for setting, written, parsed in (
                ("mode", mode, _word(layer.resize_mode)),
                ("coordinate_transformation_mode", corners, _word(layer.coordinate_transformation)),
            ):
                if written != parsed:
                    found.append(Misreading(node.name or "", setting, written, parsed))
    tensors = [definition.get_input(index) for index in range(definition.num_inputs)]
    tensors += [definition.get_output(index) for index in range(definition.num_outputs)]
    declared = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    for tensor in tensors:
        value, dtype = (
            declared.get(tensor.name),
            _TYPE_NAMES.get(tensor.dtype.name, tensor.dtype.name),
        )
        if value is not None and value.dtype is not None and value.dtype.name != dtype:
            found.append(
                Misreading("", f"the type of {tensor.name!r}", _word(value.dtype), dtype.lower())
            )
    return found


def _layers(network: Network, nodes: Sequence[ir.Node]) -> Iterator[tuple[str, Any, Sampling]]:
    if not nodes:
        return
    trt = network.backend.trt
    meant = {node.name: Sampling.of(node) for node in nodes}
    for layer in network.layers():
        if layer.type == trt.LayerType.GRID_SAMPLE:
            name = node_of(layer) or layer.name
            if name not in meant:
                raise BuildError(
                    f"cannot tell which node the layer {layer.name!r} came from, so its mode is "
                    "unchecked. guard=False builds it all the same."
                )
            layer.__class__ = trt.IGridSampleLayer  # The bindings' way to downcast a layer.
            yield name, layer, meant[name]


def _word(setting: Any) -> str:
    return str(getattr(setting, "name", setting)).lower()
