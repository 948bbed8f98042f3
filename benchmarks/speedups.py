"""The table and the result file of a benchmark that times labkit's kernel beside torch's."""

import statistics
import sys
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

import labkit
from labkit.base.files import strict_json, write_text

Timed = tuple[dict[str, str], dict[str, float]]
"""A row's labels, and its microseconds by contender."""


def report(timed: Iterable[Timed], mean_name: str, **more: object) -> None:
    """Print the rows. The file that the command line names gets them too, with `more`."""
    rows, gains = [], []
    for labels, times in timed:
        gains.append(times["torch"] / times["labkit"])
        shown = {f"{name}_us": round(us, 2) for name, us in times.items()}
        rows.append({**labels, **shown, "speedup": round(gains[-1], 3)})
    mean = statistics.geometric_mean(gains)
    print(pd.DataFrame(rows).to_string(index=False))
    print(f"Geometric mean {mean:.2f}×; the least is {min(gains):.2f}×.")
    if len(sys.argv) > 1:
        found = {"board": labkit.describe_board().caption, mean_name: mean, **more, "rows": rows}
        write_text(Path(sys.argv[1]), strict_json(found))
