import json
import subprocess
from dataclasses import replace
from functools import cache

import pytest
from boards import CPU, CUDA, NO_GPU, ORIN_NANO, RTX_5060_TI, runtime

import labkit
from labkit.base.machine.board import (
    Board,
    Nvcc,
    TensorRT,
    Torch,
    describe_board_in,
    describe_jetson,
    nvidia_card_on_bus,
)
from labkit.base.machine.diagnosis import diagnose
from labkit.base.machine.gpu import Driver, Gpu, _ask
from labkit.base.worker import Worker


@pytest.fixture(autouse=True)
def in_labs_own_environment(monkeypatch):
    """Elsewhere the fixes are pip commands."""
    monkeypatch.setattr("labkit.base.machine.diagnosis.made_by_lab", lambda: True)


NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
OLD_WHEEL = Torch("2.5.1+cu124", "12.4", ["sm_80", "sm_90"], launch_error=NO_KERNEL)
HOPPER = replace(RTX_5060_TI, gpu=Gpu("NVIDIA H100", "9.0"))
SICK = {
    "torch-no-kernels": replace(RTX_5060_TI, torch=OLD_WHEEL),
    "torch-cpu-only": replace(RTX_5060_TI, torch=Torch("2.13.0+cpu")),
    "torch-unusable": replace(RTX_5060_TI, torch=Torch(error="ImportError: libcudnn.so.9")),
    "torch-newer-than-driver": replace(RTX_5060_TI, torch=Torch("2.13.0", "13.0"), packages={}),
    "torch-no-launch": replace(HOPPER, torch=replace(OLD_WHEEL, launch_error="device busy")),
    "gpu-full": replace(HOPPER, torch=replace(OLD_WHEEL, launch_error="CUDA: out of memory")),
    "tensorrt-too-old": replace(RTX_5060_TI, tensorrt=TensorRT("TensorRT", "10.7.0")),
    "tensorrt-unusable": replace(RTX_5060_TI, tensorrt=TensorRT(error="not installed")),
    "tensorrt-fails": replace(HOPPER, tensorrt=TensorRT("TensorRT-RTX", "1.7.1", load_error="no")),
    "rtx-unsupported-gpu": replace(HOPPER, tensorrt=NO_GPU.tensorrt),
    "mixed-cuda": replace(RTX_5060_TI, packages={"torch": "2.10.0", "tensorrt-cu13": "11.1"}),
    "onnxruntime-on-cpu": replace(RTX_5060_TI, onnxruntime=runtime([CUDA, CPU], CUDA, CPU)),
    "onnxruntime-unusable": replace(NO_GPU, onnxruntime=replace(runtime([]), error="missing")),
    "nvcc-cannot-target": replace(RTX_5060_TI, nvcc=Nvcc("12.0", ["sm_89", "sm_90"])),
    "no-nvcc": replace(RTX_5060_TI, nvcc=None),
    "no-driver": replace(NO_GPU, nvidia_card_on_bus=True),
    "driver-too-old": replace(RTX_5060_TI, driver=Driver("550.1", "12.4")),
    "driver-mismatch": replace(NO_GPU, driver=Driver(error="RM has detected a version mismatch.")),
    "jetson-power-mode": replace(ORIN_NANO, jetson=replace(ORIN_NANO.jetson, power_mode="15W")),
}


@pytest.mark.parametrize(
    "board",
    [
        RTX_5060_TI,
        ORIN_NANO,
        NO_GPU,
        replace(RTX_5060_TI, tensorrt=TensorRT("TensorRT", "10.8.0.43")),
        replace(RTX_5060_TI, tensorrt=NO_GPU.tensorrt),
        # An RTX 4090 runs sm_80 code, although sm_89 is not in the wheel's list.
        replace(RTX_5060_TI, gpu=Gpu("RTX 4090", "8.9"), nvcc=Nvcc("12.9", ["sm_89"])),
        replace(RTX_5060_TI, gpu=Gpu("future", "14.0"), nvcc=Nvcc("15.0", ["sm_140"])),
    ],
)
def test_a_healthy_board_has_no_problems(board):
    assert diagnose(board) == []


@pytest.mark.parametrize("code", SICK)
def test_each_fault_gives_its_own_problem_and_a_command(code):
    (problem,) = diagnose(SICK[code])
    assert problem.code == code
    programs = ["nvidia-smi"] if code == "gpu-full" else ["./lab", "sudo", "conda"]
    assert problem.fix.split()[0] in programs
    assert subprocess.run(["sh", "-n", "-c", problem.fix]).returncode == 0


def test_an_old_wheel_is_told_what_it_has_and_what_it_needs():
    (problem,) = diagnose(SICK["torch-no-kernels"])
    assert problem.severity == "error"
    assert "sm_90" in problem.message and "sm_120" in problem.message
    assert problem.fix == "./lab setup --fresh --stack trt10-cu12"


def test_a_jetson_is_never_sent_to_a_desktop_stack():
    board = replace(
        ORIN_NANO,
        torch=Torch("2.8.0+cpu"),
        tensorrt=TensorRT(error="not installed"),
        onnxruntime=runtime([CPU], CPU),
        nvcc=None,
    )
    fixes = [problem.fix for problem in diagnose(board)]
    assert len(fixes) == 4
    assert all("jetpack" in fix or "aarch64" in fix for fix in fixes)


def test_two_onnx_runtimes_are_named_as_the_cause():
    packages = {"onnxruntime": "1.26.0", "onnxruntime-gpu": "1.26.0"}
    (problem,) = diagnose(replace(RTX_5060_TI, packages=packages, onnxruntime=runtime([CPU], CPU)))
    assert "both installed" in problem.message


@pytest.mark.parametrize(("driver", "fix"), [("12.9", "ubuntu-drivers"), ("13.0", "trt10-cu13")])
def test_a_cuda_provider_that_fails_is_a_warning_and_stops_no_step(driver, fix):
    broken = replace(runtime([CUDA, CPU], CPU), cuda_error="no kernel image")
    newest = Driver({"12.9": "575.64", "13.0": "580.65"}[driver], driver)
    (problem,) = diagnose(board := replace(RTX_5060_TI, onnxruntime=broken, driver=newest))
    assert board.lacks("gpu") is None and problem.severity == "warning"
    assert "no kernel image" in problem.message and "sm_120" in problem.message
    assert fix in problem.fix


def test_the_cpu_provider_is_probed_apart_from_cudas(monkeypatch, graph_file):
    from labkit.graph import onnx_runtime

    class Doomed(Worker):
        def call(self, *_):
            return super().call("os:abort")

    monkeypatch.setattr(onnx_runtime, "Worker", Doomed)
    monkeypatch.setattr(onnx_runtime.ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnx_runtime, "_try_cuda", cache(onnx_runtime._try_cuda.__wrapped__))
    found = onnx_runtime.describe()
    assert "took the process down" in found["cuda_error"]
    assert {node["provider"] for node in found["nodes"]} == {CPU}
    graph = graph_file("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert onnx_runtime.open_on_gpu(graph, 0).get_providers() == [CPU]


@pytest.mark.parametrize("code", ["no-driver", "driver-too-old", "driver-mismatch"])
def test_under_wsl_the_driver_is_windowss(code):
    (problem,) = diagnose(replace(SICK[code], wsl=True))
    assert "Windows" in problem.fix and "sudo" not in problem.fix


def test_a_name_that_nvml_garbles_is_left_out():
    assert _ask(b"\xf8".decode) is None


def test_a_jetson_has_half_its_memory_for_each_side_and_is_told_of_slow_builds():
    assert replace(ORIN_NANO, memory_gib=7.4).room_gib == 3.7
    assert replace(RTX_5060_TI, memory_gib=8).room_gib == 8
    assert "minutes" in ORIN_NANO.build_notice and NO_GPU.build_notice is None


def test_what_a_board_lacks():
    assert RTX_5060_TI.lacks("gpu") is None
    assert (NO_GPU.lacks("tensorrt"), NO_GPU.lacks("gpu")) == (None, "no GPU")
    assert "no kernel image" in SICK["torch-no-kernels"].lacks("gpu")
    assert "cannot run on this GPU" in SICK["tensorrt-fails"].lacks("gpu")
    assert SICK["tensorrt-unusable"].lacks("torch") is None


def test_the_summary_has_the_released_keys():
    always = {"GPU", "TensorRT", "torch", "ONNX Runtime", "Python"}
    assert NO_GPU.summary().keys() == always
    assert RTX_5060_TI.summary().keys() == always | {"Driver"}
    silent = replace(ORIN_NANO, jetson=replace(ORIN_NANO.jetson, power_mode=None))
    assert silent.summary().keys() == always | {"Jetson", "Power mode"}


@pytest.mark.parametrize("board", [RTX_5060_TI, ORIN_NANO, NO_GPU])
def test_a_board_survives_json(board):
    assert Board.from_dict(json.loads(json.dumps(board.as_dict()))) == board


def test_a_jetson_is_read_from_its_files_and_nvpmodel(tmp_path, monkeypatch):
    assert describe_jetson(tmp_path) is None
    files = {
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.2, GCID: 1, BOARD: generic\n",
        "proc/device-tree/model": "NVIDIA Jetson Orin Nano\0",
        "bin/nvpmodel": "#!/bin/sh\necho 'NV Power Mode: 15W'\necho 0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert vars(describe_jetson(tmp_path)) == {
        "model": "NVIDIA Jetson Orin Nano",
        "release": "36.4.2",
        "power_mode": "15W",
    }


@pytest.mark.parametrize(("device_class", "found"), [("0x030000", True), ("0x060400", False)])
def test_only_a_display_controller_counts_as_a_card(tmp_path, device_class, found):
    device = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text(device_class)
    assert nvidia_card_on_bus(tmp_path) is found


def test_onnx_runtime_is_placed_node_by_node(this_board):
    nodes = this_board.onnxruntime.nodes
    assert {node["node"] for node in nodes} >= {"conv", "relu", "matmul"}
    if this_board.gpu is None:
        assert len(this_board.onnxruntime.cpu_nodes) == len(nodes)


def test_a_library_that_crashes_or_is_missing_is_an_error_of_the_boards(monkeypatch):
    monkeypatch.setattr(
        "labkit.base.machine.board._PROBES", ("os:abort", "no_such:probe", "builtins:dict")
    )
    board = labkit.describe_board()
    assert "took the process down (Aborted)" in board.torch.error
    assert "ModuleNotFoundError" in board.tensorrt.error


def test_a_checks_own_description_of_the_board_is_the_same(this_board, one_worker):
    assert describe_board_in(one_worker) == this_board
