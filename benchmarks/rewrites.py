"""Each repair at a model's size, as an fp16 engine, beside torch's own operator.

python benchmarks/rewrites.py [NAME ...]

It needs torchvision. Both sides run under a CUDA graph, and are timed only if they match fp32
torch on the CPU. torchvision's deformable convolution is wrong under one, and is timed without.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx
import pandas as pd
import torch
from torch.nn import functional
from torchvision import ops

import labkit

Tensor = torch.Tensor


class Case(NamedTuple):
    """`graph` is in ONNX's text syntax, for an operator that torch does not export."""

    function: Callable[..., Tensor]
    tensors: list[Tensor]
    graph: str | None = None


FUSED_ATTENTION = """<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
    g (float[8,256,768] x0, float[768,2304] x1, float[2304] x2) => (float[8,256,768] y)
    { y = com.microsoft.Attention<num_heads=12>(x0, x1, x2) }"""
FUSED_NORM = """<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
    g (float[8,256,768] x0, float[8,256,768] x1, float[768] x2) => (float[8,256,768] y)
    { y = com.microsoft.SkipLayerNormalization(x0, x1, x2) }"""


class Operator(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, **tensors: Tensor) -> Tensor:
        return self.function(*tensors.values())


def unpool(x: Tensor) -> Tensor:
    pooled, places = functional.max_pool2d(x, 2, return_indices=True)
    return functional.max_unpool2d(pooled, places, [2, 2])


def index_add(nodes: int) -> Callable[..., Tensor]:
    return lambda messages, to: messages.new_zeros(nodes, messages.shape[1]).index_add(
        0, to, messages
    )


def attention(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    q, k, v = (x @ weights + bias).unflatten(2, (3, 12, 64)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def cases() -> dict[str, tuple]:
    def rand(*shape: int) -> Tensor:
        return torch.randn(shape).half().float()  # So that both sides see the same ties.

    corners = torch.rand(512, 2) * torch.tensor([100, 60])
    boxes = torch.cat([torch.zeros(512, 1), corners, corners + 4 + torch.rand(512, 2) * 36], 1)
    kernel, bits = rand(128, 128, 3, 3) / 32, torch.randint(-(2**31), 2**31, (2, 1 << 20)).int()
    kernels = {"cpu": kernel, "cuda": kernel.cuda().half()}
    return {
        "fold 3×3, 64×128×128": (
            lambda x: functional.fold(x, 128, 3, padding=1),
            [rand(1, 576, 128**2)],
        ),
        "fold 16×16, 4×3×512×512": (
            lambda x: functional.fold(x, 512, 16, stride=16),
            [rand(4, 768, 1024)],
        ),
        "rfft2 and irfft2, 64×128×128": (
            lambda x: torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho"), norm="ortho"),
            [rand(1, 64, 128, 128)],
        ),
        "rfft, 8×16,384": (
            lambda x: torch.view_as_real(torch.fft.rfft(x, norm="ortho")),
            [rand(8, 16384)],
        ),
        "max pool and unpool, 64×360×480": (unpool, [rand(1, 64, 360, 480)]),
        "dilated max pool, 64×128×128": (
            lambda x: functional.max_pool2d(x, 3, 1, 1, dilation=2),
            [rand(1, 64, 128, 128)],
        ),
        "index_add, 10,556×64 into 2,708": (
            index_add(2708),
            [rand(10556, 64), torch.randint(2708, [10556])],
        ),
        "index_add, 200,000×64 into 20,000": (
            index_add(20000),
            [rand(200000, 64), torch.randint(20000, [200000])],
        ),
        "scatter max, 10,556×64 into 2,708": (
            lambda x, to, values: x.scatter_reduce(0, to[:, None].expand(-1, 64), values, "amax"),
            [rand(2708, 64), torch.randint(2708, [10556]), rand(10556, 64)],
        ),
        "antialiased resize, 1080p to 224": (
            lambda x: functional.interpolate(x, 224, mode="bilinear", antialias=True),
            [rand(1, 3, 1080, 1920)],
        ),
        "affine grid, 8×256×256": (
            lambda theta: functional.affine_grid(theta, [8, 1, 256, 256], align_corners=False),
            [rand(8, 2, 3)],
        ),
        "RoI align, 512 boxes on 256×100×152": (
            lambda x, rois: ops.roi_align(x, rois, 7, sampling_ratio=2, aligned=True),
            [rand(1, 256, 100, 152), (boxes * 4).round() / 4],
        ),
        "adaptive RoI align, the same boxes": (
            lambda x, rois: ops.roi_align(x, rois, 7, aligned=True),
            [rand(1, 256, 100, 152), (boxes * 4).round() / 4],
        ),
        "deformable 3×3, 128×64×64": (
            lambda x, offset: ops.deform_conv2d(x, offset, kernels[x.device.type], padding=1),
            [rand(1, 128, 64, 64), rand(1, 18, 64, 64)],
        ),
        "top 5,000 of 100,000": (lambda x: x.topk(5000).values, [rand(1, 100000)]),
        "xor, 2²⁰ int32": (torch.bitwise_xor, list(bits)),
        "quantise with a zero point, 64×128×128": (
            lambda x: torch.fake_quantize_per_tensor_affine(x, 1 / 32, 100, 0, 255),
            [rand(1, 64, 128, 128)],
        ),
        "fused attention, 8×256×768": (
            attention,
            [rand(8, 256, 768), rand(768, 2304) / 32, rand(2304)],
            FUSED_ATTENTION,
        ),
        "fused add and layer norm, 8×256×768": (
            lambda x, skip, gain: functional.layer_norm(x + skip, [768], gain),
            [rand(8, 256, 768), rand(8, 256, 768), rand(768)],
            FUSED_NORM,
        ),
    }


def measure(case: Case, file: Path) -> dict[str, object]:
    function, tensors, graph = case
    inputs = {f"x{index}": tensor for index, tensor in enumerate(tensors)}
    expected = function(*tensors)
    if graph:
        onnx.save(onnx.parser.parse_model(graph), file)
    else:
        labkit.export_onnx(Operator(function).eval(), inputs, file, check=False)
    try:
        engine = labkit.build_engine(file, precision="fp16", repair=True, progress=False)
    except labkit.errors.PrecisionError:  # Integers and TopK have no fp16 form.
        engine = labkit.build_engine(file, repair=True, progress=False)
    call = labkit.Runner(engine).prepare(inputs, convert=True)
    contenders = labkit.checked_contenders("engine", call, expected, "fp16")
    halves = [x.cuda().half() if x.is_floating_point() else x.cuda() for x in tensors]
    contenders |= labkit.checked_contenders("torch", lambda: function(*halves), expected, "bf16")
    timings = labkit.time_contenders(contenders, samples=50, warm_up=5)
    ours, times = "engine + graph", timings.microseconds()
    theirs = "torch + graph" if times.get("torch + graph") else "torch"
    found = timings.speedup(ours, over=theirs)
    return {
        "rewritten": bool(engine.record.repairs),
        "nRMSE": getattr(timings[ours].comparison, "nrmse", None),
        "engine µs": times.get(ours),
        "torch µs": times.get(theirs),
        "engine / torch": found.value and 1 / found.value,
        "reason": found.reason,
    }


def main() -> None:
    torch.manual_seed(0)
    warnings.simplefilter("ignore", UserWarning)
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in cases().items():
            if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
                try:
                    rows[name] = measure(Case(*case), Path(scratch, "operator.onnx"))
                except labkit.LabkitError as error:
                    rows[name] = {"reason": str(error)}
    print(labkit.describe_board().caption)
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3g}".format, na_rep=""))


if __name__ == "__main__":
    main()
