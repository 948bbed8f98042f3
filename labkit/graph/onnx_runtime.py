"""ONNX Runtime as the referee for exports, and a look at where it really runs a graph."""

import json
import mmap
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from labkit.base.comparing import to_numpy
from labkit.base.files import StrPath, user_path
from labkit.base.worker import Worker
from labkit.errors import LabkitError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Without code for this GPU, the driver compiles the whole provider first, for many minutes.
_SECONDS_FOR_CUDA = 45
Nodes = list[dict[str, str]]
_kept: list[Callable[[Mapping[str, Any]], dict[str, Any]]] = []
_PROBE = """<ir_version: 8, opset_import: ["" : 17]>
probe (float[1,4,8,8] x, float[4,4,3,3] kernel, float[8,8] matrix) => (float[1,4,8,8] y) {
    [conv] a = Conv<pads=[1,1,1,1]>(x, kernel)
    [relu] b = Relu(a)
    [matmul] y = MatMul(b, matrix)
}"""


def run_onnx(path: StrPath, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Run an ONNX file on the CPU, with inputs and outputs by name."""
    arrays = {name: to_numpy(value) for name, value in inputs.items()}
    return _run(_referee(user_path(path), [CPU]), arrays)


def is_rough(model: ir.Model) -> bool:
    """Whether ONNX Runtime is itself past fp32's tolerance: a DFT of 1,920 is off by 2e-4."""
    return any(node.op_type in ("DFT", "STFT") for node in model.graph.all_nodes())


def open_as_written(path: StrPath) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """To run on the CPU, with no node fused or folded away."""
    return partial(_run, _referee(Path(path), [CPU], optimise=False))


def keep_open(path: Path) -> None:
    """In a worker: the graph for `run_kept`, in place of any earlier one."""
    _kept.clear()
    _kept.append(open_as_written(path))


def run_kept(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return _kept[0](inputs)


def _run(session: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    values = session.run(None, dict(inputs))
    return {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}


def open_on_gpu(path: Path, gpu: int | None) -> Any:
    """A session in true fp32 on that GPU. What ONNX Runtime cannot run there, the CPU does."""
    cuda = CUDA, {"device_id": gpu, "use_tf32": 0}
    on_gpu = gpu is not None and CUDA in usable_providers()
    return _referee(path, [cuda, CPU] if on_gpu else [CPU])


def _placement(model: StrPath | bytes, inputs: Mapping[str, Any], providers: list[str]) -> Nodes:
    """Ask for CUDA with the CPU behind it, and read from the profile where each node ran.

    The provider lists only say what is installed or registered; the profile says what happened.
    """
    with tempfile.TemporaryDirectory() as scratch:
        session = _session(model, providers, optimise=False, profile_in=scratch)
        session.run(None, {name: to_numpy(value) for name, value in inputs.items()})
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    return [
        {
            "node": event["name"].removesuffix("_kernel_time"),
            "op": event["args"]["op_name"],
            "provider": event["args"]["provider"],
        }
        for event in events
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time")
    ]


def count_cpu_nodes(path: StrPath, inputs: Mapping[str, Any]) -> tuple[int, int]:
    """How many nodes stay on the CPU when CUDA is asked for, and how many run in all."""
    placed = {n["node"]: n["provider"] for n in _placement(path, inputs, usable_providers())}
    return list(placed.values()).count(CPU), len(placed)


def time_session(path: StrPath, inputs: Mapping[str, Any]) -> tuple[list[float], int, int]:
    """The milliseconds of each run, on CUDA if that works; the nodes on the CPU, and all."""
    on_cpu, nodes = count_cpu_nodes(path, inputs)
    session = _session(path, usable_providers(), optimise=True)
    session.run(None, dict(inputs))
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 1 and len(times) < 200):
        started = time.perf_counter()
        session.run(None, dict(inputs))
        times.append(time.perf_counter() - started)
    return [1e3 * each for each in times], on_cpu, nodes


def describe() -> dict[str, Any]:
    """The version, and where the nodes of a small network run. The network needs no torch."""
    on_cpu, (on_cuda, error) = _place_probe([CPU]), _try_cuda()
    found = {"version": ort.__version__, "providers": ort.get_available_providers()}
    return found | {"nodes": on_cuda or on_cpu, "cuda_error": error}


def usable_providers() -> list[str]:
    return [CUDA, CPU] if _try_cuda()[0] else [CPU]


@cache
def _try_cuda() -> tuple[Nodes, str | None]:
    """In a process of its own, so that a failure or a delay does not cost the CPU provider."""
    if CUDA not in ort.get_available_providers():
        return [], None
    try:
        with Worker(timeout=_SECONDS_FOR_CUDA) as worker:
            return worker.call(_place_probe, [CUDA, CPU]), None
    except LabkitError as error:
        return [], str(error)


def _place_probe(providers: list[str]) -> Nodes:
    shapes = {"x": (1, 4, 8, 8), "kernel": (4, 4, 3, 3), "matrix": (8, 8)}
    ones = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    return _placement(onnx.parser.parse_model(_PROBE).SerializeToString(), ones, providers)


def _referee(path: Path, providers: list[Any], *, optimise: bool = True) -> Any:
    """A session that avoids ONNX Runtime's own faults."""
    # Q/DQ has to run as written. The optimiser's integer kernels saturate on some processors,
    # and it drops a Relu that comes before an FP8 QuantizeLinear.
    optimise = optimise and not _has(path, b"DequantizeLinear")
    # On several threads, a ScatterND with a reduction loses some of the updates to one place.
    races = _has(path, b"ScatterND") and _has(path, b"reduction")
    return _session(path, providers, optimise=optimise, threads=1 if races else 0)


def _has(path: Path, operator: bytes) -> bool:
    """Operator names are plain text in the file, so this needs no second copy of the weights."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(operator) >= 0


def _session(
    model: StrPath | bytes,
    providers: list[Any],
    *,
    optimise: bool,
    profile_in: str | None = None,
    threads: int = 0,
) -> Any:
    on_cuda = providers != [CPU] and CUDA in ort.get_available_providers()
    if on_cuda and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # Finds the CUDA and cuDNN libraries that pip installed.
    options = ort.SessionOptions()
    # ONNX Runtime alone pays no heed to the variable, and would take every core.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(limit) if limit.isdecimal() else 0)
    options.log_severity_level = 4  # Whatever matters is raised as well as logged.
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False  # One result that lives on would keep all of it.
    if profile_in:
        options.enable_profiling = True
        options.profile_file_prefix = f"{profile_in}/profile"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of a provider that is not installed.
        return ort.InferenceSession(os.fspath(model), options, providers=providers)
