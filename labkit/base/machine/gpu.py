"""What NVIDIA's own software says of this machine: the GPU, its driver and nvcc."""

import ctypes
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml
from cuda import pathfinder

from labkit.base.machine.bootstrap.install import is_jetson, output_of
from labkit.errors import UnavailableError, UsageError

_THROTTLE_BITS = {
    0x04: "the power cap",
    0x08: "a hardware slowdown",
    0x20: "the temperature limit",
    0x40: "a hardware thermal slowdown",
    0x80: "the power brake",
}
INSTALL_JETPACK = "sudo apt install --reinstall nvidia-jetpack"
OUT_OF_MEMORY = "out of memory"  # As CUDA and torch say it.
OLDEST_GPU = 70
OLDEST_NVCC = 12


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: str | None = None
    memory_gib: float | None = None
    multiprocessors: int | None = None
    """Every Jetson Orin has one name and one capability, and only this tells them apart."""

    @property
    def label(self) -> str:
        size = f" with {self.multiprocessors} SMs" if self.multiprocessors else ""
        return f"{self.name} (compute capability {self.compute_capability}){size}"


def same_gpu(stored: str | None, here: str | None) -> bool:
    """By their labels. Older records do not have the count of SMs."""
    return stored in (here, here and here.partition(") with ")[0] + ")")


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    cuda: str | None = None
    """The newest CUDA that this driver runs."""
    error: str | None = None


def driver() -> Driver:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Driver(error=str(error))
    cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
    return Driver(
        _ask(pynvml.nvmlSystemGetDriverVersion),
        f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
    )


def gpu_from_driver() -> Gpu | None:
    """The first GPU that CUDA_VISIBLE_DEVICES lets through. Needs no torch."""
    if (handle := _handle()) is None:
        return None
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Gpu(
        _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        "{}.{}".format(*capability) if capability else None,
        round(memory.total / 2**30, 1) if memory else None,
    )


def share_in_use() -> float:
    """Of that GPU's memory, by all processes. It is 0 if the driver does not say."""
    handle = _handle()
    memory = None if handle is None else _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return memory.used / memory.total if memory else 0


def visible_uuid() -> str | None:
    """Which card that is, among several of one model."""
    handle = _handle()
    return None if handle is None else _ask(pynvml.nvmlDeviceGetUUID, handle)


def list_gpus() -> list[tuple[int, str, str]]:
    """The index, UUID and name of every GPU that the driver shows, visible to CUDA or not."""
    count = 0 if driver().error else _ask(pynvml.nvmlDeviceGetCount) or 0
    handles = {index: _handle(str(index)) for index in range(count)}
    return [
        (index, uuid, _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU")
        for index, handle in handles.items()
        if handle is not None and (uuid := _ask(pynvml.nvmlDeviceGetUUID, handle))
    ]


def use_gpu(which: str) -> None:
    """Show CUDA only this GPU, here and in child processes: nvidia-smi's index, or a UUID."""
    if is_jetson() and which == "0":  # It has one GPU, which NVML may not know.
        return
    cards = list_gpus()
    for index, uuid, _ in cards:
        if which.lower() in (str(index), uuid.lower(), uuid.lower().removeprefix("gpu-")):
            # By UUID, because CUDA numbers the fastest card first, and nvidia-smi does not.
            os.environ["CUDA_VISIBLE_DEVICES"] = uuid
            return
    listed = [f"{index} ({name}, {uuid})" for index, uuid, name in cards]
    cause = f"The GPUs are {', '.join(listed)}" if listed else "The driver shows none"
    raise UsageError(f"there is no GPU {which!r}. {cause}.")


def cuda_starts() -> bool:
    """Whether CUDA finds a device. If not, there is no need to wait for torch to say so."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def current_gpu() -> Gpu | None:
    """torch's current device, which is where TensorRT works too; failing that, the driver's."""
    if not cuda_starts():
        return gpu_from_driver()
    import torch  # Here, because the rest of this module has to work when torch does not.

    if not torch.cuda.is_available():
        return gpu_from_driver()
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    memory = round(device.total_memory / 2**30, 1)
    return Gpu(device.name, f"{device.major}.{device.minor}", memory, device.multi_processor_count)


def disturbances(uuid: str, helpers: int = 0) -> set[str]:
    """What is distorting timings on this GPU right now. `helpers` are idle processes of ours."""
    handle = _handle(f"GPU-{uuid}")
    if handle is None:
        return describe_disturbances(None, None)
    lists = [
        _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle),
        _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle),
    ]
    pids = {process.pid for found in lists for process in found or ()}
    return describe_disturbances(
        None if lists[0] is None else len(pids) - helpers,
        _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle),
    )


def describe_disturbances(processes: int | None, throttle_bits: int | None) -> set[str]:
    """Processes are counted, not identified: a container's own appears under another number."""
    found = {
        f"The GPU was throttled by {cause}."
        for bit, cause in _THROTTLE_BITS.items()
        if (throttle_bits or 0) & bit
    }
    if throttle_bits is None:
        found.add("The driver does not say whether the GPU is throttled.")
    if processes is None:
        found.add("The driver does not say whether the GPU is shared.")
    elif processes > 1:
        found.add("The GPU is shared with another process; nvidia-smi lists them.")
    return found


def _handle(which: str | None = None) -> Any:
    """By index or UUID. The default is the first that CUDA_VISIBLE_DEVICES lets through."""
    which = which or os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not which or which.startswith("-") or driver().error:
        return None
    if which.isdigit():
        return _ask(pynvml.nvmlDeviceGetHandleByIndex, int(which))
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, which)


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return question(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # Under WSL2, R555 garbles the GPU's name.
        return None


@dataclass(frozen=True)
class Nvcc:
    version: str | None
    targets: list[str]


@dataclass(frozen=True)
class Target:
    """Machine code for one GPU generation, or PTX, which the driver compiles for any later one."""

    number: int
    native: bool

    def __str__(self) -> str:
        return f"{'sm' if self.native else 'compute'}_{self.number}"

    @property
    def flag(self) -> str:
        return f"-gencode=arch=compute_{self.number},code={self}"


def find_nvcc() -> Path | None:
    """CUDACXX if it is set, as for CMake; else the first on the path, in /usr/local or from pip."""
    if chosen := os.environ.get("CUDACXX"):
        return path if (path := Path(chosen).expanduser()).is_file() else None
    on_path = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    found = on_path or pathfinder.find_nvidia_binary_utility("nvcc")
    return Path(found) if found else None


def describe_nvcc() -> Nvcc | None:
    tool = find_nvcc()
    version = re.search(r"release (\d+\.\d+)", output_of(str(tool), "--version")) if tool else None
    if version is None:
        return None
    targets = set(re.findall(r"\bsm_(\d+)\b", output_of(str(tool), "--list-gpu-code")))
    return Nvcc(version[1], [f"sm_{number}" for number in sorted(targets, key=int)])


def install_command(newest_cuda: str, *, jetson: bool) -> str:
    """How to get an nvcc that is no newer than the driver."""
    if jetson:
        return INSTALL_JETPACK
    return f"conda install -c conda-forge 'cuda-nvcc<={newest_cuda}.999'"


def choose_target(nvcc: Nvcc, gpu: int | None, *, ptx_only: bool = False) -> Target:
    """Native code if nvcc knows `gpu` (90 for Hopper), else the newest PTX that it can run.

    With no GPU to go by, it is the oldest PTX, which runs on all.
    """
    if float(nvcc.version or 0) < OLDEST_NVCC:
        raise UnavailableError(f"nvcc {nvcc.version} is too old; the kernel needs {OLDEST_NVCC}.0")
    known = [int(name.removeprefix("sm_")) for name in nvcc.targets]
    usable = [number for number in known if OLDEST_GPU <= number <= (gpu or number)]
    if not usable:
        raise UnavailableError(
            f"nvcc {nvcc.version} has no target for sm_{gpu} from sm_{OLDEST_GPU} up; "
            f"it has {', '.join(nvcc.targets)}"
        )
    number = max(usable) if gpu else min(usable)
    return Target(number, native=number == gpu and not ptx_only)
