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
from labkit.graph.grid_sample import Sampling, grid_sample_nodes
from labkit.graph.model_file import load_model, save_model

_SAMPLE_MODES = {"zeros": "FILL", "border": "CLAMP", "reflection": "REFLECT"}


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
