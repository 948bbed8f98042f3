"""The one search for every precision: rank the layers, and leave out the fewest that will do."""

import math
import sys
import time
from collections.abc import Callable, Sequence

Layer = tuple[str, ...]
"""The names of nodes that are narrowed, or left out, together."""
MOST_LAYERS = 64


def as_layers(names: Sequence[str]) -> list[Layer]:
    size = max(1, math.ceil(len(names) / MOST_LAYERS))
    return [tuple(names[start : start + size]) for start in range(0, len(names), size)]


def ranked(
    layers: Sequence[Layer], harm: Callable[[Layer], float], deadline: float
) -> dict[Layer, float | None]:
    """The most harmful first. Those for which there was no time have None, and come before all."""
    say(f"ranking {len(layers)} layers by their harm", deadline)
    harms = {layer: harm(layer) if time.monotonic() < deadline else None for layer in layers}
    return dict(sorted(harms.items(), key=lambda pair: -math.inf if pair[1] is None else -pair[1]))


def fewest(enough: Callable[[int], bool], start: int, most: int, deadline: float) -> int | None:
    """The least count from `start` that is enough, by doubling steps and then by bisection.

    At the deadline it settles for the least that is known to be, or else for `most`.
    """
    short, count, step = start - 1, start, 1
    while not enough(count):
        if count >= most:
            return None
        late = time.monotonic() > deadline
        short, count, step = count, most if late else min(count + step, most), 2 * step
    while count - short > 1 and time.monotonic() < deadline:
        middle = (short + count) // 2
        short, count = (short, middle) if enough(middle) else (middle, count)
    return count


def say(text: str, deadline: float) -> None:
    print(f"  {text} ({max(0, deadline - time.monotonic()):.0f} s left)", file=sys.stderr)
