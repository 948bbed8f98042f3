"""Repairing a flattened graph in place. build_engine and the check both do it here.

Each function returns a sentence for every repair that it made.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import onnx_ir as ir

from labkit.errors import RewriteError, listed
from labkit.graph.analysis import constant, depends_on_data, flatten, node_names, remove_dead_nodes
from labkit.graph.expressions import replace_nodes
from labkit.graph.marks import nodes_inside
from labkit.graph.simplify import fold_constants, inline_bodies, raise_opset
from labkit.rules.registry import RULES, explain
from labkit.rules.rule import Failure, Rule

MOST_ROUNDS = 30
_USUAL_OPSET = 18
GiveUp = Callable[[list[str | None], RewriteError], None]
"""Takes the nodes that have no rewrite, and why. It raises that, or finds them another way."""


def _raise(_: list[str | None], error: RewriteError) -> None:
    raise error from None


def repair_until_built(
    model: ir.Model,
    refusals: Sequence[Failure],
    ask: Callable[[], Sequence[Failure]],
    give_up: GiveUp = _raise,
) -> list[str]:
    """Repair what TensorRT has refused, and `ask` it again, until it refuses nothing."""
    repairs: list[str] = []
    for _ in range(MOST_ROUNDS):
        if not refusals:
            return repairs
        try:
            repairs += repair_refused(model, refusals)
        except RewriteError as error:
            give_up([refusal.node for refusal in refusals], error)
        repairs += repair_miscomputed(model, give_up)
        refusals = ask()
    raise RewriteError(f"TensorRT still refuses the graph after {MOST_ROUNDS} rounds of repairs")


def repair_refused(model: ir.Model, refusals: Sequence[Failure]) -> list[str]:
    """One round: each refused node and its like, by the first means that takes it."""
    known = node_names(model)
    names: list[str | None] = [refusal.node for refusal in refusals if refusal.node in known]
    if not names:  # The builder often names no node, so any known trap may be the one.
        said = " ".join(refusal.message for refusal in refusals)
        nodes = nodes_inside(model)
        traps = [node.name for node in nodes if explain("refusal", node)]
        names = traps or [node.name for node in nodes if f"({node.op_type})" in said]
    repairs: list[str] = []
    reasons, before = [], {node.name: _kind(node) for node in model.graph.all_nodes()}
    for name in names:
        node = next((node for node in model.graph.all_nodes() if node.name == name), None)
        if node is None or _kind(node) != before[name]:
            continue  # It went with one of its like, or has changed.
        try:
            repairs += _by_any_means(model, node)
        except RewriteError as error:
            reasons.append(str(error))
    if not repairs:
        raise RewriteError(reasons[0] if reasons else "TensorRT names no node that a rule knows")
    return repairs


def repair_miscomputed(model: ir.Model, give_up: GiveUp = _raise) -> list[str]:
    """The nodes that TensorRT would build and get wrong. One that has no rewrite is an error."""
    repairs = []
    for rule in (rule for rule in RULES.values() if rule.stage == "miscomputed"):
        if nodes := list(filter(rule.match, nodes_inside(model))):
            fault = f"node {nodes[0].name!r}: {rule.match(nodes[0])} {rule.fix}"
            try:
                repairs += apply_rule(rule, model, nodes)
            except RewriteError as error:
                why = RewriteError(f"{fault} It cannot be rewritten: {error}")
                give_up([node.name for node in nodes], why)
    return repairs


def repair_matching(model: ir.Model) -> list[str]:
    """Every node that a rule can rewrite, whether or not this TensorRT needs that."""
    repairs = []
    for rule in (rule for rule in RULES.values() if rule.stage == "refusal" and rule.rewrites):
        if nodes := list(filter(rule.match, model.graph.all_nodes())):
            repairs += apply_rule(rule, model, nodes)
    return repairs + repair_miscomputed(model)


def apply_rule(rule: Rule, model: ir.Model, nodes: Sequence[ir.Node]) -> list[str]:
    if not rule.rewrites:
        raise RewriteError(f"labkit has no repair that keeps the results for {rule.code}")
    names, done = [node.name for node in nodes], f"{rule.code}: rewrote {_listed(nodes)}."
    repairs = _newer_opset(model, rule.opset)
    if rule.formula:  # By name, since a change of opset makes new nodes.
        replace_nodes(model, [n for n in model.graph.all_nodes() if n.name in names], rule.formula)
    elif callable(rule.repair):
        rule.repair(model)
    remove_dead_nodes(model)
    flatten(model)
    return [*repairs, done]


def kept_after(model: ir.Model, keep: Collection[str]) -> set[str]:
    """The nodes that replace one are named after it, and stay in fp32 if it was to."""
    names, kept = node_names(model), set[str]()
    for name in keep:
        kept |= {name} if name in names else {n for n in names if n.startswith(f"{name}/")}
    return kept


def _by_any_means(model: ir.Model, node: ir.Node) -> list[str]:
    reasons, name = list[str](), node.name
    for means in _means(node):
        if (own := next((n for n in model.graph.all_nodes() if n.name == name), None)) is None:
            break
        try:
            if repairs := means(model, own):
                return repairs
        except RewriteError as error:
            reasons += filter(None, [str(error)])
    lacking = f"labkit has no exact rewrite of the {node.op_type} {name!r}"
    raise RewriteError(reasons[0] if reasons else lacking)


def _means(node: ir.Node) -> Iterator[Callable[[ir.Model, ir.Node], list[str]]]:
    yield _folded
    for rule in RULES.values():
        if rule.stage in ("refusal", "miscomputed") and rule.rewrites and rule.match(node):
            yield partial(_by_rule, rule)
    yield _inlined
    yield lambda model, _: _newer_opset(model, _USUAL_OPSET)


def _by_rule(rule: Rule, model: ir.Model, node: ir.Node) -> list[str]:
    """With all that the rule finds the same fault in, to spare a build for each."""
    alike = [n for n in nodes_inside(model) if n.op_type == node.op_type and rule.match(n)]
    return apply_rule(rule, model, alike)


def _folded(model: ir.Model, node: ir.Node) -> list[str]:
    """For a node that is a constant itself, or that TensorRT wants a constant for."""
    given, kind = list(filter(None, node.inputs)), _kind(node)
    computed = any(constant(value) is None and not depends_on_data(value) for value in given)
    if depends_on_data(*given) and not computed:
        return []
    done = f"constant folding: computed the constants at {_listed([node])}."
    fold_constants(model, [node])
    changed = node.graph is None or _kind(node) != kind
    return [done] * changed


def _inlined(model: ir.Model, node: ir.Node) -> list[str]:
    alike = [each for each in model.graph.all_nodes() if _kind(each) == _kind(node)]
    done = f"function body: spelled out {_listed(alike)} as ONNX defines it."
    inline_bodies(model, alike)
    return [done]


def _newer_opset(model: ir.Model, opset: int) -> list[str]:
    old = model.opset_imports.get("")
    return [f"version conversion: moved from opset {old} to {opset}."] * raise_opset(model, opset)


def _kind(node: ir.Node) -> object:
    """Alike for nodes that TensorRT refuses alike."""
    inputs = [value and (value.dtype, constant(value) is not None) for value in node.inputs]
    plain = [str(a) for a in node.attributes.values() if a.type != ir.AttributeType.GRAPH]
    return node.op_identifier(), plain, inputs, [bool(value.name) for value in node.outputs]


def _listed(nodes: Sequence[ir.Node]) -> str:
    operators = " and ".join(dict.fromkeys(node.op_type for node in nodes))
    return f"the {operators} {listed(node.name for node in nodes)}"
