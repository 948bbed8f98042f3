"""A prepared call, and the execution context that it runs on."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import torch

from labkit.base.records.input_contract import InputContract
from labkit.base.shapes import require_names
from labkit.engine.backend import Log, backend
from labkit.engine.caches import RuntimeCache
from labkit.engine.runtime.binding import Tensors, TensorSpec, conform, misfit, require_apart
from labkit.engine.runtime.cuda_graph import CudaGraph
from labkit.errors import RunError, UsageError


class Context:
    """A context has scratch memory, so work on it is kept in order even across streams.

    Contexts that are given the same `scratch` share it, and must never run at the same time.
    TensorRT-RTX starts a dynamic shape on fallback kernels, and swaps them when it has compiled
    better ones. A CUDA graph would go on using the old ones, so an `eager` context waits instead.
    """

    def __init__(
        self,
        engine: Any,
        device: torch.device,
        profile: int,
        cache: RuntimeCache | None = None,
        scratch: torch.Tensor | None = None,
        eager: bool = False,
    ) -> None:
        self._log = Log()
        self.device, self.profile = device, profile
        trt, config = backend().trt, None
        strategies = trt.ExecutionContextAllocationStrategy
        strategy = strategies.STATIC if scratch is None else strategies.USER_MANAGED
        if backend().cache_kind == "runtime":
            config = cache.new_config() if cache else engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(strategy)
            when = trt.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = (
                when.EAGER if eager else when.LAZY
            )
        self.raw = engine.create_execution_context(config or strategy)
        # Set after `raw`, so that they are freed after it.
        self._config, self.cache, self.engine = config, cache, engine
        self.require(self.raw is not None, "create_execution_context")
        # Engines keep layer details for the inspector; left on, they slow every enqueue down.
        if engine.profiling_verbosity.name == "DETAILED":
            self.raw.nvtx_verbosity = backend().trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        self._stream = torch.cuda.current_stream(device)
        self.stream_handle: int | None = self._stream.cuda_stream
        # An empty tensor has no address, and TensorRT takes a null one for "not set".
        self._nowhere = torch.empty(1, device=device)
        if profile:
            try:
                done = self.raw.set_optimization_profile_async(profile, self.stream_handle)
            except RuntimeError:
                done = False
            self.require(done, f"set_optimization_profile_async({profile})")
        self.late: dict[str, Any] = {}
        """For each output whose size depends on the data, what allocates it during a run."""
        if scratch is not None:
            self.work_in(scratch)

    def work_in(self, scratch: torch.Tensor) -> None:
        self._scratch = scratch
        self.raw.set_device_memory(scratch.data_ptr(), scratch.nbytes)

    def require(self, succeeded: bool, call: str) -> None:
        if not succeeded:
            raise RunError(f"TensorRT's {call} failed: {self._log.last_error()}")

    def bind(
        self, inputs: Tensors, specs: Mapping[str, TensorSpec], given: Tensors
    ) -> dict[str, torch.Tensor]:
        """Bind the inputs, and return the outputs: those `given`, and new ones for the rest."""
        self._log = Log()
        for name, tensor in inputs.items():
            done = self.raw.set_input_shape(name, tuple(tensor.shape))
            self.require(done, f"set_input_shape({name!r})")
            self.point(name, tensor)
        try:
            unresolved = self.raw.infer_shapes()
        except RuntimeError:
            shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
            cause = self._log.first_error()
            raise UsageError(f"the shapes {shapes} do not go together: {cause}") from None
        self.require(not unresolved, f"infer_shapes for {unresolved}")

        outputs: dict[str, torch.Tensor] = {}
        for name, spec in specs.items():
            shape = tuple(self.raw.get_tensor_shape(name))
            if any(size < 0 for size in shape):
                self.late[name] = late = self.late.get(name) or _allocator()(spec)
                self.require(self.raw.set_output_allocator(name, late), "set_output_allocator")
                continue
            if name in given:
                _require_usable(spec, shape, given[name])
                require_apart(name, given[name], {**inputs, **outputs})
                outputs[name] = given[name].detach()
            else:
                outputs[name] = torch.empty(shape, dtype=spec.dtype, device=spec.device)
            self.point(name, outputs[name])
        return outputs

    def move_to_current_stream(self) -> torch.cuda.Stream:
        stream = torch.cuda.current_stream(self.device)
        # A capture may not wait on outside work, and torch synchronises before it begins.
        if not torch.cuda.is_current_stream_capturing():
            if stream != self._stream:
                stream.wait_stream(self._stream)
            self._stream, self.stream_handle = stream, stream.cuda_stream
        return stream

    def point(self, name: str, tensor: torch.Tensor) -> None:
        address = tensor.data_ptr() or self._nowhere.data_ptr()
        self.require(self.raw.set_tensor_address(name, address), f"set_tensor_address({name!r})")


@cache
def _allocator() -> Any:
    base: Any = backend().trt.IOutputAllocator

    class Allocator(base):
        def __init__(self, spec: TensorSpec) -> None:
            base.__init__(self)
            self.spec = spec

        def reallocate_output(self, name: str, old: int, size: int, *_: object) -> int:
            room = size + 8 - size % 8  # Never empty, and whole elements of any type.
            self.memory = torch.empty(room, dtype=torch.uint8, device=self.spec.device)
            return self.memory.data_ptr()

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = torch.Size(shape)

        def take(self) -> torch.Tensor:
            """The last run's output. The next run gets new memory."""
            return self.memory.view(self.spec.dtype)[: self.shape.numel()].view(self.shape)

    return Allocator


def _require_usable(spec: TensorSpec, shape: tuple[int, ...], tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor) or tuple(tensor.shape) != shape:
        raise UsageError(f"output {spec.name!r} must be a torch tensor of shape {shape}")
    if fault := misfit(spec, tensor):
        raise UsageError(f"output {spec.name!r} {fault}")


class Call:
    """An engine bound to fixed tensors. Each `enqueue()` reads `inputs` and rewrites `outputs`.

    Feed it by writing into the inputs. `results()` gives copies that no later call touches.
    """

    def __init__(
        self,
        context: Context,
        inputs: Tensors,
        outputs: Tensors,
        contracts: Mapping[str, InputContract] | None = None,
    ) -> None:
        self.outputs, self._contracts = MappingProxyType(outputs), contracts or {}
        self._hold(inputs)
        self.profile = context.profile
        self.context = context
        self._captured = False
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

    def rebind(self, inputs: Tensors) -> None:
        """Read these inputs from other tensors of the same shape and type, from now on."""
        if self._captured:
            raise UsageError("a CUDA graph holds this call's addresses. Call prepare() again.")
        require_names({**self.inputs, **inputs}, self.inputs)
        checked = {}
        for name, tensor in inputs.items():
            old = self.inputs[name]
            if not old.is_cuda:
                raise UsageError(f"{name!r} holds sizes, so changing it takes a new prepare()")
            contract = self._contracts.get(name)
            spec = TensorSpec(name, old.dtype, tuple(old.shape), old.device, contract=contract)
            checked[name] = conform(spec, tensor, convert=False)
        for name, output in self.outputs.items():
            require_apart(name, output, checked)
        for name, tensor in checked.items():
            self.context.point(name, tensor)
        self._hold({**self.inputs, **checked})
        self.context.stream_handle = None  # The next enqueue then ties them to its stream.

    def results(self) -> dict[str, torch.Tensor]:
        """Copies of the outputs as the last run left them."""
        self._join_current_stream()
        return {name: tensor.clone() for name, tensor in self.outputs.items()}

    def capture(self) -> CudaGraph:
        """This call as a CUDA graph, on the same `inputs` and `outputs`."""
        self._captured = True
        with torch.cuda.device(self._device):
            return CudaGraph(partial(enqueue_for_outputs, self))

    def _hold(self, inputs: Tensors) -> None:
        self.inputs = MappingProxyType(inputs)
        self.tensors = [*inputs.values(), *self.outputs.values()]
        self._addresses = [(tensor.data_ptr, tensor.data_ptr()) for tensor in self.tensors]

    def _join_current_stream(self) -> None:
        stream = self.context.move_to_current_stream()
        for tensor in self.tensors:
            if tensor.is_cuda:  # Else torch may hand the memory out again while it is in use.
                tensor.record_stream(stream)


def enqueue_for_outputs(call: Any, then: Callable[[Tensors], object] | None = None) -> Tensors:
    """A Call or a ChainCall as a function, which is what a capture and a comparison take."""
    call.enqueue()
    if then:
        then(call.outputs)
    return call.outputs
