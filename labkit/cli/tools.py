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
from labkit.isolate import absolute_paths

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
@click.option("--all", "everything", is_flag=True, help="Also the slow ones, and the chapters.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def test(everything: bool, arguments: tuple[str, ...]) -> None:
    """Run the quick tests; those that need a GPU skip without one. The rest goes to pytest."""
    checkout = ROOT if IN_CHECKOUT else workbook()
    if not (checkout / "tests").is_dir():
        raise UsageError(
            "the tests are in labkit's source, so run this in a checkout. To check this "
            "install, run: labkit run 01"
        )
    _require("pytest", "pytest-timeout", "hypothesis")
    options = [] if everything else ["-m", "not slow"]
    if importlib.util.find_spec("xdist"):
        options += ["-n", "auto", "--maxprocesses", "4", "--dist", "loadgroup"]
    _become(checkout, "pytest", *options, *arguments)


def _require(*packages: str) -> None:
    if missing := [p for p in packages if not importlib.util.find_spec(p.replace("-", "_"))]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise UnavailableError(f"{missing[0]} is not installed. Run: {command}")


def _become(folder: Path, module: str, *arguments: str) -> NoReturn:
    variables = absolute_paths(os.environ)
    os.chdir(folder)
    os.execve(sys.executable, [sys.executable, "-m", module, *arguments], variables)
