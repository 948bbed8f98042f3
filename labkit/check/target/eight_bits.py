"""Which products to quantise on this TensorRT, and with which ranges."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from labkit.check.lowering import lowered
from labkit.check.opening import open_model
from labkit.check.parts import ask_whole
from labkit.check.reference import Reference, Sample
from labkit.check.target.scoring import Target
from labkit.check.tracing import Tracer
from labkit.check.workdir import Feeds, Workdir
from labkit.errors import UsageError
from labkit.graph.calibrate import Ranges, calibrate
from labkit.graph.quantize import quantized
from labkit.records.check import CALIBRATIONS, QUANTIZABLE

# The shapes of a small example's input and weights.
_EXAMPLES = {
    "Conv": ((2, 32, 16, 16), (32, 32, 3, 3)),
    "ConvTranspose": ((2, 32, 16, 16), (32, 32, 2, 2)),
    "Gemm": ((32, 128), (128, 64)),
    "MatMul": ((2, 32, 128), (128, 64)),
}


@dataclass(frozen=True)
class Quantization:
    """What the user asked for. Where that is None, the check chooses."""

    precision: str
    calibration: str | None = None
    smooth: bool | None = None
    operators: Collection[str] = ()

    def __post_init__(self) -> None:
        for given, choices in (([self.calibration], CALIBRATIONS), (self.operators, QUANTIZABLE)):
            if unknown := set(given) - {None, *choices}:
                raise UsageError(f"{unknown.pop()!r} is none of: {', '.join(choices)}")

    def works(self, op_type: str, workdir: Workdir, *, on_gpu: bool) -> bool:
        """Whether this TensorRT is seen to get a small example right.

        Without a GPU it may not even try. Then matrix products are trusted, and convolutions not.
        """
        x, weight = _EXAMPLES[op_type]
        text = (
            f"g (float{list(x)} x) => (float[{','.join('?' * len(x))}] y) {{ y = {op_type}(x, w) }}"
        )
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
        values = np.random.default_rng(0).standard_normal(weight, np.float32) / 16
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, "w"))
        onnx.save(proto, file := workdir.new_path(".onnx"))
        tested = open_model(file, None, None, workdir)
        limits = {} if self.calibration == "weight-only" else {("x", False): 4.0}
        names = [tested.model.graph[0].name or ""]
        graph = quantized(tested.model, self.precision, names, Ranges(limits, {}))
        if on_gpu:
            sample = Sample(tested.feeds, Reference.of(graph, tested.feeds, workdir))
            return bool(Tracer(graph, tested, "fp16", ()).judge(graph, sample, None, graph))
        answer = ask_whole(lowered(graph, "fp16", ()), tested, {}, workdir.new_path(".plan"))
        return not answer.refusals and not (answer.unbuilt and op_type.startswith("Conv"))

    def best_ranges(
        self, model: ir.Model, names: Collection[str], target: Target, workdir: Workdir
    ) -> tuple[Ranges, str]:
        """Those that do the least harm, and a sentence on how they were found."""

        def run(graph: ir.Model) -> Iterator[Feeds]:
            outputs = target.outputs(workdir.runner(graph), target.calibrated, "calibrating")
            return (arrays for _, arrays in outputs)

        # FP8's steps shrink with the value, so it has nothing to gain from clipping.
        usual = ["max", "percentile"] if self.precision == "int8" else ["max"]
        methods = [self.calibration] if self.calibration else usual
        smoothing = [False, True] if self.smooth is None else [self.smooth]
        found = calibrate(model, names, run, methods, smoothing)
        harms = {
            way: target.harm(workdir.runner(quantized(model, self.precision, names, ranges)))
            for way, ranges in found.items()
        }
        ways = {way: f"{way[0]}{' with smoothing' * way[1]}" for way in found}
        best, *others = sorted(found, key=harms.__getitem__)
        if best[0] == "weight-only":
            return found[best], "Only the weights are quantised."
        count, rest = len(target.calibrated), ", ".join(f"{ways[w]} {harms[w]:.2g}" for w in others)
        beside = f" Its harm is {harms[best]:.2g}, against: {rest}." * bool(others)
        return found[best], f"Calibrated on {count} sample(s), by {ways[best]}.{beside}"
