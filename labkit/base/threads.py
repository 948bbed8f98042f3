"""Jobs that spend their time in a compiler or in another process, run at the same time."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Name = TypeVar("Name")
Result = TypeVar("Result")


def side_by_side(
    jobs: Mapping[Name, Callable[[], Result]], at_once: int | None = None
) -> dict[Name, Result]:
    """Each job's result by its name. They start in order, and all have ended when this returns."""
    with ThreadPoolExecutor(at_once) as pool:
        return dict(zip(jobs, pool.map(lambda job: job(), jobs.values()), strict=True))
