"""On the GPU the engine is out of tolerance, on every run or on some.

The node is where bisecting shows the error to jump. The check tries a cut in the fusion there, then
fp32, and at last ONNX Runtime.
"""

from labkit.rules.rule import Difference, Rule


def match(found: Difference) -> str:
    wrong = f"The engine is wrong{found.where}: {found.problem}."
    if found.node is None:
        return wrong
    return f"{wrong} It first goes wrong at this {found.node.op_type}. {found.growth}"


rule = Rule(
    code="engine-mismatch",
    stage="engine",
    match=match,
    fix="Use the bundle, if the check wrote one, and no engine of the original graph. Otherwise "
    "try another precision, or write the step in another way.",
    example="""g (float[3,2,4] x, float[1,32,4] w, float[1,32,8] r, float[1,2,8] state)
        => (float[3,1,2,8] y)
        { y = LSTM<hidden_size=8, clip=0.3>(x, w, r, "", "", state, state) }""",
)
