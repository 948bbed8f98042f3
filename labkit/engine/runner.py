"""Running an engine on torch tensors: by name, with no copy, on the caller's stream."""

import threading
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch

from labkit.engine.backend import backend
from labkit.engine.binding import TensorSpec, choose_profile, conform, require_names
from labkit.engine.context import Context
from labkit.engine.cuda_graph import CudaGraph, require_gpu
from labkit.engine.store import read_engine
from labkit.errors import EngineRefusedError, RunError, UsageError
from labkit.files import StrPath

Tensors = Mapping[str, torch.Tensor]

_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


class Call:
    """An engine bound to fixed tensors. Each `enqueue()` reads `inputs` and rewrites `outputs`.

    Feed it by writing into the inputs. `results()` gives copies that no later call touches.
    """

    def __init__(self, context: Context, inputs: Tensors, outputs: Tensors) -> None:
        self.inputs, self.outputs = MappingProxyType(inputs), MappingProxyType(outputs)
        self.profile = context.profile
        self.context = context
        self._tensors = [*inputs.values(), *outputs.values()]
        self._addresses = [(tensor.data_ptr, tensor.data_ptr()) for tensor in self._tensors]
        self._device = context.device.index
        self._only_gpu = torch.cuda.device_count() == 1
        self._execute = context.raw.execute_async_v3
        # The handle alone, as compiled torch code reads it; torch.cuda.current_stream() takes µs.
        self._current_stream = torch._C._cuda_getCurrentRawStream
        self._join_current_stream()

    def enqueue(self) -> None:
        """Queue one run on the current stream, and return without waiting for it."""
        for address_now, address in self._addresses:
            if address_now() != address:
                raise RunError("a bound tensor has been resized or moved. Call prepare() again.")
        stream = self._current_stream(self._device)
        if stream != self.context.stream_handle:
            self._join_current_stream()
        if self._only_gpu or torch.cuda.current_device() == self._device:
            queued = self._execute(stream)
        else:
            with torch.cuda.device(self._device):
                queued = self._execute(stream)
        if not queued:
            self.context.require(False, "execute_async_v3")

    def results(self) -> dict[str, torch.Tensor]:
        """Copies of the outputs as the last run left them."""
        self._join_current_stream()
        return {name: tensor.clone() for name, tensor in self.outputs.items()}

    def capture(self) -> CudaGraph:
        """This call as a CUDA graph, on the same `inputs` and `outputs`."""

        def work() -> Tensors:
            self.enqueue()
            return self.outputs

        with torch.cuda.device(self._device):
            return CudaGraph(work)

    def _join_current_stream(self) -> None:
        stream = self.context.move_to_current_stream()
        for tensor in self._tensors:
            if tensor.is_cuda:  # Else torch may hand the memory out again while it is in use.
                tensor.record_stream(stream)


class Runner:
    """A loaded engine. `inputs` and `outputs` say what it takes and gives."""

    def __init__(
        self,
        engine: StrPath,
        *,
        device: torch.device | str | int = "cuda",
        allow_foreign: bool = False,
    ) -> None:
        self.device = _cuda_device(device)
        with torch.cuda.device(self.device.index if torch.cuda.is_available() else -1):
            plan, self.record = read_engine(engine, allow_foreign=allow_foreign)
            require_gpu("running an engine")
            mark = backend().log.mark()
            self.raw = backend().runtime.deserialize_cuda_engine(plan)
        if self.raw is None:
            cause = backend().log.first_error(mark)
            raise EngineRefusedError(f"{backend().label} cannot load this engine: {cause}")
        self.inputs: dict[str, TensorSpec] = {}
        self.outputs: dict[str, TensorSpec] = {}
        for name in map(self.raw.get_tensor_name, range(self.raw.num_io_tensors)):
            is_input = self.raw.get_tensor_mode(name).name == "INPUT"
            (self.inputs if is_input else self.outputs)[name] = self._spec(name, is_input)
        self._shared: dict[int, Context] = {}
        self._lock = threading.Lock()

    def run(
        self, inputs: Tensors, *, convert: bool = False, profile: int | None = None
    ) -> dict[str, torch.Tensor]:
        """Queue one run into new output tensors. Like any torch operation, it does not wait."""
        if torch.cuda.is_current_stream_capturing():
            raise UsageError("run() rebinds its context, so it cannot be captured. Use prepare().")
        with self._lock, torch.cuda.device(self.device):
            bound, index = self._conform(inputs, convert, profile)
            if index not in self._shared:
                self._shared[index] = Context(self.raw, self.device, index)
            context = self._shared[index]
            outputs = context.bind(bound, self.outputs, {})
            Call(context, bound, outputs).enqueue()
        return outputs

    def prepare(
        self,
        inputs: Tensors,
        outputs: Tensors | None = None,
        *,
        convert: bool = False,
        profile: int | None = None,
    ) -> Call:
        """Check and bind once, on a context of its own. Outputs not given are allocated.

        With `convert`, a tensor that does not fit is copied once; `call.inputs` holds the copy.
        """
        if unknown := [name for name in outputs or {} if name not in self.outputs]:
            raise UsageError(f"unknown output {unknown}: the engine gives {list(self.outputs)}")
        with torch.cuda.device(self.device):
            bound, index = self._conform(inputs, convert, profile)
            context = Context(self.raw, self.device, index)
            return Call(context, bound, context.bind(bound, self.outputs, outputs or {}))

    def _conform(self, inputs: Tensors, convert: bool, profile: int | None) -> tuple[Tensors, int]:
        require_names(inputs, self.inputs)
        bound = {}
        for name, spec in self.inputs.items():
            tensor = conform(spec, inputs[name], convert=convert)
            # Sizes decide the outputs' shapes, so they must not change behind a prepared call.
            bound[name] = tensor.clone() if spec.holds_sizes else tensor
        count = self.raw.num_optimization_profiles
        return bound, choose_profile(list(self.inputs.values()), bound, count, profile)

    def _spec(self, name: str, is_input: bool) -> TensorSpec:
        engine = self.raw
        dtype, layout = engine.get_tensor_dtype(name).name, engine.get_tensor_format(name, 0).name
        if dtype not in _DTYPES or layout != "LINEAR":
            raise EngineRefusedError(f"{name!r} is {dtype} in {layout} layout, which torch lacks")
        shape = tuple(engine.get_tensor_shape(name))
        on_host = engine.get_tensor_location(name).name == "HOST"
        holds_sizes = is_input and on_host and engine.is_shape_inference_io(name)
        ranges: list[Any] = []
        if holds_sizes or (is_input and -1 in shape):
            for index in range(engine.num_optimization_profiles):
                three = (
                    engine.get_tensor_profile_values(index, name)
                    if holds_sizes
                    else engine.get_tensor_profile_shape(name, index)
                )
                ranges.append(tuple(map(tuple, three)))
        device = torch.device("cpu") if on_host else self.device
        return TensorSpec(name, _DTYPES[dtype], shape, device, tuple(ranges), holds_sizes)


def _cuda_device(asked: torch.device | str | int) -> torch.device:
    device = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
    if device.type != "cuda":
        raise UsageError(f"an engine runs on a CUDA device, not on {device}")
    if not torch.cuda.is_available():
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"there is no {device}; torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
