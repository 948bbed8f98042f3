"""The result format: what a chapter's JSON holds, and the folder that it goes in."""

import itertools
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

import msgspec

from labkit.base.files import find_workbook, read_data, strict_json, user_path, write_text
from labkit.base.records.check_rows import STATUSES, outcome, unrecorded_checks
from labkit.base.records.schema import ChapterRecord, Claim
from labkit.base.records.stored import Row, from_known_keys, reading
from labkit.base.redaction import hide, hide_parameter
from labkit.errors import UsageError, summary

FORMAT = 1
CHAPTER_NAME = re.compile(r"\d+_[^/\x00-\x1f]+")
UNFINISHED = "the chapter stopped before its end"
INTERRUPTED = "interrupted"
UNJUDGED = {"measured": None, "verdict": "not_run", "reason": UNFINISHED, "explanation": None}
_NO_SOURCE = {"title": "No source", "hardware": "no hardware named"}


@dataclass
class Record:
    """A record reads "failed" until the chapter's last cell, so a crash needs no one to say so."""

    chapter: str
    environment: Row
    parameters: Row
    status: Literal["passed", "partial", "failed"] = "failed"
    error: str | None = UNFINISHED
    started_at: str = ""
    seconds: float | None = None
    measurements: list[Row] = field(default_factory=list)
    claims: list[Row] = field(default_factory=list)
    problems: list[Row] = field(default_factory=list)
    not_run: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    plots: list[Row] = field(default_factory=list)
    checks: list[Row] = field(default_factory=list)
    """The model, precision, status, verdict, findings and page of each check of a model."""
    operators: list[Row] = field(default_factory=list)
    """Node tests, a row for those of one operator that have the same outcomes."""
    not_tested: dict[str, str] = field(default_factory=dict)
    """The operators that the map has no test of, each with the reason."""

    @classmethod
    def begin(cls, chapter: str, environment: Row, parameters: Row) -> "Record":
        """A record in which every published claim of the chapter is still to be run."""
        published = read_data("published.json")
        try:
            claims = [
                {**claim, "source": published["sources"][claim["source"]], **UNJUDGED}
                for claim in published["claims"].get(chapter, [])
            ]
            msgspec.convert(claims, list[Claim])
        except (KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise UsageError(
                f"data/published.json has a claim of {chapter} that is malformed, or whose source "
                f"is not listed ({summary(error)}). docs/workbook.md shows one."
            ) from error
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return cls(chapter, environment, parameters, started_at=now, claims=claims)

    @classmethod
    def load(cls, path: Path) -> "Record":
        path = user_path(path)
        with reading(path, FORMAT, "is damaged, or is not a chapter's record") as stored:
            if msgspec.convert(stored, ChapterRecord).chapter != path.stem:
                raise ValueError(f"it says that it is of {stored['chapter']}")
        record = from_known_keys(cls, {"error": None} | stored)
        for claim in record.claims:
            claim["reason"] = claim["reason"] or ""
            claim["source"] = claim.get("source") or _NO_SOURCE
        record.checks = record.checks or unrecorded_checks(vars(record), path.parent)
        return record

    def save(self, folder: Path) -> None:
        path = user_path(folder) / f"{self.chapter}.json"
        stored = {"format": FORMAT, **vars(self)}
        for field_name in stored.keys() - {"chapter", "environment", "status", "started_at"}:
            stored[field_name] = hide(stored[field_name], self.parameters)
        stored["parameters"] = hide(hide_parameter("", self.parameters))
        text = strict_json(stored)
        try:
            msgspec.convert(json.loads(text), ChapterRecord)
        except msgspec.ValidationError as error:
            raise UsageError(f"the record of {self.chapter} cannot hold this: {error}") from None
        write_text(path, text)

    def settle(self) -> None:
        """The status of a chapter that has reached its end."""
        errors = [p["message"] for p in self.problems if p["severity"] == "error"]
        errors += [
            f"claim {c['id']} was never judged" for c in self.claims if c["reason"] == UNFINISHED
        ]
        errors += [
            f"The required claim {c['id']} differs: published {c['published']}, measured "
            f"{'no number' if c['measured'] is None else c['measured']} ({c['reason']})."
            for c in self.claims
            if c.get("required") and c["verdict"] == "differs"
        ]
        if wrong := [t for row in self.operators if row["labkit"] == "wrong" for t in row["tests"]]:
            errors.append(f"Through labkit, these node tests are wrong: {', '.join(wrong)}.")
        incomplete = self.not_run or any(c["verdict"] == "not_run" for c in self.claims)
        self.status = "failed" if errors else "partial" if incomplete else "passed"
        self.error = " ".join(errors) or None

    def verdicts(self) -> str:
        """Such as "3 reproduced, 1 not run"."""
        given = [claim["verdict"] for claim in self.claims]
        counts = {verdict: given.count(verdict) for verdict in ("reproduced", "differs", "not_run")}
        return ", ".join(f"{n} {verdict.replace('_', ' ')}" for verdict, n in counts.items() if n)

    def model_verdict(self) -> tuple[str, str] | None:
        """The status of the worst check, and words such as "not ready: 2 problems"."""
        if not self.checks:
            return None
        status = min((check["status"] for check in self.checks), key=list(STATUSES).index)
        return status, outcome(status, sum(len(check["findings"]) for check in self.checks))

    def note(self) -> str:
        """Why the status is not "passed"."""
        unjudged = [claim for claim in self.claims if claim["verdict"] == "not_run"]
        reasons = (row["reason"].rstrip(".") for row in (*self.not_run, *unjudged))
        return self.error or "; ".join(dict.fromkeys(reasons))


def by_number(chapter: str) -> tuple[int, str]:
    """The key that sorts 3_mine before 10_yours."""
    return int(chapter.partition("_")[0]), chapter


def check_board_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .+-]{0,79}", name):
        raise UsageError(
            f"board {name!r} names a folder: use up to 80 letters, digits, spaces and . + -"
        )


def new_run_folder(board: str) -> Path:
    """results/<board>/<time>, under a name that no other run has, even one that starts now.

    It is in the workbook that the current folder belongs to, or else in the current folder.
    """
    check_board_name(board)
    parent = (find_workbook() or Path.cwd()) / "results" / board
    parent.mkdir(parents=True, exist_ok=True)
    stamp = datetime.now().strftime("%Y-%m-%d_%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}_{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
