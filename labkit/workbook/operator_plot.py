"""The operator map as a picture."""

import math
import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from labkit.plots import BLUE, ORANGE, SKY, finish

# From the best to the worst. They differ in lightness too, for a page in black and white.
_COLOURS = {
    "right": SKY,
    "builds": SKY,
    "repaired": BLUE,
    "refused": "#D9D9D9",
    "crashed": ORANGE,
    "wrong": "#8C1A11",
}
_SIDES = {"tensorrt": "alone", "labkit": "labkit"}
_PANELS, _ROW_INCHES, _LINE_INCHES, _PITCH = 3, 0.2, 0.14, 1.1


def plot_operators(outcomes: pd.DataFrame, title: str) -> Figure:
    """The table of `map_operators`: two bars for each operator, the worst first.

    Operators that gave no trouble are only named. Each name has the number of tests behind it.
    """
    by_operator = outcomes.groupby("operator")
    tried = by_operator.size()
    available = by_operator["available"].max() if "available" in outcomes else tried
    labels = {name: f"{name} ({count} of {available[name]})" for name, count in tried.items()}
    ranks = outcomes[list(_SIDES)].map(list(_COLOURS).index)
    worst = ranks.groupby(outcomes["operator"]).max()
    is_plain = worst.max(axis=1) < list(_COLOURS).index("repaired")
    drawn = worst[~is_plain].sort_values(list(_SIDES), ascending=False, kind="stable").index
    # A line breaks between operators, and not inside a label.
    names = ", ".join(labels[name].replace(" ", "\xa0") for name in worst.index[is_plain])
    lines = textwrap.wrap(names, 150)

    rows = math.ceil(len(drawn) / _PANELS)
    height = 1.6 + _ROW_INCHES * rows + _LINE_INCHES * len(lines)
    figure = Figure(figsize=(10, height), layout="constrained")
    body = figure.add_subfigure(figure.add_gridspec()[0])
    for index, axes in enumerate(body.subplots(1, _PANELS)):
        operators = drawn[index * rows : (index + 1) * rows]
        _panel(axes, outcomes, {name: labels[name] for name in operators}, rows)
    if lines:
        word = "were right" if outcomes["ran"].all() else "built"
        heading = f"On TensorRT alone, these {word} in the tests tried. Other tests may differ:"
        figure.supxlabel("\n".join([heading, *lines]), x=0.01, ha="left", fontsize=8)
    seen = set(outcomes[list(_SIDES)].to_numpy().ravel())
    patches = [Patch(color=colour, label=name) for name, colour in _COLOURS.items() if name in seen]
    body.legend(handles=patches, loc="outside upper center", ncols=len(_COLOURS))
    return finish(figure, title)


def _panel(axes: Axes, outcomes: pd.DataFrame, labels: dict[str, str], rows: int) -> None:
    if not labels:
        axes.set_axis_off()
        return
    for place, side in enumerate(_SIDES):
        shares = pd.crosstab(outcomes["operator"], outcomes[side], normalize="index")
        shares, left = shares.loc[list(labels)], place * _PITCH
        for outcome in [each for each in _COLOURS if each in shares]:
            axes.barh(range(len(labels)), shares[outcome], 0.75, left, color=_COLOURS[outcome])
            left = left + shares[outcome]
    axes.set_yticks(range(len(labels)), labels.values(), fontsize=8, parse_math=False)
    wrong = set(outcomes["operator"][outcomes[list(_SIDES)].eq("wrong").any(axis=1)])
    for operator, label in zip(labels, axes.get_yticklabels(), strict=True):
        if operator in wrong:  # One test in eighty is too thin a stripe to notice.
            label.set(color=_COLOURS["wrong"], fontweight="bold")
    axes.set_xticks([0.5, 0.5 + _PITCH], _SIDES.values(), fontsize=9)
    axes.set(xlim=(0, 1 + _PITCH), ylim=(rows - 0.5, -0.5))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
