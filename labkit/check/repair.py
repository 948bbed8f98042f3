"""Stage 5: repairing a graph, and proving it. A repair has to match the original and to build."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from labkit.check.as_written import AsWritten
from labkit.check.findings import Outcome
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.precision import PrecisionCheck, lowered
from labkit.check.reference import Reference, runnable
from labkit.check.refusals import Inquiry
from labkit.errors import RewriteError, RunError
from labkit.graph.analysis import narrow_floats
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

    def run(self, *, for_gpu: bool) -> "Candidate":
        self.repaired, self.keep = self.tested.model, set(self.in_16_bits.keep)
        self.analysis = self.in_16_bits
        findings = [*self.as_written.findings, *self.in_16_bits.findings]
        refused = self.as_written.inquiry.refusals if self.as_written.inquiry else []
        # What TensorRT refuses may yield to a general means, though no rule repairs it.
        rules = [RULES[f.code] for f in findings if all(f.node != each.node for each in refused)]
        rules += [RULES[f.code] for f in findings if RULES[f.code].stage == "graph"]
        if hopeless := sorted({rule.code for rule in rules if not (rule.repair or rule.formula)}):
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

    def _rewrite(self, rules: list[Rule], refused: list[Failure]) -> None:
        if not refused and not any(rule.rewrites for rule in rules):
            return
        graph, misreadings = self.tested.model.clone(), list[Finding]()
        graph.graph.meta["profiles"] = [self.tested.profile]

        def ask() -> list[Failure]:
            answer = Inquiry(graph, self.tested).run(whole=False)
            misreadings[:] = answer.findings.values()
            return answer.refusals

        if any(rule.stage == "miscomputed" for rule in rules):
            self.repairs += repair_miscomputed(graph)
            refused = ask()
        self.repairs += repair_until_built(graph, refused, ask)
        # The parser shows what it misreads only in a graph that it takes, so more may show now.
        met = [*self.as_written.findings, *misreadings]
        for code in dict.fromkeys(f.code for f in met if RULES[f.code].stage == "misreading"):
            names = {found.node for found in met if found.code == code}
            nodes = [node for node in graph.graph.all_nodes() if node.name in names]
            self.repairs += apply_rule(RULES[code], graph, nodes)
        self.repaired, self.keep = graph, kept_after(graph, self.keep)
        self._keep_what_the_rewrite_needs()

    def _keep_what_the_rewrite_needs(self) -> None:
        """Its new nodes have values of their own, which may overflow or lose too much."""
        tested, precision = replace(self.tested, model=self.repaired), self.in_16_bits.precision
        if (precision != "fp32" or narrow_floats(self.repaired)) and self.in_16_bits.samples:
            own = [
                replace(each, reference=Reference.of(self.repaired, each.feeds, tested.workdir))
                for each in self.in_16_bits.samples
            ]
            self.analysis = PrecisionCheck(tested, precision, own, self.keep).run()

    def _build(self, original: Inquiry, *, whole: bool) -> Inquiry:
        precision = self.in_16_bits.precision
        as_written = self.repaired is self.tested.model and precision == "fp32" and not self.keep
        if as_written and (original.plan or not whole):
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


def _rewrite_tolerance(model: ir.Model) -> Tolerance:
    """In a 16-bit graph, a rewrite's constants are rounded. fp16 rounds them as TF32 does."""
    narrow = narrow_floats(model)
    return TOLERANCES["bf16" if ir.DataType.BFLOAT16 in narrow else "tf32" if narrow else "fp32"]
