"""The move into eight bits: which products this TensorRT can take, their ranges, and how many."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from labkit.base.records.check import CALIBRATIONS, QUANTIZABLE
from labkit.check.problem.tolerances import tolerance_of
from labkit.check.problem.workdir import Feeds, Workdir
from labkit.check.search.bench import Bench
from labkit.check.search.history import Calibrated, History
from labkit.check.search.judges import Gpu
from labkit.check.search.loop import Case
from labkit.check.search.loudness import guard
from labkit.check.search.number_moves import fewest_by_harm
from labkit.check.search.probes import engine_is_right, small_bench
from labkit.check.search.racing import is_faster
from labkit.check.search.refusals import ask_whole
from labkit.errors import UsageError
from labkit.graph.lowering import in_fp32
from labkit.graph.placement import has_fast_kernel
from labkit.graph.precision.convert import always_fp32
from labkit.graph.quantize import Ranges, calibrate, products
from labkit.graph.recipe import WIDE_CODES, Names, Recipe

QUANTIZE = "quantise"
# The shapes of a small example's input and weights.
_EXAMPLES = {
    "Conv": ((2, 32, 16, 16), (32, 32, 3, 3)),
    "ConvTranspose": ((2, 32, 16, 16), (32, 32, 2, 2)),
    "Gemm": ((32, 128), (128, 64)),
    "MatMul": ((2, 32, 2048), (2048, 64)),  # Long enough for the codes' sums to overflow fp16.
}


@dataclass(frozen=True)
class Quantization:
    """What the user asked for. Where that is None, the check chooses."""

    precision: str
    calibration: str | None = None
    smooth: bool | None = None
    operators: Collection[str] = ()
    in_a_race: bool = False
    """Whether it is one candidate of several, so that only its result matters."""

    def __post_init__(self) -> None:
        for given, choices in (([self.calibration], CALIBRATIONS), (self.operators, QUANTIZABLE)):
            if unknown := set(given) - {None, *choices}:
                raise UsageError(f"{unknown.pop()!r} is none of: {', '.join(choices)}")

    def works(
        self, op_type: str, workdir: Workdir, *, on_gpu: bool, needless: Names = frozenset()
    ) -> bool:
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
        bench = small_bench(proto, workdir)
        limits = {} if self.calibration == "weight-only" else {("x", False): 4.0}
        names = frozenset(node.name or "" for node in bench.problem.model.graph)
        recipe = Recipe(
            self.precision, quantized=names, ranges=Ranges(limits, {}), needless=needless
        )
        if on_gpu:
            return engine_is_right(bench, recipe)
        answer = ask_whole(bench.lowered(recipe), bench.problem, {}, workdir.new_path(".plan"))
        return not answer.refusals and not (answer.unbuilt and op_type.startswith("Conv"))


def quantize(case: Case, asked: Quantization) -> History:
    """Every product with weights, but for the fewest that have to stay out to meet the metric."""
    bench, floats = case.bench, case.recipe
    graph, on_gpu = bench.graph(floats), case.judge is not case.simulation
    wide = in_fp32(graph, floats) | always_fp32(graph)
    nodes = [node for node in products(graph, weighted=True) if node.name not in wide]
    if asked.calibration != "weight-only":
        nodes = [node for node in nodes if has_fast_kernel(node, asked.precision)]
    kinds = sorted({node.op_type for node in nodes} & {*(asked.operators or QUANTIZABLE)})
    failing = [kind for kind in kinds if not asked.works(kind, bench.workdir, on_gpu=on_gpu)]
    found = Calibrated(asked.precision, failing, forced=bool(failing and asked.operators))
    if found.forced:  # The graph is for another TensorRT, so no engine can judge it here.
        case = replace(case, judge=case.simulation)
    else:
        kinds = [kind for kind in kinds if kind not in failing]
    names = [node.name or "" for node in nodes if node.op_type in kinds]
    if not names:
        return case.history.then(found)
    bench.say(f"calibrating {len(names)} layers")
    recipe = replace(floats, precision=asked.precision, quantized=frozenset(names))
    needless = floats.needless | {WIDE_CODES}
    is_full = on_gpu and bench.workdir.board.tensorrt.flavour == "TensorRT"
    if is_full and asked.works("MatMul", bench.workdir, on_gpu=True, needless=needless):
        recipe = replace(recipe, needless=needless)
    recipe, harms = calibrated(bench, recipe, asked)
    recipe = guard(bench, recipe).recipe
    if (
        asked.in_a_race
        and isinstance(case.judge, Gpu)
        and not is_faster(case.judge, recipe, floats)
    ):
        return case.history
    step = fewest_by_harm(
        case,
        names,
        lambda left_out: replace(recipe, quantized=recipe.quantized - left_out),
        lambda layer: bench.unrounded(replace(recipe, quantized=frozenset(layer))),
        start=0,
        rank=not asked.in_a_race,
    )
    if step.recipe.quantized:
        step = replace(step, recipe=with_its_tolerance(case, step.recipe))
    else:
        step = replace(step, recipe=floats, fault=case.judge.score(recipe), simulated=None)
    return case.history.then(replace(found, harms=harms)).then(replace(step, move=QUANTIZE))


def calibrated(
    bench: Bench, recipe: Recipe, asked: Quantization
) -> tuple[Recipe, dict[tuple[str, bool], float]]:
    """With the ranges that do the least harm; and the harm of each method, smoothed or not."""
    target, workdir = bench.problem.target, bench.workdir
    assert target is not None

    def run(graph: ir.Model) -> Iterator[Feeds]:
        outputs = target.outputs(workdir.runner(graph), target.calibrated, "calibrating")
        return (arrays for _, arrays in outputs)

    # FP8's steps shrink with the value, so it gains nothing from clipping. A race has no time to.
    usual = ["max", "percentile"] if asked.precision == "int8" and not asked.in_a_race else ["max"]
    methods = [asked.calibration] if asked.calibration else usual
    smoothing = [False, True] if asked.smooth is None else [asked.smooth]
    found = calibrate(bench.graph(recipe), recipe.quantized, run, methods, smoothing)
    recipes = {
        way: replace(recipe, calibration=way[0], smooth=way[1], ranges=ranges)
        for way, ranges in found.items()
    }
    harms = {way: target.harm(workdir.runner(bench.unrounded(r))) for way, r in recipes.items()}
    return recipes[min(harms, key=harms.__getitem__)], harms


def with_its_tolerance(case: Case, recipe: Recipe) -> Recipe:
    """The metric decides, so single runs are held to the error that the simulation shows."""
    simulation, target = case.simulation, case.bench.problem.target
    assert target is not None
    graph, original = simulation.ready(recipe)[0], case.bench.problem.model
    judged = [simulation.hold(graph, None, original, each, None) for each in case.bench.samples]
    comparisons = [each.comparison for each in judged]
    return replace(recipe, tolerance=target.widened(tolerance_of(graph), comparisons))
