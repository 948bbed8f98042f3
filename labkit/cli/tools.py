"""The commands that hand over to another program."""

import importlib.util
import os
import sys
from typing import NoReturn

import click

from labkit.errors import UnavailableError
from labkit.files import ROOT

_PASS_THROUGH = {"ignore_unknown_options": True}


@click.command("open", context_settings=_PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def open_lab(arguments: tuple[str, ...]) -> None:
    """Start JupyterLab on the chapters. Further arguments go to JupyterLab."""
    os.environ["JUPYTER_PREFER_ENVPATH"] = "1"  # This environment's kernel, not the user's.
    _become("jupyterlab", "--LabApp.default_url=/lab/tree/notebooks", *arguments)


@click.command(context_settings=_PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def test(arguments: tuple[str, ...]) -> None:
    """Run the tests; those that need a GPU skip without one. Further arguments go to pytest."""
    _become("pytest", *arguments)


def _become(module: str, *arguments: str) -> NoReturn:
    if importlib.util.find_spec(module) is None:
        raise UnavailableError(f"{module} is not installed. Run: pip install -e '.[lab]'")
    os.chdir(ROOT)
    os.execv(sys.executable, [sys.executable, "-m", module, *arguments])
