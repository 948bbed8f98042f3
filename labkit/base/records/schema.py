"""What a chapter's record has to hold. Run as a module, it prints data/record.schema.json."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from labkit.base.files import strict_json
from labkit.base.records.check import Finding
from labkit.base.records.stored import Row

Figure = bool | Annotated[float, Meta(ge=-1e308, le=1e308)] | None
Outcome = Literal["right", "repaired", "builds", "refused", "wrong", "crashed"]


class Measurement(Struct):
    """Any other key is a label. `reason` says why the value is null, or is a remark on it."""

    name: str
    value: Figure
    unit: str
    reason: str = ""


class Source(Struct):
    title: str
    hardware: str


class Claim(Struct):
    """`accept` is the range that counts as reproduced, in which null leaves an end open."""

    id: str
    statement: str
    published: Any
    measured: Any
    verdict: Literal["reproduced", "differs", "not_run"]
    reason: str | None
    source: Source | None = None
    accept: tuple[float | None, float | None] | None = None
    required: bool = False
    explanation: str | None = None


class Metric(Struct):
    name: str
    output: str
    metric: str
    value: float | None
    limit: float
    at_least: bool
    perfect: float | None
    samples: int
    worst: float | None
    worst_sample: Any
    problem: str | None


class Check(Struct):
    model: str
    precision: str
    status: Literal["passed", "partial", "repaired", "hybrid", "failed"]
    verdict: str
    findings: list[Finding]
    page: str | None = None
    metrics: list[Metric] = []
    sample_numbers: dict[str, int] = {}
    changes: list[str] = []
    notes: list[str] = []
    not_checked: list[str] = []


class NodeTests(Struct):
    operator: str
    tensorrt: Outcome
    labkit: Outcome
    ran: bool
    tests: list[str]
    tensorrt_detail: str = ""
    labkit_detail: str = ""
    available: int | None = None


@dataclass(frozen=True)
class Problem:
    """An "error" stops engines from being built or run. A "warning" bends or limits the results."""

    code: str
    severity: str
    message: str
    fix: str


class Skipped(Struct):
    step: str
    reason: str


class Plot(Struct):
    file: str
    description: str


class Environment(Struct):
    """The board and its stack. A part or a fact that is absent or unknown is null."""

    board: str = ""


class ChapterRecord(Struct):
    """Keys may be added within a format, so a reader ignores those that it does not know."""

    format: Literal[1]
    chapter: str
    status: Literal["passed", "partial", "failed"]
    environment: Environment
    parameters: Row
    measurements: list[Measurement]
    claims: list[Claim]
    error: str | None = None
    started_at: str = ""
    seconds: Figure = None
    problems: list[Problem] = []
    not_run: list[Skipped] = []
    warnings: list[str] = []
    plots: list[Plot] = []
    checks: list[Check] = []
    operators: list[NodeTests] = []
    not_tested: dict[str, str] = {}


if __name__ == "__main__":
    print(strict_json(msgspec.json.schema(ChapterRecord)), end="")
