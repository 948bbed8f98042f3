"""labkit run."""

import sys
from pathlib import Path

import click

from labkit.board import describe_board
from labkit.cli.options import PATH
from labkit.files import ROOT
from labkit.workbook.batch import claim_folder, run_chapters
from labkit.workbook.catalogue import assign_parameters, select_chapters
from labkit.workbook.kernel import INTERRUPTED
from labkit.workbook.record import check_board_name, new_run_folder
from labkit.workbook.report import write_report
from labkit.workbook.terminal import cell_progress, print_verdicts


@click.command()
@click.argument("chapters", nargs=-1, metavar="[CHAPTER]...")
@click.option("--out", type=PATH, metavar="RUN_DIR", help="Default: results/<board>/<time>.")
@click.option("--board", "board_name", metavar="NAME", help="Default: the GPU's name.")
@click.option("-p", "given", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter.")
@click.option("--quick", is_flag=True, help="Fewer timing samples, and no torch.compile.")
@click.option("--timeout", type=click.IntRange(1), default=900, help="Seconds for one cell [900].")
@click.option("--notebooks", type=PATH, default=ROOT / "notebooks", help="Another set of chapters.")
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
