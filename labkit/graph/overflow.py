"""Which nodes of an fp32 graph would overflow in fp16, on given inputs."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labkit.files import StrPath
from labkit.graph.analysis import flatten
from labkit.graph.half import FP32, LARGEST, finite_peak
from labkit.graph.model_file import load_model, save_model
from labkit.numerics import to_numpy
from labkit.onnx_runtime import run_onnx


def find_fp16_overflows(onnx: StrPath, inputs: Mapping[str, Any]) -> dict[str, float]:
    """The nodes that make or read a value past 65504, with the largest such value.

    The result can be passed as `keep_fp32`. It speaks for these inputs only, and does not look
    inside If and Loop bodies. Every activation is held in memory at once.
    """
    model = load_model(onnx)
    flatten(model)
    graph = model.graph
    watched = [v for node in graph for v in node.outputs if v.dtype == FP32]
    graph.outputs.extend(value for value in watched if not value.is_graph_output())
    with tempfile.TemporaryDirectory(prefix="labkit-ranges-") as scratch:
        arrays = run_onnx(save_model(model, Path(scratch) / "model.onnx"), inputs)
    arrays |= {name: to_numpy(value) for name, value in inputs.items()}

    found: dict[str, float] = {}
    for value in (*graph.inputs, *watched):
        if value.dtype != FP32 or value.name not in arrays:
            continue
        peak = finite_peak(arrays[value.name])
        if peak > LARGEST:
            for node in filter(None, (value.producer(), *value.consumers())):
                found[node.name or ""] = max(peak, found.get(node.name or "", 0))
    return found
