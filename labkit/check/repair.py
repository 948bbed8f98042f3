"""Stage 4: repairing a graph, and proving it. A repair has to match the original and to build."""

from dataclasses import dataclass, field

import onnx_ir as ir

from labkit.check.as_written import AsWritten
from labkit.check.findings import Outcome
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.precision import PrecisionCheck, lowered
from labkit.check.reference import runnable
from labkit.check.refusals import Inquiry
from labkit.errors import RewriteError, RunError
from labkit.graph.analysis import flatten, narrow_floats, node_names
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
                return self.built
            self.findings += [found for found in refusals if found not in self.findings]
            self.keep |= {found.node for found in refusals if found.node}
            if precision == "fp32":
                break
        raise RewriteError(f"TensorRT refuses the graph as it would be built in {precision}")

    def _verify(self, graph: ir.Model, codes: set[str]) -> None:
        tested, reference = self.tested, self.tested.reference
        rounded = self.in_16_bits.comparison
        if codes or self.findings:
            if reference is None:
                raise RewriteError(f"nothing could verify one: {tested.no_reference}")
            rounded = None
            if self.repaired is not tested.model or not narrow_floats(graph):
                outputs = self.tested.workdir.run(runnable(self.repaired), tested.feeds).outputs
                self.comparisons["rewritten graph, CPU"] = reference.judge(outputs, "fp32")
            if narrow_floats(graph):
                rounded = self.in_16_bits.rounded(graph, reference)
        if rounded is not None:
            self.comparisons["16-bit rounding, CPU"] = rounded
        if problem := next(filter(None, (c.problem for c in self.comparisons.values())), None):
            raise RewriteError(f"the best attempt differs from the original ({problem})")
