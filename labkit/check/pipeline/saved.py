"""An accelerated pipeline: its folder, its table and page, and loading it into a fresh one."""

import base64
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from labkit.base.files import replacing, strict_json, write_text
from labkit.base.progress import announce
from labkit.base.records.stored import reading
from labkit.check.pipeline.swap import DecoderSwap, Stage, Swap, modules_in, parts_of
from labkit.check.pipeline.weights import fingerprint, tensors_of
from labkit.errors import EngineRefusedError, UsageError
from labkit.workbook.report.pages import render

FORMAT, _MOST_BARS = 1, 16
WHOLE, OUTSIDE = "the whole run", "outside any module"
RECORD, PAGE, PLOT = "pipeline.json", "report.html", "stages.png"


@dataclass
class Record:
    """Times are before and after. `error` is the final result's, if any swap was judged."""

    stages: list[Stage]
    checks: str
    whole_ms: list[float | None]
    outside_ms: list[float | None]
    error: float | None
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> "Record":
        complaint = "is missing, damaged or not from labkit.accelerate"
        with reading(folder / RECORD, FORMAT, complaint, OSError, msgspec.MsgspecError) as stored:
            if not re.fullmatch(r"checks-\w+", stored["checks"]):
                raise ValueError("it names another folder")
            return msgspec.convert(stored, cls)


class Accelerated:
    """What `labkit.accelerate` and `labkit.load(..., into=)` return."""

    def __init__(self, folder: Path, record: Record, swaps: list[Swap]) -> None:
        self.folder, self.record, self.swaps = folder, record, swaps

    def swapped_in(self) -> "Accelerated":
        try:
            for swap in self.swaps:
                swap.fallbacks = 0
                swap.__enter__()
        except BaseException:
            self.undo()
            raise
        return self

    def undo(self) -> None:
        """Give each module its own `forward` back, and free the engines."""
        for swap in self.swaps:
            swap.undo()

    def table(self) -> pd.DataFrame:
        """A row for each stage. `fallbacks` counts the calls that have gone to torch since."""
        rows, record = {}, self.record
        for stage in record.stages:
            own = [swap for swap in self.swaps if swap.stage is stage]
            note = stage.left or ("" if own else "checked, but there was no GPU to swap it in")
            if stage.batched_ms and stage.batched_ms < (stage.after_ms or 0):
                note = f"batching in torch would gain more. {note}".strip()
            rows[stage.name] = [
                *(stage.module, stage.calls, stage.before_ms, stage.after_ms, stage.batched_ms),
                *(stage.precision or "torch", stage.error, sum(x.fallbacks for x in own), note),
            ]
        rows[OUTSIDE] = ["", None, *record.outside_ms, None, "", None, None, ""]
        rows[WHOLE] = ["", 1, *record.whole_ms, None, "", record.error, None, ""]
        times = ["before ms", "after ms", "batched ms"]
        columns = ["module", "calls", *times, "runs in", "error", "fallbacks", "note"]
        types = dict.fromkeys([*times, "error"], float) | {"calls": "Int64", "fallbacks": "Int64"}
        return pd.DataFrame(list(rows.values()), list(rows), columns).astype(types)

    def plot(self) -> Any:
        """The table's times, as a matplotlib figure."""
        from labkit.plots import plot_bars  # A program that only loads need not wait for it.

        table = self.table()
        table.index += (" (" + table.module + ")").replace(" ()", "")
        longest = table["before ms"].rank(method="first", ascending=False) <= _MOST_BARS
        times = table[longest].filter(like=" ms").dropna(axis=1, how="all")
        times.columns = [x.removesuffix(" ms").replace("batched", "torch, batched") for x in times]
        return plot_bars(times, "Each stage's time in one run", "ms; shorter is better", "{:,.1f}")

    def save(self) -> None:
        from labkit.plots import save_png

        write_text(self.folder / RECORD, strict_json(asdict(self.record)))
        with replacing(self.folder / PLOT) as scratch:
            save_png(self.plot(), scratch)
        plot = base64.b64encode((self.folder / PLOT).read_bytes()).decode()
        table = self.table().astype(object)
        page = render(
            "pipeline.html.j2", done=self, table=table.where(table.notna(), None), plot=plot
        )
        write_text(self.folder / PAGE, page)

    def __repr__(self) -> str:
        (before, after), stages = self.record.whole_ms, self.record.stages
        ready = f"{sum(not stage.left for stage in stages)} of {len(stages)}"
        if not (before and after):
            return f"Stages with a bundle: {ready}. None was swapped in."
        return f"Stages in TensorRT: {ready}. The whole run is {before / after:.2f}× as fast."


def unswapped(pipeline: Any) -> dict[str, Any]:
    """Its modules, with any earlier acceleration undone."""
    if not (modules := modules_in(pipeline)):
        raise UsageError(f"the {type(pipeline).__name__} holds no torch module. Give what does.")
    for module in modules.values():
        if isinstance(forward := vars(module).get("forward"), Swap):
            forward.undo()
    return modules


def earlier_checks(folder: Path) -> Path | None:
    """What may be replaced. A folder in which anything else would be is refused."""
    if any((folder / name).exists() for name in (RECORD, PAGE, PLOT)):
        try:
            return folder / Record.read(folder).checks
        except UsageError:
            raise UsageError(f"files in {folder} would be overwritten. Give another out.") from None
    return None


def swaps_for(module: Any, stage: Stage, folder: Path, load: Callable) -> list[Swap]:
    gpu = next((tensor.device for tensor in tensors_of(module) if tensor.is_cuda), None)
    bundle = load(folder / str(stage.check) / "bundle", **({"device": gpu} if gpu else {}))
    kind = DecoderSwap if stage.decodes else Swap
    return [
        kind(part, stage, bundle if part is module else bundle.encoder, bundle.confirm)
        for part in parts_of(module, stage.decodes)
    ]


def load_into(pipeline: Any, folder: Path, load: Callable) -> Accelerated:
    """Every stage is swapped in, or none is."""
    record, modules = Record.read(folder), modules_in(pipeline)
    stages = [stage for stage in record.stages if not stage.left]
    for stage in stages:
        if stage.name not in modules or fingerprint(modules[stage.name]) != stage.fingerprint:
            raise EngineRefusedError(
                f"refusing {folder}: this pipeline's {stage.name!r} is missing, or has other "
                "weights, types or settings. Accelerate this pipeline itself."
            )
    if stages and record.error is None:
        announce(f"{folder} was made without a GPU, so only its stages are verified, not the whole")
    swaps = [x for stage in stages for x in swaps_for(modules[stage.name], stage, folder, load)]
    unswapped(pipeline)
    return Accelerated(folder, record, swaps).swapped_in()
