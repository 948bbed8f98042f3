"""The labkit command. Exit 0: all is well. 1: something failed. 2: the call is unusable."""

import errno
import importlib
import io
import os
import sys
from pathlib import Path
from typing import Any, TextIO

import click

from labkit.base.files import DISK_FULL, cache_dir, user_path
from labkit.base.redaction import hide
from labkit.errors import LabkitError


class _UserPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(user_path(value), param, ctx)


PATH = _UserPath(path_type=Path)
# Each is imported when it is called, so that none waits for another's libraries.
_COMMANDS = {
    "run": "run:run",
    "open": "tools:open_lab",
    "report": "report:report",
    "check": "check:check",
    "verify": "verify:verify",
    "audit": "verify:audit",
    "trtexec": "trtexec:trtexec",
    "init": "tools:init",
    "test": "tools:test",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name].split(":")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit 1, which means that something failed.
            click.echo("labkit: interrupted", err=True)
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
def cli() -> None:
    """The TensorRT lab workbook: match the numbers first, then measure speed."""


class _Output(io.FileIO):
    """What nobody is left to read, after `| head` or a closed terminal, is dropped."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(data)


def _tolerant(stream: TextIO | None) -> TextIO:
    """Python gives None for one that was closed from the start."""
    if stream is None:
        return Path(os.devnull).open("w", errors="replace")
    raw = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)


def main() -> None:
    if (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__):  # Not a caller's own.
        sys.stdout, sys.stderr = _tolerant(sys.stdout), _tolerant(sys.stderr)
    # jsonschema imports this if it can, to check IRIs. No notebook has one, and it takes seconds.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        cli(prog_name="labkit")
    except (LabkitError, OSError) as error:
        click.echo(f"labkit: {hide(str(error))}", err=True)
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            scratch = os.environ.get("TMPDIR", "/tmp")
            click.echo(f"Make room for the results, in {scratch} and in {cache_dir()}.", err=True)
        sys.exit(2)
