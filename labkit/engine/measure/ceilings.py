"""The least time that work can take: its bytes and operations, and the GPU's rates for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from labkit.base.comparing import compare
from labkit.engine.measure.contenders import Contender
from labkit.engine.measure.stopwatch import time_contenders
from labkit.engine.measure.timings import Clock
from labkit.engine.runtime.cuda_graph import CudaGraph, require_gpu
from labkit.engine.tf32 import torch_tf32
from labkit.errors import UnavailableError, UsageError, summary

MEASURES = {"bandwidth": "GB/s", "matrix_rate": "TFLOP/s", "launch_cost": "µs"}
"""The names and units in `Ceilings.rows()`, for a machine that cannot measure them."""

_DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_COPY_BYTES = 512 << 20  # Several times the largest L2 cache.
_MATRIX_SIZES = (1024, 2048, 4096, 8192)
_LONG_ENOUGH = 1e-3  # Seconds. A product this long has filled the chip.
_LAUNCHES = 200


@dataclass(frozen=True)
class Floor:
    """The least time that the arithmetic alone, and the bytes alone, can take."""

    compute_ms: float
    memory_ms: float

    @property
    def ms(self) -> float:
        return max(self.compute_ms, self.memory_ms)

    @property
    def bound(self) -> str:
        return "compute" if self.compute_ms > self.memory_ms else "memory"

    def __str__(self) -> str:
        return f"{self.ms * 1e3:,.1f} µs, bound by {self.bound}"


@dataclass(frozen=True)
class Ceilings:
    bandwidth: float
    """Bytes read plus bytes written in a second, by a large copy."""
    matrix_rate: dict[str, float | None]
    """Flops in a second for each precision; None, with an entry in `reasons`, if it has none."""
    host_launch_ms: float
    """How long launching an empty kernel keeps the calling thread."""
    graph_launch_ms: float
    """How long an empty kernel keeps the GPU inside a CUDA graph."""
    reasons: dict[str, str]

    def floor(self, flops: float = 0, nbytes: float = 0, precision: str = "fp16") -> Floor:
        """The roofline. Bytes that stay in the GPU's cache can move faster than it says."""
        if precision not in self.matrix_rate:
            raise UsageError(f"no ceiling for {precision!r}. Choose from: {', '.join(_DTYPES)}")
        if not (0 <= flops < math.inf and 0 <= nbytes < math.inf):
            raise UsageError(f"flops and bytes are counts, unlike {flops} and {nbytes}")
        rate = self.matrix_rate[precision]
        if flops and rate is None:
            raise UnavailableError(f"there is no {precision} rate: {self.reasons[precision]}")
        return Floor(flops / rate * 1e3 if rate else 0.0, nbytes / self.bandwidth * 1e3)

    def rows(self) -> list[dict[str, Any]]:
        """To record them: `for row in ceilings.rows(): lab.measure(**row)`."""
        rows: list[dict[str, Any]] = [{"name": "bandwidth", "value": self.bandwidth / 1e9}]
        for precision, rate in self.matrix_rate.items():
            value = rate / 1e12 if rate else None
            reason = {} if rate else {"reason": self.reasons[precision]}
            rows.append({"name": "matrix_rate", "precision": precision, "value": value, **reason})
        for origin, ms in {"host": self.host_launch_ms, "graph": self.graph_launch_ms}.items():
            rows.append({"name": "launch_cost", "launched_from": origin, "value": ms * 1e3})
        return [row | {"unit": MEASURES[row["name"]]} for row in rows]

    def table(self) -> pd.DataFrame:
        shown = {}
        for row in self.rows():
            label = filter(None, map(row.get, ("name", "precision", "launched_from")))
            figure = row.get("reason") or f"{row['value']:,.2f} {row['unit']}"
            shown[", ".join(label).replace("_", " ")] = figure
        return pd.Series(shown, name="measured on this board").to_frame()


def measure_ceilings() -> Ceilings:
    """Time a large copy, large matrix products and empty kernels, all through torch.

    It takes at most a quarter of the free GPU memory, and about 1 GiB, and gives that back.
    """
    require_gpu("measuring the ceilings")
    room = torch.cuda.mem_get_info()[0] // 4
    # A generator of its own, so that a chapter's random numbers do not depend on this call.
    random = torch.Generator("cuda").manual_seed(0)
    bandwidth = _bandwidth(min(_COPY_BYTES, room // 2), random)
    rates: dict[str, float | None] = {}
    reasons = {}
    for precision in _DTYPES:
        torch.cuda.empty_cache()
        try:
            with torch_tf32(precision == "tf32"), torch.autocast("cuda", enabled=False):
                rates[precision] = _matrix_rate(precision, room, random)
        except (UnavailableError, RuntimeError) as error:
            rates[precision] = None
            reasons[precision] = summary(error) if isinstance(error, RuntimeError) else str(error)
    torch.cuda.empty_cache()
    host = _seconds(_empty_kernels, "host") / _LAUNCHES
    graph = _seconds(CudaGraph(_empty_kernels).replay) / _LAUNCHES
    return Ceilings(bandwidth, rates, host * 1e3, graph * 1e3, reasons)


def count_flops(model: Callable[..., Any], *inputs: Any, **named: Any) -> int:
    """The flops of one call's convolutions, products and attention. A multiply-add is two."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*inputs, **named)
    return counter.get_total_flops()


def _seconds(work: Callable[[], object], clock: Clock = "gpu") -> float:
    timings = time_contenders({"ceiling": Contender(work, None)}, samples=10, warm_up=5)
    return timings["ceiling"].clocks[clock].median / 1e3


def _bandwidth(nbytes: int, random: torch.Generator) -> float:
    source = torch.rand(nbytes // 4, device="cuda", generator=random)
    target = torch.empty_like(source)
    # The driver's copy and a kernel's differ, and which is faster depends on the board.
    copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return 2 * source.nbytes / min(map(_seconds, copies))


def _matrix_rate(precision: str, room: int, random: torch.Generator) -> float:
    if precision in ("tf32", "bf16") and torch.cuda.get_device_capability() < (8, 0):
        raise UnavailableError(f"{precision} needs compute capability 8.0")
    rates = []
    for size in _MATRIX_SIZES:
        if 3 * size**2 * _DTYPES[precision].itemsize > room:
            break
        seconds = _product_seconds(precision, size, random)
        rates.append(2 * size**3 / seconds)
        if seconds >= _LONG_ENOUGH:
            break
    if not rates:
        raise UnavailableError("too little GPU memory is free")
    return max(rates)


def _product_seconds(precision: str, size: int, random: torch.Generator) -> float:
    a, b, out = torch.randn(
        3, size, size, dtype=_DTYPES[precision], device="cuda", generator=random
    )
    # The environment can turn TF32 on or off behind torch's back; the error tells which ran.
    corner, exact = torch.mm(a, b, out=out)[:32, :32], a[:32].double() @ b[:, :32].double()
    if problem := compare(corner, exact, precision).problem:
        raise UnavailableError(f"the product was not computed in {precision}: {problem}")
    if precision == "tf32" and compare(corner, exact, "fp32"):
        raise UnavailableError("TF32 is switched off, perhaps by NVIDIA_TF32_OVERRIDE")
    return _seconds(lambda: torch.mm(a, b, out=out))


def _empty_kernels() -> None:
    for _ in range(_LAUNCHES):
        torch.cuda._sleep(0)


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
