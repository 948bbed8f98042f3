"""Building engines for all of a graph that TensorRT takes, with stand-ins for the rest."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.base.files import StrPath
from labkit.base.shapes import ProfileSpec, ShapeRange, require_profiles
from labkit.engine.build import build_engine, coarsest_precision
from labkit.engine.kernel.on_torch import grid_sample_5d
from labkit.engine.options import BuildOptions
from labkit.engine.repaired import converted
from labkit.engine.runtime.torch_graph import function_for, on_kernel
from labkit.engine.store import Engine
from labkit.errors import BuildError, PrecisionError, RewriteError
from labkit.graph.analysis import (
    ONNX_RUNTIME_DOMAIN,
    declared_shapes,
    flatten,
    is_standard,
    remove_dead_nodes,
    require_nodes,
)
from labkit.graph.model_file import as_file, load_model
from labkit.graph.partition import alternate, top_level_owners
from labkit.graph.shapes import Shapes, narrow_shapes, shapes_given, sized_by_data

TorchOp = Callable[..., Any]
"""Takes a node's inputs, then its attributes by name; gives a tensor or a tuple of them."""

_Corners = list[Shapes]  # Every value's shape at a profile's min, opt and max.


@dataclass(frozen=True)
class TorchPart:
    """Without a `function`, ONNX Runtime runs the node, and no CUDA graph can hold the hybrid."""

    node: ir.Node
    function: TorchOp | None
    reason: str

    def __str__(self) -> str:
        runner = "labkit" if getattr(self.function, "func", None) is grid_sample_5d else "torch"
        return f"{runner if self.function else 'ONNX Runtime'} {self.node.op_type}"


@dataclass(frozen=True)
class Hybrid:
    """Engines and torch operations in running order. A HybridRunner runs them."""

    model: ir.Model
    parts: tuple[Engine | TorchPart, ...]
    precision: str

    @property
    def in_torch(self) -> dict[str, str]:
        """The nodes left to torch, each with the reason."""
        return {p.node.name or "": p.reason for p in self.parts if isinstance(p, TorchPart)}

    def __str__(self) -> str:
        return " -> ".join("engine" if isinstance(p, Engine) else str(p) for p in self.parts)


def build_hybrid(
    onnx: StrPath,
    *,
    precision: str = "fp32",
    tf32: bool = True,
    workspace_mib: int | None = None,
    profiles: ProfileSpec | Sequence[ProfileSpec] = (),
    keep_fp32: Collection[str] = (),
    in_torch: Collection[str] = (),
    fallbacks: Mapping[str, TorchOp] | None = None,
    kernel: bool = True,
) -> Hybrid:
    """Find the nodes that TensorRT refuses by asking it, and build engines around them.

    `in_torch` names further nodes to leave out. `fallbacks` maps an operator type to a torch
    function of the node's inputs and attributes; ONNX's common operators are built in.
    Any other node runs in ONNX Runtime. All whose sizes depend on the data are left out too.
    A 5D GridSample runs on labkit's kernel once `build_kernel` has built it, unless `kernel=False`.
    """
    options = BuildOptions(precision, tf32, workspace_mib, profiles, keep_fp32)
    if precision == "fp16-flag":
        raise PrecisionError("the FP16 flag would round the coordinates; use precision='fp16'")
    model, fallbacks = load_model(onnx), fallbacks or {}
    flatten(model)
    remove_dead_nodes(model)
    model = converted(model, options)  # Before the cut, while it shows the coordinates.
    require_nodes(model, in_torch, "in_torch")
    owners = top_level_owners(model)
    corners = _corners(model, options)
    given = {name: corners[0][1][name] for name in declared_shapes(model.graph)}
    sized = sized_by_data(model, given, {})
    narrow_shapes(model, [shapes for three in corners for shapes in three])

    left: dict[str, TorchPart] = {}

    def leave_to_torch(node: ir.Node, reason: str) -> None:
        function = on_kernel(node) if kernel else None
        function = function or function_for(node, model.opset_imports.get("", 0))
        if node.op_type in fallbacks:
            attributes = {name: each.value for name, each in node.attributes.items()}
            function = partial(fallbacks[node.op_type], **attributes)
        if function is None and not (is_standard(node) or node.domain == ONNX_RUNTIME_DOMAIN):
            raise BuildError(
                f"{reason}\nlabkit has no torch stand-in for {node.op_type} node {node.name!r}. "
                f"Pass fallbacks={{{node.op_type!r}: function}}.",
                node.name,
            )
        left[node.name or ""] = TorchPart(node, function, reason)

    for name in in_torch:
        leave_to_torch(owners[name], "in_torch names it")
    for name in sized:
        leave_to_torch(owners[name], "its size depends on the data")
    for node in model.graph:
        if not is_standard(node) and node.op_type in fallbacks:
            leave_to_torch(node, "it is not an ONNX operator")
    while True:  # Each round moves one more node to torch; finished engines come from the cache.
        try:
            parts: list[Engine | TorchPart] = []
            for outside, part in alternate(model, left, alone=True):
                if outside:
                    parts += [left[node.name] for node in part.graph if node.name in left]
                else:
                    parts.append(_engine(part, options, corners))
        except BuildError as refusal:
            if refusal.node not in owners or owners[refusal.node].name in left:
                raise
            leave_to_torch(owners[refusal.node], str(refusal))
        else:
            return Hybrid(model, tuple(parts), coarsest_precision(model, options))


def _corners(model: ir.Model, options: BuildOptions) -> list[_Corners]:
    # A part is cut at known sizes, so an input of unknown rank needs a range too.
    declared = declared_shapes(model.graph)
    unranked = [name for name, shape in declared.items() if shape is None]
    require_profiles(options.profiles, declared, unranked)
    if not unranked and not any(-1 in (shape or ()) for shape in declared.values()):
        return [[shapes_given(model, {})] * 3]
    return [
        [shapes_given(model, {name: three[i] for name, three in ranges.items()}) for i in range(3)]
        for ranges in options.profiles
    ]


def _engine(part: ir.Model, options: BuildOptions, corners: list[_Corners]) -> Engine:
    for value in (*part.graph.inputs, *part.graph.outputs):
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise RewriteError(
                f"cannot cut the graph at {value.name!r}: its type or rank is unknown. "
                "Add a value_info entry for it."
            )
    dynamic = [v.name or "" for v in part.graph.inputs if v.shape and not v.shape.is_static()]
    profiles = [{name: _range(name, three) for name in dynamic} for three in corners]
    with as_file(part) as path:
        return build_engine(
            path,
            tf32=options.tf32,
            workspace_mib=options.workspace_mib,
            profiles=profiles if dynamic else (),
        )


def _range(name: str, corners: _Corners) -> ShapeRange:
    if not all(name in shapes for shapes in corners):
        raise RewriteError(
            f"cannot cut the graph at {name!r}: its size does not follow from the inputs'"
        )
    three = [shapes[name] for shapes in corners]
    return tuple(np.min(three, axis=0)), three[1], tuple(np.max(three, axis=0))
