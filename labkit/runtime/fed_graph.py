"""A CUDA graph that begins by copying its inputs, from wherever they are at each replay.

Queued apart, the copy keeps the GPU waiting for the host twice as long as it does in the graph.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from labkit.errors import RunError
from labkit.runtime.cuda_graph import EDITABLE, CudaGraph

if EDITABLE:
    from cuda.bindings import runtime as cuda


class FedGraph:
    """`buffers` are the tensors that `graph` reads."""

    def __init__(self, graph: CudaGraph, buffers: Sequence[torch.Tensor]) -> None:
        self._graph, self._kind = graph, cuda.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        whole = _made(cuda.cudaGraphCreate(0))
        weakref.finalize(self, cuda.cudaGraphDestroy, whole).atexit = False
        self._copies = []
        for index, buffer in enumerate(buffers):
            if size := buffer.nbytes:
                to = buffer.data_ptr()
                node = _made(
                    cuda.cudaGraphAddMemcpyNode1D(whole, None, 0, to, to, size, self._kind)
                )
                self._copies.append((index, node, to, size))
        self._sources = [0] * len(buffers)
        nodes = [copy[1] for copy in self._copies]
        _made(cuda.cudaGraphAddChildGraphNode(whole, nodes, len(nodes), graph.handle))
        self._ready = _made(cuda.cudaGraphInstantiate(whole, 0))
        weakref.finalize(self, cuda.cudaGraphExecDestroy, self._ready).atexit = False

    def replay(self, sources: Sequence[torch.Tensor], stream: int) -> bool:
        """`sources` are dense and like the buffers. False if CUDA will not read their memory so."""
        for index, node, to, size in self._copies:
            # A changed graph is slower to launch, and a loop's input often lies where it last did.
            if (source := sources[index].data_ptr()) != self._sources[index]:
                point = cuda.cudaGraphExecMemcpyNodeSetParams1D
                if point(self._ready, node, to, source, size, self._kind)[0]:
                    return False
                self._sources[index] = source
        _made(cuda.cudaGraphLaunch(self._ready, stream))
        return True


def _made(result: Sequence[Any]) -> Any:
    if result[0]:
        raise RunError(f"a CUDA graph could not be made or launched: {result[0].name}")
    return result[-1]
