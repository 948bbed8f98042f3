"""Exact rewrites of a flattened graph: finding those that repair it, and repeating them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import (
    constant,
    depends_on_data,
    flatten,
    node_names,
    nodes_inside,
    remove_dead_nodes,
    subgraphs,
)
from labkit.graph.expressions import replace_nodes
from labkit.graph.partition import top_level_owners
from labkit.graph.recipe import BODY, CONVERSION, FOLDING, STRAIGHTENING, Rewrite
from labkit.graph.rules.control_flow import if_shape_mismatch
from labkit.graph.rules.registry import RULES, explain
from labkit.graph.rules.rule import Failure, Rule
from labkit.graph.simplify import fold_constants, inline_bodies, raise_opset
from labkit.graph.straighten import straighten

_USUAL_OPSET = 18


def with_rewrites(model: ir.Model, rewrites: Sequence[Rewrite]) -> ir.Model:
    """A copy. A rewrite that does not fit the graph raises RewriteError."""
    copy = model.clone()
    copy.graph.meta.update(model.graph.meta)  # A rewrite may hold only for its "profiles".
    for rewrite in rewrites:
        nodes = [node for node in copy.graph.all_nodes() if node.name in rewrite.nodes]
        rule = RULES.get(rewrite.means)
        if len(nodes) < len(rewrite.nodes):
            raise RewriteError(f"the graph lacks a node of this rewrite: {rewrite}")
        if rewrite.means == CONVERSION:
            raise_opset(copy, rewrite.opsets[1])
        elif rewrite.means == FOLDING:
            fold_constants(copy, nodes)
        elif rewrite.means == STRAIGHTENING:
            straighten(copy, nodes)
        elif rewrite.means == BODY:
            inline_bodies(copy, nodes)
        elif rule and rule.formula:
            replace_nodes(copy, nodes, rule.formula)
        elif rule and callable(rule.repair):
            rule.repair(copy)
        else:
            raise RewriteError(f"labkit has no repair that keeps the results for {rewrite.means}")
        if rule:
            remove_dead_nodes(copy)
            flatten(copy)
    return copy


class Rewriter:
    """`graph` is the one given, after `rewrites`. `declined` says why others could not be made."""

    def __init__(self, graph: ir.Model) -> None:
        self.graph = graph
        self.rewrites: list[Rewrite] = []
        self.declined: list[str] = []

    def repair_by(self, rule: Rule, nodes: Sequence[ir.Node]) -> bool:
        try:
            self._apply([*self._newer_opset(rule.opset), _rewrite(rule.code, nodes)])
        except RewriteError as error:
            self.declined.append(str(error))
            return False
        return True

    def repair_miscomputed(self) -> bool:
        """Whether nothing is left that TensorRT would build and get wrong."""
        whole = True
        for rule in (rule for rule in RULES.values() if rule.stage == "miscomputed"):
            nodes = list(filter(rule.match, nodes_inside(self.graph)))
            if nodes and not self.repair_by(rule, nodes):
                fault = f"node {nodes[0].name!r}: {rule.match(nodes[0])} {rule.fix}"
                self.declined[-1] = f"{fault} It cannot be rewritten: {self.declined[-1]}"
                whole = False
        return whole

    def repair_refused(self, refusals: Sequence[Failure]) -> bool:
        """Each refused node and its like, by the first means that takes it. Whether any did."""
        before = {node.name: _kind(node) for node in self.graph.graph.all_nodes()}
        count, names = len(self.rewrites), self._blamed(refusals)
        for name in names:
            node = self._node(name)
            if node is not None and _kind(node) == before[name]:  # Else it went with its like.
                self._by_any_means(node)
        if not names:
            self.declined.append("TensorRT names no node that a rule knows")
        return len(self.rewrites) > count

    def _blamed(self, refusals: Sequence[Failure]) -> list[str | None]:
        known = node_names(self.graph)
        if named := [refusal.node for refusal in refusals if refusal.node in known]:
            return list(named)
        # The builder often names no node, so any known trap may be the one.
        nodes, said = nodes_inside(self.graph), " ".join(each.message for each in refusals)
        traps = [node.name for node in nodes if explain("refusal", node)]
        return traps or [node.name for node in nodes if f"({node.op_type})" in said]

    def _by_any_means(self, node: ir.Node) -> None:
        if self._fold(node):
            return
        reasons = []
        for rewrites in self._means(node):
            try:
                return self._apply(rewrites)
            except RewriteError as error:
                reasons.append(str(error))
        lacking = f"labkit has no exact rewrite of the {node.op_type} {node.name!r}"
        self.declined.append(next(filter(None, reasons), lacking))

    def _fold(self, node: ir.Node) -> bool:
        """For a node that is a constant itself, or that TensorRT wants a constant for."""
        given = list(filter(None, node.inputs))
        computed = any(constant(value) is None and not depends_on_data(value) for value in given)
        if depends_on_data(*given) and not computed:
            return False
        before = self.graph
        with suppress(RewriteError):
            self._apply([_rewrite(FOLDING, [node])])
            after = self._node(node.name)
            if after is None or _kind(after) != _kind(node):
                return True
            self.graph, self.rewrites = before, self.rewrites[:-1]
        return False

    def _means(self, node: ir.Node) -> Iterator[list[Rewrite]]:
        """Each takes all that is like the node too, to spare a build for each."""
        alike = [each for each in nodes_inside(self.graph) if each.op_type == node.op_type]
        owner = top_level_owners(self.graph)[node.name]
        steered = list(filter(subgraphs, (owner, *owner.successors())))
        if if_shape_mismatch.match(node):  # That is cheaper than to compute both branches.
            yield [_rewrite(STRAIGHTENING, steered)]
        for rule in RULES.values():
            if rule.stage in ("refusal", "miscomputed") and rule.rewrites and rule.match(node):
                nodes = list(filter(rule.match, alike))
                yield [*self._newer_opset(rule.opset), _rewrite(rule.code, nodes)]
        yield [_rewrite(BODY, [each for each in alike if _kind(each) == _kind(node)])]
        if steered:
            yield [_rewrite(STRAIGHTENING, steered)]
        if conversion := self._newer_opset(_USUAL_OPSET):
            yield conversion

    def _apply(self, rewrites: list[Rewrite]) -> None:
        self.graph = with_rewrites(self.graph, rewrites)
        self.rewrites += rewrites

    def _newer_opset(self, opset: int) -> list[Rewrite]:
        old = self.graph.opset_imports.get("", 0)
        return [Rewrite(CONVERSION, opsets=(old, opset))] if old < opset else []

    def _node(self, name: str | None) -> ir.Node | None:
        return next((node for node in self.graph.graph.all_nodes() if node.name == name), None)


def _rewrite(means: str, nodes: Sequence[ir.Node]) -> Rewrite:
    operators = dict.fromkeys(node.op_type for node in nodes)
    return Rewrite(means, tuple(node.name or "" for node in nodes), tuple(operators))


def _kind(node: ir.Node) -> object:
    """Alike for nodes that TensorRT refuses alike."""
    inputs = [value and (value.dtype, constant(value) is not None) for value in node.inputs]
    plain = [str(a) for a in node.attributes.values() if a.type != ir.AttributeType.GRAPH]
    return node.op_identifier(), plain, inputs, [bool(value.name) for value in node.outputs]
