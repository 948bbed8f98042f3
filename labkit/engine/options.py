"""Everything that a caller can choose about a build, checked before any work starts."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from labkit.errors import PrecisionError, UsageError

PRECISIONS = ("fp32", "fp16", "bf16", "fp16-flag")

Shape = tuple[int, ...]
ShapeRange = tuple[Shape, Shape, Shape]
ProfileSpec = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
"""For each dynamic input, either one shape or (min, opt, max)."""


@dataclass(frozen=True)
class BuildOptions:
    precision: str
    tf32: bool
    workspace_mib: int | None
    profiles: tuple[dict[str, ShapeRange], ...]
    keep_fp32: tuple[str, ...]
    guard: bool


def checked_options(
    precision: str,
    tf32: bool,
    workspace_mib: int | None,
    profiles: ProfileSpec | Sequence[ProfileSpec],
    keep_fp32: Collection[str],
    guard: bool,
) -> BuildOptions:
    if precision not in PRECISIONS:
        raise PrecisionError(f"cannot build in {precision!r}. Choose from: {', '.join(PRECISIONS)}")
    if isinstance(keep_fp32, str):
        raise UsageError(f"keep_fp32 takes a list of node names: [{keep_fp32!r}]")
    if keep_fp32 and precision not in ("fp16", "bf16"):
        raise UsageError(f"keep_fp32 goes with precision='fp16' or 'bf16', not {precision!r}")
    if workspace_mib is not None and not (
        isinstance(workspace_mib, int) and 0 <= workspace_mib <= 1 << 20
    ):
        raise UsageError(f"workspace_mib is a whole number of MiB up to 2**20, not {workspace_mib}")
    listed = [profiles] if isinstance(profiles, Mapping) else profiles
    ranges = tuple({name: checked_range(name, given) for name, given in p.items()} for p in listed)
    kept = tuple(sorted(keep_fp32))
    return BuildOptions(precision, bool(tf32), workspace_mib, ranges, kept, bool(guard))


def checked_range(name: str, given: Sequence) -> ShapeRange:
    try:
        three = given if len(given) and isinstance(given[0], Sequence) else [given] * 3
        low, best, high = (tuple(map(operator.index, shape)) for shape in three)
    except (TypeError, ValueError):
        raise UsageError(
            f"the profile of {name!r} must be one shape or (min, opt, max), not {given!r}"
        ) from None
    if not len(low) == len(best) == len(high):
        raise UsageError(f"the profile of {name!r} mixes ranks: {low}, {best}, {high}")
    if not all(0 <= a <= b <= c for a, b, c in zip(low, best, high, strict=True)):
        raise UsageError(
            f"the profile of {name!r} needs 0 <= min <= opt <= max on every axis, "
            f"not {low}, {best}, {high}"
        )
    return low, best, high
