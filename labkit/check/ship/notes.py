"""What a verdict says besides its findings: its figures, notes and gaps, and what changed."""

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from labkit.base.comparing import TOLERANCES
from labkit.base.records.bundle import STATE
from labkit.base.shapes import spell_shape
from labkit.check.problem.scoring import doubt
from labkit.check.problem.sizes import spell_sizes
from labkit.check.search.history import (
    ROUNDED,
    Calibrated,
    Compared,
    Prepared,
    Raced,
    Scored,
    Step,
    Timed,
)
from labkit.check.search.refusals import Inquiry
from labkit.check.search.stages import Stages
from labkit.check.ship.tables import compared_in
from labkit.errors import listed
from labkit.graph.activation_ranges import Activation
from labkit.graph.analysis import coarsest_arithmetic, narrow_floats, subgraphs, values_of
from labkit.graph.placement import NO_FAST_KERNEL
from labkit.graph.precision.arithmetic import share_of
from labkit.graph.precision.casts import HALVES, narrow_nodes
from labkit.graph.precision.convert import always_fp32, fp32_nodes
from labkit.graph.precision.tf32 import is_product
from labkit.graph.recipe import SPLITTING, Bound, Recipe
from labkit.graph.shapes import predicted_sizes


def precision_of(model: ir.Model, asked: str, repaired: ir.Model) -> str:
    """The types that the model has when `asked` is applied. Only fp32 nodes can be converted."""
    written = narrow_floats(model)
    converts = set(fp32_nodes(model)) - always_fp32(model) - narrow_nodes(model)
    types = [
        name for name, dtype in HALVES.items() if dtype in written or (name == asked and converts)
    ]
    quantised = [
        kind for kind in ("int8", "fp8") if kind in map(coarsest_arithmetic, (model, repaired))
    ]
    return " and ".join(quantised + types) or "fp32"


def fp32_share(model: ir.Model, shipped: ir.Model, seen: Mapping[str, Activation]) -> float:
    """Counted on the model before its conversion, whose sizes have been `seen`."""
    eight_bits = {
        user.name
        for node in shipped.graph.all_nodes()
        if node.op_type == "DequantizeLinear"
        for user in (node, *node.successors())
    }
    wide = {*fp32_nodes(shipped)} - eight_bits
    return share_of(model, wide, seen) if coarsest_arithmetic(shipped) else 1.0


def largest_in_fp16(
    model: ir.Model, shipped: ir.Model, seen: Mapping[str, Activation]
) -> tuple[float, str] | None:
    """The largest activation that an fp16 node reads or makes, and that node."""
    if HALVES["fp16"] not in narrow_floats(shipped):
        return None
    narrow = narrow_nodes(shipped) - set(fp32_nodes(shipped))
    peaks = (
        (seen[value.name or ""].peak, node.name or "")
        for node in model.graph
        if node.name in narrow
        for value in values_of(node)
        if value.name in seen
    )
    return max(peaks, key=lambda pair: pair[0], default=None)


def notes(stages: Stages) -> Iterator[str]:
    history, problem = stages.final, stages.problem
    yield from (*problem.notes, *stages.as_written.notes, *stages.lost_digits.notes)
    if problem.stream and (state := [n for n in problem.stream.links if n.startswith(STATE)]):
        names = listed([name.removeprefix(STATE) for name in state])
        yield f"The bundle carries the state {names} from call to call, until its reset()."
    usual = {each.reason for each in TOLERANCES.values()}
    for compared in compared_in(history):
        tied = [each for each in compared.judged if each.note]
        yield from (f"{compared.what_ran}{each.sample.where}: {each.note}" for each in tied[:1])
        widest = max((each.comparison.tolerance for each in compared.judged), key=lambda x: x.nrmse)
        if widest.reason not in usual:
            yield widest.reason
    if any(step.late for step in history.all(Step) if step.boundary or step.harms):
        yield (
            "The time budget ran out, so the search settled for more in a wider type, or outside "
            "TensorRT, than may be needed. A larger --time-budget lets it go on."
        )
    if calibration := history.last(Calibrated):
        yield from _on_eight_bits(calibration, stages)
    if timed := history.last(Timed):
        yield from timed.timings.warnings
    if raced := history.last(Raced):
        times = {
            name: f"{ms:.3g} ms" if ms else "wrong or no faster"
            for name, ms in raced.candidates.items()
        }
        yield f"The fastest of these ships: {'; '.join(map(', '.join, times.items()))}."
    if history.recipe.fp32_sums:
        yield "The bundle's products sum in fp32. A plain fp16 engine of this model is further off."
    if prepared := history.last(Prepared):
        yield from _on_shapes(prepared)
    yield from (alarm(bound, "") for bound in history.recipe.bounds if bound.kind == "setting")
    for size in predicted_sizes(problem.model):
        yield f"The size {size.name!r} depends on the data, so the host reads it between two parts."
    if loud := [bound for bound in history.recipe.bounds if bound.kind == "loudness"]:
        ends = ", ".join(f"{bound.value!r} up to ±{bound.ends[0]:g}" for bound in loud)
        yield f"The bundle takes {ends}. Past that it gives NaN, and raises at the next call."


def _on_shapes(prepared: Prepared) -> Iterator[str]:
    if prepared.shapes:
        gain = f", in a static engine that is {prepared.gain:.2g}× as fast" if prepared.gain else ""
        yield f"These are ready at load{gain}: {'; '.join(map(spell_sizes, prepared.shapes))}."
    for axis in prepared.axes:
        name, index = next(iter(axis.inputs.items()))
        split = " A batch past the range is split." if axis.splits else ""
        yield f"Padding axis {index} of {name!r} changes nothing, so the bundle may do it.{split}"


def alarm(bound: Bound, precision: str) -> str:
    """What the bundle says when this bound has been broken."""
    if bound.kind == "setting":
        only = ", ".join(f"{end:.0f}" for end in bound.ends)
        return (
            f"{bound.value!r} has to be {only}, since only that branch is built. For another "
            "value, check the model again with that."
        )
    if bound.kind == "loudness":
        return (
            f"{bound.value!r} held NaN or passed ±{bound.ends[0]:g}, beyond which this model "
            f"overflows in {precision}. Scale it as the checked inputs were, or check the model "
            "again on such inputs."
        )
    size = f" of size {'x'.join(f'{end:.0f}' for end in bound.ends)}" if bound.ends else ""
    return f"{bound.value!r} held an index outside its table{size}. Correct the inputs."


def _on_eight_bits(found: Calibrated, stages: Stages) -> Iterator[str]:
    if found.failing and not found.forced:
        yield f"{_failing(found)}, so those nodes stay in fp16."
    if not stages.final.recipe.quantized:
        unfit = f"no layer with weights can take it. {NO_FAST_KERNEL}"
        reason = "no layer met the metric" if found.harms else unfit
        yield f"{found.precision} was not applied: {reason}."
    elif found.harms:
        method, smooth = min(found.harms, key=found.harms.__getitem__)
        yield f"The least harmful calibration was {method}{' with smoothing' if smooth else ''}."


def _failing(found: Calibrated) -> str:
    return f"This TensorRT is not seen to get {found.precision} {' or '.join(found.failing)} right"


def gaps(stages: Stages, built: Inquiry | None) -> Iterator[str]:
    """`built` is TensorRT's answer on the graph that is shipped."""
    history, problem, board = stages.final, stages.problem, stages.board
    if reason := board.lacks("tensorrt"):
        yield f"The parser and the builder, so traps are unconfirmed: {reason}."
    yield from stages.asked.inquiry.gaps if stages.asked.inquiry else ()
    for code in stages.asked.unconfirmed:
        yield f"Whether this TensorRT has the fault {code}, as RTX 1.4 has."
    yield from (*stages.as_written.gaps, *stages.lost_digits.gaps)
    for compared in history.all(Compared):
        if compared.failure and compared.what_ran == ROUNDED:
            yield f"Simulated rounding: {compared.failure.message}"
    timed, scored, calibration = history.last(Timed), history.last(Scored), history.last(Calibrated)
    if timed and "engine + graph" in timed.absent:
        yield f"The engine under a CUDA graph: {timed.absent['engine + graph']}"
    if scored:
        yield from [gap for gap in map(doubt, scored.scores) if gap][:1]
    if calibration and calibration.forced:
        cause = _failing(calibration)
        yield f"Any {calibration.precision} engine. {cause}, so the graph is for another."
    elif history.engine() is None:
        reason = board.lacks("gpu") or "there is no engine to run until the findings are repaired"
        yield f"The engine's numbers and its speed: {reason}."
    if built and built.unbuilt:
        yield f"A build of the whole graph: {built.unbuilt}."
    if problem.target and problem.target.calibrated == problem.target.judged:
        yield (
            "Any input but the one that it was calibrated on, which flatters the metric. Give "
            "--inputs several samples, and about a hundred if you can."
        )
    if problem.no_reference:
        yield f"Any output, and the activations' range: {problem.no_reference}."
    if problem.generated:
        yield "Real inputs. These were generated, which proves less. Pass --inputs."
    inquiry = built or stages.asked.inquiry
    for name, three in (problem.profile | (inquiry.profile if inquiry else {})).items():
        if name not in problem.asked | problem.asked_values:
            only = spell_shape(three[1])
            what, why = (
                ("sizes", "is dynamic") if name in problem.profile else ("values", "holds sizes")
            )
            yield (
                f"Other {what} of {name!r}: it {why}, and was tried and built at {only} only. "
                f"Pass a range: --shapes {name}:MIN/{only}/MAX."
            )
    if any(map(subgraphs, problem.model.graph)):
        yield "The results of any branch or loop that these inputs do not enter."


def changes(
    recipe: Recipe, graph: ir.Model, fp32: Collection[str], modules: Mapping[str, str | None]
) -> Iterator[str]:
    """What the recipe does to the nodes of `graph`, with every one named under its torch module."""
    for rewrite in recipe.rewrites:
        nodes = _by_module(rewrite.nodes, modules)
        yield f"{rewrite.means}: rewrote {nodes}." if nodes else str(rewrite)
    products = {node.name for node in graph.graph.all_nodes() if is_product(node)}
    exact = "Split in three, so that TF32 loses nothing"
    if SPLITTING in recipe.needless:
        exact = "Built with the TF32 flag cleared"
    for done, names in {
        "Left outside TensorRT": recipe.outside,
        "Made outputs, so that TensorRT does not fuse them": recipe.cuts,
        exact: recipe.exact & products,
        "Kept in fp32": set(fp32) - recipe.outside,
    }.items():
        if in_order := [node.name or "" for node in graph.graph.all_nodes() if node.name in names]:
            yield f"{done}: {_by_module(in_order, modules)}."


def _by_module(names: Collection[str], modules: Mapping[str, str | None]) -> str:
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(modules.get(name), []).append(name)
    return ", ".join(
        f"{module} ({', '.join(own)})" if module else ", ".join(map(repr, own))
        for module, own in groups.items()
    )
