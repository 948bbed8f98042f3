"""From --metric and --tolerance to a gate for each output."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from labkit.check.user_function import find_function, names_a_function, users_code
from labkit.errors import UsageError
from labkit.metrics import BUILT_IN, Arrays, Gate, box_companions, is_boxes
from labkit.numerics import to_numpy, tolerance_for

# For fp32, for 16 bits and for 8.
DEFAULT_LIMITS = {
    "top1": (0.999, 0.99, 0.95),
    "cosine": (0.9999, 0.999, 0.99),
    "kl": (1e-4, 1e-3, 0.05),
    "boxes": (0.99, 0.95, 0.9),
}
_WIDTHS = {"tf32": 0, "fp16": 1, "bf16": 1, "int8": 2, "fp8": 2}
_HOW = "It should take an output and its reference as arrays, and return a number."
Choices = dict[str | None, Any]
"""By output. Under None is the choice for all others."""


def read_metrics(given: Any) -> Choices:
    metrics = _by_output(given)
    for output, metric in metrics.items():
        if names_a_function(metric):
            metrics[output] = metric, find_function(metric, _HOW)
        elif callable(metric):
            metrics[output] = f"function {getattr(metric, '__name__', '')}".strip(), metric
        elif metric in BUILT_IN:
            metrics[output] = metric, None
        else:
            choices = ", ".join(BUILT_IN)
            raise UsageError(f"no metric is called {metric!r}. Give {choices} or module:function.")
    return metrics


def read_tolerances(given: Any) -> Choices:
    try:
        limits: Choices = {output: float(limit) for output, limit in _by_output(given).items()}
    except (TypeError, ValueError):
        raise UsageError(f"a tolerance is a number, or OUTPUT=number, not {given!r}") from None
    if not np.isfinite(list(limits.values())).all():
        raise UsageError(f"a tolerance of {given!r} would decide nothing")
    return limits


def _by_output(given: Any) -> Choices:
    if isinstance(given, Mapping):
        return dict(given)
    found: Choices = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        output, _, choice = item.rpartition("=") if isinstance(item, str) else ("", "", item)
        if choice not in (None, "") and found.setdefault(output or None, choice) != choice:
            raise UsageError(f"{given!r} has two choices for {output or 'all outputs'}. Give one.")
    return found


def make_gates(metrics: Choices, limits: Choices, outputs: Arrays, precision: str) -> list[Gate]:
    """`outputs` are the right ones for one sample. `precision` sets the default limits."""
    if unknown := (metrics.keys() | limits.keys()) - {None, *outputs}:
        raise UsageError(f"the model has no output {unknown.pop()!r}, only {list(outputs)}")
    general = metrics.get(None, ("nrmse", None))
    chosen = {
        n: metrics.get(n, general if _suits(general, a) else None) for n, a in outputs.items()
    }
    if general[0] not in {each[0] for each in chosen.values() if each} and None in metrics:
        raise UsageError(f"{general[0]} suits none of the outputs {list(outputs)}")
    for name in [name for name, each in chosen.items() if each and each[0] == "boxes"]:
        if not is_boxes(outputs[name]):
            raise UsageError(
                f"{name!r} has the shape {outputs[name].shape}; a box is 4 to 6 floats"
            )
        for other in box_companions(outputs, name) if name in chosen else ():
            chosen.pop(other, None)  # They go with their boxes, in whatever order those come.
    # A bare tolerance is for the metric that was asked for, and not for the outputs left on nRMSE.
    meant = {each[0] for each in metrics.values()} or {"nrmse"}
    gates = []
    for name, each in chosen.items():
        metric, function = each or ("nrmse", None)
        limit = limits.get(name, limits.get(None) if metric in meant else None)
        gates.append(_gate(Gate(name, metric, 0, 0, function), limit, outputs, precision))
    return gates


def _suits(metric: tuple[str, Callable[..., Any] | None], output: np.ndarray) -> bool:
    if metric[0] == "boxes":
        return is_boxes(output)
    return output.dtype.kind == "f" or metric[0] not in ("cosine", "kl")


def _gate(gate: Gate, limit: float | None, outputs: Arrays, precision: str) -> Gate:
    metric, perfect = gate.metric, float(gate.metric in ("top1", "cosine", "boxes"))
    if own := gate.function:

        def guarded(got: np.ndarray, want: np.ndarray) -> np.ndarray:
            with users_code(metric), np.errstate(all="ignore"):
                if (value := own(got.copy(), want.copy())) is None:
                    raise UsageError(f"{metric} returned nothing. {_HOW}")
                return to_numpy(value).astype(float)

        gate = replace(gate, function=guarded)
        perfect = round(float(guarded(*[outputs[gate.output]] * 2).mean()), 5)
        if limit is None or np.isnan(perfect):
            cause = "gives NaN for a right output" if limit is not None else "needs a --tolerance"
            raise UsageError(f"the metric {metric} {cause}")
    elif limit is None:
        usual = DEFAULT_LIMITS.get(metric)
        limit = usual[_WIDTHS[precision]] if usual else tolerance_for(precision).nrmse
    elif limit < 0 or (perfect == 1 and limit > 1):
        raise UsageError(f"a tolerance for {metric} is {'0 to 1' if perfect else '0 or more'}")
    # 0.01 and 0.99 ask the same of a score that is 1 at best.
    limit = round(1 - limit, 12) if perfect == 1 and 0 <= limit < 0.5 else limit
    return replace(gate, limit=limit, perfect=perfect)
