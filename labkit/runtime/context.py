"""One execution context, with every answer from TensorRT checked."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from labkit.engine.backend import backend
from labkit.engine.caches import RuntimeCache
from labkit.engine.log import Log
from labkit.errors import RunError, UsageError
from labkit.runtime.binding import Tensors, TensorSpec, misfit, require_apart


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
        self._scratch = scratch
        if scratch is not None:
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
