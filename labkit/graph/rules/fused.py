"""ONNX Runtime's fused operators, taken apart into standard ones.

Queries, keys and values are (batch, heads, length, head size).
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import onnx
import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import ONNX_RUNTIME_DOMAIN, is_standard
from labkit.graph.expressions import (
    FP32,
    INT32,
    INT64,
    Formula,
    Term,
    count_to,
    replace_chain,
    total,
)
from labkit.graph.rules.rule import Rule
from labkit.graph.simplify import raise_opset

# The score of a hidden key. It weighs nothing, as fp32's lowest number does, and fp16 holds it.
_HIDDEN = -60000.0
_Part = tuple[Term, int]  # Queries, keys or values, and the width of all their heads together.
_PARAMETERS = ("alpha", "beta", "gamma")


def attention(
    node: ir.Node,
    x: Term,
    weights: Term,
    bias: Term | None = None,
    mask: Term | None = None,
    past: Term | None = None,
    score_bias: Term | None = None,
    past_length: Term | None = None,
) -> list[Term]:
    for option in ("do_rotary", "past_present_share_buffer"):
        if node.attributes.get_int(option):
            raise RewriteError(f"has {option}, which the rewrite does not cover")
    widths = node.attributes.get_ints("qkv_hidden_sizes") or [weights.fixed(-1) // 3] * 3
    heads, projected = node.attributes["num_heads"].as_int(), total(x @ weights, bias)
    parts = [
        (_split(projected.slice(start, end, -1), heads, end - start), end - start)
        for start, end in pairwise(accumulate(widths, initial=0))
    ]
    earlier = [past.take(0), past.take(1)] if past else []
    y, k, v = _attend(node, parts, earlier, mask, score_bias)
    return [y, k.along("Unsqueeze", 0).apply("Concat", v.along("Unsqueeze", 0), axis=0)]


def multi_head_attention(
    node: ir.Node,
    query: Term,
    key: Term | None = None,
    value: Term | None = None,
    bias: Term | None = None,
    mask: Term | None = None,
    score_bias: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    *shared_buffer: Term | None,
) -> list[Term]:
    if any(shared_buffer):
        raise RewriteError("keeps its past in a shared buffer, which the rewrite does not cover")
    heads, start, parts = node.attributes["num_heads"].as_int(), 0, []
    # What is left out is packed into the last one given: (batch, length, heads, 2 or 3, size).
    sources = [query, key or query, value or key or query]
    for place, x in enumerate(sources):
        rank = len(x.shape)
        width = x.fixed(-1) * (heads if rank > 3 else 1)
        if rank == 5:
            x = _reshaped(x.take(place - sources.index(x), 3), width)
        if rank != 4:  # Those are split into heads already, and have had their bias.
            x = _split(x + bias.slice(start, start + width, 0) if bias else x, heads, width)
        start += width
        parts.append((x, width))
    earlier = [past_key, past_value] if past_key and past_value else []
    return _attend(node, parts, earlier, mask, score_bias)


def _attend(
    node: ir.Node, parts: list[_Part], past: list[Term], mask: Term | None, score_bias: Term | None
) -> list[Term]:
    """The result, and the keys and values with their past."""
    (q, q_width), (k, _), (v, width) = parts
    head_size = q_width // node.attributes["num_heads"].as_int()
    if past:
        k, v = past[0].apply("Concat", k, axis=2), past[1].apply("Concat", v, axis=2)
    scores = q * (node.attributes.get_float("scale") or head_size**-0.5) @ k.transpose(0, 1, 3, 2)
    scores = total(scores, score_bias)
    keys, length = count_to(k.sizes(2, 3)), q.sizes(2, 3)
    if mask:
        hidden = _hidden(mask, keys, q.sizes(0, 1))
        if (penalty := node.attributes.get_float("mask_filter_value", -10000.0)) < _HIDDEN:
            scores = hidden.where(_HIDDEN, scores)
        else:
            scores += hidden.cast(FP32).cast(q.dtype) * penalty
    if node.attributes.get_int("unidirectional"):
        queries = count_to(length).along("Unsqueeze", 1)
        future = keys > queries + (past[0].sizes(2, 3) if past else 0)
        # ONNX Runtime lets the last query see every key, even if there are more keys than queries.
        scores = (future & (queries + 1 < length)).where(_HIDDEN, scores)
    y = scores.apply("Softmax", axis=-1) @ v
    return [_reshaped(y.transpose(0, 2, 1, 3), width), k, v]


def _hidden(mask: Term, keys: Term, batch: Term) -> Term:
    """Which keys the mask hides, in a shape that broadcasts over the scores."""
    if (rank := len(mask.shape)) > 3:
        raise RewriteError("has a mask of four axes, which the rewrite does not cover")
    if rank > 1:
        return (mask < 1).along("Unsqueeze", *range(1, 5 - rank))
    # Where each sequence ends. If there are twice as many numbers, where each starts comes next.
    mask, rows = mask.cast(INT64), mask.writer.reshape(count_to(batch), -1, 1, 1, 1)
    has_starts = mask.sizes(0, 1).equals(batch * 2).cast(INT64)
    starts = mask.take(rows + batch * has_starts) * has_starts
    return (keys < starts) | (keys + 1 > mask.take(rows))


def _split(x: Term, heads: int, width: int) -> Term:
    return _reshaped(x, heads, width // heads).transpose(0, 2, 1, 3)


def _reshaped(x: Term, *sizes: int) -> Term:
    """The batch and the length stay. Written as zeros, ONNX can follow them."""
    return x.apply("Reshape", x.writer.constant([0, 0, *sizes]))


def is_fused(node: ir.Node) -> bool:
    own = node.domain == ONNX_RUNTIME_DOMAIN and node.op_type in _FORMULAS
    return own or is_standard(node, "SimplifiedLayerNormalization")


def spell_out(
    model: ir.Model, match: Callable[[ir.Node], object], formulas: Mapping[str, Formula], opset: int
) -> None:
    """Rewrite every node that matches, in a flattened graph that goes to `opset` if it is older."""
    # ONNX's converter stops at what others have put in ONNX's domain, and skips other domains.
    for node in filter(is_standard, model.graph.all_nodes()):
        if not onnx.defs.has(node.op_type, model.opset_imports.get("", opset)):
            node.domain = ONNX_RUNTIME_DOMAIN
            model.opset_imports.setdefault(ONNX_RUNTIME_DOMAIN, 1)
    raise_opset(model, opset)

    def formula(node: ir.Node, *given: Term | None) -> Any:
        try:
            return formulas[node.op_type](node, *given)
        except (TypeError, LookupError, AttributeError):  # No schema has vouched for them.
            raise RewriteError("has inputs or attributes that the rewrite does not cover") from None

    replace_chain(model, match, formula)


def _axis_and_epsilon(node: ir.Node) -> tuple[int, float]:
    usual = 1e-12 if node.op_type.startswith(("Skip", "Embed")) else 1e-5
    return node.attributes.get_int("axis", -1), node.attributes.get_float("epsilon", usual)


def _layer_norm(node: ir.Node, x: Term, gamma: Term, beta: Term | None = None) -> Term:
    axis, epsilon = _axis_and_epsilon(node)
    terms = filter(None, (gamma, beta))
    return x.cast(gamma.dtype).apply("LayerNormalization", *terms, axis=axis, epsilon=epsilon)


def _rms_norm(node: ir.Node, x: Term, gamma: Term) -> Term:
    axis, epsilon = _axis_and_epsilon(node)
    axes, floor = range(axis, 0 if axis < 0 else len(x.shape)), math.sqrt(epsilon)
    # Relative to the largest, since fp16 cannot hold the square of 256.
    peak = x.apply("Abs").along("ReduceMax", *axes).apply("Max", floor)
    x, small = x / peak, x.writer.constant(floor, x.dtype) / peak
    size = ((x * x).along("ReduceMean", *axes) + small * small).apply("Sqrt")
    return (x / size).cast(gamma.dtype) * gamma


def _skip(norm: Formula, count: int, node: ir.Node, x: Term, skip: Term, *rest: Term) -> list[Any]:
    """The `rest` are so many weights of the norm, and then a bias."""
    x = total(x, *rest[count:], skip)
    return [norm(node, x, *rest[:count]), None, None, x]


def _embed_layer_norm(
    node: ir.Node,
    ids: Term,
    segment_ids: Term | None,
    words: Term,
    positions: Term,
    segments: Term | None,
    gamma: Term,
    beta: Term,
    mask: Term | None = None,
    position_ids: Term | None = None,
) -> list[Term]:
    placed = positions.take(position_ids or count_to(ids.sizes(1, 2)))
    x = total(words.take(ids), placed, segments and segment_ids and segments.take(segment_ids))
    present = mask.equals(1).cast(INT32) if mask else ids * 0
    return [_layer_norm(node, x, gamma, beta), present.along("ReduceSum", 1, keepdims=0), x]


def _gelu(node: ir.Node, x: Term, bias: Term | None = None) -> Term:
    x = total(x, bias)
    return x * ((x / math.sqrt(2)).apply("Erf") + 1) * 0.5


def _fast_gelu(node: ir.Node, x: Term, bias: Term | None = None) -> Term:
    x = total(x, bias)
    return x * 0.5 * (((x + x * 0.044715 * x * x) * math.sqrt(2 / math.pi)).apply("Tanh") + 1)


def _quick_gelu(node: ir.Node, x: Term) -> Term:
    return x * (x * node.attributes.get_float("alpha", 1.702)).apply("Sigmoid")


def _matmul(node: ir.Node, a: Term, b: Term) -> Term:
    def turned(x: Term, side: str) -> Term:
        batch, last = (node.attributes.get_int(f"{name}{side}") for name in ("transBatch", "trans"))
        if not (batch or last) or (rank := len(x.shape)) < 2:
            return x
        order = [*range(1, rank - 1), 0, rank - 1] if batch else [*range(rank)]
        return x.transpose(*order[:-2], *order[-2:][:: -1 if last else 1])

    y, alpha = turned(a, "A") @ turned(b, "B"), node.attributes.get_float("alpha", 1.0)
    return y if alpha == 1 else y * alpha


def _activated(op_type: str, node: ir.Node, x: Term, *others: Term | None) -> Term:
    """A Conv or a Gemm, plus the fourth input if there is one, then the activation."""
    own: dict[str, Any] = {n: a for n, a in node.attributes.items() if "activation" not in n}
    y = total(x.writer.op(op_type, x, *others[:2], **own), *others[2:])
    if not (activation := node.attributes.get_string("activation")):
        return y
    if not onnx.defs.has(activation) or onnx.defs.get_schema(activation).deprecated:
        raise RewriteError(f"has the activation {activation}, which is not an ONNX operator")
    listed = node.attributes.get_floats("activation_params", [])
    if activation == "Clip":
        for bound, limit in zip(("Max", "Min"), listed, strict=True):
            y = y.apply(bound, limit) if abs(limit) < 1e38 else y  # That stands for none.
        return y
    given = {name: node.attributes.get_float(f"activation_{name}") for name in _PARAMETERS}
    given |= zip(_PARAMETERS, listed, strict=False)
    known = onnx.defs.get_schema(activation).attributes
    return y.apply(activation, **{name: given[name] for name in _PARAMETERS if name in known})


_FORMULAS: dict[str, Formula] = {
    "Attention": attention,
    "MultiHeadAttention": multi_head_attention,
    "EmbedLayerNormalization": _embed_layer_norm,
    "LayerNormalization": _layer_norm,
    "SkipLayerNormalization": partial(_skip, _layer_norm, 2),
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipSimplifiedLayerNormalization": partial(_skip, _rms_norm, 1),
    "Gelu": _gelu,
    "BiasGelu": _gelu,
    "FastGelu": _fast_gelu,
    "QuickGelu": _quick_gelu,
    "FusedMatMul": _matmul,
    "FusedGemm": partial(_activated, "Gemm"),
    "FusedConv": partial(_activated, "Conv"),
}


FUSED_OPERATOR = Rule(
    code="fused-operator",
    meaning="""What ONNX Runtime's optimiser writes: its attentions, layer norms and Gelus,
    FusedMatMul, FusedGemm and FusedConv. The repair spells out every one of them in standard
    operators, at opset 18 or later. It declines attention with rotary embeddings, a mask of four
    axes, or a past in a shared buffer.""",
    when=is_fused,
    message="This {node.op_type} is ONNX Runtime's own fused operator, which TensorRT lacks.",
    repair=lambda model: spell_out(model, is_fused, _FORMULAS, 18),
    opset=1,  # The repair converts the graph itself, since ONNX's converter needs help with it.
    fix="Use the model from before ONNX Runtime optimised it. TensorRT does its own fusing.",
)
