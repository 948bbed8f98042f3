"""Move PyTorch models to TensorRT: match the numbers first, then measure speed.

Names load on first use, so that `import labkit` and chapter 01 work when torch is broken.
"""

import importlib
from typing import TYPE_CHECKING, Any

from labkit.errors import LabkitError as LabkitError

if TYPE_CHECKING:
    from labkit.board import describe_board as describe_board
    from labkit.check.steps import ModelCheck as ModelCheck
    from labkit.check.steps import check_model as check_model
    from labkit.diagnosis import diagnose as diagnose
    from labkit.engine.backend import backend as backend
    from labkit.engine.build import build_engine as build_engine
    from labkit.engine.cuda_graph import CudaGraph as CudaGraph
    from labkit.engine.hybrid import build_hybrid as build_hybrid
    from labkit.engine.hybrid_runner import HybridRunner as HybridRunner
    from labkit.engine.inspector import inspect_engine as inspect_engine
    from labkit.engine.misreadings import find_misreadings as find_misreadings
    from labkit.engine.plugin import build_plugin as build_plugin
    from labkit.engine.plugin import load_plugin as load_plugin
    from labkit.engine.profiler import profile_layers as profile_layers
    from labkit.engine.runner import Runner as Runner
    from labkit.engine.trtexec import trtexec_command as trtexec_command
    from labkit.export import export_onnx as export_onnx
    from labkit.graph.contract import InputContract as InputContract
    from labkit.graph.grid_sample import repair_grid_sample_modes as repair_grid_sample_modes
    from labkit.graph.grid_sample_5d import rewrite_grid_sample_5d as rewrite_grid_sample_5d
    from labkit.graph.overflow import find_fp16_overflows as find_fp16_overflows
    from labkit.graph.plugin_node import rewrite_to_plugin as rewrite_to_plugin
    from labkit.graph.preprocess import fold_preprocessing as fold_preprocessing
    from labkit.graph.quantize import quantize_onnx as quantize_onnx
    from labkit.kernel.compile import build_kernel as build_kernel
    from labkit.kernel.on_torch import grid_sample_5d as grid_sample_5d
    from labkit.measure.ceilings import measure_ceilings as measure_ceilings
    from labkit.measure.contenders import Contender as Contender
    from labkit.measure.contenders import checked_contenders as checked_contenders
    from labkit.measure.contenders import repeated_in_graph as repeated_in_graph
    from labkit.measure.parity import compare as compare
    from labkit.measure.shape_set import ShapeSetRunner as ShapeSetRunner
    from labkit.measure.stopwatch import time_contenders as time_contenders
    from labkit.measure.trtexec_log import read_trtexec_log as read_trtexec_log
    from labkit.numerics import Tolerance as Tolerance
    from labkit.onnx_runtime import run_onnx as run_onnx
    from labkit.workbook.chapter import Chapter as Chapter
    from labkit.workbook.plots import plot_bars as plot_bars
    from labkit.workbook.plots import plot_images as plot_images
    from labkit.workbook.plots import plot_timings as plot_timings
    from labkit.workbook.runs import load_runs as load_runs

_HOMES = {
    "describe_board": "board",
    "check_model": "check.steps",
    "ModelCheck": "check.steps",
    "diagnose": "diagnosis",
    "export_onnx": "export",
    "run_onnx": "onnx_runtime",
    "backend": "engine.backend",
    "build_engine": "engine.build",
    "Runner": "engine.runner",
    "CudaGraph": "engine.cuda_graph",
    "build_hybrid": "engine.hybrid",
    "HybridRunner": "engine.hybrid_runner",
    "find_misreadings": "engine.misreadings",
    "repair_grid_sample_modes": "graph.grid_sample",
    "rewrite_grid_sample_5d": "graph.grid_sample_5d",
    "find_fp16_overflows": "graph.overflow",
    "plot_images": "workbook.plots",
    "compare": "measure.parity",
    "Tolerance": "numerics",
    "Contender": "measure.contenders",
    "checked_contenders": "measure.contenders",
    "time_contenders": "measure.stopwatch",
    "Chapter": "workbook.chapter",
    "load_runs": "workbook.runs",
    "plot_timings": "workbook.plots",
    "fold_preprocessing": "graph.preprocess",
    "InputContract": "graph.contract",
    "quantize_onnx": "graph.quantize",
    "inspect_engine": "engine.inspector",
    "measure_ceilings": "measure.ceilings",
    "trtexec_command": "engine.trtexec",
    "read_trtexec_log": "measure.trtexec_log",
    "build_kernel": "kernel.compile",
    "grid_sample_5d": "kernel.on_torch",
    "build_plugin": "engine.plugin",
    "load_plugin": "engine.plugin",
    "rewrite_to_plugin": "graph.plugin_node",
    "profile_layers": "engine.profiler",
    "ShapeSetRunner": "measure.shape_set",
    "repeated_in_graph": "measure.contenders",
    "plot_bars": "workbook.plots",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"labkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "LabkitError"])
