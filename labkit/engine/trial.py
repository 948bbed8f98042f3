"""A build and a first run in a new process: free to crash, and with nothing left warm."""

import inspect
import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from labkit.engine.build import build_engine
from labkit.engine.inspector import Layer, Layers, inspect_engine
from labkit.engine.runner import Runner
from labkit.engine.store import Engine, read_engine
from labkit.errors import EngineRefusedError, UsageError
from labkit.files import StrPath, write_text
from labkit.numerics import Deviation, to_numpy
from labkit.probe import probe

_NOT_OPTIONS = {"onnx", "path", "sample", "cache", "progress", "timing_cache"}


@dataclass(frozen=True)
class Trial:
    """How far it got. What it did not reach is None, and `error` says why."""

    engine: Engine | None
    outputs: dict[str, np.ndarray] | None
    layers: Layers | None
    seconds: dict[str, float]
    """Of the stages that ended: "build", "load" (engine and context) and "first run"."""
    error: str | None


def try_engine(
    onnx: StrPath,
    path: StrPath,
    inputs: Mapping[str, Any] | None = None,
    *,
    kernel_cache: StrPath | None = None,
    timeout: float = 3600,
    **options: Any,
) -> Trial:
    """Build `onnx` into `path` with `build_engine`'s options, and run it once on any `inputs`.

    The engine cache is not used and the driver's starts empty, so only `kernel_cache` can be warm.
    That file is the timing cache or the runtime cache, whichever this release has.
    A mistake in the call is raised; what TensorRT cannot do is the trial's `error`.
    """
    known = inspect.signature(build_engine).parameters.keys() - _NOT_OPTIONS
    if refused := sorted(options.keys() - known):
        raise UsageError(f"a trial does not take {refused}, only {sorted(known)}")
    if isinstance(options.get("keep_fp32"), set | frozenset):
        options["keep_fp32"] = list(options["keep_fp32"])
    with tempfile.TemporaryDirectory(prefix="labkit-trial-") as scratch:
        folder = Path(scratch)
        if inputs is not None:
            torch.save(
                {n: torch.as_tensor(v).detach().cpu() for n, v in inputs.items()},
                folder / "inputs.pt",
            )
        arguments = {
            "onnx": Path(onnx).absolute(),
            "path": Path(path).absolute(),
            "folder": folder,
            "kernel_cache": kernel_cache and Path(kernel_cache).absolute(),
            "options": options,
        }
        cold = {"CUDA_CACHE_PATH": str(folder / "driver")}
        answer = probe(f"{__name__}:_attempt", timeout, arguments=arguments, environment=cold)
        if "misuse" in answer:
            raise UsageError(answer["misuse"])
        ended = folder / "seconds.json"
        seconds = json.loads(ended.read_bytes()) if ended.exists() else {}
        outputs = None
        if "layers" in answer:
            outputs = {n: to_numpy(v) for n, v in torch.load(folder / "outputs.pt").items()}
    record = read_engine(path)[1] if "build" in seconds else None
    layers = Layers(tuple(map(_layer, answer["layers"]))) if "layers" in answer else None
    engine = Engine(Path(path), record) if record else None
    return Trial(engine, outputs, layers, seconds, answer.get("error"))


def check_in_new_process(engine: StrPath) -> dict[str, Deviation]:
    """Load an engine that carries a sample where nothing is loaded yet, and run its self-check."""
    answer = probe(f"{__name__}:_self_check", arguments={"engine": Path(engine).absolute()})
    if "error" in answer:
        raise EngineRefusedError(f"in a new process, {answer['error']}")
    return {name: Deviation(**found) for name, found in answer["outputs"].items()}


def _self_check(engine: str) -> dict[str, Any]:
    return {"outputs": {name: asdict(found) for name, found in Runner(engine).self_check().items()}}


def _layer(stored: Mapping[str, Any]) -> Layer:
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    return Layer(**fields)


def _attempt(**arguments: Any) -> dict[str, Any]:
    try:
        return _build_and_run(**arguments)
    except UsageError as error:
        return {"misuse": str(error)}


def _build_and_run(
    onnx: str, path: str, folder: str, kernel_cache: str | None, options: dict[str, Any]
) -> dict[str, Any]:
    seconds: dict[str, float] = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - started
        write_text(Path(folder, "seconds.json"), json.dumps(seconds))  # The next may crash.

    if torch.cuda.is_available():
        torch.zeros(1, device="cuda").item()  # Starting CUDA belongs to none of the stages.
    with stage("build"):
        engine = build_engine(
            onnx, path, cache=False, progress=False, timing_cache=kernel_cache, **options
        )
    if not Path(folder, "inputs.pt").exists():
        return {}
    inputs = torch.load(Path(folder, "inputs.pt"))
    with stage("load"):
        runner = Runner(engine, runtime_cache=kernel_cache)
        call = runner.prepare(inputs, convert=True)
    with stage("first run"):
        call.enqueue()
        torch.cuda.synchronize()
    if runner.runtime_cache:
        runner.runtime_cache.save()  # A dynamic engine compiles more once it knows the shapes.
    torch.save({n: v.cpu() for n, v in call.outputs.items()}, Path(folder, "outputs.pt"))
    return {"layers": [asdict(layer) for layer in inspect_engine(call)]}
