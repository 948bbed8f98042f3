"""Everything that a caller can choose about a build, checked before any work starts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from labkit.errors import PrecisionError, UsageError
from labkit.shapes import Profile, ProfileSpec, read_profile

PRECISIONS = ("fp32", "fp16", "bf16", "fp16-flag")


@dataclass(frozen=True)
class BuildOptions:
    precision: str
    tf32: bool
    workspace_mib: int | None
    profiles: tuple[Profile, ...]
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
    ranges = tuple(map(read_profile, listed))
    kept = tuple(sorted(keep_fp32))
    return BuildOptions(precision, bool(tf32), workspace_mib, ranges, kept, bool(guard))
