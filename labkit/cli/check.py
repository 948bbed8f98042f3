"""labkit check."""

import shutil
import signal
import sys
from typing import Any

import click

from labkit.base.advice import FROM_COMMAND
from labkit.base.metrics import BUILT_IN
from labkit.base.records.check import CALIBRATIONS, FAIL_ON, PRECISIONS, TIME_BUDGET
from labkit.base.records.check_rows import COLUMNS
from labkit.base.records.check_text import screen
from labkit.base.worker import Worker
from labkit.cli import PATH
from labkit.cli.terminal import printable


@click.command()
@click.argument("model")
@click.option(
    "--inputs",
    type=PATH,
    metavar="FILE|DIR",
    help="Arrays (.npz, .npy, .pt, .safetensors, .json, .pb) or pictures. Default: generated.",
)
@click.option(
    "--preprocess",
    metavar="HOW",
    help="For pictures: imagenet, unit, raw, JSON or module:function.",
)
@click.option("--precision", type=click.Choice(PRECISIONS), default="fp32")
@click.option(
    "--metric",
    multiple=True,
    metavar="[OUTPUT=]NAME",
    help=f"{', '.join(BUILT_IN)}, top1@AXIS or module:function. Default: nrmse.",
)
@click.option("--tolerance", multiple=True, metavar="[OUTPUT=]X", help="The metric's limit.")
@click.option("--reference", metavar="MODEL", help="The original, if MODEL is already converted.")
@click.option("--calibration", type=click.Choice(CALIBRATIONS), help="Default: the least harmful.")
@click.option("--smooth/--no-smooth", default=None, help="Default: the less harmful.")
@click.option(
    "--operators", default="", metavar="A,B", help="To quantise. Default: those that work here."
)
@click.option("--shapes", metavar="SPEC", help="x:1x3x224x224, x:MIN/OPT/MAX or batch=1/8/32.")
@click.option("--out", type=PATH, metavar="DIR", help="Default: results/checks/<time>.")
@click.option("--like", type=PATH, metavar="BUNDLE", help="For new weights: try its recipe first.")
@click.option("--keep-samples", is_flag=True, help="Store your inputs in the bundle, as its tests.")
@click.option(
    "--fail-on",
    type=click.Choice(FAIL_ON),
    multiple=True,
    help="With unrepaired, a verified repair exits 0. With unproven, no run on a GPU exits 1.",
)
@click.option(
    "--time-budget",
    type=float,
    default=TIME_BUDGET,
    metavar="SECONDS",
    help=f"For the search for a right and fast engine. Default: {TIME_BUDGET}.",
)
def check(model: str, **options: Any) -> None:
    """Check MODEL on this TensorRT, repair it, and write a bundle for labkit.load.

    MODEL is an ONNX file, or module:function returning a torch model and its example inputs.
    The exit status is 1 if anything is found; by default even if it was repaired.
    """
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # To end the worker.
    token = FROM_COMMAND.set(True)
    click.get_current_context().call_on_close(lambda: FROM_COMMAND.reset(token))
    with Worker() as worker:
        # Loading the ONNX libraries is most of a small check, so both processes do it at once.
        worker.start("labkit.graph.activation_ranges", "labkit.engine.inquiry")
        from labkit.check.model_check import check_model

        result = check_model(model, worker=worker, **options)
    columns = shutil.get_terminal_size((COLUMNS, 0)).columns
    for line in screen(result, max(40, min(columns, COLUMNS))):
        click.echo(printable(line))
    sys.exit(0 if result else 1)
