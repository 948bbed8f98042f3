"""All that TensorRT has to say about one file, as plain data that can leave a process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from labkit.engine.misreadings import Misreading, correct_grid_samples, other_misreadings
from labkit.engine.network import Network, ParseError
from labkit.engine.options import Shape, ShapeRange
from labkit.errors import BuildError, LabkitError, UnavailableError
from labkit.gpu import gpu_from_driver
from labkit.graph.grid_sample import grid_sample_nodes
from labkit.graph.model_file import load_model
from labkit.graph.plugin_node import is_plugin


@dataclass(frozen=True)
class Refusal:
    stage: str
    """Where it came from: "parser", "builder", or a "crash" of either."""
    node: str | None
    message: str


@dataclass(frozen=True)
class Answer:
    refusals: list[Refusal] = field(default_factory=list)
    misreadings: list[Misreading] = field(default_factory=list)
    profile: dict[str, ShapeRange] = field(default_factory=dict)
    """As it was built: with the values of the inputs that hold sizes."""
    unbuilt: str | None = None
    """Why there is no plan, although nothing was refused."""


def ask(
    onnx: Path, profile: Mapping[str, ShapeRange], values: Mapping[str, Shape], plan: Path | None
) -> Answer:
    """Parse the file, and with a `plan` build it there, uncorrected, as any builder would.

    `values` are those of the small inputs, in case the parser takes one of them for sizes.
    """
    model = load_model(onnx)
    if refusals := list(_plugin_refusals(model)):
        return Answer(refusals)
    try:
        network = Network(onnx)
    except ParseError as error:
        return Answer([Refusal("parser", each.node, str(each)) for each in error.refusals])
    misreadings = other_misreadings(network, model)
    misreadings += correct_grid_samples(network, grid_sample_nodes(model))
    inputs = [network.definition.get_input(i) for i in range(network.definition.num_inputs)]
    ranges = {t.name: profile[t.name] for t in inputs if t.name in profile and -1 in t.shape}
    for name in (tensor.name for tensor in inputs if tensor.is_shape_tensor):
        if name not in values:
            raise UnavailableError(f"{name!r} holds sizes, and their values are not known")
        ranges[name] = (values[name],) * 3
    del inputs, network, model  # The build reads the weights again.
    if plan is not None:
        from labkit.engine.build import (
            build_engine,  # It loads torch, which parsing can do without.
        )

        try:
            profiles = [ranges] if ranges else []
            build_engine(onnx, plan, profiles=profiles, guard=False, cache=False, progress=False)
        except BuildError as error:
            if "Cuda Runtime" in str(error) and gpu_from_driver() is None:  # As with INT8.
                return Answer([], misreadings, ranges, "TensorRT needs a GPU to build this graph")
            return Answer([Refusal("builder", error.node, str(error))], misreadings)
    return Answer([], misreadings, ranges)


def _plugin_refusals(model: ir.Model) -> Iterator[Refusal]:
    """Load labkit's plugin if the graph has it. Parsing without it may abort the process."""
    if nodes := list(filter(is_plugin, model.graph.all_nodes())):
        from labkit.engine.plugin import PLUGIN, require_plugins

        try:
            require_plugins([PLUGIN], "the graph")
        except LabkitError as error:
            yield from (Refusal("parser", node.name, str(error)) for node in nodes)
