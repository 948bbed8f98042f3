"""labkit verify and audit: whether what you have runs on this board."""

import sys
from pathlib import Path

import click

import labkit
from labkit.cli import PATH
from labkit.cli.terminal import say
from labkit.errors import EngineRefusedError, RunError, UnavailableError


@click.command()
@click.argument("bundle", type=PATH)
def verify(bundle: Path) -> None:
    """Load BUNDLE on this board, and run its tests.

    The exit status is 1 if it is wrong or damaged, or if there is no GPU to prove it on.
    """
    try:
        module = labkit.load(bundle)
    except (EngineRefusedError, RunError, UnavailableError) as error:
        say(f"Not verified: {error}", err=True)
        sys.exit(1)
    say(f"Verified: {module.extra_repr()}")


@click.command()
@click.argument("folder", type=PATH)
def audit(folder: Path) -> None:
    """List what in FOLDER must be rebuilt for this board, and exit with 1 if anything must."""
    table = labkit.audit(folder)
    for row in table.itertuples():
        say(f"{row.file}: {row.kind}{row.built_by and f', built by {row.built_by}'}")
        say(f"  runs here: {row.runs} ({row.reason})")
        if row.command:
            say(f"  to rebuild: {row.command}")
    refused, unknown = (table.runs == "no").sum(), (table.runs == "unknown").sum()
    say(f"Of {len(table)} file(s), {refused} must be rebuilt, and {unknown} cannot be judged.")
    sys.exit(1 if refused else 0)
