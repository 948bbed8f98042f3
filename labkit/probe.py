"""Asking a library about itself from another process, where it is free to crash or hang."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labkit.errors import LabkitError, summary
from labkit.files import IN_CHECKOUT, ROOT, WORKBOOK_VARIABLE, workbook, write_text


def probe(
    target: str,
    timeout: float | None = 180,
    *,
    arguments: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """What `module:function` returns in a new interpreter, or {"error": how it failed}.

    `arguments` and the answer travel as JSON. `environment` adds to this process's variables.
    """
    variables = {**child_environment(), **(environment or {})}
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch) / "answer.json"
        command = [sys.executable, "-m", "labkit.probe", target, str(answer)]
        question = json.dumps(arguments or {}, default=os.fspath).encode()
        try:
            done = subprocess.run(
                command,
                input=question,
                env=variables,
                capture_output=True,
                timeout=timeout,
                cwd=scratch,
            )
        except subprocess.TimeoutExpired:
            return {"error": f"it gave no answer in {timeout:g} s"}
        if answer.exists():
            return json.loads(answer.read_text(encoding="utf-8"))
    code = done.returncode
    ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return {"error": f"it took the process down ({ending})"}


def child_environment() -> dict[str, str]:
    """This process's environment, with this labkit and workbook at hand in any folder."""
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [str(Path(entry).absolute()) for entry in entries]
    if IN_CHECKOUT:  # site-packages stays off PYTHONPATH, where it would hide the standard library.
        paths.append(str(ROOT))
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
        WORKBOOK_VARIABLE: str(workbook()),
    }


def describe_torch() -> dict[str, Any]:
    import torch

    facts: dict[str, Any] = {"version": str(torch.__version__), "cuda": torch.version.cuda}
    if not torch.cuda.is_available():
        return facts
    facts["architectures"] = torch.cuda.get_arch_list()
    try:
        from labkit.gpu import current_gpu

        facts["gpu"] = vars(current_gpu())
        # is_available() is True on a GPU that the wheel has no kernels for. Only a launch tells.
        facts["launched"] = (torch.arange(4.0, device="cuda") * 2).sum().item() == 12
    except RuntimeError as error:
        facts["launch_error"] = summary(error)
    return facts


def _answer(target: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    module, function = target.split(":")
    try:
        return getattr(importlib.import_module(module), function)(**arguments)
    except Exception as error:
        return {"error": str(error) if isinstance(error, LabkitError) else summary(error)}


if __name__ == "__main__":
    found = _answer(sys.argv[1], json.load(sys.stdin))
    write_text(Path(sys.argv[2]), json.dumps(found))
