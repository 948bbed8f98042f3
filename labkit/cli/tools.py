"""The commands that hand over to another program."""

import importlib.util
import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

import click

from labkit.errors import UnavailableError, UsageError
from labkit.files import IN_CHECKOUT, ROOT, SHIPPED, workbook

_PASS_THROUGH = {"ignore_unknown_options": True}


@click.command("open", context_settings=_PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def open_lab(arguments: tuple[str, ...]) -> None:
    """Start JupyterLab on the chapters. Further arguments go to JupyterLab."""
    if workbook() == SHIPPED and not IN_CHECKOUT:  # JupyterLab would save into site-packages.
        raise UsageError(
            "there is no workbook here to edit. Run: labkit init workbook && cd workbook && "
            "labkit open"
        )
    _require("jupyterlab")
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # This environment's kernel, not the user's.
    _become(workbook(), "jupyterlab", "--LabApp.default_url=/lab/tree/notebooks", *arguments)


@click.command(context_settings=_PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def test(arguments: tuple[str, ...]) -> None:
    """Run the tests; those that need a GPU skip without one. Further arguments go to pytest."""
    checkout = ROOT if IN_CHECKOUT else workbook()
    if not (checkout / "tests").is_dir():
        raise UsageError(
            "the tests are in labkit's source, so run this in a checkout. To check this "
            "install, run: labkit run 01"
        )
    _require("pytest", "pytest-timeout", "hypothesis")
    _become(checkout, "pytest", *arguments)


def _require(*packages: str) -> None:
    if missing := [p for p in packages if not importlib.util.find_spec(p.replace("-", "_"))]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise UnavailableError(f"{missing[0]} is not installed. Run: {command}")


def _become(folder: Path, module: str, *arguments: str) -> NoReturn:
    os.chdir(folder)
    os.execv(sys.executable, [sys.executable, "-m", module, *arguments])
