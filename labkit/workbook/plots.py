"""The plots that chapters share. They are plain figures, so a notebook can restyle them."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from labkit.measure.timings import Clock, Timings

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREY = "#0072B2", "#E69F00", "#555555"


def plot_timings(timings: Timings, title: str, notes: Mapping[str, str] | None = None) -> Figure:
    """Median GPU and end-to-end time of each contender, with `notes` under their names."""
    names = list(timings.contenders)
    figure = Figure(figsize=(8.5, 1.4 + 0.55 * len(names)), layout="constrained")
    axes = figure.subplots()
    _bars(axes, timings, "gpu", -0.2, BLUE, "on the GPU")
    _bars(axes, timings, "end_to_end", 0.2, ORANGE, "end to end, from Python")
    for row, name in enumerate(names):
        if not timings[name].clocks:
            axes.text(0, row, " wrong output, so not timed", va="center", color=GREY)
    labels = [f"{name}\n{(notes or {}).get(name, '')}".strip() for name in names]
    axes.set_yticks(range(len(names)), labels, fontsize=9, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel("median time of one call (µs); shorter is better")
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11, parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _bars(
    axes: Axes, timings: Timings, clock: Clock, shift: float, colour: str, label: str
) -> None:
    medians = {
        row + shift: timing.clocks[clock].median * 1e3
        for row, timing in enumerate(timings.contenders.values())
        if timing.clocks
    }
    bars = axes.barh(list(medians), list(medians.values()), 0.38, color=colour, label=label)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
