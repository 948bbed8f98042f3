"""The installed TensorRT: which one it is, how it differs from others, and its log."""

import importlib
import importlib.util
import itertools
import logging
import os
import warnings
from collections import deque
from functools import cache, cached_property
from typing import Any

from packaging.version import Version

from labkit.base.machine.gpu import OUT_OF_MEMORY, gpu_from_driver, share_in_use
from labkit.base.worker import beat
from labkit.errors import UnavailableError, UsageError, summary

FLAVOURS = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
OLDEST = {"TensorRT": "10.3", "TensorRT-RTX": "1.4"}
_python_log = logging.getLogger("labkit.tensorrt")
_python_log.addHandler(logging.NullHandler())
_LEVELS = {"INTERNAL_ERROR": logging.ERROR, "ERROR": logging.ERROR, "WARNING": logging.WARNING}
# TensorRT keeps the first logger that it is given for the whole process, so there is one log.
_entries: deque[tuple[int, int, str]] = deque(maxlen=4096)
_counter = itertools.count()


class Backend:
    """The installed TensorRT. `trt` is NVIDIA's module, and `logger` the one to hand to it."""

    def __init__(self, trt: Any, flavour: str) -> None:
        self.trt, self.flavour = trt, flavour
        self.version: str = trt.__version__
        self.label = f"{flavour} {self.version}"
        self.logger = new_logger(trt)

    def new_builder(self) -> Any:
        beat(self.quiet_seconds)
        return self._create(self.trt.Builder)

    @cached_property
    def runtime(self) -> Any:
        """Kept for the life of the process, because it has to outlive every engine."""
        return self._create(self.trt.Runtime)

    def new_network(self, builder: Any, *, strongly_typed: bool = True) -> Any:
        # The flag's number differs between releases, so it is never written as a literal.
        strong = 1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return builder.create_network(strong if strongly_typed else 0)

    @cached_property
    def has_fp16_flag(self) -> bool:
        """Whether BuilderFlag.FP16 works. TensorRT-RTX 1.4 has the name, and fails the build."""
        named = hasattr(self.trt.BuilderFlag, "FP16")
        return named and self.build_probe(fp16_flag=True) is not None

    @property
    def cache_kind(self) -> str:
        """Where this release spends its time, and so what it can cache: "timing" or "runtime"."""
        # TensorRT-RTX has the timing cache's methods too, but they do nothing.
        config = getattr(self.trt, "IRuntimeConfig", None)
        return "runtime" if hasattr(config, "create_runtime_cache") else "timing"

    @property
    def quiet_seconds(self) -> float:
        """How long one step of a build may take. Timing kernels on a small board is slow."""
        return 900 if self.cache_kind == "timing" else 0

    @property
    def plugin_refusal(self) -> str | None:
        """Why no engine here can hold a plugin. Trying would abort the process on RTX 1.7."""
        return f"{self.label} takes no custom plugins" if self.flavour == "TensorRT-RTX" else None

    def build_probe(self, *, fp16_flag: bool = False) -> Any:
        """The plan of a one-layer network, or None if the build fails."""
        builder = self.new_builder()
        network = self.new_network(builder, strongly_typed=not fp16_flag)
        x = network.add_input("x", self.trt.float32, (1, 8))
        network.mark_output(network.add_activation(x, self.trt.ActivationType.RELU).get_output(0))
        config = builder.create_builder_config()
        if fp16_flag:
            config.set_flag(self.trt.BuilderFlag.FP16)
        return builder.build_serialized_network(network, config)

    @cached_property
    def _has_own_plugins(self) -> bool:
        """The parser needs them for RoiAlign and DeformConv, and a runtime to load those."""
        return bool(self.trt.init_libnvinfer_plugins(self.logger, ""))

    def _create(self, kind: Any) -> Any:
        log = Log()
        if not self._has_own_plugins:
            warnings.warn(f"NVIDIA's own plugins did not load: {log.first_error()}", stacklevel=2)
        try:
            return kind(self.logger)
        except TypeError as error:  # How the bindings report a null pointer.
            cause = log.first_error()
            raise UnavailableError(f"{self.label} cannot start on this machine: {cause}") from error


@cache
def backend() -> Backend:
    """Full TensorRT if it is installed, else TensorRT-RTX. LABKIT_TENSORRT names the module."""
    chosen = os.environ.get("LABKIT_TENSORRT")
    if chosen and chosen not in FLAVOURS:
        raise UsageError(f"LABKIT_TENSORRT is {chosen!r}; it takes {' or '.join(FLAVOURS)}")
    names = [chosen] if chosen else list(FLAVOURS)
    module = next(filter(importlib.util.find_spec, names), None)
    if module is None:
        raise UnavailableError(f"no TensorRT is installed (looked for {' and '.join(names)})")
    try:
        found = Backend(importlib.import_module(module), FLAVOURS[module])
    except Exception as error:
        raise UnavailableError(f"{module} does not import: {summary(error)}") from error
    oldest = OLDEST[found.flavour]
    if Version(found.version) < Version(oldest):
        raise UnavailableError(f"{found.label} is too old: labkit needs {oldest} or newer")
    return found


def describe() -> dict[str, Any]:
    """The release, and whether it builds and loads a trivial engine here."""
    found, log = backend(), Log()
    facts: dict[str, Any] = {"flavour": found.flavour, "version": found.version}
    try:
        plan = found.build_probe()
    except UnavailableError as error:
        return {**facts, "build_error": str(error)}
    if plan is None:
        return {**facts, "build_error": log.first_error()}
    if gpu_from_driver() or found.flavour == "TensorRT":  # Full TensorRT has just used a GPU.
        engine = found.runtime.deserialize_cuda_engine(plan)
        if engine is None or engine.create_execution_context() is None:
            facts["load_error"] = log.first_error()
    return {**facts, "fp16_flag": found.has_fp16_flag}


def new_logger(trt: Any) -> Any:
    def log(_: Any, severity: Any, message: str) -> None:
        level = _LEVELS.get(severity.name, logging.DEBUG)
        _python_log.log(level, "%s", message)
        if level >= logging.WARNING:
            _entries.append((next(_counter), level, message.strip()))

    return type("Logger", (trt.ILogger,), {"log": log})()


class Log:
    """The warnings and errors from now on. Make one before a call, and read it afterwards."""

    def __init__(self) -> None:
        self._start = next(_counter)

    def first_error(self) -> str:
        return self._errors()[0]

    def last_error(self) -> str:
        return self._errors()[-1]

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._at(logging.WARNING)))

    def _errors(self) -> list[str]:
        errors = self._at(logging.ERROR) or ["TensorRT logged no reason"]
        said = " ".join(errors)  # TensorRT-RTX does not say why a call of CUDA's failed.
        if "OutOfMemory" in said or ("Cuda Runtime" in said and share_in_use() > 0.9):
            errors = [f"the GPU is {OUT_OF_MEMORY}: {error}" for error in errors]
        # catchCudaError lines trail a real error, and blame CUDA even when there is no GPU.
        return [error for error in errors if "catchCudaError" not in error] or errors

    def _at(self, level: int) -> list[str]:
        return [text for at, kind, text in list(_entries) if at > self._start and kind == level]
