"""The labkit command. Exit 0: all is well. 1: a chapter failed. 2: the call is unusable."""

import importlib.util
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import click

from labkit.board import describe_board
from labkit.errors import LabkitError, UnavailableError
from labkit.files import ROOT, strict_json
from labkit.measure.trtexec_log import read_trtexec_log
from labkit.workbook.batch import claim_folder, run_chapters
from labkit.workbook.catalogue import assign_parameters, select_chapters
from labkit.workbook.kernel import INTERRUPTED
from labkit.workbook.record import check_board_name, new_run_folder
from labkit.workbook.report import write_report
from labkit.workbook.terminal import cell_progress, print_trtexec_runs, print_verdicts

_PATH = click.Path(path_type=Path)
_PASS_THROUGH = {"ignore_unknown_options": True}


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def cli() -> None:
    """The TensorRT lab workbook: match the numbers first, then measure speed."""


@cli.command()
@click.argument("chapters", nargs=-1, metavar="[CHAPTER]...")
@click.option("--out", type=_PATH, metavar="RUN_DIR", help="Default: results/<board>/<time>.")
@click.option("--board", "board_name", metavar="NAME", help="Default: the GPU's name.")
@click.option("-p", "given", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter.")
@click.option("--quick", is_flag=True, help="Fewer timing samples, and no torch.compile.")
@click.option("--timeout", type=click.IntRange(1), default=900, help="Seconds for one cell [900].")
@click.option(
    "--notebooks", type=_PATH, default=ROOT / "notebooks", help="Another set of chapters."
)
def run(
    chapters: tuple[str, ...],
    out: Path | None,
    board_name: str | None,
    given: tuple[tuple[str, str], ...],
    quick: bool,
    timeout: int,
    notebooks: Path,
) -> None:
    """Run chapters, by number or name (default: all), and write a report."""
    selected = select_chapters(notebooks, chapters)
    parameters = assign_parameters(selected, given, quick=quick)
    if out is not None:
        claim_folder(out)
    elif board_name is not None:
        check_board_name(board_name)
    board = describe_board()
    board_name = board_name or board.name
    folder = out or new_run_folder(board_name)
    facts = board.summary()
    click.echo(f"GPU: {facts['GPU']}; {facts['TensorRT']}; torch {facts['torch']}", err=True)

    with cell_progress() as on_cell:
        records = run_chapters(
            selected,
            parameters,
            folder,
            board,
            board_name=board_name,
            timeout=timeout,
            on_cell=on_cell,
        )
    page = write_report(folder)
    print_verdicts(records)
    click.echo(f"\nReport: {page}")
    if records[-1].error == INTERRUPTED:
        sys.exit(130)
    sys.exit(int(any(record.status == "failed" for record in records)))


@cli.command()
@click.argument("run_dir", type=_PATH)
@click.option("--out", type=_PATH, metavar="FILE.html", help="Default: RUN_DIR/report.html.")
def report(run_dir: Path, out: Path | None) -> None:
    """Write the report of a run again, from its JSON and plots."""
    click.echo(f"Report: {write_report(run_dir, out)}")


@cli.command()
@click.argument("logs", nargs=-1, required=True, type=_PATH, metavar="LOG...")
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


@cli.command("open", context_settings=_PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def open_lab(arguments: tuple[str, ...]) -> None:
    """Start JupyterLab on the chapters. Further arguments go to JupyterLab."""
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # This environment's kernel, not the user's.
    _become("jupyterlab", "--LabApp.default_url=/lab/tree/notebooks", *arguments)


@cli.command(context_settings=_PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def test(arguments: tuple[str, ...]) -> None:
    """Run the tests; those that need a GPU skip without one. Further arguments go to pytest."""
    _become("pytest", *arguments)


def _become(module: str, *arguments: str) -> NoReturn:
    if importlib.util.find_spec(module) is None:
        raise UnavailableError(f"{module} is not installed. Run: pip install -e '.[lab]'")
    os.chdir(ROOT)
    os.execv(sys.executable, [sys.executable, "-m", module, *arguments])


def main() -> None:
    try:
        cli(prog_name="labkit")
    except (LabkitError, OSError) as error:
        click.echo(f"labkit: {error}", err=True)
        sys.exit(2)
