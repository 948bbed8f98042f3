"""labkit report."""

import math
import sys
from pathlib import Path
from textwrap import shorten

import click

from labkit.base.records.check_rows import finding_lines
from labkit.base.records.runs import read_runs
from labkit.cli import PATH
from labkit.cli.terminal import say
from labkit.errors import UsageError, listed
from labkit.workbook.report.changes import TOLERANCE
from labkit.workbook.report.comparison import RunComparison
from labkit.workbook.report.write import write_comparison, write_report

_MOST_SHOWN = 20


@click.command()
@click.argument("folders", nargs=-1, required=True, type=PATH, metavar="RUN_DIR...")
@click.option(
    "--out",
    type=PATH,
    metavar="FILE.html",
    help="Default: RUN_DIR/report.html, or for several runs ./comparison.html.",
)
@click.option("--fail-on-regression", is_flag=True, help="Exit 1 if a run is worse than the first.")
@click.option(
    "--tolerance",
    type=float,
    default=100 * TOLERANCE,
    metavar="PERCENT",
    help=f"How much slower a time may be, on top of its noise [{100 * TOLERANCE:g}].",
)
def report(
    folders: tuple[Path, ...], out: Path | None, fail_on_regression: bool, tolerance: float
) -> None:
    """Write a run's report, or set several runs beside the first."""
    if fail_on_regression and len(folders) == 1:
        raise UsageError("--fail-on-regression needs two runs: the baseline, then the new one")
    if not 0 <= tolerance < math.inf:
        raise UsageError(f"--tolerance is a percentage from 0 up, not {tolerance:g}")
    runs = read_runs(*folders)
    if len(runs) == 1:
        for notice in runs[0].notices():
            say(f"warning: {notice}", err=True)
        say(f"Report: {write_report(runs[0].folder, out)}")
    else:
        comparison = RunComparison(runs, tolerance / 100)
        page = write_comparison(comparison, out)
        _summarise(comparison)
        say(f"Report: {page}")
        if fail_on_regression and (comparison.regressions or comparison.not_run):
            say("Exit 1: a later run is behind A, or did not run one of A's chapters.")
            sys.exit(1)
    if any(run.unreadable for run in runs):
        sys.exit(2)


def _summarise(comparison: RunComparison) -> None:
    for letter, run in zip(comparison.letters, comparison.runs, strict=True):
        say(f"{letter}: {run.board}, {run.started or 'undated'}, {run.folder}")
    for warning in comparison.warnings():
        say(f"warning: {warning}", err=True)
    for letters, troubles in comparison.troubles().items():
        say(f"Wrong or failed in {letters}: {listed([': '.join(each) for each in troubles])}")
    for heading, differences in comparison.sections().items():
        say(f"{heading}: {len(differences)}")
        for one in differences[:_MOST_SHOWN]:
            what = shorten(one.what, 200, placeholder=" …")
            say(f"  {one.run}: {one.chapter} {one.verdict}: {what}")
            for line in finding_lines(list(one.findings)):
                say(f"  {line}")
        if len(differences) > _MOST_SHOWN:
            say(f"  and {len(differences) - _MOST_SHOWN} more in the report")
