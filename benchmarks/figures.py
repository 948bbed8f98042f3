"""Fill in the tables of the README and docs/figures.md from what is stored under results/.

    python benchmarks/figures.py

A line `<!-- table: NAME -->` in a page stands over the paragraph that TABLES[NAME] replaces. To add
a table, add that line, any paragraph under it, and an entry here. A benchmark's JSON goes in
results/<board>/benchmarks/.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from statistics import geometric_mean, median
from typing import Any

import pandas as pd

from labkit.base.files import ROOT, write_text
from labkit.base.records.environment import facts
from labkit.base.records.runs import load_runs, read_run
from labkit.workbook.report.highlights import headlines

(REFERENCE,) = ROOT.glob("results/*/reference")
PAGES = [ROOT / "README.md", ROOT / "docs/figures.md"]
_PLACE = re.compile(r"(<!-- table: (.+) -->\n\n)(?:.+\n)+")
_MEDIANS = {"gpu_time": "GPU, µs", "end_to_end_time": "End to end, µs"}


@cache
def measurements() -> pd.DataFrame:
    """Times are medians, in µs."""
    rows = load_runs(REFERENCE).query("statistic.isna() or statistic == 'median'").copy()
    rows.loc[rows["unit"] == "ms", "value"] *= 1000
    return rows


def pivot(chapter: str, where: str, rows: str, columns: str) -> pd.DataFrame:
    """The chapter's figures that meet `where`, laid out by their labels in the record's order."""
    found = measurements().query(f"chapter.str.startswith('{chapter}') and ({where})")
    if found.empty:
        raise LookupError(f"chapter {chapter} of the reference run has nothing where {where}")
    table = found.pivot_table("value", rows, columns, aggfunc="first", sort=False)
    return table.rename(columns=_MEDIANS).reset_index()


def stored(name: str) -> Any:
    """A benchmark's JSON, from whichever board has run it."""
    (path,) = ROOT.glob(f"results/*/benchmarks/{name}.json*")
    if path.suffix == ".jsonl":
        return pd.read_json(path, lines=True)
    return json.loads(path.read_bytes())


def benchmark(name: str, key: str, columns: dict[str, str]) -> pd.DataFrame:
    """The rows under `key` in that benchmark's JSON, with these of their columns retitled."""
    return pd.DataFrame(stored(name)[key]).filter(items=list(columns)).rename(columns=columns)


def board() -> str:
    run = read_run(REFERENCE)
    stack = facts(run.environment)
    seconds = sum(record.seconds or 0 for record in run.records.values())
    return (
        f"{stack['GPU'].split(',')[0]}, {stack['TensorRT']}, torch {stack['torch']}, driver "
        f"{stack['Driver']}. The {len(run.records)} chapters take {seconds:.0f} s."
    )


def speedups() -> pd.DataFrame:
    found = headlines(read_run(REFERENCE)).items()
    rows = [(subject, sides, row["value"]) for (_, subject, sides), row in found]
    return pd.DataFrame(rows, columns=["work", "contenders", "speed-up in GPU time"])


def precisions() -> pd.DataFrame:
    where = "name in ['builds', 'usable', 'gpu_time'] and subject.isna()"
    table = pivot("08", where, "mode", "name")
    return table.replace({name: {0.0: "no", 1.0: "yes"} for name in ("builds", "usable")})


def race(figure: str) -> pd.DataFrame:
    """A row for each model, and a column for each way."""
    return pd.DataFrame(stored("race")["rows"]).pivot_table(figure, "row", "way", sort=False)


def lead_over_the_best_peer() -> pd.Series:
    times = race("ms")
    return times.drop(columns=["labkit", "labkit auto"]).min(axis=1) / times["labkit"]


def race_times() -> pd.DataFrame:
    table = (race("ms") * 1000).add_suffix(", µs")
    table["lead"], table["labkit's nRMSE"] = lead_over_the_best_peer(), race("nrmse")["labkit"]
    table["Torch-TensorRT's"] = race("nrmse")["Torch-TensorRT"]
    return table.reset_index()


def race_summary() -> str:
    lead, seconds = lead_over_the_best_peer(), race("seconds")
    wait = (seconds["labkit"] / seconds["Torch-TensorRT"]).dropna()
    return (
        f"Over {len(lead)} models it is {geometric_mean(lead):.2f}× as fast as the best peer, as a "
        f"geometric mean, from {lead.min():.2f}× to {lead.max():.2f}×. Checking and loading take "
        f"{geometric_mean(wait):.1f} times Torch-TensorRT's compile."
    )


def changing() -> pd.DataFrame:
    batches, gpt2, speech = (stored("changing")[name] for name in ("batches", "gpt2", "speech"))
    rates = [gpt2[f"{way}: tokens a second"] for way in ("bundle", "torch", "torch, compiled")]
    rows = {
        "MiniLM, mean call, ms": [
            batches[x]["mean_ms"] for x in ("bundle", "torch", "torch.compile")
        ],
        "GPT-2, greedy, tokens a second": [float(median(each)) for each in rates],
        "GPT-2, sampling, ms": list(gpt2["sampling: ms"].values()),
        "GPT-2, four beams, ms": list(gpt2["4 beams: ms"].values()),
        "whisper-tiny, ms": [median(speech[f"{way}: ms"]) for way in ("bundle", "torch")],
        "Streaming, median call, ms": [stored("streams")["ms"][way] for way in ("bundle", "torch")],
    }
    ways = "bundle", "torch", "torch, compiled"
    table = pd.DataFrame({work: dict(zip(ways, x, strict=False)) for work, x in rows.items()}).T
    return table.reset_index(names="work")


def pipeline_gains(way: str, clock: str) -> dict[str, float | None]:
    rows = stored("pipelines").items()
    return {name: row[way][clock] and row["torch"][clock] / row[way][clock] for name, row in rows}


def pipelines() -> pd.DataFrame:
    clocks = {"inside_ms": "in modules", "whole_ms": "end to end"}
    columns = {
        f"{way}, {title}": pipeline_gains(way, clock)
        for clock, title in clocks.items()
        for way in ("accelerate", "torch.compile")
    }
    seconds = {name: row["seconds"] for name, row in stored("pipelines").items()}
    return pd.DataFrame(columns | {"accelerating, s": seconds}).reset_index(names="pipeline")


def beyond_one_call() -> str:
    gpt2 = stored("changing")["gpt2"]
    rows = stored("families").query("on == 'cpu' and outcome != 'not in torch'")
    ours, theirs = (median(gpt2[f"{x}: tokens a second"]) for x in ("bundle", "torch, compiled"))
    inside, whole = (
        geometric_mean(filter(None, pipeline_gains("accelerate", clock).values()))
        for clock in ("inside_ms", "whole_ms")
    )
    return (
        f"GPT-2 generates {ours / theirs:.1f}× as fast as with transformers' compiled static "
        f"cache. Five pipelines gain {inside:.1f}× inside their modules over fp16 torch, and "
        f"{whole:.1f}× end to end, as geometric means. Of {len(rows)} model families that labkit "
        f"was not tuned on, {rows.outcome.eq('bundle').sum()} end in a bundle."
    )


TABLES: dict[str, Callable[[], pd.DataFrame | str]] = {
    "board": board,
    "headlines": speedups,
    "tinyblock": lambda: pivot(
        "02",
        "name in ['gpu_time', 'end_to_end_time'] and contender.str.endswith('graph')",
        "contender",
        "name",
    ),
    "rounding": lambda: pivot("05", "name == 'fp16_nrmse'", "rounded", "name"),
    "traps": lambda: pivot(
        "03", "name == 'nrmse' and stage in ['before', 'after']", "trap", "stage"
    ),
    "warp": lambda: pivot(
        "04", "name == 'gpu_time' and contender.str.endswith('graph')", "contender", "subject"
    ),
    "kernel": lambda: pivot("05", "name == 'speedup' and subject == 'users'", "work", "form"),
    "profiles": lambda: pivot(
        "06", "name == 'gpu_time' and subject == 'shape set'", "size", "contender"
    ),
    "preprocessing": lambda: pivot(
        "07",
        "name == 'gpu_time' and frames == 'GPU' and contender.str.endswith('graph')",
        "contender",
        "name",
    ),
    "precisions": precisions,
    "transformers": lambda: pivot(
        "08", "name == 'gpu_time' and subject in ['digits', 'large']", "subject", "contender"
    ),
    "operators": lambda: pivot("10", "name == 'node_tests'", "side", "outcome").fillna(0),
    "beyond one call": beyond_one_call,
    "changing": changing,
    "pipelines": pipelines,
    "families": lambda: pd.crosstab(
        stored("families")["on"], stored("families").outcome
    ).reset_index(),
    "race summary": race_summary,
    "race": race_times,
    "race seconds": lambda: race("seconds").drop(columns="eager graph").reset_index(),
    "architectures": lambda: benchmark(
        "architectures",
        "models",
        {
            "model": "model",
            "status": "status",
            "fp32_share": "share in fp32",
            "check_seconds": "check, s",
            "check_gpu_ms": "on the GPU, ms",
            "bundle_nrmse": "nRMSE",
            "bundle_ms": "bundle, ms",
            "eager_ms": "eager, ms",
        },
    ),
}


def cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def markdown(table: pd.DataFrame | str) -> str:
    if isinstance(table, str):
        return table
    heading, *rows = (
        f"| {' | '.join(map(cell, row))} |" for row in (table.columns, *table.to_numpy())
    )
    return "\n".join([heading, "|" + "---|" * len(table.columns), *rows])


def filled(page: str) -> str:
    return _PLACE.sub(lambda place: f"{place[1]}{markdown(TABLES[place[2]]())}\n", page)


if __name__ == "__main__":
    for path in PAGES:
        write_text(path, filled(path.read_text(encoding="utf-8")))
