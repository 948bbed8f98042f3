import ast
import inspect

import labkit
from labkit.files import ROOT

STAGES = [
    "models",
    "export",
    "graph",
    "kernel",
    "engine",
    "measure",
    "workbook",
    "check",
    "cli",
    "__main__",
]
PACKAGE = ROOT / "labkit"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def stage(name):
    return STAGES.index(name) if name in STAGES else -1


def test_no_stage_imports_a_later_one():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = stage(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for module in imports(path):
            assert not module.startswith("tensorrt"), f"{path} bypasses the backend"
            if module.startswith("labkit."):
                assert stage(module.split(".")[1]) <= own, f"{path} imports {module}"


def test_every_public_name_loads():
    for name in dir(labkit):
        assert callable(found := getattr(labkit, name)) and not inspect.ismodule(found)
