"""The software stacks that ./lab can install, and which one suits a machine."""

import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stack:
    """`base` and `tensorrt` name extras in pyproject.toml, which holds the versions."""

    name: str
    summary: str
    base: str | None
    tensorrt: str | None
    fallback: str | None = None


STACKS = {
    stack.name: stack
    for stack in [
        Stack("trt10-cu12", "TensorRT 10 on CUDA 12", "cuda12", "trt10-cu12", "rtx-cu12"),
        Stack("trt10-cu13", "TensorRT 10 on CUDA 13", "cuda13", "trt10-cu13", "rtx-cu13"),
        Stack("trt11-cu12", "TensorRT 11 on CUDA 12", "cuda12", "trt11-cu12"),
        Stack("trt11-cu13", "TensorRT 11 on CUDA 13", "cuda13", "trt11-cu13"),
        Stack("rtx-cu12", "TensorRT-RTX 1.4 on CUDA 12", "cuda12", "rtx-cu12"),
        Stack("rtx-cu13", "TensorRT-RTX 1.4 on CUDA 13", "cuda13", "rtx-cu13"),
        Stack("rtx17-cu13", "TensorRT-RTX 1.7 on CUDA 13", "cuda13", "rtx17-cu13"),
        Stack("jetson", "JetPack's own TensorRT and torch", None, None),
        Stack("cpu", "torch and TensorRT-RTX 1.4, without a GPU", "cpu", "rtx-cu13"),
    ]
}


@dataclass(frozen=True)
class Machine:
    architecture: str
    jetson: bool
    gpu: str | None


def is_jetson(root: Path = Path("/")) -> bool:
    return (root / "etc/nv_tegra_release").exists()


def detect() -> Machine:
    return Machine(platform.machine(), is_jetson(), _first_gpu())


def choose(machine: Machine) -> tuple[Stack, str]:
    """The stack for this machine, and the reason."""
    if machine.jetson:
        return STACKS["jetson"], "this is a Jetson, whose TensorRT and torch must match JetPack"
    if machine.gpu is None:
        return STACKS["cpu"], "no NVIDIA GPU was found; GPU steps will be recorded as not run"
    if machine.architecture == "x86_64":
        return STACKS["trt10-cu12"], f"found {machine.gpu} on x86-64"
    reason = f"found {machine.gpu} on {machine.architecture}, where PyPI's GPU torch is CUDA 13"
    return STACKS["trt10-cu13"], reason


def output_of(*command: str, check: bool = False) -> str:
    """What a tool prints. Nothing if it cannot be run or, with `check`, if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=check)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout


def _first_gpu() -> str | None:
    # WSL keeps nvidia-smi in a folder that is not always on the PATH.
    tool = shutil.which("nvidia-smi") or "/usr/lib/wsl/lib/nvidia-smi"
    names = output_of(tool, "--query-gpu=name", "--format=csv,noheader", check=True)
    return next(iter(names.strip().splitlines()), None)
