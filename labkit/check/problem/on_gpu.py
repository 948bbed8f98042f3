"""In the worker: a large graph in torch on the GPU. On a CPU, each run takes seconds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from labkit.base.comparing import to_numpy
from labkit.check.problem.workdir import Feeds
from labkit.engine.runtime.runner import cuda_device
from labkit.engine.runtime.torch_graph import TorchGraph
from labkit.errors import RunError
from labkit.graph.activation_ranges import FEW, Activation, Activations, sample_places
from labkit.graph.model_file import load_model, written_hash

_traced: dict[str, TorchGraph] = {}
_kept: list[TorchGraph] = []


@contextmanager
def _leaving_cuda_sound() -> Iterator[None]:
    """CUDA does not recover from a bad index, so after one the next call needs a new process."""
    try:
        yield
    finally:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def _open(path: Path) -> TorchGraph:
    graph = TorchGraph(load_model(path), cuda_device("cuda"), stand_in=lambda _: None)
    if graph.is_opaque:
        raise RunError("torch cannot show the values inside this graph")
    return graph


@_leaving_cuda_sound()
def trace_activations(path: Path, inputs: Feeds) -> Activations:
    if (key := written_hash(path)) not in _traced:
        _traced.clear()
        _traced[key] = _open(path)
    graph, outputs, seen = _traced[key], {}, {}
    for name, tensor in graph.values(inputs):
        seen[name] = activation_of(tensor)
        if name in graph.outputs:
            outputs[name] = to_numpy(tensor)
    return Activations({name: outputs[name] for name in graph.outputs}, seen)


def activation_of(tensor: torch.Tensor) -> Activation:
    if tensor.numel() <= FEW:
        return Activation.of(to_numpy(tensor))
    dtype, shape = to_numpy(tensor.new_empty(0)).dtype, tuple(tensor.shape)
    if not tensor.is_floating_point():
        return Activation(dtype, shape)
    floats, places = tensor.float(), torch.from_numpy(sample_places(tensor.numel()))
    sizes, sample = floats.abs(), to_numpy(floats.take(places.to(tensor.device)))
    if np.isfinite(peak := sizes.max().item()):
        return Activation(dtype, shape, peak, sample=sample)
    finite = sizes.nan_to_num(0, 0).max().item()
    return Activation(dtype, shape, finite, bool(np.isnan(peak)), sample=sample)


def keep_open(path: Path) -> None:
    _kept.clear()
    _kept.append(_open(path))


@_leaving_cuda_sound()
def run_kept(inputs: Feeds) -> Feeds:
    return {name: to_numpy(tensor) for name, tensor in _kept[0].run(inputs).items()}
