"""Stand-ins, on torch tensors, for ONNX nodes that TensorRT refuses."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch.nn import functional

from labkit.export.onnx_runtime import open_on_gpu
from labkit.graph.analysis import constant, is_standard, reads
from labkit.graph.grid_sample import FLOATS, Sampling
from labkit.graph.model_file import as_file
from labkit.graph.precision.widen import in_fp32
from labkit.kernel.compile import KERNEL_FILE, already_built
from labkit.kernel.on_torch import grid_sample_5d
from labkit.numerics import to_numpy

TorchOp = Callable[..., Any]
"""Takes a node's inputs, then its attributes by name; gives a tensor or a tuple of them."""

_TORCH_MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}


class KernelOp(partial):
    """A stand-in that runs labkit's kernel, and not one of torch's."""


class OnnxRuntimeOp:
    """Any node, for which torch has nothing. It waits for its inputs, so no graph can hold it."""

    def __init__(self, node: ir.Node, model: ir.Model) -> None:
        self.reads = list(dict.fromkeys(reads(node)))
        self._outputs, self._sessions = node.outputs, dict[torch.device, Any]()
        graph = ir.convenience.extract(model.graph, self.reads, node.outputs)
        for value in list(graph.initializers.values()):  # They are given, as all else is.
            value.const_value = None
            del graph.initializers[value.name or ""]
        for value in (*graph.inputs, *graph.outputs):  # They may depend on the data.
            value.shape = None
        self._model = in_fp32(ir.Model(graph, ir_version=model.ir_version))

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        if (device := tensors[0].device) not in self._sessions:
            with as_file(self._model) as file:
                self._sessions[device] = open_on_gpu(file, device.index)
        arrays = [to_numpy(x.float() if x.dtype == torch.float16 else x) for x in tensors]
        feeds = dict(zip((value.name for value in self.reads), arrays, strict=True))
        results = zip(self._outputs, self._sessions[device].run(None, feeds), strict=True)
        return [
            torch.tensor(
                array, dtype=to_torch_dtype(value.dtype) if value.dtype else None, device=device
            )
            for value, array in results
        ]


def torch_op(node: ir.Node, fallbacks: Mapping[str, TorchOp], *, kernel: bool) -> TorchOp | None:
    """A function of the node's inputs alone, or None if torch has nothing for it.

    With `kernel`, a 5D GridSample goes to labkit's own kernel if that has been built here.
    """
    if node.op_type in fallbacks:
        return partial(fallbacks[node.op_type], **{n: a.value for n, a in node.attributes.items()})
    if is_standard(node, "GridSample"):
        how, volume = Sampling.of(node), node.inputs[0]
        rank = len(volume.shape) if volume and volume.shape else None
        volumetric = rank == 5 and how.mode != "cubic"
        suits_kernel = volumetric and all(v and v.dtype in FLOATS for v in node.inputs)
        if kernel and suits_kernel and (library := already_built(KERNEL_FILE)):
            settings = {"padding_mode": how.padding, "align_corners": how.align_corners}
            return KernelOp(grid_sample_5d, mode=how.mode, library=library, **settings)
        if rank == 4 or volumetric:
            return partial(_grid_sample, how)
    # A k that is computed on the GPU could only be read by waiting for it.
    if is_standard(node, "TopK") and (k := node.inputs[-1]) and (fixed := constant(k)) is not None:
        axis, largest = node.attributes.get_int("axis", -1), node.attributes.get_int("largest", 1)
        count = int(fixed.numpy().item())
        return lambda x, _: torch.topk(x, count, axis, bool(largest))
    return None


def _grid_sample(how: Sampling, source: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    common = torch.promote_types(source.dtype, grid.dtype)  # Never round the grid to the source.
    sampled = functional.grid_sample(
        source.to(common), grid.to(common), _TORCH_MODES[how.mode], how.padding, how.align_corners
    )
    return sampled.to(source.dtype)
