"""Running a graph on ONNX Runtime a few nodes at a time, to see every value inside it.

Marking them all as outputs of one session would hold every activation in memory at once.
"""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from labkit.graph.onnx_runtime import open_as_written

# How much one step may produce, going by the largest array of the step before.
STEP_BYTES = 256 << 20
FIRST_STEP, LONGEST_STEP = 4, 128
# Up to this size, whole numbers may be a shape or a list of axes, so their values are kept.
FEW = 64
_PLACES = np.random.default_rng(0).random(256)
_LACKS = re.compile("NOT_IMPLEMENTED|not supported|under development|is_onesided and inverse")
_MOST_EVALUATED = 1 << 18
# ONNX numbers these first. Complex numbers, bf16 and the narrower types come after them.
_NUMPY_TYPES = range(TensorProto.FLOAT, TensorProto.UINT64 + 1)


@dataclass(frozen=True)
class Activation:
    """One tensor as it was on the given inputs. `peak` is its largest finite magnitude."""

    dtype: np.dtype
    shape: tuple[int, ...]
    peak: float = 0.0
    has_nan: bool = False
    values: np.ndarray | None = None
    sample: np.ndarray | None = None
    """Its floats at `sample_places`."""

    @classmethod
    def of(cls, array: np.ndarray) -> "Activation":
        if array.dtype.kind != "f" or not array.size:
            few = array.dtype.kind in "bi" and array.size <= FEW
            return cls(array.dtype, array.shape, values=array if few else None)
        has_nan, sample = bool(np.isnan(array.max())), array.flat[sample_places(array.size)]
        return cls(array.dtype, array.shape, finite_peak(array), has_nan, sample=sample)


@dataclass(frozen=True)
class Activations:
    outputs: dict[str, Any]
    seen: dict[str, Activation]
    """The inputs, and the values of the main graph."""


def sample_places(size: int) -> np.ndarray:
    return (_PLACES * size).astype(np.int64)


def finite_peak(array: np.ndarray) -> float:
    """The largest magnitude short of inf, which fp16 holds as well as fp32 does."""
    peak = max(-float(array.min(initial=0)), float(array.max(initial=0)))
    if np.isfinite(peak):
        return peak
    return float(np.abs(array).max(where=np.isfinite(array), initial=0))


def trace_activations(path: Path, inputs: Mapping[str, np.ndarray]) -> Activations:
    """Run a flattened graph exactly as written. Its folder must be a scratch one."""
    model = onnx.load(path, load_external_data=False)
    graph, opsets = model.graph, model.opset_import
    # ONNX Runtime refuses a version newer than it knows, whatever the file holds.
    version = max(4, min(model.ir_version, 10))
    nodes, results = list(graph.node), [value.name for value in graph.output]
    weights = {tensor.name: tensor for tensor in graph.initializer}
    reads = [list(dict.fromkeys(_reads(node))) for node in nodes]
    last_read = {name: index for index, names in enumerate(reads) for name in names}
    last_read |= dict.fromkeys(results, len(nodes))
    # A step cannot end while one of these is still to be read: NumPy could not carry it over.
    stuck = {v.name for v in graph.value_info if v.type.tensor_type.elem_type not in _NUMPY_TYPES}

    live = dict(inputs)
    seen = {name: Activation.of(array) for name, array in live.items()}
    start, length = 0, FIRST_STEP
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".onnx") as file:
        while start < len(nodes):
            end, reach = start, start + length
            while end < min(reach, len(nodes)):
                waits = (last_read.get(name, 0) + 1 for name in nodes[end].output if name in stuck)
                end, reach = end + 1, max([reach, *waits])
            made = [name for node in nodes[start:end] for name in node.output if name]
            needed = dict.fromkeys(name for names in reads[start:end] for name in names)
            feed = {name: live[name] for name in needed if name in live}
            wanted = [name for name in made if name not in stuck]
            constants = [weights[name] for name in needed if name in weights and name not in feed]
            given = [_declared(name, array) for name, array in feed.items()]
            marked = [helper.make_empty_tensor_value_info(name) for name in wanted]
            step = helper.make_graph(nodes[start:end], "step", given, marked, constants)
            onnx.save(helper.make_model(step, opset_imports=opsets, ir_version=version), file.name)
            try:
                found = _run(file.name, feed) if wanted else {}
            except Exception as error:
                # A step knows fewer shapes than the whole graph, so ONNX's inference may refuse a
                # valid node. At the start of a step, what the node reads is declared.
                if length == 1 or "ShapeInferenceError" not in str(error):
                    raise
                length = 1
                continue

            arrays = {name: a for name, a in found.items() if isinstance(a, np.ndarray)}
            seen |= {name: Activation.of(array) for name, array in arrays.items()}
            live = {name: a for name, a in (live | found).items() if last_read.get(name, 0) >= end}
            largest = max((array.nbytes for array in arrays.values()), default=0)
            start, length = end, max(1, min(STEP_BYTES // (largest + 1), 2 * length, LONGEST_STEP))
    for name in weights.keys() & results - live.keys():
        live[name] = onnx.numpy_helper.to_array(weights[name], str(path.parent))
    return Activations({name: live[name] for name in results}, seen)


def _run(step: str, feed: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """ONNX's own evaluator stands in for a node that ONNX Runtime lacks, if that is small."""
    try:
        return open_as_written(step)(feed)
    except Exception as error:
        if _LACKS.search(str(error)) and sum(map(np.size, feed.values())) <= _MOST_EVALUATED:
            with suppress(Exception):
                from onnx.reference import ReferenceEvaluator

                evaluator = ReferenceEvaluator(onnx.load(step))
                arrays = map(np.asarray, evaluator.run(None, dict(feed)))
                return dict(zip(evaluator.output_names, arrays, strict=True))
        raise


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and every name that its subgraphs use."""
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield from (value.name for value in attribute.g.output)
            for inner in attribute.g.node:
                yield from _reads(inner)


def _declared(name: str, value: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    if isinstance(value, list):  # A sequence whose type the graph does not state.
        dtype = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, dtype, None)
    # Without the length of a list of sizes, ONNX infers that it is empty and refuses the node.
    # Any other shape is left out, since a branch that is not taken may not fit it.
    shape = value.shape if value.dtype.kind == "i" and value.ndim == 1 else None
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
