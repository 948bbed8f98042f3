"""Small graphs that ask this TensorRT one question each, such as whether it has a known fault."""

import math

import onnx

from labkit.check.problem.opening import open_model
from labkit.check.problem.reference import Reference, Sample
from labkit.check.problem.workdir import Workdir
from labkit.check.search.bench import Bench
from labkit.check.search.builder import Builder
from labkit.check.search.judges import Gpu
from labkit.errors import LabkitError
from labkit.graph.recipe import Recipe
from labkit.graph.rules.rule import Rule

_SECONDS_FOR_AN_EXAMPLE = 40  # One of the faults is a hang.


def small_bench(example: onnx.ModelProto, workdir: Workdir) -> Bench:
    file = workdir.new_path(".onnx")
    onnx.save(example, file)
    return Bench(open_model(file, None, None, workdir), math.inf)


def engine_is_right(bench: Bench, recipe: Recipe) -> bool:
    """Whether the engine gives what its own graph does. Nothing is repaired first."""
    gpu, feeds = Gpu(bench, Builder(bench, has_tensorrt=True, is_spared=None)), bench.problem.feeds
    original = bench.unrounded(recipe)
    try:
        sample = Sample(feeds, Reference.of(original, feeds, bench.workdir))
        with gpu.trying(bench.lowered(recipe)) as folder:
            return bool(gpu.hold(bench.lowered(recipe), folder, original, sample, None))
    except LabkitError:
        bench.workdir.worker.stop()
        return False


def lacks_the_fault(workdir: Workdir, rule: Rule) -> bool:
    """Whether this TensorRT is seen to get the rule's own example right."""
    with workdir.worker.waiting(_SECONDS_FOR_AN_EXAMPLE):
        return engine_is_right(small_bench(rule.example_graph(), workdir), Recipe())
