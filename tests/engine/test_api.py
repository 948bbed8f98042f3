"""Every TensorRT name and argument that labkit and the notebooks use, against NVIDIA's bindings.

LABKIT_TEST_BINDINGS names folders into which pip has put tensorrt-cu12-bindings alone. Only their
names and signatures are read. Nothing here builds or runs, so it proves no behaviour.
"""

import ast
import io
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import nbformat
import pytest

import labkit
from labkit.base.files import ROOT

FOLDERS = list(filter(None, os.environ.get("LABKIT_TEST_BINDINGS", "").split(os.pathsep)))
pytestmark = [
    pytest.mark.skipif(not FOLDERS, reason="LABKIT_TEST_BINDINGS is not set"),
    pytest.mark.parametrize("folder", FOLDERS or [""], ids=os.path.basename),
]
# The bindings link to these, so each gets a body that aborts.
SYMBOLS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry
getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"""
LIST = """
import importlib, json, os, sys
def members(owner, prefix=""):
    for name in (name for name in dir(owner) if name[0] != "_" or name == "__init__"):
        yield prefix + name, getattr(member := getattr(owner, name), "__doc__", None) or ""
        if isinstance(member, type) and prefix.count(".") < 2:
            yield from members(member, f"{prefix}{name}.")
print(json.dumps(dict(members(importlib.import_module(sys.argv[1])))), flush=True)
os._exit(0)"""
# What a variable of this name holds, in the files that reach TensorRT.
HOLDS = {
    "builder": "Builder",
    "config": "IBuilderConfig IRuntimeConfig",
    "definition": "INetworkDefinition",
    "inspector": "EngineInspector",
    "parser": "OnnxParser",
    "raw": "ICudaEngine IExecutionContext",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
}
# Each is used only after labkit has asked whether the release has it.
ASKED_FOR = re.compile(
    r"\.FP16|runtime_(cache|config)$|DynamicShapes|speciali|cache\.config|_raw\."
    r"|^when\.(EAGER|LAZY)$|^config\.set_execution_context_allocation_strategy$"
)


def listed(module, **variables):
    found = subprocess.check_output(
        [sys.executable, "-c", LIST, module], env=os.environ | variables
    )
    return json.loads(found)


@cache
def api_of(folder, scratch):
    source = "".join(f"void {name}(void) {{ __builtin_abort(); }}\n" for name in SYMBOLS.split())
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        for library in (scratch / f"lib{name}.so.{major}" for major in (10, 11)):
            if not library.exists():
                command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
                subprocess.run(command, input=source, text=True, check=True)
    return listed("tensorrt_bindings", PYTHONPATH=folder, LD_LIBRARY_PATH=str(scratch))


@cache
def installed_api():
    return listed(labkit.backend().trt.__name__)


@pytest.fixture
def apis(folder, tmp_path_factory):
    """This release's, and the last parts of all names in any release."""
    scratch = tmp_path_factory.getbasetemp()
    every = [installed_api(), *(api_of(each, scratch) for each in FOLDERS)]
    return api_of(folder, scratch), {name.rpartition(".")[2] for api in every for name in api}


@cache
def sources():
    found = {path: path.read_text() for path in (ROOT / "labkit").rglob("*.py")}
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        cells = nbformat.read(path, 4).cells
        code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
        found[path] = re.sub(r"(?m)^%step .*", "", code)
    return [
        (path.name, ast.parse(text))
        for path, text in found.items()
        if re.search(r"\btrt\b|backend\(\)|\.raw\b|\blayer\.\w+_mode", text)
    ]


@cache
def not_tensorrts():
    """Names that something else has too, so that a variable's kind cannot be told from them."""
    import numpy
    import onnx_ir
    import pandas
    import torch

    trees = [ast.parse(path.read_text()) for path in (ROOT / "labkit").rglob("*.py")]
    own = (node for tree in trees for node in ast.walk(tree))
    kinds = (
        str,
        dict,
        list,
        set,
        io.FileIO,
        Path,
        numpy,
        torch,
        torch.Tensor,
        pandas.DataFrame,
        onnx_ir,
    )
    return {name for kind in kinds for name in dir(kind)} | {
        node.name if isinstance(node, ast.FunctionDef) else ast.unparse(node).rpartition(".")[2]
        for node in own
        if isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "ctx", 0), ast.Store)
    }


def accepts(doc, call):
    """Whether a signature in a pybind11 docstring takes this call's arguments."""
    for given in re.findall(r"^(?:\d+\. )?\w+\((.*)\) ->", doc, re.M):
        parameters = re.findall(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)", given)
        parameters = [pair for pair in parameters if pair[0] != "self"]
        rest, named = dict(parameters[len(call.args) :]), {each.arg for each in call.keywords}
        needed = {name for name, text in rest.items() if " = " not in text}
        spread = any(isinstance(argument, ast.Starred) for argument in call.args)
        fits = len(call.args) <= len(parameters) and named <= rest.keys()
        if fits and (spread or needed <= named):
            return True
    return ") ->" not in doc  # A function in Python has none.


def faults(tree, api, known):
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and "trt." in (base := ast.unparse(node.bases[:1])):
            methods = (each.name for each in node.body if isinstance(each, ast.FunctionDef))
            names = (f"{base.partition('trt.')[2]}.{method}" for method in methods)
            yield from (f"no {name}" for name in names if name not in api)
        if not isinstance(node, ast.Attribute) or node.attr.startswith("_"):
            continue
        holder = ast.unparse(node.value).rpartition(".")[2].lstrip("_")
        if path := re.search(r"\btrt\.([\w.]+)$", ast.unparse(node)):
            names = [path[1]]
        elif holder in HOLDS and (node.attr in known or node.attr not in not_tensorrts()):
            names = [f"{kind}.{node.attr}" for kind in HOLDS[holder].split()]
        elif node.attr in known - not_tensorrts():
            names = [name for name in api if name.endswith(f".{node.attr}")]
        else:
            continue
        docs = [api.get(f"{name}.__init__", api[name]) for name in names if name in api]
        if not docs and not ASKED_FOR.search(ast.unparse(node)):
            yield f"no {ast.unparse(node)}"
        elif docs and node in calls and not any(accepts(doc, calls[node]) for doc in docs):
            yield f"not these arguments: {ast.unparse(calls[node])}"


def test_the_release_has_what_is_used(apis):
    found = [f"{file}: {fault}" for file, tree in sources() for fault in faults(tree, *apis)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "line",
    [
        "trt.BuilderFlag.NO_SUCH",
        "config.set_flagg(1)",
        "self.builder.create_network(1, 2)",
        "context.set_input_shape(name, dims=shape)",
        "trt.OnnxParser(network)",
        "class Own(trt.IProfiler):\n def report_time(self): ...",
    ],
)
def test_a_wrong_use_is_noticed(apis, line):
    assert len(list(faults(ast.parse(line), *apis))) == 1
