"""labkit report."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

import click

from labkit.cli import PATH
from labkit.cli.terminal import say
from labkit.errors import UsageError
from labkit.records.runs import read_runs
from labkit.report.changes import TOLERANCE
from labkit.report.comparison import Regression, RunComparison
from labkit.report.write import write_comparison, write_run_report

_MOST_REGRESSIONS = 10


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
        say(f"Report: {write_run_report(runs[0], out)}")
    else:
        comparison = RunComparison(runs, tolerance / 100)
        page = write_comparison(comparison, out)
        _summarise(comparison)
        say(f"Report: {page}")
        if fail_on_regression and comparison.regressions:
            if all(found.run in comparison.other_boards for found in comparison.regressions):
                say("Exit 1: differences in A's favour count, even between boards.")
            sys.exit(1)
    if any(run.unreadable for run in runs):
        sys.exit(2)


def _summarise(comparison: RunComparison) -> None:
    for letter, run in zip(comparison.letters, comparison.runs, strict=True):
        say(f"{letter}: {run.board}, {run.started or 'undated'}, {run.folder}")
    for label, values in comparison.stack_differences().items():
        say(f"{label}: {' | '.join(value or 'none' for value in values)}")
    for warning in comparison.warnings():
        say(f"warning: {warning}", err=True)
    for index, letter in comparison.later:
        speeds = comparison.speeds(index)
        counts = sum((speed.tally for speed in speeds.values()), Counter[str]())
        tally = ", ".join(f"{n} {verdict}" for verdict, n in sorted(counts.items()))
        say(f"Times of {letter} against A: {tally or 'none in common'}")
        for chapter, speed in speeds.items():
            if winner := {"faster": letter, "slower": "A"}.get(speed.change.verdict):
                say(f"  {chapter}: {winner} is {speed.change.factor} faster")
    for letter, chapter, model in comparison.models:
        if model.verdict != "worse":
            say(f"{model.verdict.capitalize()} in {letter}: {chapter} {model.what}")
    for (letter, chapter), mapped in comparison.operators.items():
        say(f"Operators of {letter} against A: {chapter}: {mapped}")
        for change in mapped.changes:
            say(f"  {change.verdict}: {shorten(str(change), 200, placeholder=' …')}")
    say(f"Verdicts that flipped: {len(comparison.flips)}")
    others = comparison.other_boards
    if len(others) < len(comparison.later):
        _list("Regressions", [r for r in comparison.regressions if r.run not in others])
    if others:
        heading = "Differences between boards, in A's favour"
        _list(heading, [r for r in comparison.regressions if r.run in others])


def _list(heading: str, regressions: Sequence[Regression]) -> None:
    say(f"{heading}: {len(regressions)}")
    for one in regressions[:_MOST_REGRESSIONS]:
        say(f"  {one.run}: {one.chapter} {shorten(one.what, 200, placeholder=' …')}")
        for found in one.findings:
            place = f" at {found['node']}" if found.get("node") else ""
            say(f"    {found['code']}{place}: {shorten(found['message'], 200, placeholder=' …')}")
    if (more := len(regressions) - _MOST_REGRESSIONS) > 0:
        say(f"  and {more} more in the report")
