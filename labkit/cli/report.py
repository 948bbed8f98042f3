"""labkit report."""

from pathlib import Path

import click

from labkit.cli.options import PATH
from labkit.workbook.report import write_report


@click.command()
@click.argument("run_dir", type=PATH)
@click.option("--out", type=PATH, metavar="FILE.html", help="Default: RUN_DIR/report.html.")
def report(run_dir: Path, out: Path | None) -> None:
    """Write the report of a run again, from its JSON and plots."""
    click.echo(f"Report: {write_report(run_dir, out)}")
