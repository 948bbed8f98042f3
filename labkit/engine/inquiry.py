"""All that TensorRT has to say about one file, as plain data that can leave a process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from labkit.base.files import sha256
from labkit.base.machine.gpu import OUT_OF_MEMORY, gpu_from_driver
from labkit.base.shapes import Profile, ProfileSpec
from labkit.engine.backend import Log, backend
from labkit.engine.build import build_plan
from labkit.engine.network import CHECKS, Network, misread_layers, misread_types
from labkit.engine.options import BuildOptions
from labkit.engine.plugin import PLUGIN, require_plugins
from labkit.engine.store import write_engine
from labkit.errors import BuildError, LabkitError, ParseError, RunError, UnavailableError
from labkit.graph.analysis import NO_TF32, marked
from labkit.graph.grid_sample import is_plugin
from labkit.graph.model_file import load_model
from labkit.graph.rules.rule import Failure, Misreading


@dataclass(frozen=True)
class Answer:
    refusals: list[Failure] = field(default_factory=list)
    misreadings: list[Misreading] = field(default_factory=list)
    profile: Profile = field(default_factory=dict)
    """As it was built: with the values of the inputs that hold sizes."""
    unbuilt: str | None = None
    """Why there is no plan, although nothing was refused."""
    warnings: list[str] = field(default_factory=list)
    hung: bool = False
    draft: bool = False
    """Whether the plan was built in haste, and is too slow to ship."""


def ask(onnx: Path, profile: Profile, values: Profile, plan: Path | None, draft: bool) -> Answer:
    """Parse a flattened graph, and with a `plan` build it there, uncorrected, as any builder would.

    `values` bound those of the small inputs, in case the parser takes one of them for sizes.
    A `draft` only answers whether it builds, so a release that times its kernels skips that.
    """
    model, log = load_model(onnx), Log()
    plugin_nodes = list(filter(is_plugin, model.graph.all_nodes()))
    try:  # Parsing without the plugin may abort the process.
        require_plugins([PLUGIN] if plugin_nodes else [], "the graph")
    except LabkitError as error:
        return Answer([Failure("parser", node.name, str(error)) for node in plugin_nodes])
    try:
        network = Network(onnx)
    except ParseError as error:
        return Answer([Failure("parser", each.node, str(each)) for each in error.refusals])
    misreadings = [found for found, _ in misread_layers(network, model, CHECKS)]
    misreadings += misread_types(network, model)
    ranges = {
        t.name: profile[t.name] for t in network.inputs() if t.name in profile and -1 in t.shape
    }
    for name in (tensor.name for tensor in network.inputs() if tensor.is_shape_tensor):
        if name not in values:
            raise UnavailableError(f"{name!r} holds sizes, and their values are not known")
        ranges[name] = values[name]
    draft = draft and backend().cache_kind == "timing"
    if plan is not None:
        try:
            _build(onnx, model, [ranges] if ranges else [], plan, network=network, draft=draft)
        except BuildError as error:
            if "Cuda Runtime" in str(error) and gpu_from_driver() is None:  # As with INT8.
                return Answer([], misreadings, ranges, "TensorRT needs a GPU to build this graph")
            if OUT_OF_MEMORY in str(error):
                raise RunError(str(error)) from error
            return Answer([Failure("builder", error.node, str(error))], misreadings)
    return Answer([], misreadings, ranges, warnings=log.warnings(), draft=draft)


def build_static(onnx: Path, shapes: Sequence[ProfileSpec], plan: Path) -> None:
    """One engine with a profile for each of these shapes, of a graph that is known to build."""
    _build(onnx, load_model(onnx), shapes, plan)


def _build(
    onnx: Path, model: ir.Model, profiles: Sequence[ProfileSpec], plan: Path, **how: Any
) -> None:
    options = BuildOptions(tf32=not marked(model.graph, NO_TF32), profiles=profiles, guard=False)
    write_engine(plan, *build_plan(onnx, model, sha256(onnx), options, **how))
