"""Run this bundle's engine on its tests, with TensorRT, cuda-python and numpy alone.

    python run.py [PLUGIN.so]

Where model.plan is not for this GPU and TensorRT, it builds model.onnx. Exit 1 is a wrong output.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import runtime as cuda

HERE = Path(__file__).parent
MANIFEST = json.loads((HERE / "manifest.json").read_bytes())
trt = importlib.import_module(
    "tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt_rtx"
)
LOGGER = trt.Logger(trt.Logger.ERROR)


def call(function: Any, *arguments: Any) -> Any:
    error, *results = function(*arguments)
    if error:
        sys.exit(f"CUDA's {function.__name__} failed: {error!r}")
    return results[0] if results else None


def build() -> Any:
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(str(HERE / "model.onnx")):
        sys.exit(f"TensorRT refuses model.onnx: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    if b"labkit.no_tf32" in (HERE / "model.onnx").read_bytes():
        config.clear_flag(trt.BuilderFlag.TF32)
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.name in MANIFEST["values"]:
            profile.set_shape_input(tensor.name, *MANIFEST["values"][tensor.name])
        elif -1 in tensor.shape:
            profile.set_shape(tensor.name, *MANIFEST["inputs"][tensor.name])
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config) or sys.exit("the build failed")


def run(engine: Any, context: Any, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    arrays, on_gpu, stream = {}, {}, call(cuda.cudaStreamCreate)
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    for name in sorted(names, key=lambda name: name not in inputs):  # Inputs decide the shapes.
        dtype = trt.nptype(engine.get_tensor_dtype(name))
        if name in inputs and not context.set_input_shape(name, inputs[name].shape):
            sys.exit(f"the engine does not take {name} of shape {inputs[name].shape}")
        given = inputs[name] if name in inputs else np.zeros(context.get_tensor_shape(name), dtype)
        arrays[name] = array = np.asarray(given, dtype, order="C")
        if engine.get_tensor_location(name) == trt.TensorLocation.DEVICE:
            on_gpu[name] = call(cuda.cudaMalloc, max(1, array.nbytes))
            to_gpu = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
            call(cuda.cudaMemcpy, on_gpu[name], array.ctypes.data, array.nbytes, to_gpu)
        context.set_tensor_address(name, int(on_gpu.get(name, array.ctypes.data)))
    if not context.execute_async_v3(int(stream)):
        sys.exit("the engine did not run")
    call(cuda.cudaStreamSynchronize, stream)
    for name, address in on_gpu.items():
        to_host, array = cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost, arrays[name]
        call(cuda.cudaMemcpy, array.ctypes.data, address, array.nbytes, to_host)
        call(cuda.cudaFree, address)
    call(cuda.cudaStreamDestroy, stream)
    return {name: arrays[name] for name in MANIFEST["outputs"]}


def nrmse(got: np.ndarray, want: np.ndarray) -> float:
    """Integers have to be equal, and an infinity has to be met by the same one."""
    if got.shape != want.shape or want.dtype.kind != "f":
        return 0 if np.array_equal(got, want) else np.inf
    with np.errstate(invalid="ignore"):
        error = np.linalg.norm(np.where(got == want, 0, got.astype(float) - want))
    return float(error and error / np.linalg.norm(want[np.isfinite(want)].astype(float)))


def load_plugin() -> None:
    """The library is built for one machine, so it does not travel in the bundle."""
    if not MANIFEST["plugins"]:
        return
    library = sys.argv[1] if sys.argv[1:] else os.environ.get("LABKIT_PLUGIN")
    if not library or not trt.get_plugin_registry().load_library(str(Path(library).absolute())):
        sys.exit(
            f"this engine needs the plugin {MANIFEST['plugins'][0]}. Give the library that "
            "labkit.build_plugin() makes: python run.py PLUGIN.so"
        )


def main() -> int:
    trt.init_libnvinfer_plugins(LOGGER, "")
    load_plugin()
    call(cuda.cudaFree, 0)  # Without a GPU, this is where it stops.
    runtime, wrong = trt.Runtime(LOGGER), 0
    engine = runtime.deserialize_cuda_engine((HERE / "model.plan").read_bytes())
    engine = engine or runtime.deserialize_cuda_engine(build())
    context = engine.create_execution_context()
    for name in MANIFEST["tests"]:
        test = np.load(HERE / name)
        inputs = {each: test[f"inputs/{each}"] for each in MANIFEST["inputs"]}
        for output, got in run(engine, context, inputs).items():
            error = nrmse(got, test[f"outputs/{output}"])
            right = error <= MANIFEST["output_tolerances"].get(output, MANIFEST["tolerance"])
            print(f"{name}, {output}: nRMSE {error:.2g}, {'right' if right else 'WRONG'}")
            wrong += not right
    return min(wrong, 1)


if __name__ == "__main__":
    sys.exit(main())
