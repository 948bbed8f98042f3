"""What a race's times show. It imports no torch, so that chapters and checks start without it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from labkit.base.comparing import Comparison, beyond_noise, noise_of
from labkit.errors import UsageError

Clock = Literal["gpu", "host", "end_to_end"]
CLOCKS: tuple[Clock, ...] = ("gpu", "host", "end_to_end")
# Even a steady series drifts by this much between runs.
NOISE_FLOOR = 0.01


@dataclass(frozen=True)
class Stats:
    """Milliseconds. `spread` is the interquartile range."""

    median: float
    p99: float
    spread: float
    samples: int
    least: float = field(default=0, compare=False)
    """Another process on the GPU only ever adds time, so this is the figure that it spares."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Stats":
        low, median, high, p99 = map(float, np.percentile(samples, [25, 50, 75, 99]))
        return cls(median, p99, high - low, len(samples), min(samples))


@dataclass(frozen=True)
class Timing:
    """One contender. `clocks` is empty if it failed its comparison, and so was not timed."""

    comparison: Comparison | None
    clocks: dict[Clock, Stats]

    @property
    def objection(self) -> str | None:
        """Why no speed-up may be reported for it."""
        if self.comparison is None:
            return "was not compared with a reference"
        return None if self.comparison else f"failed its comparison ({self.comparison.problem})"


@dataclass(frozen=True)
class Speedup:
    """The baseline's median over the contender's; None, with the reason, if it is withheld."""

    value: float | None
    verdict: str | None = None
    """One of "faster", "slower" and "same"."""
    noise: float | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.value is None:
            return f"no speed-up is reported: {self.reason}"
        verdict = "the same" if self.verdict == "same" else self.verdict
        return f"{self.value:.2f}× ({verdict}; noise {self.noise:.1%})"


@dataclass(frozen=True)
class Timings:
    contenders: dict[str, Timing]
    warnings: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Timing:
        if name not in self.contenders:
            raise UsageError(f"no contender is called {name!r}; there are {list(self.contenders)}")
        return self.contenders[name]

    def microseconds(self, clock: Clock = "gpu") -> dict[str, float]:
        """The median of each contender that was timed."""
        timed = {name: timing.clocks for name, timing in self.contenders.items() if timing.clocks}
        return {name: clocks[clock].median * 1e3 for name, clocks in timed.items()}

    def speedup(self, name: str, *, over: str, clock: Clock = "gpu") -> Speedup:
        if clock not in CLOCKS:
            raise UsageError(f"no clock is called {clock!r}; there are {list(CLOCKS)}")
        for side in (name, over):
            if objection := self[side].objection:
                return Speedup(None, reason=f"{side} {objection}")
        ours, theirs = self[name].clocks[clock], self[over].clocks[clock]
        if not (ours.median and theirs.median):
            return Speedup(None, reason="a time is below the clock's resolution")
        noise = noise_of(
            ours.spread / ours.median, theirs.spread / theirs.median, at_least=NOISE_FLOOR
        )
        ratio = theirs.median / ours.median
        return Speedup(ratio, beyond_noise(ratio, noise, "faster", "slower"), noise)

    def difference(self, name: str, *, over: str, clock: Clock = "gpu") -> tuple[float, float]:
        """How many milliseconds longer `name` takes, and the noise in that."""
        if reason := self.speedup(name, over=over, clock=clock).reason:
            raise UsageError(f"there is no difference to report: {reason}")
        ours, theirs = self[name].clocks[clock], self[over].clocks[clock]
        return ours.median - theirs.median, noise_of(ours.spread, theirs.spread)

    def table(self, over: str | None = None) -> pd.DataFrame:
        """A row for each contender, in µs; with `over`, its GPU speed-up on that one too."""
        rows = {}
        for name, timing in self.contenders.items():
            row: dict[str, float | str] = {}
            if clocks := timing.clocks:
                figures = {
                    "GPU µs": clocks["gpu"].median,
                    "p99": clocks["gpu"].p99,
                    "spread": clocks["gpu"].spread,
                    "host µs": clocks["host"].median,
                    "end to end µs": clocks["end_to_end"].median,
                }
                row |= {label: round(ms * 1e3, 1) for label, ms in figures.items()}
            if over is not None:
                row["GPU speed-up"] = (
                    "baseline" if name == over else str(self.speedup(name, over=over))
                )
            rows[name] = row
        return pd.DataFrame(rows.values(), index=list(rows))
