"""A metric's figure, as a row of a check, of a bundle and of a chapter's record."""

from labkit.metrics import spelled
from labkit.records.stored import Row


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
    """Of the output that fails, or else comes nearest to it, with its worst sample."""
    row = max(rows, key=lambda row: (bool(row["problem"]), used(row)))
    count = row["samples"]
    worst = f"; the worst is {row['worst_sample']}, at {figure(row, 'worst')}"
    told = count > 1 and row["worst_sample"] and row["worst"] != row["perfect"]
    return f"On {count:,} sample{'s' * (count > 1)}, {in_words(row)}{worst * bool(told)}."


def used(row: Row) -> float:
    """How much of what its limit allows a figure uses: 0 if it is perfect, and 1 at the limit."""
    if row["value"] is None:
        return 0
    # A score with no best value, such as a PSNR, is taken to be perfect a tenth past its limit.
    perfect = row["limit"] * 1.1 if row["perfect"] is None else row["perfect"]
    return float(
        (row["value"] - perfect) / ((row["limit"] - perfect) or 1e-9 * (-1) ** row["at_least"])
    )
