"""Move PyTorch models to TensorRT: match the numbers first, then measure speed.

The imports below are the public names. Each loads on first use, so that `import labkit` and
chapter 01 work when torch is broken. docs/code.md has a map of the folders.
"""
# ruff: noqa: F401

import ast
import importlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit.errors import LabkitError

if TYPE_CHECKING:
    from labkit.base.comparing import Tolerance, compare
    from labkit.base.machine.board import describe_board
    from labkit.base.machine.diagnosis import cuda_series, diagnose, generation, sm
    from labkit.base.records.input_contract import InputContract
    from labkit.base.records.operators import describe_operators
    from labkit.base.records.runs import load_runs
    from labkit.base.records.schema import Problem
    from labkit.base.threads import side_by_side
    from labkit.check.audit import audit
    from labkit.check.loading import load
    from labkit.check.model_check import ModelCheck, check_model
    from labkit.check.pipeline.accelerating import accelerate
    from labkit.engine.backend import backend
    from labkit.engine.build import build_engine
    from labkit.engine.export.from_torch import export_onnx, quiet_exporter
    from labkit.engine.hybrid import build_hybrid
    from labkit.engine.kernel.compile import build_kernel, gpu_code, plugin_source
    from labkit.engine.kernel.on_torch import grid_sample_5d, workspace_bytes
    from labkit.engine.measure.ceilings import byte_ledger, count_flops, measure_ceilings
    from labkit.engine.measure.contenders import Contender, checked_contenders, repeated_in_graph
    from labkit.engine.measure.launches import first_call_seconds, list_launches
    from labkit.engine.measure.shape_set import ShapeSetRunner
    from labkit.engine.measure.stopwatch import time_contenders
    from labkit.engine.network import find_misreadings
    from labkit.engine.node_tests import node_tests, untested_operators
    from labkit.engine.operators import map_operators
    from labkit.engine.plugin import build_plugin, load_plugin
    from labkit.engine.runtime.cuda_graph import CudaGraph
    from labkit.engine.runtime.hybrid import HybridRunner
    from labkit.engine.runtime.inspector import inspect_engine, profile_layers, read_layers
    from labkit.engine.runtime.runner import Runner
    from labkit.engine.runtime.trial import Trial, build_and_run, check_in_new_process, try_engine
    from labkit.engine.store import write_engine
    from labkit.engine.trtexec.command import find_trtexec, trtexec_command
    from labkit.engine.trtexec.log import read_trtexec_log
    from labkit.engine.trtexec.run import run_trtexec
    from labkit.graph.grid_sample import rewrite_to_plugin
    from labkit.graph.model_file import load_model
    from labkit.graph.onnx_runtime import run_onnx
    from labkit.graph.precision.convert import convert_to_fp16
    from labkit.graph.precision.overflow import find_fp16_overflows
    from labkit.graph.preprocess import attach_contract, fold_preprocessing
    from labkit.graph.quantize import quantize_onnx
    from labkit.graph.rules.sampling.grid_sample import repair_grid_sample_modes
    from labkit.graph.rules.sampling.volumes import rewrite_grid_sample_5d
    from labkit.plots import plot_bars, plot_images, plot_timings
    from labkit.workbook.chapter import Chapter
    from labkit.workbook.operator_plot import plot_operators

_MODULES = ("models", "plots", "shape_choice", "warps")
_HOMES = {
    imported.name: statement.module
    for statement in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(statement, ast.ImportFrom) and statement.module
    for imported in statement.names
    if statement.module.startswith("labkit.")
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"labkit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    found = getattr(importlib.import_module(_HOMES[name]), name)
    globals()[name] = found  # The search takes longer than a small kernel runs.
    return found


def __dir__() -> list[str]:
    return sorted(_HOMES)


if "torch" in sys.modules:  # Then torch.ops.labkit is there at once, as for a saved program.
    with suppress(ImportError, AttributeError):
        __getattr__("grid_sample_5d")
