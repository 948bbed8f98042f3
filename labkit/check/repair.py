"""Stage 5: repairing a graph, and proving it. A repair has to match the original and to build."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from labkit.check.as_written import AsWritten
from labkit.check.findings import Outcome
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.precision import PrecisionCheck, lowered
from labkit.check.reference import runnable
from labkit.check.refusals import Inquiry
from labkit.errors import RewriteError, RunError
from labkit.graph.analysis import flatten, narrow_floats, node_names
from labkit.numerics import TOLERANCES
from labkit.records.check import Finding
from labkit.rules.registry import RULES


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
    built: Inquiry | None = None
    obstacle: str | None = None

    def run(self, *, for_gpu: bool) -> "Candidate":
        self.repaired, self.keep = self.tested.model, set(self.in_16_bits.keep)
        codes = {found.code for found in (*self.as_written.findings, *self.in_16_bits.findings)}
        if hopeless := sorted(code for code in codes if RULES[code].repair is None):
            self.obstacle = f"labkit has no repair that keeps the results for {', '.join(hopeless)}"
        elif self.as_written.inquiry is None:
            self.obstacle = "there is no TensorRT here to build it with"
        else:
            try:
                self._rewrite(codes)
                built = self._build(self.as_written.inquiry, whole=for_gpu or bool(codes))
                self._verify(built.model, codes)
                self.obstacle = built.unbuilt
            except (RewriteError, RunError) as error:
                self.obstacle = str(error)
        return self

    def _rewrite(self, codes: set[str]) -> None:
        if rewrites := [r.repair for r in RULES.values() if r.code in codes and callable(r.repair)]:
            self.repaired = self.repaired.clone()
            for rewrite in rewrites:
                rewrite(self.repaired)
            flatten(self.repaired)
            # The nodes that replace one are named after it, and are kept if it was.
            self.keep |= {n for n in node_names(self.repaired) if n.rpartition("/")[0] in self.keep}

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

    def _verify(self, graph: ir.Model, codes: set[str]) -> None:
        samples, rounded = self.in_16_bits.samples, self.in_16_bits.rounded
        rounding = self.in_16_bits.rounding
        if codes or self.findings:
            if not samples:
                raise RewriteError(f"nothing could verify one: {self.tested.no_reference}")
            if self.repaired is not self.tested.model or not narrow_floats(graph):
                exact, tolerance = runnable(self.repaired), TOLERANCES["fp32"]
                self.record("rewritten graph, CPU", [rounded(exact, s, tolerance) for s in samples])
            rounding = [rounded(graph, sample) for sample in samples if narrow_floats(graph)]
        self.record("16-bit rounding, CPU", rounding)
        if problem := next(filter(None, (c.problem for c in self.comparisons.values())), None):
            raise RewriteError(f"the best attempt differs from the original ({problem})")
