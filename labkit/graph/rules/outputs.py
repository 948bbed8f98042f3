"""Outputs that are wrong, in the model itself, in its export or in its engine."""

from labkit.graph.rules.rule import KEEP_FP32, Difference, Rule


@Rule(
    code="non-finite-output",
    meaning="The fp32 reference itself has NaN. The node is the one that makes it.",
    stage="reference",
    fix="Look at this node's inputs, and at the model's: an engine cannot be checked against NaN.",
)
def non_finite_output(found: Difference) -> str:
    origin = f" It arises at this {found.node.op_type}." if found.node else ""
    return f"Even in fp32 on the CPU, {found.problem} on {found.where}.{origin}"


HIDDEN_STATE = Rule(
    code="hidden-state",
    meaning="""The torch model's `forward` changes something that a bundle cannot carry from call to
    call: a tensor or a list that grows, a Python float or array, a counter that it branches on, or
    a variable outside the module. A table that is filled once, or an attribute that is only
    written, is no finding if no result depends on it.""",
    stage="state",
    message=lambda problem: f"The model has state. {problem}",
    fix="Keep the state in the module, in tensors of one shape, which no axis with a range may "
    "size. Fill a cache of fixed length by a position, and use torch.where for a branch on one.",
)


EXPORT_MISMATCH = Rule(
    code="export-mismatch",
    meaning="""The export does not give what the torch model gives. The line is that of a branch on
    a size, or else the first on the way to that output whose result torch does not compute.""",
    stage="export",
    message=lambda found: f"The export differs from the torch model{found.where}: {found.problem}.",
    fix="Look for Python control flow or a Python number in forward, which an export "
    "freezes. For a branch on a size, export each side with its own range.",
)


@Rule(
    code="engine-mismatch",
    meaning="""On the GPU the engine is out of tolerance, on every run or on some. The node is where
    bisecting shows the error to jump. The check tries a cut in the fusion there, then fp32, and at
    last a place outside TensorRT.""",
    stage="engine",
    fix="Use no engine of the original graph. Try another precision, or write the step in another "
    "way.",
)
def engine_mismatch(found: Difference) -> str:
    wrong = f"The engine is wrong{found.where}: {found.problem}."
    if found.node is None:
        return wrong
    return f"{wrong} It first goes wrong at this {found.node.op_type}. {found.growth}"


METRIC_MISSED = Rule(
    code="metric-missed",
    meaning="""On the given samples, an output misses its [metric](check.md#metrics). The repair
    gives a wider type to the fewest of the most harmful layers. There is none if the file itself
    misses it against `--reference`.""",
    stage="metric",
    message=lambda found: f"{found.where}, {found.problem}. {found.growth}".strip(),
    repair=KEEP_FP32,
    fix="Use a wider precision, or a looser --tolerance. If the file was converted or quantised "
    "before, check the original with --precision, which searches for layers to leave out.",
)
