"""Other paths to labkit's modules: the short ones, and those that a release had."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

# Each path, with the modules that now hold its names. A row is never removed.
ALIASES = {
    "board": "machine.board",
    "check.result": "records.check",
    "check.steps": "check.stages",
    "diagnosis": "machine.diagnosis",
    "engine.binding": "runtime.binding",
    "engine.call": "runtime.call",
    "engine.cuda_graph": "runtime.cuda_graph",
    "engine.hybrid_runner": "runtime.hybrid",
    "engine.inspector": "runtime.inspector",
    "engine.one_run": "runtime.trial",
    "engine.profiler": "runtime.profiler",
    "engine.runner": "runtime.runner",
    "engine.trial": "runtime.trial",
    "engine.trtexec": "trtexec.command",
    "export": "export.from_torch",
    "graph.contract": "records.input_contract graph.preprocess.fold",
    "graph.grid_sample_5d": "rules.grid_sample_5d",
    "graph.half": "graph.precision.convert",
    "graph.overflow": "graph.precision.overflow",
    "graph.pixels": "records.pixels",
    "graph.preprocess": "graph.preprocess.fold",
    "grids": "workbook.models",
    "measure.trtexec_figures": "trtexec.figures",
    "measure.trtexec_log": "trtexec.log",
    "measure.trtexec_run": "trtexec.run",
    "models": "workbook.models workbook.transformer records.pixels",
    "onnx_runtime": "export.onnx_runtime",
    "plots": "workbook.plots workbook.precision_plots",
    "shape_choice": "measure.shape_choice",
    "warps": "workbook.warps workbook.warp_times",
    "workbook.record": "records.chapter",
    "workbook.runs": "records.runs",
}


def imports_of(file: str) -> dict[str, str]:
    """The module behind each name that a file imports from labkit's modules."""
    nodes = ast.walk(ast.parse(Path(file).read_bytes()))
    imports = [(n.module or "", n.names) for n in nodes if isinstance(n, ast.ImportFrom)]
    return {a.name: home for home, names in imports for a in names if home.startswith("labkit.")}


def find(module: str, name: str, homes: Sequence[str]) -> Any:
    """`module.name`, on first use: a submodule, or what the first of `homes` has by that name."""
    if not name.startswith("_"):
        if hasattr(sys.modules[module], "__path__") and importlib.util.find_spec(
            f"{module}.{name}"
        ):
            return importlib.import_module(f"{module}.{name}")
        for home in map(importlib.import_module, homes):
            if hasattr(home, name):
                return getattr(home, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _homes(module: str) -> list[str]:
    return [f"labkit.{home}" for home in ALIASES.get(module.removeprefix("labkit."), "").split()]


class _Module(ModuleType):
    """A package, or an alias: what it lacks is looked for."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__" and not hasattr(self, "__file__"):
            return [name for name in dir(self) if not name.startswith("_")]
        return find(self.__name__, name, _homes(self.__name__))

    def __dir__(self) -> list[str]:
        homes = map(importlib.import_module, _homes(self.__name__))
        return sorted({*vars(self), *(name for home in homes for name in vars(home))})


class _Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if not name.startswith("labkit."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, cls(name, "")) if _homes(name) else None
        if spec.submodule_search_locations is None and not _homes(name):
            return None
        spec.loader = cls(name, spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)


sys.meta_path.insert(0, _Importer)
