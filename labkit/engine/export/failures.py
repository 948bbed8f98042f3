"""From the exporters' exceptions to a few lines: where in the model, why, and what to write."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import dropwhile
from tempfile import TemporaryFile
from types import FrameType

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from labkit.base.files import cache_dir, write_text
from labkit.base.redaction import hide
from labkit.base.source_lines import frames_in, is_framework, own_line
from labkit.errors import ExportError, summary

Stack = Sequence[tuple[FrameType, int]]
"""Frames with their lines, the outermost first."""
ON_VALUES = (
    "Compute both sides and choose with torch.where or torch.cond, keep a number in its tensor, "
    "and check inputs outside forward."
)
ON_LOOPS = (
    "Loop over every candidate, as with `for i in range(len(experts))`, and give those that were "
    "not chosen a weight of 0."
)
_ONE_SIZE = "Give that axis one size, or look for an int() or a number that stands for it."
_REWRITE = "Write the line with other torch operators, or run it before or after the model."
_WAY_OUT = (
    "Or call labkit.accelerate(model, lambda: model(...)), which leaves that module in torch and "
    "makes engines of the rest."
)
# How torch speaks of a dynamic axis that the trace fixed.
FIXED = re.compile(r"static shape of (\d+) for dimension inputs\S*\[(\d+)\]\.shape\[(\d+)")


class ValueRead(Exception):
    """Python read a tensor's value during a trace, at this `stack`."""

    def __init__(self, how: str, stack: Stack, fix: str) -> None:
        super().__init__(f"forward reads a tensor's value in Python, with {how}")
        self.stack, self.fix = stack, fix


def explained(
    error: BaseException, model: torch.nn.Module, inputs: list[str], fixing: str | None = None
) -> ExportError:
    """The tracebacks say where `model` was, or hold the node that it made.

    `fixing` is a line that left a dynamic axis one size, which torch only objects to afterwards.
    """
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    stack = [frame for each in chain for frame in traceback.walk_tb(each.__traceback__)]
    held = (frame.f_locals.get("node") for frame, _ in reversed(stack))
    node = next((each for each in held if isinstance(each, torch.fx.Node)), None)
    kinds, said = {type(each).__name__ for each in chain}, summary(chain[-1])[:300]
    why, fix = said, _REWRITE
    if isinstance(error, ValueRead):
        why, fix, stack = f"{error}, which an export would freeze.", error.fix, list(error.stack)
    elif "GuardOnDataDependentSymNode" in kinds:
        why, fix = "forward's course is data-dependent, which an export would freeze.", ON_VALUES
    elif fixed := FIXED.search(said):
        why = f"axis {fixed[3]} of {inputs[int(fixed[2])]!r} was fixed at {fixed[1]} by forward."
        fix = _ONE_SIZE
    elif node and "DispatchError" in kinds:
        why = f"torch has no ONNX for {node.target} on these types."
    elif node and any(type(x.meta.get("val")) is torch.SymInt for x in node.all_input_nodes):
        why = f"a setting of {node.target} follows a dynamic axis, and ONNX needs it fixed."
        fix = "Give that axis one size, or make the setting a constant."
    if torch.__version__ < "2.7":
        fix += " Before 2.7, torch can only trace, so a newer one may take it as it is."
    module, source = _place(stack, node, model)
    source = source or fixing
    where = f" In {module!r}, at" if module else " At"
    lines = [f"torch could not export {type(model).__name__}: {why}"]
    lines += [f" {where} {source}"] if source else []
    return ExportError("\n".join([*lines, f"  {fix}", f"  {_WAY_OUT}"]), module, source)


def _place(
    stack: Stack, node: torch.fx.Node | None, model: torch.nn.Module
) -> tuple[str | None, str | None]:
    """The module's path, and the line."""
    paths = {id(module): path for path, module in model.named_modules()}
    inside = list(dropwhile(lambda at: at[0].f_locals.get("self") is not model, stack))[::-1]
    if inside:
        owners = (paths.get(id(frame.f_locals.get("self"))) for frame, _ in inside)
        places = [(frame.f_code.co_filename, line) for frame, line in inside]
        source = own_line([(*place, linecache.getline(*place)) for place in places])
        return next(path for path in owners if path is not None), source
    if node is None:
        return None, None
    scopes = list(node.meta.get("nn_module_stack", {}).values())
    wrappers = sum(kind.startswith(("labkit.check", "labkit.engine")) for _, kind in scopes)
    module = ".".join(scopes[-1][0].split(".")[wrappers:]) if scopes else None
    return module, own_line(frames_in(node.stack_trace or ""))


def record_helpers_lines() -> None:
    """During an export. For each node, torch would keep only the frames that are named forward."""

    def of_the_model(stack: traceback.StackSummary) -> traceback.StackSummary:
        inside = dropwhile(lambda at: at.name != "forward", stack)
        kept = [at for at in inside if at.name == "forward" or not is_framework(at.filename)]
        return traceback.StackSummary.from_list(kept)

    if mode := get_proxy_mode():
        vars(mode.tracer)["_filter_traceback_frames"] = of_the_model


@contextmanager
def output_kept(name: str) -> Iterator[None]:
    """The exporters print whole graphs, also from C++. An ExportError gets that as its `log`."""
    with TemporaryFile("w+", buffering=1, errors="replace") as printed:
        try:
            with ExitStack() as undo, redirect_stdout(printed), redirect_stderr(printed):
                for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
                    stream.flush()
                    undo.callback(os.close, usual := os.dup(stream.fileno()))
                    undo.callback(os.dup2, usual, stream.fileno())
                    os.dup2(printed.fileno(), stream.fileno())
                yield
        except ExportError as error:
            printed.seek(0)
            if text := printed.read():
                with suppress(OSError):
                    write_text(log := cache_dir() / "exports" / f"{name}.log", hide(text))
                    error.log, error.args = log, (f"{error}\n  The exporter's output: {log}",)
            raise
