"""From a graph straight to its outputs on TensorRT, as `run_onnx` gives them on ONNX Runtime."""

from collections.abc import Mapping
from typing import Any

import torch

from labkit.engine.build import build_engine
from labkit.engine.runner import Runner
from labkit.files import StrPath


def build_and_run(
    onnx: StrPath, inputs: Mapping[str, Any], **options: Any
) -> dict[str, torch.Tensor]:
    """Build with `build_engine`'s options and run once, for a check and not for a timing.

    The inputs are copied to the GPU, in the engine's types, where they need to be.
    """
    return Runner(build_engine(onnx, **options)).run(inputs, convert=True)
