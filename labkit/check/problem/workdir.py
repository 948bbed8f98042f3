"""Where variants of one model are written and run. Its weights are stored once, for all of them."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.base.files import scratch_folder
from labkit.base.machine.board import Board, describe_board_in
from labkit.base.machine.gpu import OUT_OF_MEMORY, cuda_starts, share_in_use
from labkit.base.worker import Worker
from labkit.errors import LabkitError, RunError
from labkit.graph.activation_ranges import Activations, trace_activations
from labkit.graph.model_file import weight_bytes, weights

# Shapes and axes have to stay in the graph, where shape inference can read them.
INLINE_BYTES = 1024
_ON_GPU = "labkit.check.problem.on_gpu"  # By name, so that only the worker loads torch.
_TF32_PROBE = "labkit.engine.tf32:flag_is_honoured"
_LARGE_BYTES = 4 << 20
Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], Feeds]


class Workdir:
    """A scratch folder and a worker. Both go at `close()`, or with this object."""

    def __init__(self, worker: Worker | None = None, board: Board | None = None) -> None:
        held = ExitStack()
        self.folder = held.enter_context(scratch_folder())
        self.worker = worker or Worker()
        held.callback(self.worker.stop)
        self.close = weakref.finalize(self, held.close)
        self._numbers = itertools.count()
        self.builds: dict[str, tuple[Any, Path]] = {}
        """The latest plans, each with TensorRT's answer, by a hash of the graph."""
        self._board = board
        self.has_gpu = not board.lacks("gpu") if board else cuda_starts()
        """Whether it seems so. Only the `board`, which takes seconds, is sure."""

    @cached_property
    def board(self) -> Board:
        board = self._board or describe_board_in(self.worker)
        self.require_room(board.lacks("gpu"))
        return board

    def require_room(self, failure: object) -> None:
        """A GPU that others have filled says nothing about a node, so the search has to end.

        The error is no LabkitError, which a search would take for a move that failed.
        """
        if OUT_OF_MEMORY in str(failure):
            self.worker.stop()
            if (share := self.worker.call(share_in_use)) > 1 / 2:  # It may have another GPU.
                raise MemoryError(
                    f"the GPU ran {OUT_OF_MEMORY}, and {share:.0%} of it is taken by this program "
                    "and others, which nvidia-smi lists. Free some, or choose another GPU."
                )

    @cached_property
    def honours_tf32_flag(self) -> bool:
        with suppress(LabkitError):
            return not self.board.lacks("gpu") and self.worker.call(_TF32_PROBE)
        return False

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """The worker loads its libraries during the block, which must not call it."""
        with ThreadPoolExecutor() as pool:
            if self.has_gpu:
                pool.submit(lambda: self.honours_tf32_flag)
            yield

    def new_path(self, suffix: str) -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    def new_folder(self) -> Path:
        (folder := self.new_path("")).mkdir()
        return folder

    def adopt(self, model: ir.Model) -> None:
        """Move the model's weights here, so that nothing reads the user's files again."""
        for node in model.graph.all_nodes():
            for name, attribute in node.attributes.items():
                if isinstance(attribute.value, ir.ExternalTensor):
                    inline = ir.tensor(attribute.value.numpy().copy())
                    node.attributes[name] = ir.AttrTensor(name, inline)
        ir.external_data.unload_from_model(
            model, self.folder, self.new_path(".data").name, size_threshold_bytes=INLINE_BYTES
        )

    @contextmanager
    def written(self, model: ir.Model) -> Iterator[Path]:
        """The model as a file, for the length of the block. Equal graphs give equal bytes."""
        path, data = self.folder / "variant.onnx", self.folder / "variant.data"
        new = {
            value: tensor
            for value, tensor in weights(model).items()
            if not isinstance(tensor, ir.ExternalTensor)
            and tensor.nbytes > INLINE_BYTES
            and tensor.dtype != ir.DataType.STRING
        }
        try:
            stored = ir.external_data.convert_tensors_to_external(
                list(new.values()), self.folder, data.name
            )
            for value, external in zip(new, stored, strict=True):
                value.const_value = external
            ir.save(model, path, format="protobuf")
            yield path
        finally:
            for value, tensor in new.items():
                value.const_value = tensor
            path.unlink(missing_ok=True)
            data.unlink(missing_ok=True)

    def run(self, model: ir.Model, feeds: Mapping[str, np.ndarray]) -> Activations:
        """Run it with those of `feeds` that it takes, in the types that it takes.

        ONNX Runtime does that on the CPU. A large graph is tried in torch on the GPU first.
        """
        taken = _as_taken(model, feeds)
        with self.written(model) as path:
            if self._is_for_gpu(model, taken):
                with suppress(RunError):
                    return self.worker.call(f"{_ON_GPU}:trace_activations", path, taken)
            return self.worker.call(trace_activations, path, taken)

    def runner(self, model: ir.Model) -> Run:
        """For the outputs alone, on many samples. It lasts until the next runner is made."""
        where = _ON_GPU if self._is_for_gpu(model, {}) else "labkit.graph.onnx_runtime"
        try:
            with self.written(model) as path:
                self.worker.call(f"{where}:keep_open", path)
        except RunError:  # ONNX Runtime lacks a node, for which `run` has a stand-in.
            return lambda feeds: self.run(model, feeds).outputs

        def run(feeds: Feeds) -> Feeds:
            try:
                return self.worker.call(f"{where}:run_kept", _as_taken(model, feeds))
            except RunError:
                if where != _ON_GPU:
                    raise
                return self.run(model, feeds).outputs

        return run

    def _is_for_gpu(self, model: ir.Model, feeds: Feeds) -> bool:
        size = weight_bytes(model) + sum(array.nbytes for array in feeds.values())
        return size > _LARGE_BYTES and self.has_gpu and not self.board.lacks("gpu")


def _as_taken(model: ir.Model, feeds: Mapping[str, np.ndarray]) -> Feeds:
    types = {v.name: v.dtype.numpy() if v.dtype else None for v in model.graph.inputs}
    return {name: np.asarray(a, types[name]) for name, a in feeds.items() if name in types}
