"""Rules that read a Board and say what is wrong with it, and which command mends it."""

import re
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from labkit.base.files import read_data
from labkit.base.machine.board import Board
from labkit.base.machine.bootstrap.install import Machine, choose
from labkit.base.machine.gpu import INSTALL_JETPACK, OUT_OF_MEMORY, Gpu, install_command
from labkit.base.machine.installation import made_by_lab, own_pip, pip_reinstall
from labkit.base.records.schema import Problem

_INSTALL_DRIVER = "sudo ubuntu-drivers install && sudo reboot"
# Under WSL2 the driver is Windows's, and one installed in Linux would break it.
_RESTART_WSL = "wsl.exe --shutdown  # after installing NVIDIA's driver on Windows, never in Linux"
_INSTALL_JETSON_TORCH = "python3 -m pip install --user --force-reinstall torch-*linux_aarch64.whl"


def diagnose(board: Board) -> list[Problem]:
    stack = [_memory] if OUT_OF_MEMORY in (board.lacks("gpu") or "") else [_torch, _tensorrt]
    rules = (_driver, *stack, _mixed_cuda, _onnxruntime, _nvcc, _power_mode)
    return sorted((p for rule in rules for p in rule(board)), key=lambda p: p.severity)


def generation(board: Board) -> dict[str, Any]:
    """What data/gpus.json knows of this GPU; empty if nothing."""
    capability = board.gpu.compute_capability if board.gpu else None
    return read_data("gpus.json")["generations"].get(capability, {})


def cuda_series(board: Board) -> dict[int, list[str]]:
    """The installed packages by the major CUDA version that they were built for."""
    series: dict[int, list[str]] = {}
    for name, version in board.packages.items():
        major = None
        if suffix := re.search(r"-cu(\d\d)\b", name):
            major = int(suffix[1])
        elif name == "nvidia-cuda-runtime":
            major = Version(version).major
        elif name == "torch" and board.torch.cuda:
            major = Version(board.torch.cuda).major
        elif name == "onnxruntime-gpu" and not board.jetson:
            major = 13 if Version(version) >= Version("1.27") else 12
        if major:
            series.setdefault(major, []).append(name)
    return dict(sorted(series.items()))


def sm(board: Board) -> str | None:
    capability = board.gpu.compute_capability if board.gpu else None
    return capability and "sm_" + capability.replace(".", "")


def _reinstall(board: Board) -> str:
    gpu, python = board.gpu or Gpu(""), Version(board.python).release[:2]
    facts = (gpu.name or None, gpu.compute_capability, board.driver.version, python)
    stack, _ = choose(Machine(board.architecture, board.jetson is not None, *facts))
    cuda = 12 if board.jetson or stack.base == "cuda12" else 13
    if made_by_lab():
        return "./lab setup --fresh" + ("" if board.jetson else f" --stack {stack.name}")
    if board.jetson and board.driver.cuda:
        cuda = Version(board.driver.cuda).major
    unwanted = {n for major, names in cuda_series(board).items() if major != cuda for n in names}
    if not board.jetson:  # JetPack's own must stay.
        unwanted |= {n for n in board.packages if n.startswith(("onnxruntime", "tensorrt"))}
    return pip_reinstall(stack, sorted(unwanted))


def _new_driver(board: Board) -> str:
    return _RESTART_WSL if board.wsl else INSTALL_JETPACK if board.jetson else _INSTALL_DRIVER


def _older(version: str | None, than: str | None) -> bool:
    return bool(version and than and Version(version) < Version(than))


def _driver(board: Board) -> Iterator[Problem]:
    error, needed = board.driver.error or "", generation(board).get("cuda")
    if "mismatch" in error.lower():
        message = "The driver was upgraded, and the old kernel module is still loaded."
        fix = _RESTART_WSL if board.wsl else "sudo reboot"
        yield Problem("driver-mismatch", "error", message, fix)
    elif error and board.gpu is None and board.nvidia_card_on_bus:
        message = (
            f"There is an NVIDIA card but no driver answers ({error}). "
            "In a container, start it with --gpus all instead."
        )
        yield Problem("no-driver", "warning", message, _new_driver(board))
    elif _older(board.driver.cuda, needed):
        message = f"The driver stops at CUDA {board.driver.cuda}; this GPU needs {needed}."
        yield Problem("driver-too-old", "error", message, _new_driver(board))


def _memory(board: Board) -> Iterator[Problem]:
    message = "The GPU is out of memory. End the programs that hold it, or choose another GPU."
    yield Problem("gpu-full", "error", message, "sudo tegrastats" if board.jetson else "nvidia-smi")


def _torch(board: Board) -> Iterator[Problem]:
    torch, fix, hint = board.torch, _reinstall(board), ""
    if board.jetson:
        fix, hint = _INSTALL_JETSON_TORCH, " Download NVIDIA's torch wheel for this JetPack first."
    name = f"torch {torch.version}"
    if torch.error:
        code, message = "torch-unusable", f"torch does not import: {torch.error}."
    elif torch.launched or not (board.gpu or board.jetson):
        return
    elif torch.cuda is None:
        code, message = "torch-cpu-only", f"{name} was built without CUDA."
    elif _older(board.driver.cuda, f"{Version(torch.cuda).major}.0"):
        code = "torch-newer-than-driver"
        message = f"{name} is for CUDA {torch.cuda}; the driver stops at {board.driver.cuda}."
        fix = _new_driver(board) if _older(board.driver.cuda, "12.0") else fix
    elif torch.architectures and sm(board) not in torch.architectures:
        code, kernels = "torch-no-kernels", ", ".join(torch.architectures)
        message = f"{name} has kernels for {kernels}, and none ran on this {sm(board)} GPU."
    else:
        cause = torch.launch_error or "it does not see the GPU"
        code, message = "torch-no-launch", f"{name} cannot launch a kernel: {cause}."
    yield Problem(code, "error", message + hint, fix)


def _tensorrt(board: Board) -> Iterator[Problem]:
    tensorrt, known = board.tensorrt, generation(board)
    fix = INSTALL_JETPACK if board.jetson else _reinstall(board)
    name, rtx = f"{tensorrt.flavour} {tensorrt.version}", tensorrt.flavour == "TensorRT-RTX"
    if tensorrt.error:
        # TensorRT-RTX, the only one that works without a GPU, is installed on x86-64 alone.
        if board.gpu or board.jetson or board.architecture == "x86_64":
            yield Problem("tensorrt-unusable", "error", f"TensorRT: {tensorrt.error}.", fix)
    elif not rtx and _older(tensorrt.version, known.get("tensorrt")):
        message = f"{name} predates {sm(board)}, which needs {known['tensorrt']} or newer."
        yield Problem("tensorrt-too-old", "error", message, fix)
    elif error := tensorrt.build_error or tensorrt.load_error:
        step = "build" if tensorrt.build_error else "load"
        yield Problem("tensorrt-fails", "error", f"{name} cannot {step} an engine: {error}", fix)
    elif rtx and known and not known["rtx"]:
        message = (
            f"{name} runs here, but {known['name']} is outside its support matrix. "
            "Its figures say little about full TensorRT's."
        )
        yield Problem("rtx-unsupported-gpu", "warning", message, fix)


def _mixed_cuda(board: Board) -> Iterator[Problem]:
    series = cuda_series(board)
    if len(series) > 1:
        parts = [
            f"CUDA {major} ({', '.join(sorted(names, key=lambda n: n.startswith('nvidia'))[:3])})"
            for major, names in series.items()
        ]
        message = f"Packages for {' and '.join(parts)} are mixed, so load order decides what runs."
        yield Problem("mixed-cuda", "warning", message, _reinstall(board))


def _onnxruntime(board: Board) -> Iterator[Problem]:
    runtime, fix = board.onnxruntime, _reinstall(board)
    if runtime.error:
        yield Problem("onnxruntime-unusable", "error", f"ONNX Runtime: {runtime.error}.", fix)
    elif board.gpu and runtime.cpu_nodes:
        if runtime.cuda_error:
            cause = f"its CUDA provider failed ({runtime.cuda_error}). Only its own timings suffer."
            if _older("11.9", board.gpu.compute_capability) and _older(runtime.version, "1.27"):
                cause += f" Its builds for {sm(board)} need CUDA 13, and so driver 580 or newer."
                fix = _new_driver(board) if _older(board.driver.cuda, "13.0") else fix
        elif {"onnxruntime", "onnxruntime-gpu"} <= board.packages.keys():
            cause = "onnxruntime and onnxruntime-gpu are both installed and overwrite each other."
        elif "CUDAExecutionProvider" in runtime.providers:
            cause = "its CUDA provider is listed but did not take them."
        else:
            cause = "this build has no CUDA provider."
        if board.jetson:
            cause += " Download a GPU wheel made for this board first."
            pip, wheel = own_pip(), "onnxruntime_gpu-*linux_aarch64.whl"
            fix = f"{pip} uninstall -y onnxruntime && {pip} install {wheel}"
        count = f"{len(runtime.cpu_nodes)} of {len(runtime.nodes)}"
        message = f"Asked for CUDA, ONNX Runtime ran {count} nodes on the CPU: {cause}"
        yield Problem("onnxruntime-on-cpu", "warning", message, fix)


def _nvcc(board: Board) -> Iterator[Problem]:
    if board.gpu is None:
        return
    release = board.driver.cuda or generation(board).get("cuda", "12.8")
    fix = install_command(release, jetson=board.jetson is not None)
    if board.nvcc is None:
        message = "There is no nvcc. Engines do not need it; compiling a CUDA plugin does."
        yield Problem("no-nvcc", "warning", message, fix)
    elif sm(board) and sm(board) not in board.nvcc.targets:
        message = (
            f"nvcc {board.nvcc.version} cannot target {sm(board)}. At best a plugin is built as "
            "PTX, which the driver compiles at first load."
        )
        yield Problem("nvcc-cannot-target", "warning", message, fix)


def _power_mode(board: Board) -> Iterator[Problem]:
    mode = board.jetson.power_mode if board.jetson else None
    if mode and not mode.startswith("MAXN"):
        message = f"The power mode is {mode}, which caps the clocks and so every timing."
        number = r"$(sed -n 's/^< POWER_MODEL ID=\([0-9]*\) NAME=MAXN.*/\1/p' /etc/nvpmodel.conf)"
        yield Problem("jetson-power-mode", "warning", message, f"sudo nvpmodel -m {number}")
