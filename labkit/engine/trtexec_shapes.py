"""Profiles and input shapes as trtexec's flags.

They are checked against the graph first, because trtexec sets an axis that it was not told about
to 1, and only warns.
"""

import math
import operator
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from labkit.engine.network import fits
from labkit.engine.options import Shape, ShapeRange
from labkit.errors import UsageError
from labkit.graph.analysis import fed_inputs

Profile = Mapping[str, ShapeRange]


def shape_flags(
    model: ir.Model, profiles: Sequence[Profile], shapes: Mapping[str, Sequence[int]]
) -> list[str]:
    inputs = {value.name or "": value for value in fed_inputs(model.graph)}
    ranges = [_varying(inputs, p, f"profile {i}") for i, p in enumerate(profiles or [{}])]
    for index, profile in enumerate(ranges):
        for name, value in inputs.items():
            if -1 in (_declared(value) or ()) and name not in profile:
                raise UsageError(
                    f"profile {index} has no range for the dynamic input {name!r}. "
                    f"Pass profiles=[{{{name!r}: (min, opt, max)}}]."
                )
    given = _varying(inputs, {name: (s, s, s) for name, s in _whole(shapes).items()}, "shapes")
    timed = {name: three[0] for name, three in given.items()}
    chosen = _nearest(ranges, timed)
    several = len(ranges) > 1 and all(ranges)

    flags = []
    for index, profile in enumerate(ranges if several else filter(None, [ranges[chosen]])):
        flags += [f"--profile={index}"] if several else []  # Its shapes must follow at once.
        for place, bound in enumerate(("min", "opt", "max")):
            flags.append(f"--{bound}Shapes={_spec({n: r[place] for n, r in profile.items()})}")
    flags += [f"--useProfile={chosen}"] if several else []
    return [*flags, f"--shapes={_spec(timed)}"] if timed else flags


def _whole(shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    try:
        return {name: tuple(map(operator.index, shape)) for name, shape in shapes.items()}
    except (AttributeError, TypeError):
        raise UsageError(f"shapes takes one shape for each input name, not {shapes!r}") from None


def _declared(value: ir.Value) -> Shape | None:
    if value.shape is None:
        return None
    return tuple(size if isinstance(size, int) else -1 for size in value.shape)


def _varying(inputs: Mapping[str, ir.Value], ranges: Profile, what: str) -> Profile:
    """Without the inputs of fixed shape: trtexec refuses to be told those of a static graph."""
    if unknown := sorted(ranges.keys() - inputs.keys()):
        raise UsageError(f"{what} names {unknown}; the inputs are {list(inputs)}")
    kept = {}
    for name, three in ranges.items():
        declared = _declared(inputs[name])
        if all(shape == declared for shape in three):
            continue
        if declared is not None and not _may_hold_sizes(inputs[name], declared, three[0]):
            for shape in three:
                if not fits(shape, declared):
                    raise UsageError(f"{what} gives {name!r} {shape}, but it is {declared}")
        kept[name] = three
    return kept


def _may_hold_sizes(value: ir.Value, declared: Shape, given: Shape) -> bool:
    """For such an input, trtexec takes the numbers as its values, and so does build_engine."""
    integers = value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    return integers and len(declared) <= 1 and math.prod(declared) == len(given)


def _nearest(profiles: Sequence[Profile], timed: Mapping[str, Shape]) -> int:
    """The profile that a Runner would take: of those that fit, the one tuned nearest."""
    distances = {}
    for index, profile in enumerate(profiles):
        if all(name in profile and len(profile[name][0]) == len(s) for name, s in timed.items()):
            axes = [axis for n, s in timed.items() for axis in zip(s, *profile[n], strict=True)]
            if all(low <= size <= high for size, low, _, high in axes):
                gaps = (math.log1p(size) - math.log1p(best) for size, _, best, _ in axes)
                distances[index] = sum(map(abs, gaps))
    if not distances:
        raise UsageError(f"no profile fits the shapes {dict(timed)}: they take {list(profiles)}")
    return min(distances, key=distances.__getitem__)


def _spec(shapes: Mapping[str, Shape]) -> str:
    parts = []
    for name, shape in shapes.items():
        if "," in name or "'" in name:
            raise UsageError(
                f"trtexec cannot name the input {name!r}: it splits at commas and single quotes. "
                "Export the model with another name for it."
            )
        quoted = f"'{name}'" if ":" in name else name  # These quotes are for trtexec, not a shell.
        parts.append(f"{quoted}:{'x'.join(map(str, shape)) or 'scalar'}")
    return ",".join(parts)
