"""Profiles and input shapes as trtexec's flags.

They are checked against the graph first, because trtexec sets an axis that it was not told about
to 1, and only warns.
"""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from labkit.errors import UsageError
from labkit.graph.analysis import declared_shapes, fed_inputs
from labkit.shapes import (
    Profile,
    Shape,
    nearest_profile,
    read_profile,
    require_fitting,
    require_profiles,
    spell_shape,
)


def shape_flags(
    model: ir.Model, profiles: Sequence[Profile], shapes: Mapping[str, Sequence[int]]
) -> list[str]:
    declared = declared_shapes(model.graph)
    given = read_profile(shapes) if isinstance(shapes, Mapping) else None
    if given is None or any(low != high for low, _, high in given.values()):
        raise UsageError(f"shapes takes one shape for each input name, not {shapes!r}")
    loose = declared | dict.fromkeys(_holding_sizes(model, declared, [*profiles, given]))
    require_profiles(profiles, loose)
    require_fitting(given, loose, "shapes")
    # Without the inputs of fixed shape: trtexec refuses to be told those of a static graph.
    *ranges, given = (
        {name: three for name, three in profile.items() if set(three) != {declared[name]}}
        for profile in (*(profiles or [{}]), given)
    )
    timed = {name: three[0] for name, three in given.items()}
    chosen = nearest_profile(dict(enumerate(ranges)), timed)
    several = len(ranges) > 1 and all(ranges)

    flags = []
    for index, profile in enumerate(ranges if several else filter(None, [ranges[chosen]])):
        flags += [f"--profile={index}"] if several else []  # Its shapes must follow at once.
        for place, bound in enumerate(("min", "opt", "max")):
            flags.append(f"--{bound}Shapes={_spec({n: r[place] for n, r in profile.items()})}")
    flags += [f"--useProfile={chosen}"] if several else []
    return [*flags, f"--shapes={_spec(timed)}"] if timed else flags


def _holding_sizes(
    model: ir.Model, declared: Mapping[str, Shape | None], profiles: Sequence[Profile]
) -> list[str]:
    """For such an input, trtexec takes the numbers as its values, and so does build_engine."""
    integers = {
        v.name for v in fed_inputs(model.graph) if v.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    }
    return [
        name
        for profile in profiles
        for name in profile.keys() & integers
        if (shape := declared[name]) is not None
        if len(shape) <= 1 and math.prod(shape) == len(profile[name][0])
    ]


def _spec(shapes: Mapping[str, Shape]) -> str:
    parts = []
    for name, shape in shapes.items():
        if "," in name or "'" in name:
            raise UsageError(
                f"trtexec cannot name the input {name!r}: it splits at commas and single quotes. "
                "Export the model with another name for it."
            )
        quoted = f"'{name}'" if ":" in name else name  # These quotes are for trtexec, not a shell.
        parts.append(f"{quoted}:{spell_shape(shape)}")
    return ",".join(parts)
