"""Whether a pipeline's final result, of whatever type, is still the original's."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from labkit.base.comparing import to_numpy
from labkit.base.metrics import Gate, Score
from labkit.check.problem.gates import make_gates, read_metrics, read_tolerances
from labkit.engine.runtime.structure import tensors_in
from labkit.errors import UsageError

# Whole numbers that measure something, and may round either way. All others are labels.
_MEASURES = (np.uint8, np.int16, np.uint16)
_PLACES = re.compile(r"box|point|coord|landmark", re.IGNORECASE)
_AXIS = re.compile(r"^[xy]_?(min|max|\d)?$")  # A box's sides share a scale, and so a column.


def _leaves(value: Any, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Arrays, and the rest as text. A list's items share a path, so that they make a column."""
    row = isinstance(value, list) and value and all(isinstance(x, Real) for x in value)
    if row or isinstance(value, Real) or any(hasattr(value, x) for x in ("__array__", "getbands")):
        array = to_numpy(value)[None].copy() if row or np.ndim(value) == 0 else to_numpy(value)
        if array.dtype.kind in "biuf":
            measured = array.dtype in _MEASURES or _PLACES.search(path)
            yield path, array.astype(float if measured else array.dtype)
            return
        value = array.tolist()
    parts: Any = getattr(value, "__dict__", None)
    if isinstance(value, Mapping | list | tuple):
        parts = value if isinstance(value, Mapping) else dict(enumerate(value))
    if not parts or callable(value) or id(value) in within:
        yield path, re.sub(" at 0x[0-9a-f]+", "", repr(value))
        return
    for key, part in parts.items():
        own = path if isinstance(value, list) else f"{path}.{_AXIS.sub('coordinates', str(key))}"
        yield from _leaves(part, own, (*within, id(value)))


def _opened(result: Any) -> tuple[list[tuple[str, Any]], dict[str, np.ndarray]]:
    """What has to be equal, and the arrays by name."""
    outline, columns = [], defaultdict(list)
    for path, leaf in _leaves(result, "result"):
        outline.append((path, leaf if isinstance(leaf, str) else leaf.shape))
        if not isinstance(leaf, str):
            columns[path, leaf.shape[1:], leaf.dtype.kind].append(leaf)
    arrays: dict[str, np.ndarray] = {}
    for (path, *_), column in columns.items():
        arrays[f"{path} {len(arrays)}" if path in arrays else path] = np.concatenate(column)
    return outline, arrays


class Judge:
    """`metric` is a check's, or a function of the result and the original's."""

    def __init__(self, right: Any, precision: str, metric: Any, tolerance: Any) -> None:
        self._own = metric if callable(metric) else None
        self._outline, self._arrays = _opened(right)
        if not self._arrays and {text for _, text in self._outline} <= {"None", "[]", "{}"}:
            raise UsageError("run gave nothing to compare. Have it return the pipeline's result.")
        limits, names = read_tolerances(tolerance), self._arrays
        if self._own:
            if None not in limits:
                raise UsageError("a metric of your own needs a tolerance")
            tensors = filter(torch.is_tensor, tensors_in(right))  # A gradient cannot be copied.
            self._right = copy.deepcopy(right, {id(x): x.detach().clone() for x in tensors})
            perfect, limit = round(float(metric(right, right)), 5), limits[None]
            limit = 1 - limit if perfect == 1 and limit < 0.5 else limit
            self._gates = [Gate("result", "metric", limit, perfect)]
        else:
            precisions, heads = dict.fromkeys(names, precision), dict.fromkeys(names)
            self._gates = make_gates(read_metrics(metric), limits, names, precisions, heads)

    def __call__(self, result: Any) -> tuple[str | None, float]:
        """What is wrong with it, if anything, and the furthest that a figure is from perfect."""
        scores = list(map(Score, self._gates))
        if self._own:
            scores[0].add("the run", np.array([float(self._own(result, self._right))]), None)
        else:
            outline, arrays = _opened(result)
            for got, want in zip([*outline, ("", "")], [*self._outline, ("", "")], strict=False):
                if got != want:
                    return f"{want[0] or got[0]} is not what it was", math.inf
            for score in scores:
                score.add("the run", *score.gate.measure(arrays, self._arrays))
        errors = [abs(s.value - s.gate.perfect) for s in scores if s.value is not None]
        return next(filter(None, (s.problem for s in scores)), None), max(errors, default=0)
