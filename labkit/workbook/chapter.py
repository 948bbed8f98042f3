"""What a notebook writes its results through. It behaves alike in JupyterLab and headless."""

import math
import os
import re
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import Image, display
from matplotlib.figure import Figure

from labkit.base.comparing import Comparison, Tolerance
from labkit.base.files import replacing, strict_json
from labkit.base.machine.board import NEEDS
from labkit.base.machine.diagnosis import Problem
from labkit.base.records.check import CheckResult
from labkit.base.records.check_rows import PAGE, check_row
from labkit.base.records.measurements import labels_of
from labkit.base.records.operators import operator_rows
from labkit.base.records.stored import Row
from labkit.engine.measure.timings import CLOCKS, Clock, Speedup, Timings
from labkit.errors import UsageError
from labkit.plots import plot_timings, save_png
from labkit.workbook.report.pages import figure as shown
from labkit.workbook.session import ShownCheck, open_session, set_up_tables
from labkit.workbook.step import StepMagic

if TYPE_CHECKING:
    from labkit.engine.measure.ceilings import Ceilings

_NOT_IDENTITY = ("value", "unit", "reason")
_TIMING_OPTIONS = ("samples", "warm_up", "cold", "burst")


class Chapter:
    """Every call saves the record, so whatever was measured survives a crash.

    `board` describes the machine, and `work` is a scratch folder for graphs and engines. Made
    again in the same kernel with the same parameters, a chapter carries on where it was.
    """

    def __init__(self, name: str, **parameters: Any) -> None:
        self._session = session = open_session(name, parameters)
        self.board, self.work, self.record = session.board, session.work, session.record
        self._session.save()
        self._required_by_call: set[str] = set()
        set_up_tables()
        if shell := get_ipython():
            StepMagic(self, shell)
        if 0 < self.board.room_gib < 8:  # torch.compile would load torch once more for each core.
            os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

    @property
    def folder(self) -> Path:
        """The run folder. Once a parameter has changed, it is another experiment's."""
        self._session.refuse_if_changed()
        return self._session.folder

    @property
    def check_folder(self) -> Path:
        """For a check's files. A copy of chapter 09 must not write over the original's."""
        name = self.record.chapter
        return self.folder / ("check" if name == "09_your_model" else f"{name}_check")

    def versions(self) -> pd.DataFrame:
        return pd.Series(self.board.summary(), name="this machine").to_frame()

    def can_run(
        self,
        step: str,
        *,
        needs: str,
        unless: str | None = None,
        measures: Mapping[str, str] | None = None,
        claims: Sequence[str] = (),
        **labels: Any,
    ) -> bool:
        """Whether this machine has what `step` needs: "torch", "tensorrt" or "gpu".

        If not, it is recorded as not run, with its `measures` (name: unit) and `claims`.
        `unless` is any further reason that the chapter has found not to run it.
        """
        if needs not in NEEDS:
            raise UsageError(f"a step can need {', '.join(NEEDS)}; not {needs!r}")
        for name in claims:  # A misspelt one is refused on every machine.
            self._claim(name)
        if reason := self.board.lacks(needs) or unless:
            figures = [(name, unit, labels) for name, unit in (measures or {}).items()]
            self.skip(step, reason, figures, claims)
        return not reason

    def skip(
        self, step: str, reason: str, figures: Iterable[tuple[str, str, Row]], claims: Iterable[str]
    ) -> None:
        """Record a step as not run. What another step has measured or judged stands."""
        print(f"Not run: {step} ({reason.rstrip('.')}).")
        self._session.put(self.record.not_run, {"step": step, "reason": reason}, ("reason",))
        for claim in map(self._claim, claims):
            if claim["verdict"] == "not_run":
                self._set_verdict(claim, None, "not_run", reason)
        rows = self.record.measurements
        measured = [(row["name"], labels_of(row)) for row in rows if row["value"] is not None]
        for name, unit, labels in figures:
            if (name, labels) not in measured:
                self._add(name, None, unit, reason=reason, **labels)
        self._session.save()

    def measure(
        self, name: str, value: Any, unit: str = "", *, reason: str | None = None, **labels: Any
    ) -> None:
        """Record one figure. The same name and labels again replace it; None needs a `reason`."""
        self._add(name, value, unit, reason=reason, **labels)
        self._session.save()

    def record_comparison(self, comparison: Comparison, **labels: Any) -> None:
        """The report lists one that fails, unless a `trap` or `mistake` label says it should."""
        self._add_comparison(comparison, **labels)
        self._add("matches", comparison.passed, **{**labels, "reason": comparison.problem})
        self._session.save()

    def record_timings(
        self,
        timings: Timings,
        labels: Mapping[str, Row] | None = None,
        *,
        clocks: Sequence[Clock] = CLOCKS,
        **shared: Any,
    ) -> None:
        """Each contender's comparison and times. `labels` adds labels to a contender's rows."""
        for name, timing in timings.contenders.items():
            tags = {"contender": name, **shared, **(labels or {}).get(name, {})}
            if timing.comparison is not None:
                self._add_comparison(timing.comparison, **tags)
            if not timing.clocks:
                self._add("gpu_time", None, "ms", reason=f"it {timing.objection}", **tags)
            for clock in clocks if timing.clocks else ():
                for statistic in ("median", "p99", "spread"):
                    value = getattr(timing.clocks[clock], statistic)
                    self._add(f"{clock}_time", value, "ms", statistic=statistic, **tags)
        self.record.warnings = sorted({*self.record.warnings, *timings.warnings})
        self._session.save()

    def race(
        self,
        entries: Mapping[str, Any],
        reference: Any = None,
        precision: str | Tolerance | Mapping[str, str] = "fp32",
        /,
        *,
        may_fail: Container[str] = (),
        over: str | None = None,
        plot: str | None = None,
        title: str = "",
        about: str = "",
        each: Mapping[str, Row] | None = None,
        clocks: Sequence[Clock] = CLOCKS,
        **options: Any,
    ) -> Timings:
        """Verify, time, record and show a set of contenders.

        An entry is a `Contender`, or else a prepared call or a function, which is compared with
        `reference` and also enters as "name + graph". A wrong one raises, unless it `may_fail`.
        `over` shows the table of speed-ups on that entry, and `plot` names a plot to show.
        `each` has labels for single entries. `options` are those of `time_contenders`, and labels.
        """
        from labkit.engine.measure.contenders import Contender, checked_contenders  # Loads torch.
        from labkit.engine.measure.stopwatch import time_contenders

        contenders, labels = {}, {}
        for name, entry in entries.items():
            forms = {name: entry}
            if not isinstance(entry, Contender):
                held_to = precision[name] if isinstance(precision, Mapping) else precision
                forms = checked_contenders(name, entry, reference, held_to)
            for form, contender in forms.items():
                if name not in may_fail and contender.comparison is not None:
                    contender.comparison.require()
                contenders[form], labels[form] = contender, (each or {}).get(name, {})
        timing = {key: options.pop(key) for key in _TIMING_OPTIONS if key in options}
        timings = time_contenders(contenders, **timing)
        self.record_timings(timings, labels, clocks=clocks, **options)
        if over:
            display(timings.table(over=over))
        if plot:
            notes = {
                form: ", ".join(f"{label}: {text}" for label, text in own.items())
                for form, own in labels.items()
            }
            figure = plot_timings(timings, f"{title}\n{self.board.caption}".strip(), notes)
            display(self.save_plot(figure, plot, about or f"Median times. {title}"))
        return timings

    def record_speedup(
        self, timings: Timings, name: str, *, over: str, clock: Clock = "gpu", **labels: Any
    ) -> Speedup:
        found = timings.speedup(name, over=over, clock=clock)
        verdict = found.reason or f"{found.verdict}, against noise of {found.noise:.1%}"
        labels = {"contender": name, "over": over, "clock": clock, **labels}
        if found.noise is not None:
            self._add("speedup_noise", found.noise, **labels)
        self.measure("speedup", found.value, "x", reason=verdict, **labels)
        return found

    def record_ceilings(self) -> "Ceilings | None":
        """Measure and record what this GPU can do at best. None if there is no GPU."""
        from labkit.engine.measure.ceilings import MEASURES, measure_ceilings  # It loads torch.

        if not self.can_run("measure the ceilings", needs="gpu", measures=MEASURES):
            return None
        for row in (ceilings := measure_ceilings()).rows():
            self.measure(**row)
        return ceilings

    def record_problems(self, problems: Iterable[Problem]) -> None:
        """An error among them fails the chapter when it finishes."""
        self.record.problems = [asdict(problem) for problem in problems]
        self._session.save()

    def record_check(self, result: CheckResult) -> ShownCheck:
        """Store a check's verdict and findings, and return them to be shown. They fail nothing."""
        if not isinstance(result, CheckResult):
            raise UsageError(
                "record_check takes the result of check_model() or of ModelCheck.finish(), not a "
                f"{type(result).__name__}"
            )
        checks, folder = self.record.checks, self.folder.resolve()
        file = result.folder.resolve() / PAGE
        page = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else None
        row = check_row(result.as_dict(), page)
        outcome = row.keys() - {"model", "precision", "page"}
        self._session.put(checks, row, tuple(outcome) if page else ())
        for other in checks:
            if other is not row and other["page"] == page:
                other["page"] = None  # This check has written over it.
        self._session.save()
        return ShownCheck(row, checks.index(row), file, folder if self._session.batch else None)

    def record_operators(
        self, outcomes: pd.DataFrame, not_tested: Mapping[str, str] | None = None
    ) -> None:
        """Store the table of `map_operators`. A test that is wrong through labkit is an error."""
        rows = operator_rows(outcomes)
        self.record.operators.clear()
        for row in rows:
            self._session.put(self.record.operators, row, ())
        self.record.not_tested = dict(not_tested or {})
        self._session.save()

    def claim(
        self,
        name: str,
        measured: Any,
        reason: str | None = None,
        *,
        required: bool = False,
        if_differs: str | None = None,
    ) -> None:
        """Set this board's result beside a claim in data/published.json. None needs a `reason`.

        A claim that is `required`, here or in that file, fails the chapter if it differs.
        `if_differs` explains such a result, and is shown beside it.
        """
        claim, measured = self._claim(name), _plain(measured)
        if name in self._required_by_call:  # The cell runs again, and may have been edited.
            self._required_by_call.remove(name)
            claim.pop("required", None)
        if required and not claim.get("required"):
            self._required_by_call.add(name)
            claim["required"] = True
        if isinstance(measured, float) and not math.isfinite(measured):
            verdict = "differs" if claim.get("required") else "not_run"
            self._set_verdict(claim, None, verdict, f"the result was {measured}")
        elif measured is None:
            if not reason:
                raise UsageError(f"claim {name!r} has no result, so it needs a reason")
            self._set_verdict(claim, None, "not_run", reason)
        else:
            if "accept" in claim and not isinstance(measured, int | float):
                raise UsageError(f"claim {name!r} has a range, so it takes a number: {measured!r}")
            holds, rule = _judge(claim, measured)
            verdict, explanation = ("reproduced", None) if holds else ("differs", if_differs)
            self._set_verdict(claim, measured, verdict, reason or rule, explanation)
        self._session.save()

    def save_plot(self, figure: Figure, name: str, description: str) -> Image:
        """Store the figure and return it to be shown. `description` is its caption and alt text."""
        if not re.fullmatch(r"[\w-]+", name):
            raise UsageError(f"a plot's name takes letters, digits, _ and -; not {name!r}")
        file = f"plots/{self.record.chapter}_{name}.png"
        with replacing(self.folder / file) as scratch:
            save_png(figure, scratch)
        plot = {"file": file, "description": description}
        self._session.put(self.record.plots, plot, ("description",))
        self._session.save()
        return Image((self.folder / file).read_bytes(), format="png", alt=description)

    def finish(self) -> pd.DataFrame:
        """Settle the status, and return the claims with their verdicts."""
        record = self.record
        record.seconds = round(time.monotonic() - self._session.started, 1)
        self._session.save()
        print(f"{record.chapter}: {record.status}. {record.note()}".strip())
        if model := record.model_verdict():
            print(f"Model {model[1]}.")
        if not self._session.batch:
            print(f"Saved in {Path(*self.folder.parts[-3:])}")
        for claim in record.claims:
            if claim["explanation"]:
                print(f"Why {claim['id']} differs: {claim['explanation']}")
        rows = [
            (row["statement"], shown(row["published"]), shown(row["measured"]), row["verdict"])
            for row in record.claims
        ]
        table = pd.DataFrame(rows, columns=["statement", "published", "measured", "verdict"])
        table.attrs["empty"] = "This chapter has no published claims."
        return table

    def _add(
        self, name: str, value: Any, unit: str = "", *, reason: str | None = None, **labels: Any
    ) -> None:
        value = _plain(value)
        if value is not None and not isinstance(value, int | float):
            raise UsageError(f"measurement {name!r} is a {type(value).__name__}, not a number")
        if value is not None and not math.isfinite(value):
            value, reason = None, f"the result was {value}"
        if value is None and not reason:
            raise UsageError(f"measurement {name!r} has no value, so it needs a reason")
        row = {"name": name, "value": value, "unit": unit}
        row |= {label: _plain(text) for label, text in labels.items()}
        row |= {"reason": reason} if reason else {}
        try:
            strict_json(row)
        except (TypeError, ValueError) as error:
            raise UsageError(f"the labels of {name!r} cannot be stored: {error}") from None
        self._session.put(self.record.measurements, row, _NOT_IDENTITY)

    def _add_comparison(self, comparison: Comparison, **labels: Any) -> None:
        for output, found in comparison.outputs.items():
            named = {**labels, "output": output} if len(comparison.outputs) > 1 else labels
            for figure in ("nrmse", "max_error", "cosine"):
                value = getattr(found, figure)
                reason = None if value is not None else found.problem or "undefined for zeros"
                self._add(figure, value, reason=reason, **named)

    def _claim(self, name: str) -> Row:
        claims = {claim["id"]: claim for claim in self.record.claims}
        if name not in claims:
            raise UsageError(f"data/published.json has no claim {name!r} here, only {list(claims)}")
        return claims[name]

    def _set_verdict(
        self, claim: Row, measured: Any, verdict: str, reason: str, explanation: str | None = None
    ) -> None:
        outcome = {"measured": measured, "verdict": verdict, "reason": reason}
        outcome["explanation"] = explanation
        self._session.put(self.record.claims, claim | outcome, tuple(outcome))


def _judge(claim: Row, measured: Any) -> tuple[bool, str]:
    if "accept" not in claim:
        return measured == claim["published"], "compared for equality"
    match claim["accept"]:
        case [int() | float() as low, None]:
            return measured >= low, f"counts as reproduced from {low:g} up"
        case [None, int() | float() as high]:
            return measured <= high, f"counts as reproduced up to {high:g}"
        case [int() | float() as low, int() | float() as high] if low <= high:
            return low <= measured <= high, f"counts as reproduced from {low:g} to {high:g}"
    raise UsageError(
        f"claim {claim['id']!r} in data/published.json accepts {claim['accept']!r}. Write "
        "[low, high], with null for one end that is open."
    )


def _plain(value: Any) -> Any:
    """NumPy's and torch's scalars as Python's."""
    return value.item() if getattr(value, "shape", None) == () else value
