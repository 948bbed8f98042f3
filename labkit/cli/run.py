"""labkit run."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from labkit.base.files import (
    SHIPPED,
    WORKBOOK_VARIABLE,
    cache_dir,
    find_workbook,
    own_folder,
    workbook,
)
from labkit.base.machine.board import describe_board
from labkit.base.machine.bootstrap.install import is_jetson
from labkit.base.machine.gpu import use_gpu, visible_uuid
from labkit.base.machine.installation import same_call
from labkit.base.records.chapter import check_board_name, new_run_folder
from labkit.base.redaction import declare
from labkit.cli import PATH
from labkit.cli.terminal import print_verdicts, progress, say
from labkit.engine.kernel.headers import OFFLINE_VARIABLE, download_notice
from labkit.errors import UsageError
from labkit.workbook.batch.catalogue import assign_parameters, passed_over, select_chapters
from labkit.workbook.batch.interruption import catching_signals
from labkit.workbook.batch.kernel import keep_bytecode
from labkit.workbook.batch.resume import RunFolder, describe_setting, entry_for
from labkit.workbook.batch.run import Batch

_WAITING = "Waiting for another run to finish with this GPU. --gpu chooses another."


@click.command()
@click.argument("chapters", nargs=-1, metavar="[CHAPTER]...")
@click.option(
    "--out",
    type=PATH,
    metavar="RUN_DIR",
    help="A new folder, or a run to resume. Default: results/<board>/<time>.",
)
@click.option("--board", "board_name", metavar="NAME", help="Default: the GPU's name.")
@click.option("--gpu", metavar="INDEX|UUID", help="The GPU to use, as nvidia-smi -L lists it.")
@click.option("-p", "given", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter.")
@click.option("--quick", is_flag=True, help="Fewer timing samples, and no torch.compile.")
@click.option(
    "--timeout", type=click.IntRange(1), default=900, help="Seconds without progress [900]."
)
@click.option("--notebooks", type=PATH, metavar="DIR", help="Another set of chapters.")
@click.option("--offline", is_flag=True, help="Download no headers and no weights.")
@click.option("--cluster", metavar="ADDRESS", help="Run on every board of a Ray cluster, or local.")
@click.option("--each-gpu", is_flag=True, help="With --cluster: each GPU, not each kind of board.")
@click.option(
    "--send", multiple=True, metavar="PATH", help="With --cluster: a further file or folder."
)
@click.option("--any-card", is_flag=True, hidden=True)  # A cluster resumes on any card of the kind.
def run(
    chapters: tuple[str, ...],
    out: Path | None,
    board_name: str | None,
    gpu: str | None,
    given: tuple[tuple[str, str], ...],
    quick: bool,
    timeout: int,
    notebooks: Path | None,
    offline: bool,
    cluster: str | None,
    each_gpu: bool,
    send: tuple[str, ...],
    any_card: bool,
) -> None:
    """Run chapters, by number or name (default: all), and write a report."""
    if notebooks and (home := find_workbook(notebooks)):
        os.environ[WORKBOOK_VARIABLE] = str(home)
    notebooks = notebooks or workbook() / "notebooks"
    selected = select_chapters(notebooks, chapters)
    parameters = assign_parameters(selected, given, quick=quick)
    declare(pair for own in parameters.values() for pair in own.items())
    if cluster is not None:
        if gpu is not None or board_name is not None:
            raise UsageError("--cluster finds and names the boards. Leave out --gpu and --board.")
        from labkit.cli.cluster import run_on_cluster

        flags = ["--timeout", str(timeout)]
        if quick:
            flags.append("--quick")
        if offline:
            flags.append("--offline")
        sys.exit(run_on_cluster(cluster, selected, given, flags, out, send, each_gpu=each_gpu))
    if each_gpu or send:
        raise UsageError("--each-gpu and --send need --cluster")
    if offline:
        os.environ.update({OFFLINE_VARIABLE: "1", "HF_HUB_OFFLINE": "1"})
    entries = {c.name: entry_for(c, parameters[c.name]) for c in selected}
    if out is None and board_name is not None:
        check_board_name(board_name)
    if gpu is not None:
        use_gpu(gpu)
    keep_bytecode()

    with ExitStack() as held:
        journal = _take(out, held) if out else None
        # Runs on one GPU take turns, since each would slow what the other times. Describing
        # the board also works the GPU, so that comes after.
        if (uuid := visible_uuid()) or is_jetson():
            turns = cache_dir() / "gpus" / (uuid or "jetson")
            held.enter_context(own_folder(turns, waiting=lambda: say(_WAITING, err=True)))
        board = describe_board()
        board_name = board_name or board.name
        journal = journal or _take(new_run_folder(board_name), held)
        resume = same_call(None if out else journal.folder)
        interruption = held.enter_context(catching_signals())

        setting = describe_setting(board, board_name, None if any_card else uuid)
        notes = [*journal.admit(setting, entries), board.build_notice]
        if any((c.defaults | parameters[c.name]).get("headers") == "" for c in selected):
            notes.append(download_notice())
        notes += [] if chapters else passed_over(notebooks).values()
        facts = board.summary()
        say(f"GPU: {facts['GPU']}; {facts['TensorRT']}; torch {facts['torch']}", err=True)
        if workbook() != SHIPPED:
            say(f"Workbook: {workbook()}", err=True)
        for note in filter(None, notes):
            say(note, err=True)
        with progress() as show:

            def on_cell(chapter: str, index: int, count: int) -> None:
                show(chapter, index + 1, count, f"{count} cells")

            batch = Batch(journal, board, board_name, timeout, interruption, on_cell)
            try:
                records = batch.run(selected, parameters)
            except OSError:
                say(f"Finished chapters are kept. To run the rest: {resume}", err=True)
                raise
        if records:
            # Only now, so that a call that is refused does not wait for the report's libraries.
            from labkit.workbook.report.write import write_report

            print_verdicts(records)
            click.echo()
            say(f"Report: {write_report(journal.folder)}")
    if interruption.signal:
        say(f"Interrupted. To run what is unfinished: {resume}", err=True)
        sys.exit(128 + interruption.signal)
    sys.exit(int(any(record.status == "failed" for record in records)))


def _take(folder: Path, held: ExitStack) -> RunFolder:
    held.enter_context(own_folder(folder))
    return RunFolder.read(folder)
