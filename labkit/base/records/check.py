"""check.json: the outcome of a check, and its metrics in words."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Literal

from labkit.base.files import user_path
from labkit.base.metrics import spelled
from labkit.base.records.bundle import BUNDLE
from labkit.base.records.stored import Row, from_known_keys, reading

FORMAT = 1
EIGHT_BITS = ("int8", "fp8")
AUTO = "auto"
PRECISIONS = ("fp32", "fp16", "bf16", *EIGHT_BITS, AUTO)
CALIBRATIONS = ("max", "percentile", "entropy", "weight-only")
QUANTIZABLE = ("Conv", "ConvTranspose", "Gemm", "MatMul")
FAIL_ON = ("finding", "unrepaired", "unproven")
Status = Literal["passed", "partial", "repaired", "hybrid", "failed"]
TIME_BUDGET = 600
"""The seconds after which a check settles for the best engine that it has."""


def final_metrics(rows: list[Row]) -> list[Row]:
    """Those of the last thing that ran."""
    return [row for row in rows if row["name"] == rows[-1]["name"]]


def figure(row: Row, key: str = "value") -> str:
    return "no figure" if row.get(key) is None else spelled(row["metric"], row[key])


def asked(row: Row) -> str:
    return f"at {'least' if row['at_least'] else 'most'} {figure(row, 'limit')}"


def in_words(row: Row) -> str:
    return f"{row['metric']} of {row['output']!r} is {figure(row)} ({asked(row)} is asked)"


def in_a_sentence(rows: list[Row]) -> str:
    """Of the metric that was asked for, where it comes off worst, and of any other that fails."""
    ranked = sorted(rows, key=lambda row: (bool(row["problem"]), used(row)), reverse=True)
    row = next((row for row in ranked if row["metric"] != "nrmse"), ranked[0])
    count = row["samples"]
    text = f"On {count:,} {'samples' if count > 1 else 'sample'}, {in_words(row)}"
    if count > 1 and row["worst_sample"] and row["worst"] != row["perfect"]:
        text += f"; the worst is {row['worst_sample']}, at {figure(row, 'worst')}"
    if ranked[0]["problem"] and used(row) <= 1:
        text += f", but {ranked[0]['problem']}"
    return f"{text}."


def used(row: Row) -> float:
    """How much of what its limit allows a figure uses: 0 if it is perfect, and 1 at the limit."""
    if row["value"] is None:
        return 0
    # A score with no best value, such as a PSNR, is taken to be perfect a tenth past its limit.
    perfect = row["limit"] * 1.1 if row["perfect"] is None else row["perfect"]
    least = -1e-9 if row["at_least"] else 1e-9
    return float((row["value"] - perfect) / ((row["limit"] - perfect) or least))


@dataclass(frozen=True)
class Finding:
    """`node` is None where the fault is the whole model's. `source` is the line of torch code."""

    code: str
    node: str | None
    message: str
    fix: str
    source: str | None = None
    repaired: bool = False
    detail: str | None = None
    """TensorRT's or ONNX Runtime's own words, which pages fold away."""
    module: str | None = None
    """The torch module that the node came from."""
    outside: bool = False
    """The node is not mended, but a hybrid runs it outside TensorRT. `repaired` is then true."""


@dataclass
class CheckResult:
    """It is true if nothing that `fail_on` names was found. `folder` holds what was written."""

    model: str
    precision: str
    folder: Path
    status: Status = "failed"
    verdict: str = ""
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inputs: list[Row] = field(default_factory=list)
    kept_fp32: list[str] = field(default_factory=list)
    comparisons: list[Row] = field(default_factory=list)
    timings: list[Row] = field(default_factory=list)
    usage: str | None = None
    """The lines of Python that load and run the bundle."""
    files: list[str] = field(default_factory=list)
    environment: Row = field(default_factory=dict)
    started_at: str = ""
    seconds: float = 0.0
    # From here on, check.json leaves out what is empty.
    changes: list[str] = field(default_factory=list)
    """What the repair changed, a sentence each."""
    fp32_share: float | None = None
    """How much of the arithmetic is in fp32, from 0 to 1."""
    command: str | None = None
    """The command that repeats the check. A torch module that was passed in Python has none."""
    applied: str = ""
    """The precision that was checked. `precision` is the one that was asked for."""
    fp16_peak: float | None = None
    """The largest activation in fp16."""
    tensorrt_warnings: list[str] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)
    """The nodes that a hybrid runs outside TensorRT."""
    outside_share: float | None = None
    """Their part of the arithmetic, from 0 to 1."""
    outside_ms: float | None = None
    """Their part of one call, with the copies."""
    metrics: list[Row] = field(default_factory=list)
    """Each gate's figure for each thing that ran. The last to run is what the verdict is about."""
    layers: list[Row] = field(default_factory=list)
    """The layers by their harm, the worst first."""
    quantized_share: float | None = None
    """How much of the products' arithmetic is in eight bits, from 0 to 1."""
    speedup_over_fp16: float | None = None
    sample_numbers: dict[str, int] = field(default_factory=dict)
    """For each sample that is named above, its place in the data set. Pages give only that."""
    fail_on: list[str] = field(default_factory=list)
    moves: list[Row] = field(default_factory=list)
    """Each `move` of the search, the `evidence` for it, and what it `adds` to the recipe."""
    profile: list[Row] = field(default_factory=list)
    """Each `module` that takes much of a call, with its `share` of the time."""
    to_cut: list[str] = field(default_factory=list)
    """What would make a call faster."""

    @classmethod
    def load(cls, folder: Path) -> "CheckResult":
        path = user_path(folder) / "check.json"
        with reading(path, FORMAT, "is missing, damaged or not a check's", OSError) as stored:
            findings = [from_known_keys(Finding, each) for each in stored["findings"]]
            return from_known_keys(cls, stored | {"folder": path.parent, "findings": findings})

    @property
    def repaired(self) -> Path | None:
        return self.folder / "repaired.onnx" if self.status == "repaired" else None

    @property
    def bundle(self) -> Path | None:
        """What `labkit.load` takes."""
        return self.folder / BUNDLE if BUNDLE in self.files else None

    @property
    def quantized(self) -> Path | None:
        return self.folder / "quantized.onnx" if "quantized.onnx" in self.files else None

    @property
    def proven(self) -> bool:
        """Whether an engine was held to the reference on a GPU, and matched."""
        compared = any(row["name"].startswith("engine") for row in self.comparisons)
        return compared and self.status != "failed"

    @property
    def speed(self) -> Row | None:
        """The row of `timings` for the fastest way to call the engine."""
        ours = [r for r in self.timings if r["name"].startswith("engine") and r["end_to_end_ms"]]
        return min(
            ours, key=lambda row: (-(row.get("speedup") or 0), row["end_to_end_ms"]), default=None
        )

    @property
    def slower(self) -> bool:
        """Whether the original was timed, and beat the engine."""
        return bool(self.speed and (self.speed.get("speedup") or 1) < 1)

    @property
    def recommended(self) -> bool:
        return self.bundle is not None and not self.slower

    def __bool__(self) -> bool:
        if "unproven" in self.fail_on and not self.proven:
            return False
        return self.status != "failed" if "unrepaired" in self.fail_on else not self.findings

    def __str__(self) -> str:
        return self.verdict

    def __repr__(self) -> str:
        """What the command prints."""
        from labkit.base.records.check_text import screen  # It imports this module.

        return "\n".join(screen(self))

    def as_dict(self) -> Row:
        stored = asdict(self, dict_factory=_without_empty_extras)
        del stored["folder"]
        return {"format": FORMAT, **stored}


_KEYS = [each.name for each in fields(CheckResult)]
_OPTIONAL = {"detail", "module", *_KEYS[_KEYS.index("changes") :]}


def _without_empty_extras(items: list[tuple[str, object]]) -> Row:
    return {
        key: value
        for key, value in items
        if key not in _OPTIONAL or not (value is False or value in (None, "", [], {}))
    }
