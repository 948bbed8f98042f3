"""Where the engine's time goes, by torch module, and what would cut it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from labkit.base.records.check import CheckResult
from labkit.base.records.stored import Row
from labkit.check.search.history import Timed
from labkit.graph.analysis import PRODUCTS

_MOST_ROWS = 10
_SHORT_MS = 0.012  # A kernel that ends this soon, with the profiler's events, leaves a GPU idle.
_MUCH = 0.2


def profile_rows(timed: Timed, graph: ir.Model, modules: Mapping[str, str | None]) -> list[Row]:
    """The slowest first. Like layers of all blocks count together, under a name with a star."""
    kinds = {node.name: node.op_type for node in graph.graph}
    spent = Counter[str]()
    for nodes, ms in timed.layers:
        known = [name if name in kinds else name.rpartition("/")[0] for name in nodes]
        known = [name for name in known if name in kinds]
        main = next((name for name in known if kinds[name] in PRODUCTS), known[0] if known else "")
        name = kinds.get(main) or "conversions and guards"
        if module := modules.get(main):
            name = f"{module} ({name})"
        spent[re.sub(r"(?<![^.])\d+(?=\.)", "*", name)] += ms  # type: ignore[assignment]
    spent["outside TensorRT"] += timed.outside_ms or 0  # type: ignore[assignment]
    total = sum(spent.values())
    return [
        {"module": name, "share": ms / total} for name, ms in spent.most_common(_MOST_ROWS) if ms
    ]


def ways_to_cut(timed: Timed, result: CheckResult) -> Iterator[str]:
    total = sum(ms for _, ms in timed.layers)
    if (timed.outside_ms or 0) > _MUCH * total:
        yield "Much of a call is outside TensorRT. The findings name the nodes that are."
    if sum(ms for _, ms in timed.layers if ms < _SHORT_MS) > total * 0.6:
        yield "Most kernels are too short to fill this GPU, so a larger batch costs little more."
    elif result.applied == "fp16":
        yield "The GPU is busy. Eight bits may be faster: try --precision auto, with a --metric."
    if result.applied == "fp32":
        yield "It is all in fp32: try --precision fp16."
    elif (result.fp32_share or 0) > _MUCH:
        yield "Much is kept in fp32 to meet the nRMSE. A --metric for the task may need less."
