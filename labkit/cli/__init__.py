"""The labkit command. Exit 0: all is well. 1: something failed. 2: the call is unusable."""

import sys

import click

from labkit.cli import check, report, run, tools, trtexec
from labkit.errors import LabkitError


@click.group(
    commands=[run.run, report.report, check.check, trtexec.trtexec, tools.open_lab, tools.test],
    context_settings={"help_option_names": ["-h", "--help"]},
)
def cli() -> None:
    """The TensorRT lab workbook: match the numbers first, then measure speed."""


def main() -> None:
    try:
        cli(prog_name="labkit")
    except (LabkitError, OSError) as error:
        click.echo(f"labkit: {error}", err=True)
        sys.exit(2)
