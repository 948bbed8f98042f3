"""TF32 on or off: in torch, and in TensorRT, whose flag is tried by multiplying."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import onnx_ir as ir

from labkit.base.comparing import TOLERANCES, deviation
from labkit.engine.backend import Log, backend
from labkit.errors import PrecisionError, RunError
from labkit.graph.model_file import all_nodes
from labkit.graph.rules.precision import TF32_IGNORED


@contextmanager
def torch_tf32(allowed: bool) -> Iterator[None]:
    """For torch's products and convolutions, whichever of its two kinds of setting was used.

    The older setters keep both kinds in step. Their getters raise once the two disagree.
    """
    import torch

    cudnn, older = torch.backends.cudnn, ("highest", True)
    parts: list[Any] = [getattr(cudnn, "conv", None), getattr(cudnn, "rnn", None)]
    parts.append(torch.backends.cuda.matmul)
    newer = [(part, part.fp32_precision) for part in parts if hasattr(part, "fp32_precision")]
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision(), cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    cudnn.allow_tf32 = allowed
    for part, _ in newer:  # Or a convolution would inherit torch.backends.fp32_precision.
        part.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older[0])
        cudnn.allow_tf32 = older[1]
        for part, value in newer:
            part.fp32_precision = value


def require_real_fp32(model: ir.Model) -> None:
    """Raise if this graph would get TF32 regardless, or if there is no GPU to try that on."""
    product = next((node for node in all_nodes(model) if TF32_IGNORED.match(node)), None)
    if product is None:
        return
    import torch  # Here, because a build needs it for nothing else.

    if not torch.cuda.is_available():
        raise PrecisionError(
            f"without a GPU there is no telling whether {backend().label} honours tf32=False, so "
            f"node {product.name!r} might run in TF32. Build it where it will run. "
            f"{TF32_IGNORED.fix}"
        )
    error = _error_with_flag_cleared(torch.cuda.current_device())
    if error > TOLERANCES["fp32"].nrmse:
        raise PrecisionError(
            f"{backend().label} ignores tf32=False on this GPU: a matrix product is still off by "
            f"{error:.1e}, and node {product.name!r} would be too. {TF32_IGNORED.fix}"
        )


def flag_is_honoured() -> bool:
    """On the current GPU."""
    import torch

    return _error_with_flag_cleared(torch.cuda.current_device()) <= TOLERANCES["fp32"].nrmse


@cache
def _error_with_flag_cleared(device: int) -> float:
    import torch

    trt, log, size = backend().trt, Log(), 512
    builder = backend().new_builder()
    network = backend().new_network(builder)
    left, right = (network.add_input(name, trt.float32, (size, size)) for name in "ab")
    plain = trt.MatrixOperation.NONE
    network.mark_output(network.add_matrix_multiply(left, plain, right, plain).get_output(0))
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    plan = builder.build_serialized_network(network, config)
    engine = plan and backend().runtime.deserialize_cuda_engine(plan)
    context = engine and engine.create_execution_context()

    numbers = torch.randn(3, size, size, generator=torch.Generator().manual_seed(0))
    a, b, result = numbers.cuda(device)
    torch.cuda.synchronize(device)
    if not (context and context.execute_v2([a.data_ptr(), b.data_ptr(), result.data_ptr()])):
        raise RunError(f"could not try tf32=False: {log.first_error()}")
    error = deviation(result, numbers[0].double() @ numbers[1].double(), limit=0).nrmse
    return float("inf") if error is None else error
