"""RNN, GRU and LSTM."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from labkit.graph.analysis import declared_shape
from labkit.graph.expressions import Term
from labkit.graph.rules.rule import OUTSIDE_TENSORRT, Rule

_RECURRENT = ("RNN", "GRU", "LSTM")
# Where the batch is, with time first: in X, sequence_lens and the two states, and in the outputs.
_INPUT_BATCH, _OUTPUT_BATCH = {0: 1, 4: 0, 5: 1, 6: 1}, (2, 1, 1)
Change = Callable[[Term, int], Term]
"""Takes a tensor, and the axis at which the node has its batch when time is first."""


# From here on tanh is within 2e-5 of its limit, so a clip before it changes nothing.
_SATURATED = 6
_TAKE_BETA = ("Affine", "HardSigmoid", "ScaledTanh")
_TAKE_ALPHA = (*_TAKE_BETA, "Elu", "LeakyRelu", "ThresholdedRelu")


@Rule(
    code="recurrent-activation",
    meaning="""An LSTM with `clip`, which TensorRT also applies to the cell state; a Softplus inside
    an RNN, a GRU or an LSTM, which it scales by zero; or a GRU or an RNN whose `activation_alpha`
    or `activation_beta` it gives to another activation.""",
    stage="miscomputed",
    on=_RECURRENT,
    fix=f"Write the cell out in the model, or train it without this option. {OUTSIDE_TENSORRT}",
    example="""g (float[3,2,4] x, float[1,32,4] w, float[1,32,8] r, float[1,2,8] state)
        => (float[3,1,2,8] y)
        { y = LSTM<hidden_size=8, clip=0.3>(x, w, r, "", "", state, state) }""",
)
def recurrent_activation(node: ir.Node) -> str | None:
    activations = node.attributes.get_strings("activations", ())
    if "Softplus" in activations:
        return f"TensorRT gives this {node.op_type}'s Softplus a scale of zero."
    if node.op_type == "LSTM":
        clip = node.attributes.get_float("clip", math.inf)
        harmless = _SATURATED if set(activations[2::3]) <= {"Tanh"} else math.inf
        message = "TensorRT clips this LSTM's cell state as well as its gates."
        return message if clip < harmless else None
    for name, takers in (("activation_alpha", _TAKE_ALPHA), ("activation_beta", _TAKE_BETA)):
        # ONNX hands the values to the activations that take one, and TensorRT to each in turn.
        values = dict(enumerate(node.attributes.get_floats(name, ())))
        places = [place for place, activation in enumerate(activations) if activation in takers]
        if any(values.get(turn) != values.get(place) for turn, place in enumerate(places)):
            return f"TensorRT gives this {node.op_type}'s {name} to the wrong activation."
    return None


def _time_first(
    node: ir.Node, inputs: Sequence[Term | None], before: Change, after: Change
) -> list[Term]:
    given = [
        before(term, _INPUT_BATCH[slot]) if term and slot in _INPUT_BATCH else term
        for slot, term in enumerate(inputs)
    ]
    x = next(filter(None, given))
    settings = {name: each for name, each in node.attributes.items() if name != "layout"}
    results = x.writer.ops(node.op_type, given, [x.dtype] * len(node.outputs), **settings)
    return list(map(after, results, _OUTPUT_BATCH))


def _transposed(node: ir.Node, *inputs: Term | None) -> list[Term]:
    def before(term: Term, batch: int) -> Term:
        return term.transpose(1, 0, 2) if batch else term

    def after(term: Term, batch: int) -> Term:
        return term.transpose(2, 0, 1, 3) if batch == 2 else term.transpose(1, 0, 2)

    return _time_first(node, inputs, before, after)


RECURRENT_LAYOUT = Rule(
    code="recurrent-layout",
    meaning="""An RNN, a GRU or an LSTM with `layout=1`. TensorRT ignores that, and takes the batch
    for time. The repair transposes the inputs and the outputs around the same node.""",
    stage="miscomputed",
    on=_RECURRENT,
    when=lambda node: node.attributes.get_int("layout"),
    message="This {node.op_type} has the batch first, and TensorRT takes that axis for time.",
    formula=_transposed,
    opset=14,
    fix="Put time first, as torch's exporter does, or build with labkit.build_engine, which does.",
    example="""g (float[3,3,2] x, float[1,8,2] w, float[1,8,8] r) => (float[3,3,1,8] y)
        { y = RNN<hidden_size=8, layout=1>(x, w, r) }""",
)


FEWEST_UNITS = 8  # Up to 6 have been seen to hang, and 7 to 64 not.
_DOUBLED = "labkit.doubled"


def _doubled(node: ir.Node, x: Term, *others: Term | None) -> list[Term]:
    results = _time_first(
        node,
        [x, *others],
        lambda term, batch: term.apply("Concat", term, axis=batch),
        lambda term, batch: term.slice(0, x.sizes(1, 2), batch),
    )
    (again,) = (each for each in x.writer.nodes if each.op_type in _RECURRENT)
    again.metadata_props[_DOUBLED] = "true"  # A dynamic batch would look as if it could still be 1.
    return results


@Rule(
    code="recurrent-hang",
    meaning="""An RNN, a GRU or an LSTM of very few units on a batch of one. Its build takes
    minutes, or more. The repair runs the sequence twice over, as a batch of two, and keeps the
    first.""",
    stage="miscomputed",
    on=_RECURRENT,
    formula=_doubled,
    opset=10,
    fix=f"Give it {FEWEST_UNITS} units or more, or build with labkit.build_engine, which doubles "
    "the batch.",
    example="""g (float[5,1,2] x, float[1,15,2] w, float[1,15,5] r) => (float[5,1,1,5] y)
        { y = GRU<hidden_size=5>(x, w, r) }""",
    hangs=True,
)
def recurrent_hang(node: ir.Node) -> str | None:
    x, units = node.inputs[0], node.attributes.get_int("hidden_size", FEWEST_UNITS)
    if x is None or units >= FEWEST_UNITS or node.attributes.get_int("layout"):
        return None
    steps, batch, *_ = (*(declared_shape(x) or ()), -1, -1)
    if batch not in (1, -1) or steps == 1 or _DOUBLED in node.metadata_props:
        return None
    return f"TensorRT may hang as it builds this {node.op_type} of {units} units at a batch of 1."
