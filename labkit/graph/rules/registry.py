"""The rules. The first that matches explains a fault, and repairs are made in this order.

That is the order of the families here, and within each the order in which they are written.
"""

from labkit.graph.rules import (
    attributes,
    control_flow,
    failures,
    fourier,
    fused,
    normalization,
    outputs,
    plugins,
    pooling,
    precision,
    quantized,
    recurrent,
    reductions,
    resize,
)
from labkit.graph.rules.indexing import bits, scatter, topk
from labkit.graph.rules.quantized import uint8
from labkit.graph.rules.rule import Rule, Stage
from labkit.graph.rules.sampling import grid_sample, volumes, windows

_FAMILIES = (
    *(fused, plugins, failures, quantized, uint8, volumes, windows, pooling, resize),
    *(grid_sample, attributes, normalization, recurrent, topk, scatter, bits, control_flow),
    *(fourier, reductions, precision, outputs),
)
_WRITTEN = [each for family in _FAMILIES for each in vars(family).values() if type(each) is Rule]
# These come first, since another repair may fold the sizes that they have to see or to correct.
_FIRST = [pooling.pool_ceil_mode, resize.resize_nearest_ties]
RULES: dict[str, Rule] = {rule.code: rule for rule in _FIRST + _WRITTEN}


def explain(stage: Stage, evidence: object) -> tuple[Rule, str] | None:
    """The first rule of this stage that matches, with its message."""
    for rule in RULES.values():
        if rule.stage == stage and (message := rule.match(evidence)):
            return rule, message
    return None
