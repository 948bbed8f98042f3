"""Computing the sample that an engine carries, to check itself with wherever it is loaded."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.errors import UsageError, summary
from labkit.export.onnx_runtime import run_onnx
from labkit.graph.analysis import declared_shapes
from labkit.graph.model_file import as_file
from labkit.graph.plugin_node import uses_plugin, without_plugin
from labkit.numerics import to_numpy
from labkit.records.sample import Sample, pack, sample_inputs
from labkit.shapes import require_names


def make_sample(onnx: Path, model: ir.Model, inputs: Mapping[str, Any]) -> Sample:
    require_names(inputs, declared_shapes(model.graph))
    sample: Sample = {"inputs": {n: pack(to_numpy(v), extremes=True) for n, v in inputs.items()}}
    try:
        with as_file(without_plugin(model)) if uses_plugin(model) else nullcontext(onnx) as path:
            outputs = run_onnx(path, sample_inputs(sample))
    except Exception as error:
        raise UsageError(f"ONNX Runtime cannot run the sample: {summary(error)}") from error
    for name, output in outputs.items():
        if not np.isfinite(output).all():
            raise UsageError(f"on this sample {name!r} has NaN or inf, so it could prove nothing")
    return sample | {"outputs": {n: pack(v, extremes=False) for n, v in outputs.items()}}
