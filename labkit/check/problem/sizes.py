"""The ranges of --shapes, and the sizes at which a range is tried."""

import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.base.shapes import (
    Profile,
    ProfileSpec,
    Shape,
    ShapeRange,
    fits,
    read_profile,
    spell_shape,
)
from labkit.check.problem.inputs import require_shapes
from labkit.check.problem.limits import MOST_INPUT_BYTES, require_size
from labkit.errors import UsageError
from labkit.graph.analysis import declared_shape

_HOW = "Write NAME:1x3x224x224, NAME:MIN/OPT/MAX or AXIS=1/8/32, with commas between them"
_FLAG = re.compile(r"(?:^|[\s;,])-{0,2}(?:(min|opt|max)(?:Shapes)?|shapes)[= ]\s*")
SMALLEST, LARGEST, BETWEEN = "smallest shapes", "largest shapes", "shapes between"
Axis = tuple[int, int, int]
"""Its min, opt and max."""
Axes = Mapping[str, Sequence[int | str]]
"""Each input's axes: a size, or a name, which may be a sum such as past+tokens."""
_BY_NAME = re.compile(r"(?:^|,)\s*([^-:=,][^:=,]*?)\s*=([^:,]*)(?=,|$)")
_FOR_TOKENS = ("sequence", "length", "time", "frames", "samples")


def named_axes(spec: str | ProfileSpec | None, inputs: Collection[str] = ()) -> dict[str, Axis]:
    """The entries such as batch=1/8/32. In a dict, the name of one of the `inputs` is no axis."""
    given: list[tuple[str, Any]]
    if isinstance(spec, str):
        given = [(name, re.split(r"/|\.\.", text)) for name, text in _BY_NAME.findall(spec)]
    else:
        given = [(n, x) for n, x in (spec or {}).items() if n not in inputs and "*" not in n]
        given = [(n, np.ravel(x).tolist()) for n, x in given if _is_one_axis(x)]
    axes = {}
    for name, sizes in given:
        numbers = [int(size) for size in sizes if re.fullmatch(r"\s*\d{1,12}\s*", str(size))]
        whole = len(numbers) == len(sizes) and len(sizes) in (1, 3)
        if name in axes or not whole or numbers != sorted(numbers):
            raise UsageError(
                f"cannot read the axis {name!r} in --shapes. Give it once, with one size or with "
                f"min, opt and max in rising order, as in {name}=1/8/32."
            )
        axes[name] = numbers[0], numbers[len(numbers) // 2], numbers[-1]
    return axes


def _is_one_axis(sizes: Any) -> bool:
    return np.isscalar(sizes) or (len(sizes) in (1, 3) and all(map(np.isscalar, sizes)))


def _by_axes(
    named: Mapping[str, Axis], axes: Axes, given: Collection[str], example: Mapping[str, Shape]
) -> Profile:
    """The range of each input that has one of the `named` axes, and was not `given` its own."""
    terms = {n: [re.split(r"\s*\+\s*", str(axis)) for axis in each] for n, each in axes.items()}
    has = {name: {term for axis in each for term in axis} for name, each in terms.items()}
    known = sorted(term for term in set().union(*has.values()) if not term.isdigit())
    named = {"tokens" if n in _FOR_TOKENS and n not in known else n: x for n, x in named.items()}
    if unknown := [name for name in named if name not in known]:
        raise UsageError(
            f"--shapes names {unknown[0]!r}, but the inputs are {list(axes)}, and their axes "
            f"{known or 'have no names'}"
        )
    ranges = dict(named)
    for name, shape in example.items():  # An axis that is left out keeps the example's size.
        ranges = {str(a): (n, n, n) for a, n in zip(axes[name], shape, strict=True)} | ranges
    profile = {}
    for name in (name for name in axes if name not in given and has[name] & named.keys()):
        if missing := sorted(t for t in has[name] if t not in ranges and not t.isdigit()):
            raise UsageError(
                f"{name!r} also has the axis {missing[0]!r}. Give that a size in --shapes too."
            )
        profile[name] = [
            [sum(int(t) if t.isdigit() else ranges[t][end] for t in axis) for axis in terms[name]]
            for end in range(3)
        ]
    return read_profile(profile)


def axes_of(inputs: list[ir.Value]) -> Axes:
    """An ONNX file's own names. A dynamic axis that has none is named as x.0 is."""
    return {
        value.name or "": [
            size if size != -1 else getattr(axis, "value", None) or f"{value.name}.{index}"
            for index, (size, axis) in enumerate(
                zip(declared_shape(value) or (), value.shape or (), strict=True)
            )
        ]
        for value in inputs
    }


def read_ranges(
    spec: str | ProfileSpec | None, inputs: list[ir.Value], axes: Axes, example: Mapping[str, Shape]
) -> tuple[Profile, Profile]:
    """The ranges of shapes, and those of values: as in trtexec, for an input that holds sizes."""
    by_name = {value.name or "": value for value in inputs}
    named = named_axes(spec, by_name)
    if isinstance(spec, str):
        spec = _BY_NAME.sub("", spec).strip(", ")
    elif spec:
        spec = {name: sizes for name, sizes in spec.items() if name not in named}
    asked = read_shapes(spec, by_name) if spec else {}
    values = {
        name: asked.pop(name) for name in list(asked) if _bounds_values(asked[name], by_name[name])
    }
    asked |= _by_axes(named, axes, asked | values, example)
    for index in range(3):
        shapes = {name: three[index] for name, three in asked.items()}
        require_shapes(shapes, inputs, "--shapes gives")
        size = 4 * sum(map(math.prod, shapes.values()))
        require_size(size, MOST_INPUT_BYTES, "inputs of these --shapes")
    return asked, values


def _bounds_values(three: ShapeRange, value: ir.Value) -> bool:
    """They do if the input is a few integers, and they could be its values but not its shape."""
    declared = declared_shape(value)
    integers = value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    if not integers or declared not in ((), (-1,), (len(three[0]),)):
        return False
    return 0 < len(three[0]) <= (8 if declared else 1) and not all(fits(x, declared) for x in three)


def read_shapes(spec: str | ProfileSpec, inputs: Collection[str]) -> Profile:
    """A range for each input that `spec` names. A name may have * for any text, as in trtexec."""
    checked = read_profile(_parse(spec) if isinstance(spec, str) else spec)
    profile: Profile = {}
    for pattern, three in checked.items():
        wild = re.sub(r"([?\[])", r"[\1]", pattern)
        names = [pattern] if pattern in inputs else fnmatch.filter(inputs, wild)
        if not names:
            raise UsageError(f"--shapes names {pattern!r}, but the inputs are {list(inputs)}")
        profile |= {name: three for name in names if name == pattern or name not in profile}
    return profile


def spell(profile: Profile) -> str:
    """The --shapes that would give this profile."""
    return ",".join(f"{name}:{spell_range(three)}" for name, three in profile.items())


def spell_sizes(shapes: Mapping[str, Shape]) -> str:
    distinct = set(shapes.values())
    if len(shapes) > 1 and len(distinct) == 1:
        return f"*:{spell_shape(distinct.pop())}"
    numbered = {name: re.sub(r"(?<=_)\d+$", "*", name) for name in shapes}  # A cache has dozens.
    short = {numbered[name]: shape for name, shape in shapes.items()}
    alike = all(short[numbered[name]] == shape for name, shape in shapes.items())
    shapes = short if alike and len(short) < len(shapes) else shapes
    return spell({name: (shape, shape, shape) for name, shape in shapes.items()})


def spell_range(three: ShapeRange) -> str:
    return "/".join(map(spell_shape, three if len(set(three)) > 1 else three[:1]))


def _parse(spec: str) -> ProfileSpec:
    plain, *flagged = _FLAG.split(spec)
    if not flagged:
        return {name: _range(text, spec) for name, text in _entries(plain, spec).items()}
    pairs = zip(flagged[::2], flagged[1::2], strict=True)
    given = {bound: _entries(text, spec) for bound, text in pairs}
    best = given.get("opt") or given.get(None, {})
    bounds = [given.get("min", best), best, given.get("max", best)]
    if plain.strip() or any(bound.keys() != best.keys() for bound in bounds):
        raise UsageError(f"in --shapes, min, opt and max must name the same inputs: {spec!r}")
    return {name: [_shape(bound[name], spec) for bound in bounds] for name in best}


def _entries(text: str, spec: str) -> dict[str, str]:
    entries = {}
    for entry in text.strip().strip('",;').split(","):
        name, _, sizes = entry.strip().rpartition(":")
        if not name or (name := name.strip("'")) in entries:
            raise UsageError(f"cannot read --shapes {spec!r} at {entry!r}. {_HOW}, each once.")
        entries[name] = sizes
    return entries


def _range(text: str, spec: str) -> list[tuple[int, ...]]:
    shapes = [_shape(part, spec) for part in re.split(r"/|\.\.", text)]
    if len(shapes) not in (1, 3):
        raise UsageError(f"a range has three shapes, and {text!r} has {len(shapes)}. {_HOW}.")
    return shapes * (3 // len(shapes))


def _shape(text: str, spec: str) -> tuple[int, ...]:
    if (text := text.strip()) == "scalar":
        return ()
    if not re.fullmatch(r"\d{1,12}([xX×]\d{1,12})*", text):
        raise UsageError(f"cannot read --shapes {spec!r} at {text!r}. {_HOW}.")
    return tuple(map(int, re.split("[xX×]", text)))


@dataclass(frozen=True)
class Size:
    """The shape of each input that has a range, or its values if it holds sizes."""

    kind: str
    shapes: dict[str, Shape]
    promised: bool = True
    """Whether the model has to run here. It may well need multiples of 32, or square images."""


def sizes_to_try(ranges: Profile, axis_names: Mapping[str, Sequence[object]]) -> list[Size]:
    # Empty inputs prove nothing, so a range from 0 is tried from 1. A decoder's cache is empty
    # beside its tokens, though, and that is its first call.
    least = int(not any(all(three[0]) for three in ranges.values()))
    axes = {
        name: [
            (low or min(least, high), best, high) for low, best, high in zip(*three, strict=True)
        ]
        for name, three in ranges.items()
    }
    varying = {name: {a for a in each if a[0] < a[2]} for name, each in axes.items()}
    distinct = set().union(*varying.values())

    def at(choose: Callable[[Axis], int]) -> dict[str, Shape]:
        return {name: tuple(map(choose, each)) for name, each in axes.items()}

    # The sizes of two inputs may depend on each other in a way that only the three given ones show.
    unrelated = len(distinct) == 1 or sum(map(bool, varying.values())) == 1
    sizes = [
        Size(SMALLEST, at(lambda axis: axis[0])),
        Size(LARGEST, at(lambda axis: axis[2])),
        Size(BETWEEN, at(lambda axis: max(axis[:2]))),
        *(Size(BETWEEN, at(partial(_halfway, start)), unrelated) for start in (0, 1)),
        Size(BETWEEN, at(lambda axis: _near(axis[1] + (-1) ** (axis[1] == axis[2]), axis)), False),
        Size(BETWEEN, _crossed(axes, axis_names), False),
        Size(BETWEEN, at(lambda axis: axis[0] and axis[2]), False),  # A long prompt, and no cache.
    ]
    return [s for i, s in enumerate(sizes) if all(s.shapes != other.shapes for other in sizes[:i])]


def breaks_a_sum(ranges: Profile, shapes: Mapping[str, Shape]) -> bool:
    """Whether an axis is the sum of others at min, opt and max, and is not in `shapes`.

    A mask is as long as its tokens, and in a decoder as its cache and its tokens together.
    """
    for one, other in itertools.combinations(shapes, 2):
        if ranges[one] == ranges[other] and shapes[one] != shapes[other]:
            return True
    axes = {
        (*axis, size)
        for name, shape in shapes.items()
        for *axis, size in zip(*ranges[name], shape, strict=True)
    }
    for total, first, second in itertools.permutations(axes, 3):
        adds_up = [a == b + c for a, b, c in zip(total, first, second, strict=True)]
        if adds_up == [True, True, True, False]:
            return True
    return False


def _halfway(start: int, axis: Axis) -> int:
    """From min to opt, or from opt to max, on a multiple of whatever divides all three."""
    step = math.gcd(*axis) or 1
    return max(axis[0], (axis[start] + axis[start + 1]) // 2 // step * step)


def _near(size: int, axis: Axis) -> int:
    return size if axis[0] <= size <= axis[2] else max(axis[:2])


def _crossed(
    axes: Mapping[str, list[Axis]], axis_names: Mapping[str, Sequence[object]]
) -> dict[str, Shape]:
    """Every other axis at its max and the rest at their min, as in a tall and narrow image.

    Axes of one range go together, unless one input has them under different names.
    """
    order: dict[tuple[Axis, int], int] = {}
    shapes = {}
    for name, each in axes.items():
        named = list(zip(each, axis_names.get(name, range(len(each))), strict=True))
        keys = [(a, [n for b, n in named if b == a].index(own)) for a, own in named]
        shapes[name] = tuple(
            a[0] if a[0] == a[2] or order.setdefault((a, twin), len(order)) % 2 else a[2]
            for a, twin in keys
        )
    return shapes
