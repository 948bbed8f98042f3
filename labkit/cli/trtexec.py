"""labkit trtexec."""

from dataclasses import asdict
from pathlib import Path

import click

from labkit.cli import PATH
from labkit.cli.terminal import print_trtexec_runs
from labkit.files import strict_json
from labkit.trtexec.log import read_trtexec_log


@click.command()
@click.argument("logs", nargs=-1, required=True, type=PATH, metavar="LOG...")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object a run.")
def trtexec(logs: tuple[Path, ...], as_json: bool) -> None:
    """Read the runs in logs of trtexec or tensorrt_rtx. A failed run in them still exits 0."""
    runs = [found for log in logs for found in read_trtexec_log(log)]
    if as_json:
        # A file name need not be valid UTF-8; what is not comes out as a JSON escape.
        text = strict_json([asdict(found) for found in runs])
        click.echo(text.encode("utf-8", "backslashreplace"), nl=False)
    else:
        print_trtexec_runs(runs)
