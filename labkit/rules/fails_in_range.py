"""The model does not run at an end of the range in `--shapes`, or at a round size inside it.

TensorRT builds such an engine, with a warning at most. It fails when it is given that size.
"""

from labkit.rules.rule import Failure, Rule

_SUBJECTS = {
    "torch": "The torch model does not run at {at}",
    "export": "The torch model runs at {at}, and its export fails in {place}",
    "graph": "At {at}, which is in the range, the model fails in {place}",
    "profile": "TensorRT finds that the sizes do not fit {place} at {at}",
}


def match(found: Failure) -> str | None:
    beginning = _SUBJECTS[found.subject].format(at=found.at, place=found.place)
    return found.sentence(beginning) if found.stage == "size" else None


rule = Rule(
    code="fails-in-range",
    stage="failure",
    match=match,
    fix="Narrow --shapes to what the model takes, or take the size from the input: write "
    "x.shape[0] or -1 in place of a number, and export with that axis dynamic.",
    example="g (float[n,3,4] x) => (float[n,12] y) <int64[2] to = {2, 12}> { y = Reshape(x, to) }",
    shapes="x:1x3x4/2x3x4/8x3x4",
)
