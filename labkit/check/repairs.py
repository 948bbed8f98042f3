"""Mending a graph, and proving it: a repair has to match the original and to build."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from labkit.check.bench import Bench
from labkit.check.findings import Finding
from labkit.check.halving import Halving, lowered
from labkit.check.reference import runnable
from labkit.check.refusals import Inquiry
from labkit.check.subject import Subject
from labkit.errors import RewriteError, RunError
from labkit.graph.analysis import flatten, is_standard, narrow_floats
from labkit.graph.grid_sample import Sampling, grid_sample_nodes, respell_modes
from labkit.graph.grid_sample_5d import replace_with_gathers
from labkit.graph.uint8 import carry_uint8_as_fp32
from labkit.measure.parity import Comparison

_LAST_OLD_SPELLING = 19


def _respell(model: ir.Model) -> None:
    """Linear is the default and can go unsaid. Cubic needs opset 19, if other nodes allow it."""
    nodes, opset = grid_sample_nodes(model), model.opset_imports[""]
    if not any(Sampling.of(node).mode == "cubic" for node in nodes):
        respell_modes(model, if_cubic="")
        return
    for node in model.graph.all_nodes():
        known = is_standard(node) and node.op_type != "GridSample" and onnx.defs.has(node.op_type)
        if known and onnx.defs.get_schema(node.op_type, opset).since_version > _LAST_OLD_SPELLING:
            raise RewriteError(f"cubic needs opset 19, and {node.op_type} has changed since then")
    for node in nodes:
        mode = Sampling.of(node).mode
        node.attributes["mode"] = ir.AttrString("mode", mode if mode == "nearest" else f"bi{mode}")
    model.opset_imports[""] = _LAST_OLD_SPELLING


# In the order in which they are made.
REWRITES: dict[str, Callable[[ir.Model], object]] = {
    "grid-sample-5d": replace_with_gathers,
    "grid-sample-misread": _respell,
    "uint8-inside": carry_uint8_as_fp32,
}
BY_KEEPING_FP32 = {
    "fp16-constant-overflow",
    "fp16-overflow",
    "coordinates-rounded",
    "precision-loss",
}


@dataclass
class Candidate:
    """The graph to ship: mended, and in the precision that was asked for.

    `obstacle` says why there is none. `findings` are those that only this graph brought out.
    """

    subject: Subject
    bench: Bench
    halving: Halving
    mended: ir.Model | None = None
    graph: ir.Model | None = None
    built: Inquiry | None = None
    keep: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    obstacle: str | None = None

    def run(
        self, findings: Sequence[Finding], original: Inquiry | None, *, to_run: bool
    ) -> "Candidate":
        """`original` is what TensorRT said of the graph as written, if there is a TensorRT."""
        codes = {found.code for found in findings}
        if hopeless := sorted(codes - REWRITES.keys() - BY_KEEPING_FP32):
            self.obstacle = f"labkit has no repair that keeps the results for {', '.join(hopeless)}"
        elif original is None:
            self.obstacle = "there is no TensorRT here to build it with"
        else:
            try:
                self._mend(codes)
                self._build(original, whole=to_run or bool(codes))
                self._verify(codes)
            except (RewriteError, RunError) as error:
                self.obstacle = str(error)
            else:
                self.obstacle = self.built.unbuilt if self.built else None
        return self

    def _mend(self, codes: set[str]) -> None:
        self.mended, self.keep = self.subject.model, set(self.halving.keep)
        if rewrites := [rewrite for code, rewrite in REWRITES.items() if code in codes]:
            self.mended = self.mended.clone()
            for rewrite in rewrites:
                rewrite(self.mended)
            flatten(self.mended)
            names = (node.name or "" for node in self.mended.graph.all_nodes())
            self.keep |= {name for name in names if name.rpartition("/")[0] in self.keep}

    def _build(self, original: Inquiry, *, whole: bool) -> None:
        assert self.mended is not None
        precision = self.halving.precision
        as_written = self.mended is self.subject.model and precision == "fp32" and not self.keep
        if as_written and (original.plan or not whole):
            self.graph, self.built = self.mended, original
            return
        for _ in range(2):  # A node that TensorRT lacks in 16 bits gets a second try in fp32.
            self.graph = lowered(self.mended, precision, self.keep)
            self.built = Inquiry(self.graph, self.subject, self.bench).run(
                whole=whole or bool(self.findings)
            )
            if not (refusals := list(self.built.findings.values())):
                return
            self.findings += [found for found in refusals if found not in self.findings]
            self.keep |= {found.node for found in refusals if found.node}
            if precision == "fp32":
                break
        raise RewriteError(f"TensorRT refuses the graph as it would be built in {precision}")

    def _verify(self, codes: set[str]) -> None:
        subject, reference, graph = self.subject, self.subject.reference, self.graph
        assert self.mended is not None and graph is not None
        rounded = self.halving.comparison
        if codes or self.findings:
            if reference is None:
                raise RewriteError(f"nothing could verify one: {subject.no_reference}")
            rounded = None
            if self.mended is not subject.model or not narrow_floats(graph):
                outputs = self.bench.survey(runnable(self.mended), subject.feeds).outputs
                self.comparisons["rewritten graph, CPU"] = reference.judge(outputs, "fp32")
            if narrow_floats(graph):
                rounded = self.halving.rounded(graph, reference, subject.feeds)
        if rounded is not None:
            self.comparisons["16-bit rounding, CPU"] = rounded
        if problem := next(filter(None, (c.problem for c in self.comparisons.values())), None):
            raise RewriteError(f"the best attempt differs from the original ({problem})")
