"""Running an engine on torch tensors: by name, with no copy, on the caller's stream."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from labkit.base.comparing import Deviation
from labkit.base.files import StrPath
from labkit.base.records.engine import judge_outputs, sample_inputs
from labkit.base.records.input_contract import InputContract, Statement, require_contracts
from labkit.engine.backend import Log, backend
from labkit.engine.caches import RuntimeCache, usable_cache
from labkit.engine.plugin import require_plugins
from labkit.engine.runtime.binding import Tensors, TensorSpec, choose_profile, conform, conform_all
from labkit.engine.runtime.call import Call, Context
from labkit.engine.runtime.cuda_graph import require_gpu
from labkit.engine.store import read_engine
from labkit.errors import DataSizedError, EngineRefusedError, UsageError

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


class Runner:
    """A loaded engine. `inputs` and `outputs` say what it takes and gives.

    An engine that carries a sample is run on it first, and refused if its answer is wrong.
    `contract` states what the caller will feed, and must agree with the engine's `contracts`.
    For several inputs it is a list of statements, each with its input's `name`.
    `runtime_cache` is a file in which TensorRT-RTX keeps the kernels that it compiles.
    """

    eager = False
    """Whether `run()` waits for the kernels of a new dynamic shape, as a prepared call does."""

    def __init__(
        self,
        engine: StrPath,
        *,
        device: torch.device | str | int = "cuda",
        allow_foreign: bool = False,
        self_check: bool = True,
        contract: Statement | Sequence[Statement] | None = None,
        runtime_cache: StrPath | None = None,
    ) -> None:
        self.device = cuda_device(device)
        with torch.cuda.device(self.device.index if torch.cuda.is_available() else -1):
            plan, self.record = read_engine(engine, allow_foreign=allow_foreign)
            stored = self.record.contracts if self.record else {}
            self.contracts = {name: InputContract.from_dict(one) for name, one in stored.items()}
            if contract is not None:
                if not self.contracts:
                    raise UsageError(
                        f"{os.fspath(engine)} has no input contract to check against. Build it "
                        "from a graph that fold_preprocessing or attach_contract wrote."
                    )
                require_contracts(self.contracts, contract)
            require_plugins(self.record.plugins if self.record else [], os.fspath(engine))
            require_gpu("running an engine")
            log = Log()
            self.raw = backend().runtime.deserialize_cuda_engine(plan)
        if self.raw is None:
            cause = log.first_error()
            raise EngineRefusedError(f"{backend().label} cannot load this engine: {cause}")
        kernels = usable_cache(runtime_cache, "runtime")
        with torch.cuda.device(self.device):
            self.runtime_cache = RuntimeCache(self.raw, kernels) if kernels else None
        self.inputs: dict[str, TensorSpec] = {}
        self.outputs: dict[str, TensorSpec] = {}
        for name in map(self.raw.get_tensor_name, range(self.raw.num_io_tensors)):
            is_input = self.raw.get_tensor_mode(name).name == "INPUT"
            (self.inputs if is_input else self.outputs)[name] = self._spec(name, is_input)
        self._shared: dict[int, Context] = {}
        self._lock = threading.Lock()
        if self_check and self.record and self.record.sample:
            faults = [f"{n}: {d.problem}" for n, d in self.self_check().items() if d.problem]
            if faults:
                raise EngineRefusedError(
                    f"refusing {os.fspath(engine)}: it loads, but gets its own sample wrong "
                    f"({'; '.join(faults)})"
                )

    def self_check(self) -> dict[str, Deviation]:
        """Each output on the engine's own sample, against what ONNX Runtime gave at the build."""
        if not (self.record and self.record.sample):
            raise UsageError("this engine carries no sample. Build it with sample=inputs.")
        with torch.cuda.device(self.device):
            outputs = self.run(sample_inputs(self.record.sample), convert=True)
            return judge_outputs(self.record.sample, outputs, self.record.precision)

    def run(
        self, inputs: Mapping[str, Any], *, convert: bool = False, profile: int | None = None
    ) -> dict[str, torch.Tensor]:
        """Queue one run into new output tensors. Like any torch operation, it does not wait.

        Only if an output's size depends on the data does it wait, to learn that size.
        """
        if torch.cuda.is_current_stream_capturing():
            raise UsageError("run() rebinds its context, so it cannot be captured. Use prepare().")
        with self._lock, torch.cuda.device(self.device):
            bound, index = self._conform(inputs, convert, profile)
            if index not in self._shared:
                self._shared[index] = self._new_context(index, None, self.eager)
            context = self._shared[index]
            outputs = context.bind(bound, self.outputs, {})
            Call(context, bound, outputs).enqueue()
            return {n: outputs[n] if n in outputs else context.late[n].take() for n in self.outputs}

    def prepare(
        self,
        inputs: Mapping[str, Any],
        outputs: Tensors | None = None,
        *,
        convert: bool = False,
        profile: int | None = None,
        scratch: torch.Tensor | None = None,
    ) -> Call:
        """Check and bind once, on a context of its own. Outputs not given are allocated.

        With `convert`, a tensor that does not fit is copied once; `call.inputs` holds the copy.
        Calls that never overlap can share one `scratch` tensor, of at least `scratch_bytes`.
        """
        if unknown := [name for name in outputs or {} if name not in self.outputs]:
            raise UsageError(f"unknown output {unknown}: the engine gives {list(self.outputs)}")
        if scratch is not None:
            conform(TensorSpec("scratch", torch.uint8, (-1,), self.device), scratch, convert=False)
            if len(scratch) < self.scratch_bytes:
                raise UsageError(f"scratch has {len(scratch):,} bytes of {self.scratch_bytes:,}")
        with torch.cuda.device(self.device):
            bound, index = self._conform(inputs, convert, profile)
            context = self._new_context(index, scratch, eager=True)
            results = context.bind(bound, self.outputs, outputs or {})
            if context.late:
                raise DataSizedError(
                    f"the size of {list(context.late)} depends on the data, so it cannot be bound "
                    "in advance. Use run()."
                )
            return Call(context, bound, results, self.contracts)

    def takes(self, inputs: Tensors) -> bool:
        """Whether their shapes, and the sizes that they hold, are in a profile."""
        try:
            choose_profile(
                list(self.inputs.values()), inputs, self.raw.num_optimization_profiles, None
            )
        except UsageError:
            return False
        return True

    @property
    def scratch_bytes(self) -> int:
        """The working memory of one call, which is enough for any of the engine's profiles."""
        return self.raw.device_memory_size_v2

    def _new_context(self, profile: int, scratch: torch.Tensor | None, eager: bool) -> Context:
        context = Context(self.raw, self.device, profile, self.runtime_cache, scratch, eager)
        if self.runtime_cache:
            self.runtime_cache.save()
        return context

    def _conform(
        self, inputs: Mapping[str, Any], convert: bool, profile: int | None
    ) -> tuple[Tensors, int]:
        given = conform_all(self.inputs, inputs, convert=convert)
        # Sizes decide the outputs' shapes, so they must not change behind a prepared call.
        bound = {n: x.clone() if self.inputs[n].holds_sizes else x for n, x in given.items()}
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
        profiles, bounds = range(engine.num_optimization_profiles), []
        if holds_sizes:
            bounds = [engine.get_tensor_profile_values(index, name) for index in profiles]
        elif is_input and -1 in shape:
            bounds = [engine.get_tensor_profile_shape(name, index) for index in profiles]
        ranges: list[Any] = [tuple(map(tuple, three)) for three in bounds]
        device = torch.device("cpu") if on_host else self.device
        contract = self.contracts.get(name)
        return TensorSpec(name, _DTYPES[dtype], shape, device, tuple(ranges), holds_sizes, contract)


def cuda_device(asked: torch.device | str | int) -> torch.device:
    device = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
    if device.type != "cuda":
        raise UsageError(f"an engine runs on a CUDA device, not on {device}")
    if not torch.cuda.is_available():
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"there is no {device}; torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
