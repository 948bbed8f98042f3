"""Stage 5: repairing a graph, and proving it. A repair has to match the original and to build."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from labkit.check.as_written import AsWritten
from labkit.check.facts import precision_of
from labkit.check.findings import Outcome
from labkit.check.lowering import kept_in_parts, lowered
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.precision import FP64, PrecisionCheck
from labkit.check.reference import Reference, runnable
from labkit.check.refusals import Inquiry
from labkit.errors import RewriteError, RunError
from labkit.graph.analysis import narrow_floats, values_of
from labkit.graph.marks import OUTSIDE, mark, marked, nodes_inside
from labkit.graph.min_cut import widened
from labkit.graph.partition import top_level_owners
from labkit.numerics import TOLERANCES, Tolerance
from labkit.records.check import Finding
from labkit.rules.registry import RULES
from labkit.rules.repairing import apply_rule, kept_after, repair_miscomputed, repair_until_built
from labkit.rules.rule import Failure, Rule


@dataclass
class Candidate(Outcome):
    """The graph to ship: `repaired`, and as `built.model` in the precision that was asked for.

    `obstacle` says why there is none. `findings` are those that only this graph brought out.
    """

    tested: ModelUnderTest
    as_written: AsWritten
    in_16_bits: PrecisionCheck
    repaired: ir.Model = field(init=False)
    keep: set[str] = field(init=False)
    analysis: PrecisionCheck = field(init=False)
    """`in_16_bits`, or the same of the rewritten graph. That one adds to `keep`."""
    repairs: list[str] = field(default_factory=list)
    built: Inquiry | None = None
    obstacle: str | None = None
    _outside: set[str | None] = field(default_factory=set)

    @property
    def shipped(self) -> ir.Model:
        """The graph that was built, or else the one that would have been."""
        if self.built:
            return self.built.model
        return lowered(self.analysis.tested.model, self.in_16_bits.precision, self.analysis.keep)

    @property
    def applied(self) -> str:
        """The precision that it really has."""
        # A finding was met in the precision that was asked for, even if its repair leaves none.
        found = self.as_written.findings or self.in_16_bits.findings or self.findings
        tried = self.in_16_bits.precision if found or narrow_floats(self.shipped) else "fp32"
        return precision_of(self.tested.model, tried, self.repaired)

    def run(self, *, for_gpu: bool) -> "Candidate":
        self.repaired, self.keep = self.tested.model, set(self.in_16_bits.keep)
        self.analysis = self.in_16_bits
        findings = [*self.as_written.findings, *self.in_16_bits.findings]
        refused = self.as_written.inquiry.refusals if self.as_written.inquiry else []
        # What TensorRT refuses may yield to a general means, though no rule repairs it.
        rules = [RULES[f.code] for f in findings if all(f.node != each.node for each in refused)]
        rules += [RULES[f.code] for f in findings if RULES[f.code].stage == "graph"]
        self._outside = {found.node for found in findings if _only_outside(found)}
        if any(found.code == "fp64-needed" for found in findings):
            nodes = self.tested.model.graph.all_nodes()
            self._outside |= {n.name for n in nodes if any(v.dtype == FP64 for v in values_of(n))}
        ways = {found.code for found in findings if _only_outside(found)}
        if hopeless := sorted({r.code for r in rules if not (r.repair or r.formula)} - ways):
            self.obstacle = f"labkit has no repair that keeps the results for {', '.join(hopeless)}"
        elif self.as_written.inquiry is None:
            self.obstacle = "there is no TensorRT here to build it with"
        else:
            try:
                self._rewrite(rules, refused)
                built = self._build(self.as_written.inquiry, whole=for_gpu or bool(findings))
                self._verify(built.model, bool(findings))
                self.obstacle = built.unbuilt
            except (RewriteError, RunError) as error:
                self.obstacle = str(error)
        return self

    def adopt(self, graph: ir.Model) -> None:
        """Ship this variant, which has been seen to be right on the GPU."""
        self.repaired, precision = graph, self.in_16_bits.precision
        keep = kept_in_parts(graph, self.keep)  # As it was built then, so that the build is reused.
        self.built = Inquiry(lowered(graph, precision, keep), self.tested).run(whole=True)

    def _rewrite(self, rules: list[Rule], refused: list[Failure]) -> None:
        if not (refused or self._outside or any(rule.rewrites for rule in rules)):
            return
        graph, misreadings = self.tested.model.clone(), list[Finding]()
        graph.graph.meta["profiles"] = [self.tested.profile]

        def ask() -> list[Failure]:
            self._mark(graph)
            answer = Inquiry(graph, self.tested).run(whole=False)
            misreadings[:] = answer.findings.values()
            return answer.refusals

        def leave_out(names: list[str | None], why: RewriteError) -> None:
            inside = {node.name for node in nodes_inside(graph)}
            if not self.in_16_bits.samples or inside.isdisjoint(names):
                raise why
            self._outside |= inside.intersection(names)
            self._mark(graph)

        self._mark(graph)
        if any(rule.stage == "miscomputed" for rule in rules):
            self.repairs += repair_miscomputed(graph, leave_out)
            refused = ask()
        self.repairs += repair_until_built(graph, refused, ask, leave_out)
        # The parser shows what it misreads only in a graph that it takes, so more may show now.
        met = [*self.as_written.findings, *misreadings]
        for code in dict.fromkeys(f.code for f in met if RULES[f.code].stage == "misreading"):
            names = {found.node for found in met if found.code == code}
            try:
                if nodes := [node for node in nodes_inside(graph) if node.name in names]:
                    self.repairs += apply_rule(RULES[code], graph, nodes)
            except RewriteError as error:
                leave_out(list(names), error)
        if self._outside:
            self._mark(graph)
            seen = Reference.of(graph, self.tested.feeds, self.tested.workdir).seen
            mark(graph, OUTSIDE, widened(graph, marked(graph.graph, OUTSIDE), seen))
        self.repaired, self.keep = graph, kept_after(graph, self.keep)
        self._keep_what_the_rewrite_needs()

    def _mark(self, graph: ir.Model) -> None:
        """Anew after each rewrite. If anything is outside, so is all that the data sizes."""
        sized = self.tested.find_data_sized(graph) if self.tested.data_sized else []
        owners = top_level_owners(graph)
        outside = {owners[name].name for name in self._outside & owners.keys()}
        mark(graph, OUTSIDE, {*outside, *sized} if outside else ())

    def _keep_what_the_rewrite_needs(self) -> None:
        """Its new nodes have values of their own, which may overflow or lose too much."""
        tested, precision = replace(self.tested, model=self.repaired), self.in_16_bits.precision
        if (precision != "fp32" or narrow_floats(self.repaired)) and self.in_16_bits.samples:
            limit = self.in_16_bits.tolerance
            own = [
                replace(each, reference=Reference.of(self.repaired, each.feeds, tested.workdir))
                for each in self.in_16_bits.samples
            ]
            self.analysis = PrecisionCheck(tested, precision, own, self.keep, tolerance=limit).run()

    def _build(self, original: Inquiry, *, whole: bool) -> Inquiry:
        precision = self.in_16_bits.precision
        as_written = self.repaired is self.tested.model and precision == "fp32" and not self.keep
        if as_written and (original.folder or not whole):
            self.built = original
            return original
        for _ in range(2):  # A node that TensorRT lacks in 16 bits gets a second try in fp32.
            graph = lowered(self.repaired, precision, self.keep)
            self.built = Inquiry(graph, self.tested).run(whole=whole or bool(self.findings))
            if not (refusals := list(self.built.findings.values())):
                self.findings = [self._only_in_16_bits(found) for found in self.findings]
                return self.built
            self.findings += [found for found in refusals if found not in self.findings]
            self.keep |= {found.node for found in refusals if found.node}
            if precision == "fp32":
                break
        raise RewriteError(f"TensorRT refuses the graph as it would be built in {precision}")

    def _only_in_16_bits(self, found: Finding) -> Finding:
        """It was refused in 16 bits, and has now built in fp32."""
        node = next((n for n in self.repaired.graph.all_nodes() if n.name == found.node), None)
        what, precision = f"this {node.op_type}" if node else "it", self.in_16_bits.precision
        return replace(
            found,
            message=f"TensorRT builds {what} in fp32, and not in {precision}.",
            fix=f"Let this node stay in fp32, with the rest in {precision}.",
        )

    def _verify(self, graph: ir.Model, has_findings: bool) -> None:
        samples, rounded = self.in_16_bits.samples, self.in_16_bits.rounded
        rounding = self.in_16_bits.rounding
        if has_findings or self.findings:
            if not samples:
                raise RewriteError(f"nothing could verify one: {self.tested.no_reference}")
            if self.repaired is not self.tested.model or not narrow_floats(graph):
                exact, tolerance = runnable(self.repaired), _rewrite_tolerance(self.repaired)
                self.record("rewritten graph, CPU", [rounded(exact, s, tolerance) for s in samples])
            rounding = [rounded(graph, sample) for sample in samples if narrow_floats(graph)]
        self.record("16-bit rounding, CPU", rounding)
        if problem := next(filter(None, (c.problem for c in self.comparisons.values())), None):
            raise RewriteError(f"the best attempt differs from the original ({problem})")


def _only_outside(found: Finding) -> bool:
    """Whether it is a node's fault that has no rewrite, and that ONNX Runtime does not share."""
    rule = RULES[found.code]
    stages = ("data-sized", "miscomputed", "misreading", "fp64")
    return bool(found.node) and rule.stage in stages and not rule.rewrites


def _rewrite_tolerance(model: ir.Model) -> Tolerance:
    """In a 16-bit graph, a rewrite's constants are rounded. fp16 rounds them as TF32 does."""
    narrow = narrow_floats(model)
    return TOLERANCES["bf16" if ir.DataType.BFLOAT16 in narrow else "tf32" if narrow else "fp32"]
