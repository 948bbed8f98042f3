"""The bytes that torch code moves through memory, step by step, from shapes alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class Step:
    operator: str
    read: int
    written: int


@dataclass(frozen=True)
class Ledger:
    steps: tuple[Step, ...]
    least: int
    """What one fused pass would move: each input read once, and the result written once."""

    @property
    def total(self) -> int:
        return sum(step.read + step.written for step in self.steps)

    def table(self) -> pd.DataFrame:
        """A row for each step, and their sum, in MB."""
        table = pd.DataFrame(
            [(step.read, step.written, step.read + step.written) for step in self.steps],
            index=[step.operator for step in self.steps],
            columns=["read MB", "written MB", "moved MB"],
        )
        return (pd.concat([table, table.sum().to_frame("in all").T]) / 1e6).round(2)


def byte_ledger(function: Callable[..., Any], *inputs: torch.Tensor) -> Ledger:
    """Call `function`, and charge each operator for its operands and its result. Views are free.

    The tensors can be on the "meta" device. A copy that a kernel makes for itself is not seen.
    """
    with torch.no_grad(), _Accountant() as accountant:
        result = function(*inputs)
    return Ledger(tuple(accountant.steps), _nbytes(inputs) + _nbytes(result))


class _Accountant(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func._schema.is_mutable or not ("empty" in name or _is_view(result, args)):
            operands = args[1:] if name in ("copy_", "fill_", "zero_") else args
            named = {key: value for key, value in (kwargs or {}).items() if key != "out"}
            read = _nbytes((operands, named))
            if name in ("index", "index_select", "gather"):  # These read only what they pick.
                read -= max(0, _nbytes(args[0]) - _nbytes(result))
            self.steps.append(
                Step("cast or copy" if name in ("to", "_to_copy") else name, read, _nbytes(result))
            )
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def _is_view(result: Any, operands: Any) -> bool:
    """Judged by the memory, since operators such as `to` and `reshape` only sometimes copy."""
    return all(
        any(made.untyped_storage() is given.untyped_storage() for given in _tensors(operands))
        for made in _tensors(result)
    )


def _nbytes(tree: Any) -> int:
    """An axis that is only broadcast takes no memory."""
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in _tensors(tree)
    )
