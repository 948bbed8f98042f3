"""The labkit command. Exit 0: all is well. 1: something failed. 2: the call is unusable."""

import importlib
import sys
from pathlib import Path
from typing import Any

import click

from labkit.errors import LabkitError

PATH = click.Path(path_type=Path)
# Each is imported when it is called, so that none waits for another's libraries.
_COMMANDS = {
    "run": "run:run",
    "open": "tools:open_lab",
    "report": "report:report",
    "check": "check:check",
    "trtexec": "trtexec:trtexec",
    "init": "init:init",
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


def main() -> None:
    # jsonschema imports this if it can, to check IRIs. No notebook has one, and it takes seconds.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        cli(prog_name="labkit")
    except (LabkitError, OSError) as error:
        click.echo(f"labkit: {error}", err=True)
        sys.exit(2)
